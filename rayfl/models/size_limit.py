"""Refuses a model that could not be trained in this machine's memory, before any of it is allocated."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from rayfl.core.errors import InputError
from rayfl.core.machine import usable_memory

_COPIES = 4  # the module, the initial weights, the global model and a gradient


def require_memory(key: str, what: str, size: int) -> None:
    """`size` is in bytes. `key` is the setting that the user should lower."""
    limit = usable_memory() // _COPIES
    if size > limit:
        raise InputError(
            f"{key}: {what} would take {size / 2**30:,.1f} GB. The limit is {limit / 2**30:,.1f} GB, a "
            "quarter of the memory that rayfl may use here. Choose smaller sizes."
        )


def require_memory_for(key: str, build: Callable[[], nn.Module]) -> None:
    """Calls `build` with tensors that have shapes but no contents. That draws no random numbers."""
    try:
        with torch.device("meta"), _WithoutInitialization():
            size = sum(weight.nbytes for weight in build().parameters() if weight.is_meta)
    except (RuntimeError, TypeError) as error:
        if "overflow" not in str(error).lower():
            raise
        size = 2**63
    require_memory(key, "the weights", size)


class _WithoutInitialization(TorchFunctionMode):
    """On the meta device, PyTorch draws normal numbers through its compiler, which is slow to import."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is torch.Tensor.normal_ else func(*args, **(kwargs or {}))
