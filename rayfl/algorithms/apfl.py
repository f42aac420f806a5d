"""APFL: Deng et al., "Adaptive Personalized Federated Learning", 2020.

The global model w is FedAvg's. A client also keeps a model v, which starts as the first w that it gets, and
its share α. Its personal model is v̄ = αv + (1 − α)w. Beside each step of w, with g = ∇ℓ(v̄) on the same batch:

    v ← v − ηαg;  α ← clip(α − η⟨v − w, g⟩, 0, 1)

This mixes weights, as the paper does. The authors' code mixes logits, and changes α once in a round. g is
taken in evaluation mode, so v̄ shares w's running statistics. A client is scored with the latest global w.
"""

import torch
from pydantic import Field
from torch import Tensor

from rayfl.algorithms.fedavg import FedAvg
from rayfl.core.client import Client, Step
from rayfl.core.errors import InputError
from rayfl.core.methods import Setup
from rayfl.core.pure_loss import PureLoss
from rayfl.core.tensors import State, Tensors


def mixed(weights: Tensors, own: State) -> Tensors:
    return {name: weights[name].detach().lerp(v, own["share"]) for name, v in own["model"].items()}


class Apfl(FedAvg):
    """Each client learns a model of its own, and how to mix it with the global one."""

    paper = "Deng et al., 2020"
    has_shared_model = True
    search_space = {"share": {"uniform": [0.1, 0.9]}}
    share: float = Field(0.5, ge=0, le=1)  # the first α
    adaptive: bool = True

    def check(self, setup: Setup) -> None:
        if setup.training.optimizer != "sgd":
            raise InputError("apfl takes SGD's steps at train.lr, so set train.optimizer to sgd")

    def train(self, client: Client) -> None:
        start, lr = client.weights, client.training.lr
        first = {name: start[name] for name in client.layout.parameters()}
        share = client.state.get("share", torch.tensor(self.share, device=client.device))

        def loss(step: Step, own: State) -> Tensor:
            w, v = step.weights, own["model"]
            personal = {name: step.variable(tensor) for name, tensor in mixed(w, own).items()}
            value = step.task_loss(step.forward(weights=personal, train=False).logits)
            g = dict(zip(v, step.gradient(value, list(personal.values())), strict=True))
            own["model"] = {name: v[name] - lr * own["share"] * g[name] for name in v}
            if self.adaptive:
                slope = sum(((v[name] - w[name].detach()) * g[name]).sum() for name in v)
                own["share"] = (own["share"] - lr * slope).clamp(0, 1)
            return step.task_loss(step.forward().logits)

        both = PureLoss(loss, {"model": client.state.get("model", first), "share": share})
        client.fit(loss=both)
        client.state |= both.own
        client.log["share"] = both.own["share"]

    def localize(self, client: Client) -> None:
        if "model" in client.state:
            client.load(mixed(client.weights, client.state))
