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
from rayfl.core.tensors import as_vector, from_vector


class PFedMe(KeepsOwnModel):
    """Personal models as proximal points, which the global model follows."""

    paper = "Dinh et al., 2020"
    search_space = {"pull": {"loguniform": [1, 15]}, "inner_lr": {"loguniform": [0.005, 0.1]}}
    pull: PositiveFloat = 15.0
    inner_steps: PositiveInt = 5
    inner_lr: PositiveFloat = 0.01
    inner_decay: NonNegativeFloat = 1e-3

    def train(self, client: Client) -> None:
        start = client.weights
        like = {name: start[name] for name in client.layout.parameters()}
        theta = as_vector(like)

        def loss(step: Step) -> Tensor:
            nonlocal theta
            live = step.weights
            w = as_vector({name: live[name] for name in like})
            for remaining in reversed(range(self.inner_steps)):
                held = {name: live[name] for name in client.layout.buffers()} if remaining else {}
                at = theta.detach().requires_grad_()
                value = step.task_loss(step.forward(weights=from_vector(at, like) | held).logits)
                gradient = step.gradient(value, [at])[0] + self.pull * (theta - w.detach())
                theta = theta - self.inner_lr * (gradient + self.inner_decay * theta)
            return value.detach() + self.pull / 2 * (w - theta).square().sum()

        client.fit(loss=loss)
        client.state["model"] = client.weights | from_vector(theta, like)
