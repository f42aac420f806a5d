"""Large client states in shared memory. A client actor writes each into the slot that it was lent."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rayfl.core.flat_layout import FlatLayout, layout_of
from rayfl.core.tensors import Tensors, copied
from rayfl.data.dataset import Array
from rayfl.storage.saved_states import LEAST_STORED_BYTES, SavedState, StateReference, StatesLostError
from rayfl.storage.segments import Record, record_parts
from rayfl.storage.shared_memory import SharedFile, SharedMemory, SharedSlot


@dataclass
class SharedState(StateReference):
    slot: SharedSlot
    layout: FlatLayout
    memory: int

    def block(self) -> Array:
        """It holds the state only for as long as the driver refers to this."""
        try:
            return self.slot.block(self.layout.nbytes)
        except OSError as error:
            raise StatesLostError from error

    def __reduce__(self) -> tuple[Any, ...]:
        """Plain tuples are pickled faster, and each round sends every participant's state."""
        return _state_at, (*self.slot, self.layout, self.memory)

    def record(self) -> Record:
        """Its parts last as long as the `block`."""
        block = self.block().data
        return record_parts(self.layout.entries, (block[span] for span in self.layout.spans.values()))

    def load(self) -> Tensors:
        return copied(self.layout.views(self.block()))

    def copy(self) -> Tensors:
        return self.load()


def _state_at(file: SharedFile, start: int, room: int, layout: FlatLayout, memory: int) -> SharedState:
    return SharedState(SharedSlot(file, start, room), layout, memory)


def unwritten_state(slot: SharedSlot | None, layout: FlatLayout) -> SharedState | None:
    """None if such a state is too small for shared memory, or cannot go into the slot."""
    if slot and layout.nbytes >= LEAST_STORED_BYTES and slot.block_to_fill(layout.nbytes) is not None:
        return SharedState(slot, layout, layout.nbytes)
    return None


def share_state(slot: SharedSlot, tensors: Tensors) -> SharedState | None:
    """For CPU tensors."""
    if state := unwritten_state(slot, layout_of(tensors)):
        state.layout.write(tensors, state.block())
    return state


class StateSlots:
    """The driver's end."""

    def __init__(self, memory: SharedMemory) -> None:
        self.lend, self._memory = memory.lend, memory
        self._largest: dict[
            SharedSlot, int
        ] = {}  # a slot keeps the room of the largest state that it has held

    def take_back(self, slots: Mapping[int, SharedSlot], states: Mapping[int, SavedState]) -> None:
        """Both are by client. A slot that holds a state is free again once nothing refers to that state."""
        for client, slot in slots.items():
            if type(state := states.get(client)) is SharedState:
                state.slot = slot  # in place of its copy
                state.memory = self._largest[slot] = max(self._largest.get(slot, 0), state.memory)
                self._memory.release_with(state, slot)
            else:
                self._memory.release(slot)
