"""FedPFT's contrastive variant: further private prompts Q let τ serve MoCo too (He et al., CVPR 2020).

With two views of an image, u = g(τ(φ(x¹), Q)) is drawn to k⁺ = g̃(τ(φ̃(x²), Q)), and away from a queue
of the client's earlier keys; φ̃ and g̃ are momentum copies. Both phases minimize L_CE + weight·L_con:

    phase    L_CE trains    L_con trains
    1        P, τ           φ, τ, g          so φ learns without labels, which label skew cannot bias
    2        φ, τ, h        Q, τ

The copies and the queue start afresh in each round. The settings are rayfl's choices.
"""

from functools import partial

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from rayfl.algorithms.fedpft import FedPFT, new_prompts
from rayfl.algorithms.views import DRAWS, random_view
from rayfl.core.client import Client, Step
from rayfl.core.errors import InputError
from rayfl.core.model import Model
from rayfl.core.tensors import Tensors


def contrastive_loss(queries: Tensor, keys: Tensor, queue: Tensor, temperature: float) -> Tensor:
    logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ queue.T], 1) / temperature
    return -logits.log_softmax(1)[:, 0].mean()


class FedPFTMoco(FedPFT):
    """FedPFT, with a contrastive task that improves the body."""

    paper = "Wu et al., 2025"
    private = ("prompts", "contrastive_prompts")
    prompts: PositiveInt = 10
    contrastive_prompts: PositiveInt = 20
    contrastive_weight: NonNegativeFloat = 1.0
    projection: PositiveInt = 128
    temperature: PositiveFloat = 0.2
    key_momentum: float = Field(0.99, ge=0, le=1)
    queue: PositiveInt = 4096  # or the client's sample count, if that is less

    def prepare(self, model: Model) -> None:
        if len(model.shapes[""]) != 3:
            raise InputError(f"{self.name} needs images, of shape (channels, height, width). Use fedpft.")
        module = self.add_transformation(model)
        # The model's forward pass uses neither of these.
        module.contrastive_prompts = prompts = new_prompts(self.contrastive_prompts, model.features)
        module.projection = projection = nn.Linear(model.features, self.projection)
        model.group("contrastive_prompts", prompts)
        model.group("projection", projection)

    def train(self, client: Client) -> None:
        moco = _Moco(self, client)
        rates = self.rates()
        first = partial(moco.loss, body_learns_labels=False)
        second = partial(moco.loss, body_learns_labels=True)
        client.fit(
            *self.aligned(),
            "body",
            "projection",
            loss=first,
            rates=rates,
            epochs=self.align_epochs,
            stream="align",
        )
        client.fit("body", "transformation", "head", "contrastive_prompts", loss=second, rates=rates)


class _Moco:
    """One client's momentum copies and queue."""

    def __init__(self, options: FedPFTMoco, client: Client) -> None:
        layout, start = client.layout, client.weights
        self._options, self._layout = options, layout
        [self._prompts] = layout.select("prompts")
        [self._contrastive] = layout.select("contrastive_prompts")
        # For two views of each sample in each epoch. Drawn here, since a GPU would wait for them in a step.
        draws = 2 * DRAWS * client.samples * (options.align_epochs + client.training.epochs)
        self._uniform = torch.rand(draws, generator=client.generator("views")).to(client.device)
        self._slow = {name: start[name] for name in layout.parameters("body", "projection")}
        self._queue = start[self._prompts].new_zeros(0, options.projection)
        self._length = min(options.queue, client.samples)

    def loss(self, step: Step, body_learns_labels: bool) -> Tensor:
        options, live = self._options, step.weights
        with torch.no_grad():
            self._slow = {
                name: old.lerp(live[name], 1 - options.key_momentum) for name, old in self._slow.items()
            }
            # As stand-ins, the running statistics are left alone by the slow body.
            keys = self._embed(step, self._slow | {name: live[name] for name in self._layout.buffers()})
        detached = {name: live[name].detach() for name in self._layout.parameters("body")}
        logits = step.forward(weights={} if body_learns_labels else detached).logits
        queries = self._embed(step, detached if body_learns_labels else {})
        contrastive = contrastive_loss(queries, keys, self._queue, options.temperature)
        self._queue = torch.cat([self._queue, keys])[-self._length :]
        return step.task_loss(logits) + options.contrastive_weight * contrastive

    def _embed(self, step: Step, stand_ins: Tensors) -> Tensor:
        weights = step.weights | stand_ins
        stand_ins = stand_ins | {self._prompts: weights[self._contrastive]}
        uniform, self._uniform = self._uniform.tensor_split([DRAWS * len(step.x)])
        features = step.forward(random_view(step.x, uniform), weights=stand_ins).features
        weight, bias = (weights[name] for name in self._layout.select("projection"))
        return functional.normalize(functional.linear(features, weight, bias))
