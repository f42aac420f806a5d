"""The plain loop's algorithms, as one would write them by hand. Whatever lasts is in shared memory."""

import copy
from typing import Any

import torch
from plain_parts import fit
from torch import Tensor, nn
from torch.nn import functional


class FedAvg:
    def __init__(self, model: nn.Module, settings: dict[str, Any], clients: int, processes: int) -> None:
        self.model, self.training, self.clients = model, settings["train"], clients
        self.live = [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
        self.server = torch.cat([tensor.flatten() for tensor in self.live]).share_memory_()
        self.start = self.pieces(self.server)
        self.sums = self.shared(processes)
        self.totals = [self.pieces(row) for row in self.sums]

    def shared(self, rows: int) -> Tensor:
        return self.server.new_zeros(rows, len(self.server)).share_memory_()

    def pieces(self, vector: Tensor) -> list[Tensor]:
        parts = vector.split([tensor.numel() for tensor in self.live])
        return [part.view_as(tensor) for part, tensor in zip(parts, self.live, strict=True)]

    def load(self) -> None:
        torch._foreach_copy_(self.live, self.start)

    def train(self, rank: int, client: int, x: Tensor, y: Tensor, rows: Tensor) -> None:
        self.load()
        self.fit(client, x, y, rows)
        torch._foreach_add_(self.totals[rank], self.live, alpha=len(rows))

    def fit(self, client: int, *data: Tensor) -> None:
        fit(self.model, *data, self.training)

    def update(self, chosen: list[int], samples: int) -> None:
        self.server.copy_(self.sums.sum(0) / samples)
        self.sums.zero_()


class FedProx(FedAvg):
    MU = 0.01

    def fit(self, client: int, *data: Tensor) -> None:
        def correct(gradients: list[Tensor]) -> None:
            torch._foreach_add_(gradients, self.live, alpha=self.MU)
            torch._foreach_add_(gradients, self.start, alpha=-self.MU)

        fit(self.model, *data, self.training, correct=correct)


class Scaffold(FedAvg):
    """For clients of equal size."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.control, self.controls = self.shared(1)[0], self.shared(self.clients)
        self.changes = self.shared(len(self.sums))

    def train(self, rank: int, client: int, x: Tensor, y: Tensor, rows: Tensor) -> None:
        super().train(rank, client, x, y, rows)
        steps = self.training["epochs"] * len(rows.split(self.training["batch_size"]))
        end = torch.cat([tensor.flatten() for tensor in self.live])
        change = end.sub_(self.server).div_(-steps * self.training["lr"]).sub_(self.control)
        self.controls[client] += change
        self.changes[rank] += change

    def fit(self, client: int, *data: Tensor) -> None:
        drift = self.pieces(self.control - self.controls[client])
        fit(self.model, *data, self.training, correct=lambda gradients: torch._foreach_add_(gradients, drift))

    def update(self, chosen: list[int], samples: int) -> None:
        super().update(chosen, samples)
        self.control += self.changes.sum(0) / self.clients
        self.changes.zero_()


class Moon(FedAvg):
    """For a Sequential whose last layer is its head."""

    MU, TEMPERATURE = 5.0, 0.5

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.previous, self.has_previous = (
            self.shared(self.clients),
            torch.zeros(self.clients).share_memory_(),
        )
        self.body, self.others = self.model[:-1], [copy.deepcopy(self.model[:-1]).eval() for _ in range(2)]

    def fit(self, client: int, *data: Tensor) -> None:
        previous = self.pieces(self.previous[client])
        for other, weights in zip(self.others, (self.start, previous), strict=True):
            own = list(other.state_dict().values())
            torch._foreach_copy_(own, weights[: len(own)])
        fit(self.model, *data, self.training, loss=self.loss if self.has_previous[client] else None)
        torch._foreach_copy_(previous, self.live)
        self.has_previous[client] = 1

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        with torch.no_grad():
            references = [other(x) for other in self.others]
        features = self.body(x)
        near, far = (functional.cosine_similarity(features, other) for other in references)
        contrast = functional.softplus((far - near) / self.TEMPERATURE).mean()
        return functional.cross_entropy(self.model[-1](features), y) + self.MU * contrast


class FedPeWS(FedAvg):
    """Its warmup, for a Sequential without norms, and plain SGD: a masked weight's gradient is then 0."""

    DIVERSITY, MASK_LR = 5.0, 0.1

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.names = list(self.model.state_dict())
        self.sizes = [len(bias) for bias in self.live[1:-1:2]]
        self.scores = torch.zeros(self.clients, sum(self.sizes)).share_memory_()
        self.reported = torch.full_like(self.scores, 0.5).share_memory_()
        self.weights = self.shared(len(self.sums))

    def masks(self, scores: Tensor) -> list[Tensor]:
        """Of a fresh draw, for each weight and bias."""
        theta = scores.sigmoid()
        parts = ((torch.rand_like(theta) < theta) + (theta - theta.detach())).split(self.sizes)
        masks = []
        for weight, rows, columns in zip(self.live[::2], (*parts, None), (None, *parts), strict=True):
            ones = [1] * (weight.dim() - 2)
            mask = torch.ones(()) if rows is None else rows.view(-1, 1, *ones)
            if columns is not None:
                mask = mask * columns.repeat_interleave(weight.shape[1] // len(columns)).view(-1, *ones)
            masks += [mask, torch.ones(()) if rows is None else rows]
        return masks

    def masked_loss(self, weights: list[Tensor], scores: Tensor, x: Tensor, y: Tensor) -> Tensor:
        masked = dict(zip(self.names, map(torch.mul, weights, self.masks(scores)), strict=True))
        return functional.cross_entropy(torch.func.functional_call(self.model, masked, x), y)

    def train(self, rank: int, client: int, x: Tensor, y: Tensor, rows: Tensor) -> None:
        scores = self.scores[client]
        others = (self.reported.sum(0) - self.reported[client]) / (self.clients - 1)

        def loss(x: Tensor, y: Tensor) -> Tensor:
            own = scores.detach().requires_grad_()
            value = (
                self.masked_loss(self.live, own, x, y)
                - self.DIVERSITY * (own.sigmoid() - others).square().sum()
            )
            scores.sub_(torch.autograd.grad(value, own)[0], alpha=self.MASK_LR)
            return self.masked_loss(list(self.model.parameters()), scores, x, y)

        self.load()
        fit(self.model, x, y, rows, self.training, loss=loss)
        totals = self.totals[rank], self.pieces(self.weights[rank])
        for total, weight, tensor, mask in zip(*totals, self.live, self.masks(scores), strict=True):
            total.addcmul_(tensor, mask, value=len(rows))
            weight.add_(mask, alpha=len(rows))

    def update(self, chosen: list[int], samples: int) -> None:
        weights = self.weights.sum(0)
        self.server.copy_(torch.where(weights > 0, self.sums.sum(0) / weights, self.server))
        self.reported[chosen] = self.scores[chosen].sigmoid()
        self.sums.zero_()
        self.weights.zero_()


METHODS = {"fedavg": FedAvg, "fedprox": FedProx, "scaffold": Scaffold, "moon": Moon, "fedpews": FedPeWS}
