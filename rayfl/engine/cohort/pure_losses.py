"""Takes a `PureLoss` for many clients at once, with `torch.vmap`.

The function must never see padding. So it runs once for each span of neighbours whose batches have one size.
The spans go in lockstep, and the model runs once for all of them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from rayfl.core.client import Output, Step
from rayfl.core.tensors import Tensors
from rayfl.engine.cohort.layers import Pass
from rayfl.engine.cohort.lockstep import lockstep
from rayfl.engine.cohort.losses import StackedPasses, forward_kind
from rayfl.engine.cohort.own_tensors import OwnTensors
from rayfl.engine.cohort.program import Program
from rayfl.engine.step import Forward, Gradient, Request, RequestingStep
from rayfl.models.network import Network

Ask = Callable[[Request], Any]


class PureLosses(StackedPasses):
    """For one step. A request here holds the stacks of a span's clients."""

    def __init__(self, network: Network, program: Callable[[bool], Program], run: Pass) -> None:
        super().__init__(network, program, run)
        self._spans: list[slice] = []
        for _, alike in groupby(run.sizes):
            first = self._spans[-1].stop if self._spans else 0
            self._spans.append(slice(first, first + len(list(alike))))
        counts = [span.stop - span.start for span in self._spans]
        self._parts: dict[str, Sequence[Tensor]] = {
            name: run.weights[name].split(counts) if len(counts) > 1 else (run.weights[name],)
            for name in network.layout.select()
        }

    def compute(self, own: OwnTensors, x: Tensor, y: Tensor) -> Tensor:
        """Each client's loss. `own` takes up what the function has assigned."""

        def for_one_client(ask: Ask, x: Tensor, y: Tensor, weights: Tensors, tensors: Tensors) -> Any:
            return own.call(_MappedStep(x, y, self._network, weights.copy, ask), tensors)

        def for_span(place: int, ask: Ask) -> tuple[Tensor, Tensors]:
            span = self._spans[place]
            batch = span, slice(self._run.sizes[span.start])
            weights = {name: parts[place] for name, parts in self._parts.items()}
            mapped = torch.vmap(partial(for_one_client, ask))
            return mapped(x[batch], y[batch], weights, own.of(span))

        results = lockstep([partial(for_span, place) for place in range(len(self._spans))], self._serve)
        own.end_step([assigned for _, assigned in results])
        return _joined([losses for losses, _ in results])

    def _serve(self, requests: dict[int, Request]) -> dict[int, Any]:
        forwards = {place: request for place, request in requests.items() if isinstance(request, Forward)}
        if not forwards:
            return self.gradients(requests)
        if len(forwards) == len(self._spans) and len({forward_kind(r, 2) for r in forwards.values()}) == 1:
            return dict(enumerate(self._forward(list(forwards.values()), slice(0, len(forwards)))))
        return {place: self._forward([r], slice(place, place + 1))[0] for place, r in forwards.items()}

    def _forward(self, requests: list[Forward], places: slice) -> list[Output]:
        first, spans = requests[0], self._spans[places]
        start, width = spans[0].start, max(request.x.shape[1] for request in requests)
        with torch.set_grad_enabled(first.tracked):
            # Going through the parts keeps `step.gradient(loss, step.weights)` meaningful.
            trained = {
                name: _joined(parts[places])
                for name, parts in self._parts.items()
                if parts[0].requires_grad and name not in first.weights
            }
            standing_in = {name: _joined([one.weights[name] for one in requests]) for name in first.weights}
            x = _joined([_padded(request.x, width) for request in requests])
            sizes = [request.x.shape[1] for request in requests for _ in range(len(request.x))]
            output = self.run_model(requests, slice(start, spans[-1].stop), trained, standing_in, x, sizes)
            places_in_output = [
                (slice(span.start - start, span.stop - start), slice(request.x.shape[1]))
                for span, request in zip(spans, requests, strict=True)
            ]
            return list(map(Output, *(self.cut(stack, places_in_output) for stack in output)))


def _joined(stacks: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(stacks)) if len(stacks) > 1 else stacks[0]


def _padded(x: Tensor, width: int) -> Tensor:
    if x.shape[1] == width:
        return x
    return torch.cat([x] * -(-width // x.shape[1]), 1)[:, :width]


class _MappedStep(RequestingStep):
    """What one client's function sees. Each of its calls steps out of `vmap`, to work on the stacks."""

    def forward(
        self, x: Tensor | None = None, *, weights: Tensors | None = None, train: bool = True
    ) -> Output:
        given, is_batch = weights or {}, x is None or x is self.x

        def work(x: Tensor, *stacks: Tensor) -> Sequence[Tensor]:
            return self._forward(x, dict(zip(given, stacks, strict=True)), train, is_batch)

        return Output(*self._on_stacks(work, self.x if x is None else x, *given.values()))

    def task_loss(self, logits: Tensor, y: Tensor | None = None, factors: Tensor | None = None) -> Tensor:
        def work(logits: Tensor, y: Tensor, *given: Tensor) -> Sequence[Tensor]:
            losses = self._network.losses(logits.flatten(0, 1), y.flatten(0, 1)).view(len(y), -1)
            return [(losses * given[0] if given else losses).mean(1)]

        return self._on_stacks(
            work, logits, self.y if y is None else y, *([] if factors is None else [factors])
        )[0]

    def variable(self, tensor: Tensor) -> Tensor:
        return self._on_stacks(lambda stack: [Step.variable(self, stack)], tensor)[0]

    def gradient(self, loss: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
        def work(axes: Sequence[int], losses: Tensor, *sources: Tensor) -> Sequence[Tensor]:
            gradients = self._ask(Gradient(losses.sum(), sources))  # the very tensors of the graph
            return [gradient.movedim(axis, 0) for gradient, axis in zip(gradients, axes[1:], strict=True)]

        return list(_OutsideVmap.apply(work, loss, *tensors))

    def _on_stacks(self, work: Callable[..., Sequence[Tensor]], *tensors: Tensor) -> Sequence[Tensor]:
        def with_clients_first(axes: Sequence[int | None], y: Tensor, *found: Tensor) -> Sequence[Tensor]:
            stacks = [
                one.expand(len(y), *one.shape) if axis is None else one.movedim(axis, 0)
                for one, axis in zip(found, axes[1:], strict=True)
            ]
            return work(*stacks)

        return _OutsideVmap.apply(with_clients_first, self.y, *tensors)


class _OutsideVmap(torch.autograd.Function):
    """Gives `work` each tensor's axis of clients, and the tensors with that axis. One must have it.

    No `vmap` is under way meanwhile, so `work` may switch to another greenlet.
    """

    @staticmethod
    def forward(*_: Any) -> Any:
        raise RuntimeError("step.gradient needs a loss that depends on the step")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> Any:
        work, *tensors = arguments
        results = tuple(work(in_dims[1:], *tensors))
        return results, (0,) * len(results)
