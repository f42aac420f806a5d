"""Packs tasks and results for Ray's object store.

Ray moves NumPy arrays without copying them, but a tensor goes through `torch.save`, with the whole
of any storage that it is a view of. So tensors travel as arrays of their bytes.
"""

import io
import pickle
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import ray
import torch
from ray import cloudpickle
from ray.exceptions import ObjectLostError

from rayfl.core.tensors import Tensors, bytes_of
from rayfl.data.dataset import Array
from rayfl.storage.saved_states import StateReference, StatesLostError
from rayfl.storage.shared_states import SharedState

_LEAST_BUFFER_BYTES = 2**14  # a smaller tensor is copied faster than Ray keeps track of one more array

warnings.filterwarnings("ignore", "The given buffer is not writable", module=__name__)


class Packet(NamedTuple):
    structure: bytes
    buffers: list[Array]

    @property
    def size(self) -> int:
        return len(self.structure) + sum(buffer.nbytes for buffer in self.buffers)


@dataclass(frozen=True)
class StoredState(StateReference):
    """A client's state in the object store of the node that made it. It outlives its actor."""

    reference: Any
    memory: int

    def load(self) -> Tensors:
        try:
            tensors: Tensors = unpack(ray.get(self.reference), copies=False)
        except ObjectLostError as error:
            raise StatesLostError from error
        return tensors


class _PacketContents(NamedTuple):
    """What a packet's structure refers to."""

    buffers: list[Array]
    stored: Sequence[Packet]
    copies: bool

    def restored(self, place: Any, dtype: torch.dtype | None = None, shape: tuple[int, ...] = ()) -> Any:
        """A tensor, from its bytes or the number of its buffer. Without a type, a stored state."""
        if dtype is None:
            return unpack(self.stored[place], copies=self.copies)
        content = self.buffers[place] if isinstance(place, int) else place
        if not self.copies and len(content):
            return torch.frombuffer(content, dtype=dtype).view(shape)
        tensor = torch.empty(shape, dtype=dtype)
        np.copyto(bytes_of(tensor).numpy(), np.frombuffer(content, np.uint8))
        return tensor


def _part(*reference: Any) -> Any:
    """In a pickle, it stands for `_PacketContents.restored`."""
    raise pickle.UnpicklingError("a packet's structure can only be read by `unpack`")


class _Packer(cloudpickle.CloudPickler):
    """It has no `persistent_id`, which would be called for every number and every tuple too."""

    buffers: list[Array]
    stored: list[Any]
    leaves_node: bool

    def reducer_override(self, value: object) -> Any:
        if type(value) is SharedState:
            return (dict, (value.load(),)) if self.leaves_node else value.__reduce__()
        if type(value) is torch.Tensor:
            content = bytes_of(value.detach().contiguous()).numpy()
            if content.size < _LEAST_BUFFER_BYTES:
                return _part, (bytearray(content.data), value.dtype, tuple(value.shape))
            self.buffers.append(content)
            return _part, (len(self.buffers) - 1, value.dtype, tuple(value.shape))
        if type(value) is StoredState:
            self.stored.append(value.reference)
            return _part, (len(self.stored) - 1,)
        return super().reducer_override(value)


class _Unpacker(pickle.Unpickler):
    contents: _PacketContents

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.contents.restored if found is _part else found


def pack(content: object) -> Packet:
    return pack_task(content)[0]


def pack_task(task: object, leaves_node: bool = False) -> tuple[Packet, list[Any]]:
    """With the references of its stored states. As arguments of their own, Ray fetches them for the actor.

    A task that leaves this node takes along the tensors of those states that lie in shared memory.
    """
    structure = io.BytesIO()
    packer = _Packer(structure)
    packer.buffers, packer.stored, packer.leaves_node = [], [], leaves_node
    packer.dump(task)
    return Packet(structure.getvalue(), packer.buffers), packer.stored


def unpack(packet: Packet, stored: Sequence[Packet] = (), copies: bool = True) -> Any:
    """Without `copies`, the tensors lie in the object store, and must only be read."""
    unpacker = _Unpacker(io.BytesIO(packet.structure))
    unpacker.contents = _PacketContents(packet.buffers, stored, copies)
    return unpacker.load()
