"""Packs tasks and results for Ray's object store.

Ray moves NumPy arrays without copying them, but a tensor goes through `torch.save`, with the whole
of any storage that it is a view of. So tensors travel as arrays of their bytes.
"""

import io
import pickle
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

    def persistent_load(self, reference: Any) -> torch.Tensor:
        position, dtype, shape = reference
        tensor = torch.empty(shape, dtype=dtype)
        np.copyto(bytes_of(tensor).numpy(), self.buffers[position])
        return tensor


def pack(content: object) -> Packet:
    structure = io.BytesIO()
    packer = _Packer(structure)
    packer.buffers = []
    packer.dump(content)
    return Packet(structure.getvalue(), packer.buffers)


def unpack(packet: Packet) -> Any:
    unpacker = _Unpacker(io.BytesIO(packet.structure))
    unpacker.buffers = packet.buffers
    return unpacker.load()
