"""Compiled passes on tensors: plain ones for scoring, and ones that autograd can go back through."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rayfl.core.tensors import Tensors
from rayfl.data.dataset import Array
from rayfl.engine.batching import Batch
from rayfl.engine.compiled.graph import Stage
from rayfl.engine.compiled.passes import Node, Passes
from rayfl.engine.compiled.plain_fit import WORK_IN_A_CALL
from rayfl.engine.compiled.plans import KeptGradients, Plan, as_weights
from rayfl.engine.compiled.recording import run_plan
from rayfl.engine.compiled.slots import SCRATCH, Bound
from rayfl.engine.compiled.sources import Form, SampleSource

_KEPT_PLANS = 32
# Samples at a time, where their results do not depend on each other. With images, more would leave the cache.
_IMAGE_BATCH, _VECTOR_BATCH = 16, 48


@dataclass(frozen=True)
class Draws:
    """Decides the masks of a pass's dropout."""

    seed: int = 0
    number: int = 0


class CompiledForward:
    def __init__(self, tensors: Tensors) -> None:
        self._sizes = {name: tensor.numel() for name, tensor in tensors.items()}
        self._scratch: Tensor | Array = np.zeros(0, np.float32)  # of the passes that keep nothing in it
        self._untracked = lru_cache(_KEPT_PLANS)(
            lambda *key: Plan(self._sizes, partial(_emit_untracked, *key))
        )
        self._tracked = lru_cache(_KEPT_PLANS)(lambda *key: Plan(self._sizes, partial(_emit_tracked, *key)))

    def on_rows(
        self, stage: Stage, wanted: tuple[Node, ...], weights: Tensors, source: SampleSource, rows: Array
    ) -> list[Tensor]:
        """The values of the `wanted` nodes, for a stage that `is_fixed`."""
        plan, bound = self._untracked(stage, wanted, source.form), as_weights(weights)
        size = _IMAGE_BATCH if any(node.is_image for node in stage.nodes) else _VECTOR_BATCH
        results = [_empty(len(rows), node) for node in wanted]
        at_once = size * max(int(min(source.most_rows, WORK_IN_A_CALL / (stage.work + 1)) / size), 1)
        for first in range(0, len(rows), at_once):
            some = rows[first : first + at_once]
            bound |= source.bind([Batch(some, None)])
            bound |= {("out", place): result[first:] for place, result in enumerate(results)}
            self._run(plan, tuple(np.diff([*range(0, len(some), size), len(some)]).tolist()), bound)
        return results

    def on_batch(
        self, stage: Stage, wanted: tuple[Node, ...], weights: Tensors, x: Tensor, draws: Draws
    ) -> list[Tensor]:
        """Without gradients. It writes to the running statistics among `weights`."""
        results, bound = [_empty(x.shape[0], node) for node in wanted], _bound(stage, weights, x, draws)
        bound |= {("out", place): result for place, result in enumerate(results)}
        self._run(self._untracked(stage, wanted, Form()), (x.shape[0],), bound, draws.number)
        return results

    def _run(self, plan: Plan, batches: tuple[int, ...], bound: Bound, first_step: int = 0) -> None:
        bound[SCRATCH] = self._scratch
        run_plan(plan, batches, bound, first_step)
        self._scratch = bound[SCRATCH]

    def tracked(
        self,
        stage: Stage,
        weights: Tensors,
        x: Tensor,
        draws: Draws,
        in_pytorch: Callable[[Stage, Tensor, Tensors], Tensor],
    ) -> Tensor:
        """As `on_batch`, for the stage's last node. `in_pytorch` is for a second derivative."""
        if len(stage.nodes) == 1:
            return x
        parameters = [weights[name] for name in stage.parameters]
        names = frozenset(name for name in stage.parameters if weights[name].requires_grad)
        plan = self._tracked(stage, names, x.requires_grad)
        call = _Call(plan, stage, _bound(stage, weights, x, draws), draws.number, in_pytorch)
        return _StageFunction.apply(call, x, *parameters)


