"""Passes a round's model and its sums through shared memory, while all actors are on the driver's machine."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import ray

from rayfl.core.flat_layout import aligned
from rayfl.data.dataset import Array
from rayfl.distributed.transport import Packet
from rayfl.storage.shared_memory import SharedMemory, SharedSlot
from rayfl.storage.shared_states import StateSlots


@dataclass(frozen=True)
class SharedPacket:
    """A packet that lies in a slot."""

    slot: SharedSlot
    sizes: tuple[int, ...]  # of its structure, and of its buffers

    def parts(self) -> list[Array]:
        """They last only for as long as the driver refers to this."""
        *starts, end = _starts(self.sizes)
        block = self.slot.block(end)
        return [block[start : start + size] for start, size in zip(starts, self.sizes, strict=True)]

    def opened(self) -> Packet:
        structure, *buffers = self.parts()
        return Packet(structure.tobytes(), buffers)


def _starts(sizes: tuple[int, ...]) -> list[int]:
    return list(accumulate(map(aligned, sizes), initial=0))


def share_packet(slot: SharedSlot | None, packet: Packet) -> SharedPacket | None:
    """None if it cannot go there."""
    parts = np.frombuffer(packet.structure, np.uint8), *packet.buffers
    sizes = tuple(map(len, parts))
    if not slot or slot.block_to_fill(_starts(sizes)[-1]) is None:
        return None
    shared = SharedPacket(slot, sizes)
    for target, part in zip(shared.parts(), parts, strict=True):
        target[:] = part
    return shared


def fetched(places: list[Any]) -> list[Packet]:
    """Each place is a packet, a shared one, or a reference to one in Ray's object store."""
    references = [place for place in places if isinstance(place, ray.ObjectRef)]
    stored = dict(zip(references, ray.get(references), strict=True)) if references else {}
    packets = (stored[place] if isinstance(place, ray.ObjectRef) else place for place in places)
    return [packet.opened() if isinstance(packet, SharedPacket) else packet for packet in packets]


class LocalExchange:
    """The driver's end, for one run."""

    def __init__(self, packets: SharedMemory, states: SharedMemory) -> None:
        self._packets, self.states = packets, StateSlots(states)
        # Whether an actor's last sum came this way. It may be in another container, or its sums too large.
        self.is_used_by: dict[Any, bool] = {}

    @classmethod
    def create(cls) -> "LocalExchange | None":
        packets, states = SharedMemory.create(), SharedMemory.create()
        return cls(packets, states) if packets and states else None

    def share(self, packet: Packet) -> SharedPacket | None:
        slot = self.lend(packet.size)
        self.take_back(slot, shared := share_packet(slot, packet))
        return shared

    def lend(self, expected_bytes: int) -> SharedSlot:
        return self._packets.lend(expected_bytes)

    def take_back(self, slot: SharedSlot, shared: SharedPacket | None) -> None:
        """With the packet that it holds, if any."""
        if shared:
            self._packets.release_with(shared, slot)
        else:
            self._packets.release(slot)
