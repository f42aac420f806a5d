"""SGD in one call of the kernels, for gradients that autograd has found."""

from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rayfl.core.tensors import Tensors
from rayfl.engine.compiled.descent import Descent, Update, settings_of
from rayfl.engine.compiled.kernels.descent import Rule
from rayfl.engine.compiled.passes import Passes
from rayfl.engine.compiled.plans import Plan
from rayfl.engine.compiled.program import slot
from rayfl.engine.compiled.slots import Bound, KernelCall
from rayfl.engine.contract import Fit
from rayfl.engine.optimizer import Optimizer

_ONE_ROW = np.zeros(1, np.int64)


class _BoundDescent(NamedTuple):
    gradients: Tensors | None  # that the call reads, unless it reads copies
    plan: Plan
    call: KernelCall


class CompiledSgd(Optimizer):
    """Adam stays in PyTorch: it counts each tensor's steps, and a loss may skip a tensor in some of them."""

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit.training, fit.correction, fit.rates, fit.after_step)
        self._may_differ = fit.correction is not None  # autograd's own gradients are like their weights
        self._prepared: dict[tuple[tuple[str, ...], frozenset[str]], tuple[Plan, Bound]] = {}
        self._masks: Tensors = {}  # with an entry for each of the weight's
        self._last: _BoundDescent | None = None

    def _descend(self, weights: Tensors, gradients: Tensors, mask: Tensors) -> None:
        is_odd = self._may_differ and not all(_is_like(one, weights[name]) for name, one in gradients.items())
        if is_odd or not gradients or any(one.dtype != torch.bool for one in mask.values()):
            super()._descend(weights, gradients, mask)
            return
        key = tuple(gradients), frozenset(mask.keys() & gradients.keys())
        if key not in self._prepared:
            self._prepared[key] = self._prepare(weights, *key)
        plan, bound = self._prepared[key]
        for name in key[1]:
            self._masks[name].copy_(mask[name])
        # A replayed loss gives the very same gradients in every step.
        if not (self._last and self._last.gradients is gradients and self._last.plan is plan):
            dense = {name: gradient.contiguous() for name, gradient in gradients.items()}
            bound |= {("gradient", name): gradient for name, gradient in dense.items()}
            # As a later step, since the velocities have been cleared already.
            call = plan.bind((1,), bound, first_step=1)
            is_in_place = all(dense[name] is gradients[name] for name in dense)
            self._last = _BoundDescent(gradients if is_in_place else None, plan, call)
        self._last.call()

    def _prepare(
        self, weights: Tensors, names: tuple[str, ...], masked: frozenset[str]
    ) -> tuple[Plan, Bound]:
        """`weights` are the same tensors in every step."""
        training = self._training
        rule = Rule.MOMENTUM if training.momentum else Rule.SGD
        update = Update(names, rule, training.weight_decay > 0, training.max_grad_norm is not None, masked)
        bound = settings_of(training, self._rates, names, pull=0) | {"rows": _ONE_ROW}
        for name in names:
            bound["weight", name] = bound["new weight", name] = weights[name]
            if name in masked:
                empty = torch.empty(weights[name].shape, dtype=torch.bool)
                bound["mask", name] = self._masks.setdefault(name, empty).numpy()
            if training.momentum:
                bound["first", name] = self._moment(name, 1, weights[name]).numpy()
        return _plan(update, tuple(weights[name].numel() for name in names)), bound


def _is_like(gradient: object, weight: Tensor) -> bool:
    """A correction may give a plain number, or a tensor of another type."""
    return isinstance(gradient, Tensor) and gradient.dtype == weight.dtype and gradient.shape == weight.shape


@lru_cache(32)
def _plan(update: Update, sizes: tuple[int, ...]) -> Plan:
    return Plan(dict(zip(update.trained, sizes, strict=True)), partial(_emit, update))


def _emit(update: Update, passes: Passes) -> None:
    descent = Descent(passes, update)
    for name in update.trained:
        descent.take(name, slot(("gradient", name), passes.sizes[name]))
    descent.finish()
