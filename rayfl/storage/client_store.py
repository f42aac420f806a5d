"""What each client keeps between rounds: in memory up to a budget, and beyond it on disk."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from typing import Any

import numpy as np

from rayfl.core.tensors import Tensors
from rayfl.data.dataset import Array
from rayfl.storage.background import in_background
from rayfl.storage.saved_states import SavedState, loaded, memory_of
from rayfl.storage.segments import Place, Record, Segments, decode, encode
from rayfl.storage.shared_states import SharedState

_LEAST_SPILLED_BYTES = 2**26
_SEGMENT, _LENGTH = map(Place._fields.index, ("segment", "length"))

Written = dict[int, Place]  # by client


class ClientStore(Mapping[int, Tensors]):
    """The committed states, of the clients that have any. A round's new ones are drafts until `commit`.

    The states that were made last stay in memory. A state goes to disk at most once, when the budget or a
    checkpoint calls for it. One write at a time may run in the background. It works on copies, and the
    store takes up its outcome in `wait`.
    """

    def __init__(self, clients: int, segments: Segments | None = None, budget: float = math.inf) -> None:
        self._segments, self._budget = segments, budget
        self._places = np.zeros((clients, len(Place._fields)), np.int64)  # a length of 0: not on disk
        self._recent: OrderedDict[int, SavedState] = OrderedDict()  # oldest first
        self._unwritten: OrderedDict[int, int] = OrderedDict()  # the memory of those that are not on disk
        self._unwritten_memory = 0
        self._drafts: dict[int, SavedState] = {}
        self._spilled_drafts: Written = {}
        self._writing: Future[Written] | None = None
        self._changed: set[int] = set()  # since that write began
        self._is_flushing = self._has_spilled = False
        self.memory = 0  # of the recent states and the drafts
        self.largest = 0  # of all the states so far

    @property
    def segments(self) -> Segments:
        assert self._segments is not None
        return self._segments

    @property
    def needs_checkpoint(self) -> bool:
        """Whether more bytes have spilled than all the states take. A checkpoint frees the outdated ones."""
        spilled = self._segments.unsealed_bytes if self._segments and not self._is_flushing else 0
        return spilled > max(self.largest * len(self._places), _LEAST_SPILLED_BYTES)

    def __getitem__(self, client: int) -> Tensors:
        return loaded(self.saved(client))

    def __contains__(self, client: Any) -> bool:
        return client in self._recent or bool(self._places[client, _LENGTH])

    def __iter__(self) -> Iterator[int]:
        return iter(sorted({*self._recent, *np.flatnonzero(self._places[:, _LENGTH]).tolist()}))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def saved(self, client: int) -> SavedState:
        """The client's state, without fetching it from another process."""
        if client in self._recent:
            return self._recent[client]
        if not self._places[client, _LENGTH]:
            raise KeyError(client)
        return decode(self.segments.read(Place(*self._places[client].tolist())))

    def draft(self, states: Mapping[int, SavedState]) -> None:
        """An empty state stands for none."""
        for client, state in states.items():
            size = memory_of(state)
            self._spilled_drafts.pop(client, None)
            self.memory += size - memory_of(self._drafts.get(client, {}))
            self._drafts[client], self.largest = state, max(self.largest, size)
        if self.memory > self._budget:
            self._spill()

    def drafted(self, client: int) -> Tensors:
        """The state that the client would have after a commit."""
        if client in self._spilled_drafts:
            return decode(self.segments.read(self._spilled_drafts[client]))
        return loaded(self._drafts[client]) if client in self._drafts else self.get(client, {})

    def discard_drafts(self) -> None:
        self.memory -= sum(map(memory_of, self._drafts.values()))
        self._drafts, self._spilled_drafts = {}, {}

    def commit(self) -> None:
        """It touches no file, so it cannot fail half way."""
        if not self.largest:  # no client has ever had a state
            self._drafts = {}
        for client in (*self._drafts, *self._spilled_drafts):
            self.memory -= memory_of(self._recent.pop(client, {}))
            self._unwritten_memory -= self._unwritten.pop(client, 0)
            self._places[client] = self._spilled_drafts.get(client, 0)
            if self._writing:
                self._changed.add(client)
            if state := self._drafts.get(client):
                self._recent[client], self._unwritten[client] = state, memory_of(state)
                self._unwritten_memory += self._unwritten[client]
        self._drafts, self._spilled_drafts = {}, {}

    def write_ahead(self) -> None:
        """Between rounds. If the states outgrow the budget, write the older half before it has to go."""
        if self._writing and self._writing.done():
            self.wait()
        if self._writing or not self._has_spilled:
            return
        if oldest := _first_of(self._unwritten.items(), self._unwritten_memory - self._budget / 2):
            states = {client: self._recent[client] for client in oldest}
            self._writing = in_background(lambda: _write(self.segments, states))

    def flush(self, record: Callable[[Array], None]) -> None:
        """Begin to make every state durable. `record` then gets a row for each: its client and its `Place`.

        It runs in the background too, and may delete the files that the last two flushes do not name.
        """
        self.wait()
        places, states = self._places.copy(), {client: self._recent[client] for client in self._unwritten}

        def work() -> Written:
            written = _write(self.segments, states, will_be_read=self._has_spilled)
            _note(places, written)
            _note(places, moved := _compact(self.segments, places))
            self.segments.seal()
            clients = np.flatnonzero(places[:, _LENGTH])
            record(np.column_stack([clients, places[clients]]))
            return written | moved

        self._writing, self._is_flushing = in_background(work), True

    def wait(self) -> None:
        """Until nothing is being written. A failure of the write is raised here, once."""
        if not (writing := self._writing):
            return
        wait([writing])
        changed, self._changed = self._changed, set()
        self._writing, self._is_flushing = None, False
        self._take_up({client: at for client, at in writing.result().items() if client not in changed})

    def adopt(self, index: Array) -> None:
        """Take up what `flush` recorded, once every record has passed its checksum."""
        for row in index:
            self.segments.read(Place(*row[1:].tolist()))
        self._places[index[:, 0]] = index[:, 1:]
        self.largest = int(self._places[:, _LENGTH].max())

    def _take_up(self, written: Written) -> None:
        _note(self._places, written)
        self._unwritten_memory -= sum(self._unwritten.pop(client, 0) for client in written)

    def _spill(self) -> None:
        self._has_spilled, oldest = True, self._excess(self._recent)
        if any(client in self._unwritten for client in oldest):
            self.wait()
            self._take_up(_write(self.segments, {c: self._recent[c] for c in oldest if c in self._unwritten}))
        for client in oldest:
            self.memory -= memory_of(self._recent.pop(client))
        if drafts := self._excess(self._drafts):
            self.wait()
            self._spilled_drafts |= _write(self.segments, {client: self._drafts[client] for client in drafts})
            self.memory -= sum(memory_of(self._drafts.pop(client)) for client in drafts)

    def _excess(self, states: Mapping[int, SavedState]) -> list[int]:
        """The oldest clients, which must spill so that the other states fit the budget."""
        sizes = ((client, memory_of(state)) for client, state in states.items() if state)
        return _first_of(sizes, self.memory - self._budget)


