"""FedTHE: Jiang and Lin, "Test-Time Robust Personalization for Federated Learning", ICLR 2023.

A client trains a head h_i on the frozen features, and keeps the shared head h. A test sample gets the logits
e·h(f) + (1 − e)·h_i(f). Its e is a softmax of two numbers, which start equal and take Adam's steps on

    s·entropy + (1 − s)·(e‖f − c‖ + (1 − e)‖f − c_i‖)

Here s is the cosine between the heads' probabilities, c_i the client's mean feature, and c the mean of those.

The paper mixes f with a running mean along the test stream. Here each sample stands alone, so that no score
depends on the order of the rows. The paper's rounds, with the balanced softmax, are those of `fedrod`.
"""

from contextlib import AbstractContextManager
from copy import deepcopy

import torch
from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor, nn

from rayfl.core.client import Client
from rayfl.core.methods import ExchangingPersonalizer, Setup
from rayfl.core.model import Model
from rayfl.core.tensors import Tensors
from rayfl.models.prediction_rules import add_room_for_rule, head_with_rule, using_rule


class HeadEnsemble(nn.Module):
    def __init__(self, shared: nn.Module, centres: Tensor, steps: int, lr: float) -> None:
        super().__init__()
        self.shared, self.centres, self.steps, self.lr = shared, nn.Buffer(centres), steps, lr

    def forward(self, features: Tensor, personal: Tensor) -> Tensor:
        """Adam is written out, so that this can be exported. The two numbers are `score` and −`score`."""
        shared = self.shared(features)
        agreement = torch.cosine_similarity(shared.softmax(1), personal.softmax(1)).unsqueeze(1)
        to_all, to_own = (features.unsqueeze(1) - self.centres).norm(dim=2).split(1, dim=1)
        score = first = second = torch.zeros_like(agreement)
        for step in range(1, self.steps + 1):
            share = (2 * score).sigmoid()
            logs = personal.lerp(shared, share).log_softmax(1)
            entropy = -(logs.exp() * logs).sum(1, keepdim=True)
            slope = -(logs.exp() * (logs + entropy) * (shared - personal)).sum(1, keepdim=True)
            gradient = share * (1 - share) * (agreement * slope + (1 - agreement) * (to_all - to_own))
            first, second = first.lerp(gradient, 0.1), second.lerp(gradient.square(), 0.001)
            score = score - self.lr * first / (1 - 0.9**step) / ((second / (1 - 0.999**step)).sqrt() + 1e-8)
        return personal.lerp(shared, (2 * score).sigmoid())


class FedTHE(ExchangingPersonalizer):
    """Trains a head, and weighs it against the shared head for each test sample."""

    paper = "Jiang and Lin, 2023"
    search_space = {"ensemble_lr": {"loguniform": [0.01, 1]}}
    epochs: NonNegativeInt = 1
    ensemble_steps: NonNegativeInt = 20
    ensemble_lr: NonNegativeFloat = 0.1

    def prepare(self, model: Model) -> None:
        model.require_classes(self.title)
        model.require_features()
        add_room_for_rule(model)

    def check(self, setup: Setup) -> None:
        setup.require_head(self.title)

    def contribute(self, client: Client) -> Tensors:
        return {"centre": client.outputs()[0].features.mean(0)}

    def personalize(self, client: Client) -> None:
        start = client.weights
        client.state["shared_head"] = {name: start[name] for name in client.layout.select("head")}
        client.fit("head")

    def deployed(self, client: Client) -> AbstractContextManager[None]:
        if not client.samples:
            return super().deployed(client)
        centres = torch.stack([client.received["mean"]["centre"], self.contribute(client)["centre"]])
        head = head_with_rule(client.model).head
        path = next(name for name, layer in client.model.named_modules() if layer is head)
        shared, kept = deepcopy(head).eval(), client.state["shared_head"]
        shared.load_state_dict({name.removeprefix(f"{path}."): kept[name] for name in kept}, strict=False)
        return using_rule(client.model, HeadEnsemble(shared, centres, self.ensemble_steps, self.ensemble_lr))
