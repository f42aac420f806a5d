"""FedEM: Marfoq et al., "Federated Multi-Task Learning under a Mixture of Distributions", NeurIPS 2021.

Each client holds shares π of the global models, which are equal at first. In a round, for each sample,

    q_m ∝ π_m·exp(−loss_m);  π ← the mean of q.

Model m then trains on the mean of q_m·loss_m, and is averaged as in FedAvg. A client predicts with
Σ π_m·softmax_m, after one more update of π under the latest models. So a new client needs no round.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from rayfl.algorithms.several_models import SeveralModels
from rayfl.core.client import Client
from rayfl.core.errors import InputError
from rayfl.core.methods import Personalizer
from rayfl.core.model import Model
from rayfl.core.tensors import Tensors
from rayfl.models.input_adapter import InputAdapter, unwrapped
from rayfl.models.prediction_rules import add_room_for_rule, head_with_rule, using_rule


def responsibilities(shares: Tensor, losses: Tensor) -> Tensor:
    """q, with a row for each sample, as `losses` has."""
    return (shares.log() - losses).softmax(1)


class OtherModels(nn.Module):
    """Holds the rest of a mixture inside its first model. `_mixed` uses them."""

    def __init__(self, models: list[nn.Module], shares: Tensor) -> None:
        super().__init__()
        self.models, self.shares = nn.ModuleList(models), nn.Buffer(shares.clone())

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        return logits


def _mixed(module: nn.Module, arguments: Any, keywords: Any, logits: Tensor) -> Tensor:
    rest: Any = head_with_rule(module).rule
    models = rest.models
    if isinstance(module, InputAdapter):
        models = [InputAdapter(one, module.binding) for one in models]
    each = torch.stack([logits, *(one(*arguments, **keywords).view_as(logits) for one in models)], -1)
    return (each.log_softmax(-2) + rest.shares.log()).logsumexp(-1)


class FedEM(SeveralModels):
    """Several global models, which each client mixes in its own shares."""

    paper = "Marfoq et al., 2021"
    search_space = {"models": {"choice": [2, 3, 4]}}

    def prepare(self, model: Model) -> None:
        model.require_classes(self.title)
        super().prepare(model)
        add_room_for_rule(model)

    def accept(self, personalizer: Personalizer) -> None:
        raise InputError(f"{personalizer.title} works on one model, but {self.title} predicts with a mixture")

    def train(self, client: Client) -> None:
        models = self.received_models(client)
        q, y = self._assign(client, models)
        trained = {}
        for number, weights in enumerate(models):
            client.load(weights)
            client.fit(sample_weights=q[:, number], stream=f"model {number}" if number else "train")
            trained[number] = client.weights
        self.send_models(client, trained)
        self.send_assignment(client, q, y)

    def localize(self, client: Client) -> None:
        models = self.received_models(client)
        self._assign(client, models)
        client.load(models[0])

    def adjusted_losses(self, client: Client, losses: Tensor, y: Tensor) -> Tensor:
        """What decides q."""
        return losses

    def send_assignment(self, client: Client, q: Tensor, y: Tensor) -> None:
        """FedEM's server needs nothing of it."""

    @contextmanager
    def deployed(self, client: Client) -> Iterator[None]:
        module, others = client.model, []
        for weights in self.received_models(client)[1:]:
            others.append(copy.deepcopy(unwrapped(module)).eval())
            others[-1].load_state_dict(weights, strict=False)
        rest = OtherModels(others, self._shares(client))
        with using_rule(module, rest), module.register_forward_hook(_mixed, with_kwargs=True):
            yield

    def _shares(self, client: Client) -> Tensor:
        return client.state.get("shares", torch.full([self.models], 1 / self.models, device=client.device))

    def _assign(self, client: Client, models: list[Tensors]) -> tuple[Tensor, Tensor]:
        """Updates π. It gives q, and the labels."""
        losses = []
        for weights in models:
            client.load(weights)
            output, y = client.outputs()
            losses.append(cross_entropy(output.logits, y, reduction="none"))
        q = responsibilities(self._shares(client), self.adjusted_losses(client, torch.stack(losses, 1), y))
        client.state["shares"] = q.mean(0)
        return q, y
