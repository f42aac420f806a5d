"""A client's state between rounds: its tensors, or a reference to them where a client actor left them."""

from abc import ABC, abstractmethod

from rayfl.core.errors import RunError
from rayfl.core.tensors import Tensors, copied

# A smaller state travels with its task's answer. Ray would send it to the driver anyway.
LEAST_STORED_BYTES = 100 * 2**10
_TENSOR_OVERHEAD = 600  # bytes, of the Python and C++ objects around a tensor's numbers


class StatesLostError(RunError):
    """A node has died with clients' states that no checkpoint has yet."""


class StateReference(ABC):
    memory: int  # that the state takes where it lies

    @abstractmethod
    def load(self) -> Tensors:
        """The tensors, which must only be read. It may raise `StatesLostError`."""

    def copy(self) -> Tensors:
        """As `copied` would give them."""
        return copied(self.load())


SavedState = Tensors | StateReference


def loaded(state: SavedState) -> Tensors:
    return state if isinstance(state, dict) else state.load()


def copy_of(state: SavedState) -> Tensors:
    return copied(state) if isinstance(state, dict) else state.copy()


def memory_of(state: SavedState) -> int:
    if isinstance(state, dict):
        return sum(tensor.nbytes + _TENSOR_OVERHEAD for tensor in state.values())
    return state.memory
