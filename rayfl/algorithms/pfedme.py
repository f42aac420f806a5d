"""pFedMe: Dinh et al., "Personalized Federated Learning with Moreau Envelopes", NeurIPS 2020.

A participant has a local copy w of the global model and a personal model θ, which starts each round at w.
On every batch,

    `inner_steps` times:   θ ← θ − inner_lr·(∇ℓ(θ) + pull·(θ − w) + inner_decay·θ)
    then:                  w ← w − η·pull·(w − θ)

The server averages w; the paper's β is `server: {lr: β}`. Clients are scored with θ. Only the participants
train, where the paper trains all clients and averages a sample. Running statistics follow θ, once a batch.
The step of w is taken by the optimizer of `train`; the formula is plain SGD's.
"""

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from rayfl.algorithms.own_model import KeepsOwnModel
from rayfl.core.client import Client, Step
from rayfl.core.pure_loss import PureLoss
from rayfl.core.tensors import State, as_vector, from_vector


class PFedMe(KeepsOwnModel):
    """Personal models as proximal points, which the global model follows."""

    paper = "Dinh et al., 2020"
    search_space = {"pull": {"loguniform": [1, 15]}, "inner_lr": {"loguniform": [0.005, 0.1]}}
    pull: PositiveFloat = 15.0
    inner_steps: PositiveInt = 5
    inner_lr: PositiveFloat = 0.01
    inner_decay: NonNegativeFloat = 1e-3

    def train(self, client: Client) -> None:
        start, statistics = client.weights, client.layout.buffers()
        names = client.layout.parameters()

        def loss(step: Step, own: State) -> Tensor:
            live, theta = step.weights, own["theta"]
            like = {name: live[name] for name in names}
            w = as_vector(like)
            for remaining in reversed(range(self.inner_steps)):
                held = {name: live[name] for name in statistics} if remaining else {}
                at = step.variable(theta)
                value = step.task_loss(step.forward(weights=from_vector(at, like) | held).logits)
                gradient = step.gradient(value, [at])[0] + self.pull * (theta - w.detach())
                own["theta"] = theta = theta - self.inner_lr * (gradient + self.inner_decay * theta)
            return value.detach() + self.pull / 2 * (w - theta).square().sum()

        parameters = {name: start[name] for name in names}
        personal = {"theta": as_vector(parameters)}
        client.fit(loss=PureLoss(loss, personal))
        client.state["model"] = client.weights | from_vector(personal["theta"], parameters)
