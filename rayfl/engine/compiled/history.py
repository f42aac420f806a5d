"""A first Linear layer that writes its weight only once, after a short fit's last step.

The layer's input is the data X. Sample j adds the gradient dⱼ·xⱼᵀ, where dⱼ is that of its output. SGD, with
any momentum and any pull towards the start W₀, only ever adds multiples cⱼ of these. So, exactly,

    W = W₀ + Σⱼ cⱼ·dⱼ·xⱼᵀ        and        W·x = W₀·x + Σⱼ cⱼ·(xⱼ·x)·dⱼ.

A constant offset D in the gradient adds a multiple a·D as well, so each step has W₀ + a·D in place of W₀.

X·W₀ᵀ and X·Xᵀ are computed before the first step, and W after the last. Those are large products, where each
of many small steps would have had to read and write all of W.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from rayfl.core.penalties import GradientTerm
from rayfl.engine.compiled.graph import Stage
from rayfl.engine.compiled.kernels.history import MOST_ROWS, recall, scale_rows
from rayfl.engine.compiled.kernels.language import LANES
from rayfl.engine.compiled.layers import Reshape
from rayfl.engine.compiled.linear import Linear, Offsets, emit_dot_products, emit_outer_products
from rayfl.engine.compiled.passes import Node, Passes, RowBlock, Values
from rayfl.engine.compiled.program import STEP, constants, slot
from rayfl.engine.compiled.scratch import whole_vectors
from rayfl.engine.compiled.slots import Bound
from rayfl.engine.compiled.sources import Form
from rayfl.engine.contract import Fit

_FEWEST_STEPS = 3
_SMALLEST_WEIGHT = 2**15  # a smaller one stays in cache anyway
_OVERLAP_ROWS = 12  # of X·Xᵀ at a time. Only the part below the diagonal is needed
_COEFFICIENTS = slot("coefficients")


@dataclass(frozen=True, eq=False)
class History:
    layer: Linear
    inputs: int
    rest: tuple[Node, ...]  # the stage from the layer's output on

    @classmethod
    def of(cls, stage: Stage) -> "History | None":
        """If the stage begins with a large Linear layer, and nothing else reads its input."""
        for place, node in enumerate(stage.nodes[1:], 1):
            if isinstance(node.layer, Reshape):
                continue
            rest, inputs = tuple(stage.nodes[place:]), math.prod(stage.first.shape)
            is_alone = all(source in rest for later in rest[1:] for source in later.inputs)
            if (
                isinstance(node.layer, Linear)
                and is_alone
                and inputs * node.layer.outputs >= _SMALLEST_WEIGHT
            ):
                return cls(node.layer, inputs, rest)
            break
        return None

    def suits(self, fit: Fit, sizes: tuple[int, ...]) -> bool:
        """For batches of these sizes, in place of the fit's own."""
        training, term, name = fit.training, fit.correction, self.layer.weight
        if training.optimizer != "sgd" or training.weight_decay or training.max_grad_norm:
            return False
        if name not in fit.trained or name in (fit.mask or ()):
            return False
        if isinstance(term, GradientTerm) and term.scale:
            pulls_to_start = term.anchor is not None and _is_same(term.anchor[name], fit.weights[name])
            if not pulls_to_start:
                return False
        return len(sizes) >= _FEWEST_STEPS and sum(sizes) <= min(MOST_ROWS, self.layer.outputs, self.inputs)

    @property
    def sizes(self) -> dict[str, int]:
        """Of the slots that last from the first step to the last."""
        outputs = self.layer.outputs
        widths = {"data": whole_vectors(self.inputs) | LANES, "starts": outputs, "overlaps": MOST_ROWS}
        return {role: MOST_ROWS * width for role, width in (widths | {"output gradients": outputs}).items()}

    def emit_before(self, form: Form, has_offset: bool, sizes: tuple[int, ...], passes: Passes) -> None:
        """Here and in `emit_after`, the batch is all the fit's samples."""
        x = self._kept("data", passes.batch, self.inputs)
        passes.read("x", x.shape, *form, into=x)
        starts = self._kept("starts", x.rows, self.layer.outputs)
        offsets = self._offsets(sizes, passes) if has_offset else None
        emit_dot_products(passes, starts, x, passes.tensor(self.layer.weight), self.inputs, offsets=offsets)
        for first in range(0, x.rows, _OVERLAP_ROWS):
            stop = min(first + _OVERLAP_ROWS, x.rows)
            overlaps = self._kept("overlaps", stop - first, stop, first)
            emit_dot_products(
                passes, overlaps, self._kept("data", stop - first, x.length, first), x.buffer, x.pitch
            )

    def emit_forward(self, passes: Passes) -> Values:
        y = passes.new((self.layer.outputs,), is_image=False)
        kept = {
            role.replace(" ", "_"): slot(role, size) for role, size in self.sizes.items() if role != "data"
        }
        bias = passes.tensor(self.layer.bias)
        passes.emit(
            recall,
            out=y,
            batch=y.rows,
            length=y.length,
            bias=bias,
            coefficients=_COEFFICIENTS,
            step=STEP,
            **kept,
        )
        return replace(y, needs_gradient=True)

    def emit_backward(self, passes: Passes, dy: Values) -> None:
        passes.write("output gradients", dy)
        self.layer.emit_bias_gradient(passes, dy)

    def emit_after(self, has_offset: bool, sizes: tuple[int, ...], passes: Passes) -> None:
        name, outputs = self.layer.weight, self.layer.outputs
        dy = self._kept("output gradients", passes.batch, outputs)
        passes.emit(scale_rows, out=dy, rows=dy.rows, length=outputs, coefficients=_COEFFICIENTS, step=STEP)
        block = RowBlock(range(outputs), slot(("new weight", name), passes.sizes[name]), constants(1))
        if has_offset:
            offset, multiples, _ = self._offsets(sizes, passes)
            block = block._replace(offset=offset, multiple=multiples.at(len(sizes)))
        emit_outer_products(
            passes, [block], dy, self._kept("data", dy.rows, self.inputs), passes.tensor(name)
        )

    def _offsets(self, sizes: tuple[int, ...], passes: Passes) -> Offsets:
        name = self.layer.weight
        return Offsets(slot(("offset", name), passes.sizes[name]), slot("multiples", MOST_ROWS + 1), sizes)

    def _kept(self, role: str, rows: int, length: int, first: int = 0) -> Values:
        size = self.sizes[role]
        pitch = size // MOST_ROWS
        return Values(slot(role, size).at(first * pitch), (length,), rows, length, pitch)


def _is_same(first: Tensor, second: Tensor) -> bool:
    """By value, since a tensor that has been through a checkpoint must take the same path."""
    return first is second or (isinstance(first, Tensor) and torch.equal(first, second))


@lru_cache(256)
def coefficients(batches: tuple[int, ...], lr: float, momentum: float, pull: float) -> Bound:
    """Each sample's c, and the offset's a, before each step. They follow the optimizer's rule, as W would."""
    table, velocity = np.zeros((len(batches) + 1, MOST_ROWS + 1)), np.zeros(MOST_ROWS + 1)
    for step, end in enumerate(np.cumsum(batches)):
        velocity = momentum * velocity + pull * table[step]
        velocity[end - batches[step] : end] += 1
        velocity[-1] += 1
        table[step + 1] = table[step] - lr * velocity
    multiples = np.pad(table[:, -1], (0, MOST_ROWS - len(batches)))
    return {"coefficients": table[:, :-1].astype(np.float32), "multiples": multiples.astype(np.float32)}
