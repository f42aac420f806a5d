"""The states of the clients of a common fit. The kernels read and write each as one block of memory."""

from collections.abc import Callable, Mapping
from functools import cache, partial

import numpy as np
import torch

from rayfl.core.flat_layout import FlatLayout, layout_of
from rayfl.core.tensors import Tensors
from rayfl.data.dataset import Array
from rayfl.engine.formulas import ClientKind, state_name
from rayfl.storage.saved_states import SavedState, loaded
from rayfl.storage.shared_memory import SharedSlot
from rayfl.storage.shared_states import SharedState, unwritten_state


def is_like(tensors: object, weights: Tensors) -> bool:
    return isinstance(tensors, dict) and layout_of(tensors).entries == layout_of(weights).entries


class CommonStates:
    def __init__(
        self, weights: Tensors, saved: Mapping[int, SavedState], slots: Mapping[int, SharedSlot]
    ) -> None:
        self._weights, self._old, self._slots = weights, saved, slots
        self.saved: dict[int, SavedState] = {}  # the new ones
        self.sum = np.zeros(1, np.float32)  # of all their numbers
        self.layout, self._keys_in = cache(self._layout), cache(self._keys)
        self._copy = cache(_new_block)

    def keys_of(self, client: int) -> tuple[str, ...] | None:
        """Those of `client.state`. None unless each entry is like the weights."""
        if not (state := self._old.get(client)):
            return ()
        return self._keys_in(state.layout if isinstance(state, SharedState) else layout_of(loaded(state)))

    def slots_of(self, client: int, kind: ClientKind, calls: list[Callable[[], object]]) -> dict[str, Array]:
        """If the old state has to be copied first, that is added to `calls`."""
        old, new = kind.states
        if isinstance(state := self._old.get(client, {}), SharedState):
            block = state.block()
        else:
            block = self._copy(old)
            calls.append(partial(old.write, loaded(state), block))
        if shared := unwritten_state(self._slots.get(client), new):
            self.saved[client], written = shared, shared.block()
        else:
            self.saved[client] = new.views(written := _new_block(new))
        return {"state": block.view(np.float32), "new state": written.view(np.float32), "state_sum": self.sum}

    def _layout(self, keys: tuple[str, ...]) -> FlatLayout:
        return layout_of({state_name(key, name): one for key in keys for name, one in self._weights.items()})

    def _keys(self, layout: FlatLayout) -> tuple[str, ...] | None:
        keys = tuple({name.split("/")[1]: None for name in layout.spans})
        return keys if layout.entries == self.layout(keys).entries else None


def _new_block(layout: FlatLayout) -> Array:
    return torch.empty(layout.nbytes, dtype=torch.uint8).numpy()
