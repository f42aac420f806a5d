"""Server optimizers: they take Δ, the mean update, as a negative gradient.

Reddi et al., "Adaptive Federated Optimization", ICLR 2021. The moments start at zero and have no
bias correction. Only parameters are optimized: a running variance, stepped by Adam, could turn
negative, so buffers take the plain mean.
"""

from abc import abstractmethod

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from rayfl.core.options import Component, Registry
from rayfl.core.server import Server


class ServerOptimizer(Component):
    lr: PositiveFloat = 1.0

    def step(self, server: Server) -> None:
        mean = server.received["weights"]
        stepped = {
            name: weight + self.lr * self.direction(server, name, mean[name] - weight)
            for name, weight in server.parameters.items()
        }
        server.weights = mean | stepped

    @abstractmethod
    def direction(self, server: Server, name: str, delta: Tensor) -> Tensor: ...


def _moment(server: Server, key: str, name: str, like: Tensor) -> Tensor:
    return server.state.setdefault(key, {}).setdefault(name, torch.zeros_like(like))


class Sgd(ServerOptimizer):
    """m ← momentum·m + Δ; w ← w + lr·m."""

    momentum: float = Field(0.0, ge=0, lt=1)

    def direction(self, server: Server, name: str, delta: Tensor) -> Tensor:
        if not self.momentum:
            return delta
        return _moment(server, "first_moment", name, delta).mul_(self.momentum).add_(delta)


class HeavyBall(Sgd):
    """`sgd` with momentum by default."""

    momentum: float = Field(0.9, ge=0, lt=1)


class Adaptive(ServerOptimizer):
    """m ← β₁m + (1 − β₁)Δ; w ← w + lr·m / (√v + τ), with v already updated."""

    lr: PositiveFloat = 0.1
    beta1: float = Field(0.9, ge=0, lt=1)
    tau: PositiveFloat = 1e-3

    def direction(self, server: Server, name: str, delta: Tensor) -> Tensor:
        first = _moment(server, "first_moment", name, delta).lerp_(delta, 1 - self.beta1)
        second = _moment(server, "second_moment", name, delta)
        second += self.growth(second, delta.square())
        return first / (second.sqrt() + self.tau)

    @abstractmethod
    def growth(self, second: Tensor, square: Tensor) -> Tensor: ...


class Adagrad(Adaptive):
    """v ← v + Δ²."""

    def growth(self, second: Tensor, square: Tensor) -> Tensor:
        return square


class Adam(Adaptive):
    """v ← β₂v + (1 − β₂)Δ²."""

    beta2: float = Field(0.999, ge=0, lt=1)

    def growth(self, second: Tensor, square: Tensor) -> Tensor:
        return (1 - self.beta2) * (square - second)


class Yogi(Adaptive):
    """v ← v − (1 − β₂)Δ²·sign(v − Δ²)."""

    beta2: float = Field(0.999, ge=0, lt=1)

    def growth(self, second: Tensor, square: Tensor) -> Tensor:
        return (1 - self.beta2) * square * (square - second).sign()


SERVER_OPTIMIZERS = Registry(
    "server optimizer",
    ServerOptimizer,
    {"sgd": Sgd, "heavy_ball": HeavyBall, "adagrad": Adagrad, "adam": Adam, "yogi": Yogi},
)
