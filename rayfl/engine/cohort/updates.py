"""The optimizer's step for a cohort: on whole stacks, or client by client where each has its own rule."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rayfl.core.client import Correction
from rayfl.core.penalties import GradientTerm
from rayfl.core.tensors import Tensors
from rayfl.engine.cohort.program import stack_of
from rayfl.engine.contract import Fit
from rayfl.engine.optimizer import Optimizer


def is_plain_step(fits: Sequence[Fit]) -> bool:
    """Whether no fit adds anything to the optimizer's own step."""
    return not fits[0].training.max_grad_norm and not any(
        fit.correction or fit.after_step or fit.mask is not None for fit in fits
    )


def adds_only_data(fits: Sequence[Fit]) -> bool:
    """Whether the gradient terms of all the fits have one form, and none has code of its own after a step."""
    terms = [fit.correction for fit in fits]
    forms = {
        (term.scale, term.anchor is None, term.offset is None) if type(term) is GradientTerm else term is None
        for term in terms
    }
    return len(forms) == 1 and forms != {False} and not any(fit.after_step for fit in fits)


class ClientUpdates:
    """One client after another. On a CPU this is also the quicker way, since its tensors stay in cache."""

    def __init__(self, fits: Sequence[Fit]) -> None:
        self._fits = fits
        self._optimizers = [Optimizer(f.training, f.correction, f.rates, f.after_step) for f in fits]

    def step(self, weights: Tensors, gradients: Tensors, changing_mask: Tensors) -> None:
        weight_slices = {name: stack.detach().unbind() for name, stack in weights.items()}
        gradient_slices = {name: stack.detach().unbind() for name, stack in gradients.items()}
        for client in range(len(next(iter(weights.values())))):
            self._optimizers[client].step(
                {name: slices[client] for name, slices in weight_slices.items()},
                {name: slices[client] for name, slices in gradient_slices.items()},
                self._fits[client].mask,
            )


class StackUpdates:
    """All the clients at once, for fits that add only data. Their terms and masks are read here, once."""

    def __init__(self, fits: Sequence[Fit]) -> None:
        first = fits[0]
        self._optimizer = _StackOptimizer(first.training, _stacked_term(fits), first.rates)
        names = [name for name in first.trained if any(name in (fit.mask or ()) for fit in fits)]
        everywhere = torch.ones((), dtype=torch.bool, device=first.device) if names else None
        masks = [dict.fromkeys(names, everywhere) | (fit.mask or {}) for fit in fits]
        self._mask = _spread(masks, names, first.weights)

    def step(self, weights: Tensors, gradients: Tensors, changing_mask: Tensors) -> None:
        """`changing_mask` has stacks that a loss has just made. They need only broadcast for one client."""
        mask = {}
        for name, stack in (self._mask | changing_mask).items():
            if (weight := weights.get(name)) is not None:
                missing = (None,) * (weight.dim() - stack.dim())
                mask[name] = stack[(slice(len(weight)), *missing)]
        self._optimizer.step(weights, gradients, mask)


class _StackOptimizer(Optimizer):
    def _clipped(self, gradients: Tensors, limit: float) -> Tensors:
        norms = torch.stack([one.reshape(len(one), -1).norm(dim=1) for one in gradients.values()]).norm(dim=0)
        scales = self._clipping(norms, limit)
        return {name: one * scales.view(-1, *[1] * (one.dim() - 1)) for name, one in gradients.items()}


def _stacked_term(fits: Sequence[Fit]) -> Correction | None:
    first = fits[0]
    terms = [fit.correction for fit in fits if isinstance(fit.correction, GradientTerm)]
    if not terms:
        return None
    scale, anchors, offsets = terms[0].scale, [t.anchor for t in terms], [t.offset for t in terms]
    anchor = _spread(anchors, first.trained, first.weights) if scale and anchors[0] is not None else None
    offset = _spread(offsets, first.trained, first.weights) if offsets[0] is not None else None

    def correction(name: str, weight: Tensor) -> Tensor:
        active = (stacks and {name: stacks[name][: len(weight)]} for stacks in (anchor, offset))
        return GradientTerm(scale, *active)(name, weight)

    return correction


def _spread(each: Sequence[Any], names: Sequence[str], weights: Tensors) -> Tensors:
    """Stacks of each client's tensors of these names, with one entry for each of the weight's."""

    def like(given: Any, weight: Tensor) -> Tensor:
        tensor = torch.as_tensor(given, device=weight.device)
        return tensor if tensor.shape == weight.shape else tensor.expand_as(weight)

    return {name: stack_of([like(own[name], weights[name]) for own in each]) for name in names}
