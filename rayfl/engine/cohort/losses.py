"""Runs each client's custom loss function for one step, with their forward passes stacked."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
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

Drawing = Callable[[int], AbstractContextManager[object]]  # gives a client its own random state for a block


class StackedPasses:
    """The passes that the losses of one step ask for."""

    def __init__(self, network: Network, program: Callable[[bool], Program], run: Pass) -> None:
        """`program` gives the fit's program for True, and the one for evaluation for False."""
        self._network = network
        self._program = program
        self._run = run
        # For each output handed to a loss: the stack that it is cut from, and where.
        self._origins: dict[Tensor, tuple[Tensor, Any]] = {}
        # Some clients' logits for their batches, for the training accuracy. Later entries replace earlier.
        self.batch_logits: list[tuple[slice, Tensor]] = []

    def run_model(
        self,
        requests: Sequence[Forward],
        clients: slice,
        trained: Tensors,
        standing_in: Tensors,
        x: Tensor,
        sizes: list[int],
    ) -> Output:
        run, like = self._run, requests[0]
        own = {name: stack[clients] for name, stack in run.weights.items()}
        # A pass writes to running statistics, which an earlier pass may have saved for its gradient.
        buffers = {n: (own | standing_in)[n].clone() for n in self._network.layout.buffers()}
        uploaded = (
            None if run.uploaded_sizes is None or sizes != run.sizes[clients] else run.uploaded_sizes[clients]
        )
        weights = own | trained | standing_in | buffers
        output = self._program(like.train)(Pass(weights, sizes, run.generators[clients], {}, uploaded), x)
        for name in buffers.keys() - standing_in.keys() if like.train else ():
            own[name].copy_(buffers[name])
        if all(request.predicts for request in requests):
            self.batch_logits.append((clients, output.logits))
        return output

    def cut(self, stack: Tensor, places: Sequence[Any]) -> list[Tensor]:
        """Each place is some clients, and some of their rows."""
        whole = stack.unbind() if isinstance(places[0][0], int) else stack
        parts = [whole[who][rows] if isinstance(who, int) else stack[who, rows] for who, rows in places]
        self._origins |= {part: (stack, place) for part, place in zip(parts, places, strict=True)}
        return parts

    def gradients(self, waiting: dict[int, Request]) -> dict[int, list[Tensor]]:
        """One backward pass serves all, since no client's loss depends on another's tensors."""
        requests = {asker: request for asker, request in waiting.items() if isinstance(request, Gradient)}
        # The logits come from the stack of features, not from the part of it that a client was given.
        wanted = [self._origins.get(t, (t, ...)) for request in requests.values() for t in request.tensors]
        losses = [request.loss for request in requests.values()]
        sources = [source for source, _ in wanted]
        gradients = torch.autograd.grad(losses, sources, retain_graph=True, materialize_grads=True)
        found = (gradient[part] for gradient, (_, part) in zip(gradients, wanted, strict=True))
        return {asker: [next(found) for _ in request.tensors] for asker, request in requests.items()}


def forward_kind(request: Forward, leading_axes: int) -> Hashable:
    """Requests of one kind can share a pass."""
    return request.train, request.tracked, frozenset(request.weights), request.x.shape[leading_axes:]


class CustomLosses(StackedPasses):
    def compute(self, functions: Sequence[Loss], x: Tensor, y: Tensor, drawing: Drawing) -> Tensor:
        """Each client's loss. A function sees its client's real samples only, never the padding."""

        def call(client: int, ask: Callable[[Request], Any]) -> Tensor:
            size = self._run.sizes[client]
            weights = partial(self._weights_of, client)
            step = RequestingStep(x[client, :size], y[client, :size], self._network, weights, ask)
            return functions[client](step)

        calls = [partial(call, client) for client in range(len(x))]
        return torch.stack(lockstep(calls, self._serve, drawing))

    @cached_property
    def _slices(self) -> dict[str, tuple[Tensor, ...]]:
        with torch.enable_grad():
            return {name: self._run.weights[name].unbind() for name in self._network.layout.select()}

    def _weights_of(self, client: int) -> Tensors:
        return {name: slices[client] for name, slices in self._slices.items()}

    def _serve(self, requests: dict[int, Request]) -> dict[int, Any]:
        forwards = {client: request for client, request in requests.items() if isinstance(request, Forward)}
        if not forwards:
            return self.gradients(requests)
        if (
            len(forwards) == len(self._run.sizes)
            and len({forward_kind(r, 1) for r in forwards.values()}) == 1
        ):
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
            order = torch.arange(max(sizes), device=first.x.device)
            x = torch.stack([r.x if len(r.x) == len(order) else r.x[order % len(r.x)] for r in requests])
            output = self.run_model(requests, clients, trained, standing_in, x, sizes)
            places = [(client, slice(size)) for client, size in enumerate(sizes)]
            return list(map(Output, *(self.cut(stack, places) for stack in output)))