@dataclass(frozen=True)
class _Call:
    plan: Plan
    stage: Stage
    bound: Bound  # with the scratch memory, in which the forward pass leaves what the backward pass needs
    number: int
    in_pytorch: Callable[[Stage, Tensor, Tensors], Tensor]


class _StageFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.call, ctx.inputs = call, (x, *parameters)
        # So that PyTorch notices if a weight changes before the backward pass reads it.
        named = zip(call.stage.parameters, parameters, strict=True)
        ctx.save_for_backward(*(tensor for name, tensor in named if not name.endswith("bias")))
        result = _empty(x.shape[0], call.stage.last)
        bound = call.bound | {"out": result}
        run_plan(call.plan, (x.shape[0],), bound, call.number)
        call.bound[SCRATCH] = bound[SCRATCH]
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        call, inputs, needed, _ = ctx.call, ctx.inputs, ctx.needs_input_grad[1:], ctx.saved_tensors
        if torch.is_grad_enabled():  # the caller asks for create_graph
            return None, *_differentiable_gradients(call, inputs, needed, gradient)
        keys = ["input gradient", *(("gradient", name) for name in call.stage.parameters)]
        found = {
            key: torch.empty_like(tensor, memory_format=torch.contiguous_format)
            for key, tensor, is_needed in zip(keys, inputs, needed, strict=True)
            if is_needed
        }
        run_plan(
            call.plan,
            (gradient.shape[0],),
            call.bound | found | {"gradient": gradient.contiguous()},
            call.number,
            part=1,
        )
        return None, *map(found.get, keys)


def _differentiable_gradients(
    call: _Call, inputs: Sequence[Tensor], needed: Sequence[bool], gradient: Tensor
) -> list[Tensor | None]:
    # Aliases, or a path from one input to another would be counted here, and again by autograd.
    inputs = [tensor.view_as(tensor) for tensor in inputs]
    result = call.in_pytorch(call.stage, inputs[0], dict(zip(call.stage.parameters, inputs[1:], strict=True)))
    wanted = [tensor for tensor, is_needed in zip(inputs, needed, strict=True) if is_needed]
    found = iter(torch.autograd.grad(result, wanted, gradient, create_graph=True))
    return [next(found) if is_needed else None for is_needed in needed]


def _empty(rows: int, node: Node) -> Tensor:
    return torch.empty(rows, *node.shape, dtype=torch.float32)


def _bound(stage: Stage, weights: Tensors, x: Tensor, draws: Draws) -> Bound:
    assert x.shape[1:] == stage.first.shape
    bound: Bound = {
        ("weight", name): weights[name].contiguous() for name in stage.parameters + stage.statistics
    }
    bound["x"], bound["rows"] = x.contiguous(), _rows_in_order(x.shape[0])
    if stage.dropouts:
        bound["seed"] = np.array([draws.seed], np.int64)
    return bound


@lru_cache(256)
def _rows_in_order(count: int) -> Array:
    return np.arange(count, dtype=np.int64)


def _emit_untracked(stage: Stage, wanted: tuple[Node, ...], form: Form, passes: Passes) -> None:
    values = passes.forward(stage.nodes, passes.read("x", stage.first.shape, *form))
    for place, node in enumerate(wanted):
        passes.write(("out", place), values[node])


def _emit_tracked(stage: Stage, names: frozenset[str], needs_input_gradient: bool, passes: Passes) -> None:
    first, last = stage.first, stage.last
    passes.gradients = KeptGradients(passes, names)
    x = replace(passes.read("x", first.shape), needs_gradient=needs_input_gradient)
    passes.write("out", passes.forward(stage.nodes, x)[last])
    passes.assembler.begin_part()
    found = passes.backward(last, passes.read("gradient", last.shape))
    if needs_input_gradient:
        passes.write("input gradient", found[first])
