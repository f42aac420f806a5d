"""The stand-in's tensors. Each is a CPU tensor's memory under another device's name."""

from typing import Any

import torch
from torch import Tensor

from rayfl.simulation.devices import STAND_IN

_native: Any = torch._C
AS_ON_THE_CPU = _native.DispatchKeySet(_native.DispatchKey.CPU)


def is_on_device(value: object) -> bool:
    return isinstance(value, Tensor) and value.device.type == STAND_IN


def cpu_twin(tensor: Tensor) -> Tensor:
    """A CPU tensor on the same memory."""
    memory = getattr(tensor.untyped_storage(), "cpu_memory", None)
    if memory is None:  # PyTorch has made it, to be resized and filled
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    return _laid_over(torch.empty(0, dtype=tensor.dtype), memory, like=tensor)


def device_twin(tensor: Tensor, into: Tensor | None = None) -> Tensor:
    """A device tensor on a CPU tensor's memory: a new one, or `into`."""
    memory = tensor.untyped_storage()
    renamed = _native._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device(STAND_IN, 0), memory.nbytes()
    )
    renamed.cpu_memory = memory  # which this keeps alive
    twin = _native._acc.create_empty_tensor((0,), tensor.dtype) if into is None else into
    return _laid_over(twin, renamed, like=tensor)


def _laid_over(tensor: Tensor, memory: torch.UntypedStorage, like: Tensor) -> Tensor:
    layout = like.storage_offset(), like.shape, like.stride()
    return torch.ops.aten.set_.source_Storage_storage_offset.redispatch(
        AS_ON_THE_CPU, tensor, memory, *layout
    )
