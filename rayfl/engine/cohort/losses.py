"""Runs each client's custom loss function for one step, with their forward passes stacked."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from rayfl.core.client import Loss, Output
from rayfl.core.tensors import Tensors
from rayfl.engine.cohort.layers import Pass
from rayfl.engine.cohort.lockstep import lockstep
from rayfl.engine.cohort.program import Program
from rayfl.engine.step import Forward, Gradient, Request, RequestingStep
from rayfl.models.network import Network


class CustomLosses:
    def __init__(self, network: Network, program: Callable[[bool], Program], run: Pass) -> None:
        """`program` gives the fit's program for True, and the one for evaluation for False."""
        self._network = network
        self._program = program
        self._stacks = run.weights
        self._sizes = run.sizes
        self._generators = run.generators
        # For each output handed to a loss: the stack that it is cut from, and where.
        self._origins: dict[Tensor, tuple[Tensor, tuple[int, slice]]] = {}

    def compute(self, functions: Sequence[Loss], x: Tensor, y: Tensor, random_states: list[Tensor]) -> Tensor:
        """Each client's loss. A function sees its client's real samples only, never the padding."""

        def call(client: int, ask: Callable[[Request], Any]) -> Tensor:
            size = self._sizes[client]
            weights = partial(self._weights_of, client)
            step = RequestingStep(x[client, :size], y[client, :size], self._network, weights, ask)
            return functions[client](step)

        calls = [partial(call, client) for client in range(len(x))]
        return torch.stack(lockstep(calls, self._serve, random_states))

    @cached_property
    def _slices(self) -> dict[str, tuple[Tensor, ...]]:
        with torch.enable_grad():
            return {name: self._stacks[name].unbind() for name in self._network.layout.select()}

    def _weights_of(self, client: int) -> Tensors:
        return {name: slices[client] for name, slices in self._slices.items()}

    def _serve(self, requests: dict[int, Request]) -> dict[int, Any]:
        forwards = {client: request for client, request in requests.items() if isinstance(request, Forward)}
        if not forwards:
            return self._gradients(
                {c: request for c, request in requests.items() if isinstance(request, Gradient)}
            )
        kinds = {(r.train, r.tracked, frozenset(r.weights), r.x.shape[1:]) for r in forwards.values()}
        if len(forwards) == len(self._sizes) and len(kinds) == 1:
            return dict(enumerate(self._forward(list(forwards.values()), slice(None))))
        return {client: self._forward([r], slice(client, client + 1))[0] for client, r in forwards.items()}

    def _forward(self, requests: list[Forward], clients: slice) -> list[Output]:
        first = requests[0]
        sizes = [len(request.x) for request in requests]
        with torch.set_grad_enabled(first.tracked):
            # Going through the slices keeps `step.gradient(loss, step.weights)` meaningful.
            trained = {
                name: torch.stack(slices[clients])
                for name, slices in self._slices.items()
                if slices[0].requires_grad and name not in first.weights
            }
            standing_in = {
                name: torch.stack([request.weights[name] for request in requests]) for name in first.weights
            }
            own = {name: stack[clients] for name, stack in self._stacks.items()}
            # A pass writes to running statistics, which an earlier pass may have saved for its gradient.
            buffers = {n: own[n].clone() for n in self._network.layout.buffers() if n not in standing_in}
            weights = own | trained | standing_in | buffers
            order = torch.arange(max(sizes), device=first.x.device)
            x = torch.stack([r.x if len(r.x) == len(order) else r.x[order % len(r.x)] for r in requests])
            logits, features = self._program(first.train)(Pass(weights, sizes, self._generators[clients]), x)
            if first.train:
                for name, buffer in buffers.items():
                    own[name].copy_(buffer)
            return list(map(Output, self._cut(logits, sizes), self._cut(features, sizes)))

    def _cut(self, stack: Tensor, sizes: list[int]) -> list[Tensor]:
        parts = [rows[:size] for rows, size in zip(stack, sizes, strict=True)]
        self._origins |= {part: (stack, (place, slice(len(part)))) for place, part in enumerate(parts)}
        return parts

    def _gradients(self, requests: dict[int, Gradient]) -> dict[int, list[Tensor]]:
        """One backward pass serves all, since no client's loss depends on another's tensors."""
        # The logits come from the stack of features, not from the part of it that a client was given.
        wanted = [self._origins.get(t, (t, ...)) for request in requests.values() for t in request.tensors]
        losses = [request.loss for request in requests.values()]
        sources = [source for source, _ in wanted]
        gradients = torch.autograd.grad(losses, sources, retain_graph=True, materialize_grads=True)
        found = (gradient[part] for gradient, (_, part) in zip(gradients, wanted, strict=True))
        return {client: [next(found) for _ in request.tensors] for client, request in requests.items()}
