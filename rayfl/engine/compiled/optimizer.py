"""SGD in one call of the kernels, for gradients that autograd has found."""

from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from rayfl.core.tensors import Tensors
from rayfl.engine.compiled.descent import Descent, Update, settings_of, spread_over
from rayfl.engine.compiled.kernels.descent import Rule
from rayfl.engine.compiled.passes import Passes
from rayfl.engine.compiled.plans import Plan
from rayfl.engine.compiled.program import slot
from rayfl.engine.contract import Fit
from rayfl.engine.optimizer import Optimizer

_ONE_ROW = np.zeros(1, np.int64)


class CompiledSgd(Optimizer):
    """Adam stays in PyTorch: it counts each tensor's steps, and a loss may skip a tensor in some of them."""

    def __init__(self, fit: Fit) -> None:
        super().__init__(fit.training, fit.correction, fit.rates, fit.after_step)

    def _descend(self, weights: Tensors, gradients: Tensors, mask: Tensors) -> None:
        training, names = self._training, tuple(gradients)
        is_usual = all(_is_like(gradient, weights[name]) for name, gradient in gradients.items())
        if not (names and is_usual and all(one.dtype == torch.bool for one in mask.values())):
            super()._descend(weights, gradients, mask)
            return
        rule = Rule.MOMENTUM if training.momentum else Rule.SGD
        masked = frozenset(mask.keys() & names)
        update = Update(names, rule, training.weight_decay > 0, training.max_grad_norm is not None, masked)
        bound = settings_of(training, self._rates, names, pull=0) | {"rows": _ONE_ROW}
        for name, gradient in gradients.items():
            bound["weight", name] = bound["new weight", name] = weights[name]
            bound["gradient", name] = gradient.contiguous()
            if name in masked:
                bound["mask", name] = spread_over(mask[name], gradient)
            if training.momentum:
                bound["first", name] = self._moment(name, 1, weights[name])
        # As a later step, since the velocities have been cleared already.
        _plan(update, tuple(gradient.numel() for gradient in gradients.values())).run(
            (1,), bound, first_step=1
        )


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
