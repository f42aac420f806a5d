"""FedPFT: Wu et al., "Tackling Feature-Classifier Mismatch in Federated Learning via Prompt-Driven
Feature Transformation", NeurIPS 2025.

A shared attention module τ, steered by a client's private prompts P, moves its features to where the
shared head expects them: the prediction is h(τ(φ(x), P)). In each round a participant trains

    1. P and τ for `align_epochs`, with φ and h frozen;
    2. φ, τ and h for `train.epochs`, with P frozen.

An absent client's prompts stay as they are. The form of τ and every default are rayfl's choices.
"""

import math
from typing import ClassVar

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from rayfl.algorithms.fedavg import FedAvg
from rayfl.core.client import Client
from rayfl.core.errors import InputError
from rayfl.core.methods import Setup
from rayfl.core.model import Model


def new_prompts(count: int, features: int) -> nn.Parameter:
    # Equal rows would get equal gradients, and act as one prompt for ever.
    return nn.Parameter(0.02 * torch.randn(count, features))


class Transformation(nn.Module):
    """Self-attention over the sequence [f; P], of which only f's output is computed."""

    def __init__(self, features: int, prompts: int, heads: int, residual: bool) -> None:
        super().__init__()
        self.heads = heads
        self.residual = residual
        self.scale = 1 / math.sqrt(features // heads)
        self.maps = [nn.Linear(features, features) for _ in range(4)]
        self.query, self.key, self.value, self.output = self.maps
        for layer in self.maps:
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
        self.prompts = new_prompts(prompts, features) if prompts else None

    def by_head(self, rows: Tensor) -> Tensor:
        return rows.unflatten(1, (self.heads, -1))

    def scores(self, f: Tensor) -> Tensor:
        """By sample and head, the logits of f's attention: first to itself, and then to each prompt."""
        query = self.by_head(self.query(f)) * self.scale
        to_self = (query * self.by_head(self.key(f))).sum(2, keepdim=True)
        to_prompts = torch.einsum("bhe,nhe->bhn", query, self.by_head(self.key(self.prompts)))
        return torch.cat([to_self, to_prompts], 2)

    def forward(self, f: Tensor) -> Tensor:
        mixed = self.value(f)  # alone, f attends to itself
        if self.prompts is not None:
            shares = self.scores(f).softmax(2)
            from_prompts = torch.einsum(
                "bhn,nhe->bhe", shares[:, :, 1:], self.by_head(self.value(self.prompts))
            )
            mixed = (shares[:, :, :1] * self.by_head(mixed) + from_prompts).flatten(1)
        return f + self.output(mixed) if self.residual else self.output(mixed)


class FedPFT(FedAvg):
    """Private prompts steer a shared attention module between the body and the head."""

    paper = "Wu et al., 2025"
    private: ClassVar[tuple[str, ...]] = ("prompts",)
    search_space = {"module_rate": {"loguniform": [0.03, 1]}, "prompt_rate": {"loguniform": [0.3, 30]}}
    prompts: NonNegativeInt = 10  # 0 shows what τ's capacity gives alone
    align_epochs: NonNegativeInt = 4
    module_rate: NonNegativeFloat = 0.1  # τ's learning rate, as a multiple of train.lr
    prompt_rate: PositiveFloat = 1.0  # likewise, the prompts'
    align_module: bool = True  # whether τ trains in phase 1
    heads: PositiveInt = 1
    residual: bool = True

    def prepare(self, model: Model) -> None:
        self.add_transformation(model)

    def add_transformation(self, model: Model) -> Transformation:
        if model.features % self.heads:
            raise InputError(f"algorithm.heads ({self.heads}) must divide the {model.features} features")
        module = Transformation(model.features, self.prompts, self.heads, self.residual)
        model.before_head(module)
        model.group("transformation", *module.maps)
        prompts = [] if module.prompts is None else [module.prompts]
        model.group("prompts", *prompts)
        return module

    def check(self, setup: Setup) -> None:
        if self.align_epochs and not (self.prompts or self.align_module):
            raise InputError(
                "with no prompts and align_module off, phase 1 trains nothing: set align_epochs to 0"
            )

    def train(self, client: Client) -> None:
        if self.align_epochs:
            client.fit(*self.aligned(), epochs=self.align_epochs, rates=self.rates(), stream="align")
        client.fit("body", "transformation", "head", rates=self.rates())

    def rates(self) -> dict[str, float]:
        return {"transformation": self.module_rate} | dict.fromkeys(self.private, self.prompt_rate)

    def aligned(self) -> tuple[str, ...]:
        """What the task's loss trains in phase 1."""
        return ("prompts", "transformation") if self.align_module else ("prompts",)
