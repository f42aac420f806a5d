"""How a module's output for a sample depends on the batch that the sample is in."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from rayfl.models.trials import left_unchanged, relative_gap, with_perturbed_weights

Variation = Literal["chance", "batch"]


@torch.no_grad()
def smallest_batch(module: nn.Module, examples: Tensor, output: Tensor) -> int:
    """2 if the module fails on one sample, or else 1. `output` is for `examples`, in evaluation mode."""
    with left_unchanged(module):
        try:
            alone = module.eval()(examples[:1].clone())
            for layer in module.train().modules():
                if isinstance(layer, _BatchNorm):
                    layer.eval()  # as in a fit on one sample
            in_training = module(examples[:1].clone())
        except Exception:  # whatever it is, the module takes larger batches
            return 2
    if not alone.numel() == in_training.numel() == output[0].numel():
        return 2
    # Without its batch axis, a later layer may have worked along the wrong one.
    is_right = alone.shape == output[:1].shape or relative_gap(alone.flatten(), output[0].flatten()) < 1e-3
    return 1 if is_right else 2


@torch.no_grad()
def variation(module: nn.Module, examples: Tensor) -> Variation | None:
    """What a sample's output in evaluation mode depends on, besides the sample."""
    # A batch of the same size, so that it rounds alike, but in another order and without some samples.
    rows = (len(examples) // 2 - torch.arange(len(examples))).clamp(min=0)
    with left_unchanged(module), with_perturbed_weights(module):
        state = torch.get_rng_state()
        output = module.eval()(examples.clone())
        has_drawn = not torch.equal(state, torch.get_rng_state())
        if has_drawn and relative_gap(module(examples.clone()), output) > 0:
            return "chance"
        if output.isfinite().any() and relative_gap(module(examples[rows]), output[rows]) > 1e-4:
            return "batch"
    return None
