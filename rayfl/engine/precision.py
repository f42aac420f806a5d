"""Mixed precision: training's forward passes run in bfloat16, and all else stays in float32."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import torch

Precision = Literal["float32", "tf32", "bfloat16"]


def autocast(precision: Precision, device: torch.device) -> AbstractContextManager[Any]:
    if precision != "bfloat16":
        return nullcontext()
    # A cached copy would miss the steps, which change weights in place.
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """A bfloat16 tensor as float32. Any other is returned as it is."""
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor
