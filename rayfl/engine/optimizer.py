"""SGD, Adam and AdamW with torch.optim's arithmetic, for one client's tensors or a cohort's stacks.

torch.optim itself cannot leave out the clients that have run out of batches, nor the entries under
a mask, and a zero gradient stops neither momentum nor weight decay.
"""

import math

import torch
from torch import Tensor

from rayfl.core.client import AfterStep, Correction
from rayfl.core.tensors import Tensors
from rayfl.core.training import Training

BETAS, EPSILON = (0.9, 0.999), 1e-8


class Optimizer:
    def __init__(
        self,
        training: Training,
        correction: Correction | None,
        rates: dict[str, float],
        after_step: AfterStep | None = None,
    ) -> None:
        self._after_step = after_step
        self._rates = rates
        self._training = training
        self._correction = correction
        self._moments: dict[tuple[str, int], Tensor] = {}
        self._steps: dict[str, int] = {}

    @torch.no_grad()
    def step(self, weights: Tensors, gradients: Tensors, mask: Tensors | None = None) -> None:
        """Update `weights` in place. A stack may be shorter than before, if its last clients have finished.

        A weight with no gradient is left alone, unless there is a correction.
        """
        if correct := self._correction:
            gradients = {
                name: gradients.get(name, 0) + correct(name, weight) for name, weight in weights.items()
            }
        self._descend(weights, gradients, mask or {})
        if self._after_step:
            self._replace(weights, self._after_step({name: w.clone() for name, w in weights.items()}))

    def _descend(self, weights: Tensors, gradients: Tensors, mask: Tensors) -> None:
        gradients = {n: g.where(mask[n], 0) if n in mask else g for n, g in gradients.items()}
        limit = self._training.max_grad_norm
        if limit and gradients:
            gradients = self._clipped(gradients, limit)

        update = self._sgd if self._training.optimizer == "sgd" else self._adam
        for name, gradient in gradients.items():
            weight = weights[name]
            lr = self._training.lr * self._rates.get(name, 1)
            if name in mask:
                moved = weight.clone()
                update(name, moved, gradient, lr)
                torch.where(mask[name], moved, weight, out=weight)
            else:
                update(name, weight, gradient, lr)

    def _clipped(self, gradients: Tensors, limit: float) -> Tensors:
        scale = self._clipping(
            torch.stack([gradient.norm() for gradient in gradients.values()]).norm(), limit
        )
        return {name: gradient * scale for name, gradient in gradients.items()}

    @staticmethod
    def _clipping(norm: Tensor, limit: float) -> Tensor:
        return (limit / (norm + 1e-6)).clamp(max=1)

    def _replace(self, weights: Tensors, new: Tensors) -> None:
        for name, tensor in new.items():
            if name not in weights or tensor.shape != weights[name].shape:
                raise ValueError(f"after_step gave {name!r}, but the fit trains no such tensor of its shape")
            weights[name].copy_(tensor)

    def _sgd(self, name: str, weight: Tensor, gradient: Tensor, lr: float) -> None:
        training = self._training
        if training.weight_decay:
            gradient = gradient.add(weight, alpha=training.weight_decay)
        if training.momentum:
            velocity = self._moment(name, 1, weight)
            gradient = torch.add(gradient, velocity, alpha=training.momentum, out=velocity)
        weight.add_(gradient, alpha=-lr)

    def _adam(self, name: str, weight: Tensor, gradient: Tensor, lr: float) -> None:
        training = self._training
        beta1, beta2 = BETAS
        step = self._steps[name] = self._steps.get(name, 0) + 1
        if training.weight_decay and training.optimizer == "adamw":
            weight.mul_(1 - lr * training.weight_decay)
        elif training.weight_decay:
            gradient = gradient.add(weight, alpha=training.weight_decay)
        first = self._moment(name, 1, weight).lerp_(gradient, 1 - beta1)
        second = self._moment(name, 2, weight).mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        spread = second.sqrt().div_(math.sqrt(1 - beta2**step)).add_(EPSILON)
        weight.addcdiv_(first, spread, value=-lr / (1 - beta1**step))

    def _moment(self, name: str, order: int, weight: Tensor) -> Tensor:
        if (name, order) not in self._moments:
            self._moments[name, order] = torch.zeros_like(weight)
        moment = self._moments[name, order]
        return moment if moment.shape == weight.shape else moment[: len(weight)]


def gradients_of(loss: Tensor, tensors: Tensors) -> Tensors:
    """The gradients of those of `tensors` that `loss` depends on."""
    if not loss.requires_grad:
        return {}
    found = torch.autograd.grad(loss, list(tensors.values()), allow_unused=True)
    return {name: gradient for name, gradient in zip(tensors, found, strict=True) if gradient is not None}