def _first_of(sizes: Iterable[tuple[int, int]], total: float) -> list[int]:
    """The first clients, until their sizes reach `total`."""
    clients = []
    for client, size in sizes:
        if total <= 0:
            break
        clients.append(client)
        total -= size
    return clients


def _write(segments: Segments, states: dict[int, SavedState], will_be_read: bool = True) -> Written:
    """It empties `states` as it goes, so that one which has been replaced meanwhile is freed."""
    clients = list(states)

    def records() -> Iterator[Record]:
        for client in clients:
            state = states.pop(client)  # which holds its slot until the record has been written
            yield state.record() if isinstance(state, SharedState) else [encode(loaded(state))]

    return dict(zip(clients, segments.append(records(), will_be_read) if clients else [], strict=True))


def _note(places: Array, written: Written) -> None:
    if written:
        places[list(written)] = list(written.values())


def _compact(segments: Segments, places: Array) -> Written:
    """Empty each sealed file that is mostly outdated. So at most as much is copied as has changed."""
    live = np.bincount(places[:, _SEGMENT], places[:, _LENGTH])
    sparse = [n for n in np.flatnonzero(live).tolist() if segments.is_sparse(n, live[n])]
    clients = np.flatnonzero(np.isin(places[:, _SEGMENT], sparse)).tolist()
    records: Iterator[Record] = ([segments.read(Place(*places[client].tolist()))] for client in clients)
    return dict(zip(clients, segments.append(records) if clients else [], strict=True))
