"""What each client keeps between rounds: in memory up to a budget, and beyond it on disk."""

import math
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rayfl.core.tensors import Tensors
from rayfl.data.dataset import Array
from rayfl.storage.segments import Place, Segments, decode, encode

_TENSOR_OVERHEAD = 600  # bytes, of the Python and C++ objects around a tensor's numbers
_LEAST_SPILLED_BYTES = 2**26
_SEGMENT, _LENGTH = map(Place._fields.index, ("segment", "length"))


def memory_of(tensors: Tensors) -> int:
    """The memory that a state takes."""
    return sum(tensor.nbytes + _TENSOR_OVERHEAD for tensor in tensors.values())


class ClientStore(Mapping[int, Tensors]):
    """The committed states, of the clients that have any. A round's new ones are drafts until `commit`.

    The states that were written last stay in memory. A state goes to disk at most once, when the budget
    or a checkpoint calls for it.
    """

    def __init__(self, clients: int, segments: Segments | None = None, budget: float = math.inf) -> None:
        self._segments, self._budget = segments, budget
        self._places = np.zeros((clients, len(Place._fields)), np.int64)  # a length of 0: not on disk
        self._recent: OrderedDict[int, Tensors] = OrderedDict()  # oldest first
        self._drafts: dict[int, Tensors] = {}
        self._spilled_drafts: dict[int, Place] = {}
        self.memory = 0  # of the recent states and the drafts
        self.largest = 0  # of all the states so far

    @property
    def segments(self) -> Segments:
        assert self._segments is not None
        return self._segments

    @property
    def needs_checkpoint(self) -> bool:
        """Whether more bytes have spilled than all the states take. A checkpoint frees the outdated ones."""
        spilled = self._segments.unsealed_bytes if self._segments else 0
        return spilled > max(self.largest * len(self._places), _LEAST_SPILLED_BYTES)

    def __getitem__(self, client: int) -> Tensors:
        if client in self._recent:
            return self._recent[client]
        if not self._places[client, _LENGTH]:
            raise KeyError(client)
        return decode(self._record(client))

    def __contains__(self, client: Any) -> bool:
        return client in self._recent or bool(self._places[client, _LENGTH])

    def __iter__(self) -> Iterator[int]:
        return iter(sorted({*self._recent, *np.flatnonzero(self._places[:, _LENGTH]).tolist()}))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def draft(self, states: Mapping[int, Tensors]) -> None:
        """An empty state stands for none."""
        for client, tensors in states.items():
            size = memory_of(tensors)
            self._spilled_drafts.pop(client, None)
            self.memory += size - memory_of(self._drafts.get(client, {}))
            self._drafts[client], self.largest = tensors, max(self.largest, size)
        if self.memory > self._budget:
            self._spill()

    def drafted(self, client: int) -> Tensors:
        """The state that the client would have after a commit."""
        if client in self._spilled_drafts:
            return decode(self.segments.read(self._spilled_drafts[client]))
        return self._drafts[client] if client in self._drafts else self.get(client, {})

    def discard_drafts(self) -> None:
        self.memory -= sum(map(memory_of, self._drafts.values()))
        self._drafts, self._spilled_drafts = {}, {}

    def commit(self) -> None:
        """It touches no file, so it cannot fail half way."""
        for client in (*self._drafts, *self._spilled_drafts):
            self.memory -= memory_of(self._recent.pop(client, {}))
            self._places[client] = self._spilled_drafts.get(client, 0)
        self._recent.update((client, tensors) for client, tensors in self._drafts.items() if tensors)
        self._drafts, self._spilled_drafts = {}, {}

    def flush(self) -> Array:
        """Make every state durable, and give a row for each: its client and its `Place`."""
        self._write([client for client in self._recent if not self._places[client, _LENGTH]])
        self._compact()
        self.segments.seal()
        clients = np.flatnonzero(self._places[:, _LENGTH])
        return np.column_stack([clients, self._places[clients]])

    def adopt(self, index: Array) -> None:
        """Take up what `flush` gave, once every record has passed its checksum."""
        for row in index:
            self.segments.read(Place(*row[1:].tolist()))
        self._places[index[:, 0]] = index[:, 1:]
        self.largest = int(self._places[:, _LENGTH].max())

    def _record(self, client: int) -> bytes:
        return self.segments.read(Place(*self._places[client].tolist()))

    def _write(self, clients: list[int]) -> None:
        if clients:
            self._places[clients] = self.segments.append(encode(self._recent[client]) for client in clients)

    def _spill(self) -> None:
        oldest = self._excess(self._recent)
        self._write([client for client in oldest if not self._places[client, _LENGTH]])
        for client in oldest:
            self.memory -= memory_of(self._recent.pop(client))
        if drafts := self._excess(self._drafts):
            places = self.segments.append(encode(self._drafts[client]) for client in drafts)
            self._spilled_drafts.update(zip(drafts, places, strict=True))
            self.memory -= sum(memory_of(self._drafts.pop(client)) for client in drafts)

    def _excess(self, states: Mapping[int, Tensors]) -> list[int]:
        """The oldest clients, which must spill so that the other states fit the budget."""
        clients, memory = [], self.memory
        for client, tensors in states.items():
            if memory <= self._budget:
                break
            if tensors:
                clients.append(client)
                memory -= memory_of(tensors)
        return clients

    def _compact(self) -> None:
        """Empty each sealed file that is mostly outdated. So at most as much is copied as has changed."""
        segments_used = self._places[:, _SEGMENT]
        live = np.bincount(segments_used, self._places[:, _LENGTH])
        sparse = [n for n in np.flatnonzero(live).tolist() if self.segments.is_sparse(n, live[n])]
        if clients := np.flatnonzero(np.isin(segments_used, sparse)).tolist():
            self._places[clients] = self.segments.append(map(self._record, clients))
