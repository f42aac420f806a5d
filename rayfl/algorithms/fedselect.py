"""FedSelect: Tamirisa et al., "FedSelect: Personalized Federated Learning with Customized Selection of
Parameters for Fine-Tuning", CVPR 2024.

Each client has a mask of private entries, at first empty. An epoch is a pass that trains those, and then one
that trains the others. The server takes each entry's mean over the clients that share it.

In every `grow_every`-th round that a client takes part in, each of its weight tensors whose private share is
at most `limit` gives up the `growth` share of its shared entries that have moved most since the last time.
The authors count all rounds, since all their clients take part. As in their code, a client is scored with
its model after local training. Each pass has a fresh optimizer.
"""

from typing import Literal

import torch
from pydantic import Field, PositiveInt, PrivateAttr
from torch import Tensor

from rayfl.algorithms.own_model import KeepsOwnModel
from rayfl.core.client import Client
from rayfl.core.errors import InputError
from rayfl.core.model import Model


class FedSelect(KeepsOwnModel):
    """Each client makes the entries that it changes most private, a few at a time."""

    paper = "Tamirisa et al., 2024"
    has_shared_model = False
    search_space = {"growth": {"loguniform": [0.02, 0.5]}, "limit": {"uniform": [0.05, 0.8]}}
    weighting: Literal["samples", "uniform"] = "uniform"
    growth: float = Field(0.25, ge=0, le=1)
    limit: float = Field(0.8, ge=0, le=1)
    grow_every: PositiveInt = 3
    _selectable: list[str] = PrivateAttr()

    def prepare(self, model: Model) -> None:
        weights = model.weights
        self._selectable = [n for n in model.layout.parameters() if "weight" in n or weights[n].dim() > 1]
        if not self._selectable:
            raise InputError(f"{self.title} selects among weights, but the model trains only biases")

    def train(self, client: Client) -> None:
        state = client.state
        start = client.weights
        selectable = self._selectable
        anchor = state.setdefault("anchor", {name: start[name] for name in selectable})
        private = state.get("private", {})
        client.load({name: state["model"][name].where(mask, start[name]) for name, mask in private.items()})

        shared = {name: ~mask for name, mask in private.items()}
        for _ in range(client.training.epochs):
            if private:
                client.fit(*private, mask=private, epochs=1, train_mode=True, stream="private")
            client.fit(mask=shared or None, epochs=1)

        end = state["model"] = client.weights
        weight = self.weight(client)
        client.send_mean("weights", end, {n: weight * shared.get(n, t.new_ones(())) for n, t in end.items()})
        state["visits"] = state.get("visits", 0) + 1
        if state["visits"] % self.grow_every == 0:
            state["private"] = {n: self.grown(private.get(n), (end[n] - anchor[n]).abs()) for n in selectable}
            state["anchor"] = {name: end[name] for name in selectable}

    def grown(self, mask: Tensor | None, moved: Tensor) -> Tensor:
        mask = torch.zeros_like(moved, dtype=torch.bool) if mask is None else mask.clone()
        if (taken := int(mask.sum())) <= self.limit * mask.numel():
            order = moved.masked_fill(mask, -1).flatten().argsort(descending=True, stable=True)
            mask.view(-1)[order[: int(self.growth * (mask.numel() - taken))]] = True
        return mask
