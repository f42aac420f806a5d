"""Packs tasks and results for Ray's object store.

Ray moves NumPy arrays without copying them, but a tensor goes through `torch.save`, with the whole
of any storage that it is a view of. So tensors travel as arrays of their bytes.
"""

import io
import pickle
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from ray import cloudpickle

from rayfl.core.tensors import bytes_of
from rayfl.data.dataset import Array


class Packet(NamedTuple):
    structure: bytes
    buffers: list[Array]


class _Packer(cloudpickle.CloudPickler):
    buffers: list[Array]

    def persistent_id(self, value: object) -> Any:
        if type(value) is not torch.Tensor:
            return None
        self.buffers.append(bytes_of(value.detach().contiguous()).numpy())
        return len(self.buffers) - 1, value.dtype, tuple(value.shape)


class _Unpacker(pickle.Unpickler):
    buffers: list[Array]
    copies: bool

    def persistent_load(self, reference: Any) -> torch.Tensor:
        position, dtype, shape = reference
        if not self.copies and self.buffers[position].size:
            return torch.frombuffer(self.buffers[position], dtype=dtype).view(shape)
        tensor = torch.empty(shape, dtype=dtype)
        np.copyto(bytes_of(tensor).numpy(), self.buffers[position])
        return tensor


def pack(content: object) -> Packet:
    structure = io.BytesIO()
    packer = _Packer(structure)
    packer.buffers = []
    packer.dump(content)
    return Packet(structure.getvalue(), packer.buffers)


def unpack(packet: Packet, copies: bool = True) -> Any:
    """Without `copies`, the tensors lie in the object store, and must only be read."""
    unpacker = _Unpacker(io.BytesIO(packet.structure))
    unpacker.buffers, unpacker.copies = packet.buffers, copies
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        return unpacker.load()
