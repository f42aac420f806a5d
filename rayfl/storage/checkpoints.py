"""A run's resumable state. The newest two checkpoints are kept, and those of their best rounds.

Each is one safetensors file, with the server's state and an index of where in clients/ each client's
lies. So it writes only the clients that have changed.
"""

import json
import math
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from rayfl.core.errors import InputError
from rayfl.core.tensors import Tensors, copied, digest, flatten, unflatten
from rayfl.data.dataset import Array
from rayfl.storage.client_store import ClientStore
from rayfl.storage.files import FORMAT, PARTIAL_SUFFIX, DamagedFileError, atomically
from rayfl.storage.run_state import Broadcast, RunState
from rayfl.storage.segments import Place, Segments, decode

_CONCLUDED = "_concluded"  # such a name sorts after that of its round
Log = list[dict[str, Any]]  # a row for each round


class DamagedCheckpointsError(InputError):
    """A run has checkpoints, but none is whole."""


def save_tensors(path: Path, tensors: Tensors) -> None:
    """With the format's version and a checksum."""
    # safetensors refuses tensors that share memory.
    seen: set[int] = set()
    separate = {}
    for name, tensor in tensors.items():
        address = tensor.untyped_storage().data_ptr()
        separate[name] = (tensor.clone() if address in seen else tensor).contiguous()
        seen.add(address)
    with atomically(path) as scratch:
        save_file(separate, scratch, {"rayfl_format": str(FORMAT), "sha256": digest(tensors).hex()})


def load_tensors(path: Path) -> Tensors:
    try:
        with safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            tensors = copied({name: file.get_tensor(name) for name in names})
    except (SafetensorError, OSError) as error:
        raise DamagedFileError(f"{path} is damaged ({error})") from error
    if metadata.get("sha256") != digest(tensors).hex():
        raise DamagedFileError(f"{path} is damaged (its checksum is wrong)")
    return tensors


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._clients = folder / "clients"
        self._last_good: dict[Path, set[int]] = {}  # the one restored or saved last, with its segments

    def paths(self) -> list[Path]:
        """Newest first."""
        return sorted(self._folder.glob("round-*.safetensors"), reverse=True)

    def last_round(self) -> int:
        """By the files' names."""
        numbers = (number for path in self.paths() for number in re.findall(r"\d+", path.name))
        return max(map(int, numbers), default=0)

    def files(self) -> list[Path]:
        """All that a copy needs, with the files that others refer to first."""
        return [*sorted(self._clients.glob("*.states")), *reversed(self.paths())]

    def remove_unused_segments(self) -> None:
        """Delete what a killed process had spilled. If any checkpoint cannot be read, nothing goes."""
        with suppress(SafetensorError, OSError):
            named: set[int] = set()
            for path in self.paths():
                named |= _segments_named_by(path)
            Segments(self._clients).keep_only(named)

    def new_store(self, clients: int, budget: float) -> ClientStore:
        return ClientStore(clients, Segments(self._clients), budget)

    def save(self, state: RunState, log: Log, keep: Collection[int] = ()) -> None:
        self.begin_saving(state, log, keep=keep)
        state.clients.wait()

    def begin_saving(
        self, state: RunState, log: Log, then: Callable[[], None] = lambda: None, keep: Collection[int] = ()
    ) -> None:
        """Save in the background, and call `then` there. The state may move on meanwhile.

        The log goes in the same file, so the two always end at the same round. Only a concluded state may be
        of an earlier one, the best. The checkpoints of the rounds in `keep` are not deleted.
        """
        path = self._path(max(state.round, len(log)), state.is_concluded)
        encoded = np.frombuffer(bytearray(json.dumps(log).encode()), np.uint8)
        arrays = {"visits": state.visits.copy(), "last_visit": state.last_visit.copy(), "log": encoded}
        arrays |= {f"logged/{name}": values.copy() for name, values in state.logged.items()}
        if state.round < len(log):
            arrays["round"] = np.array(state.round)
        tensors = state.server_tensors() | {name: torch.from_numpy(a) for name, a in arrays.items()}
        tensors |= flatten({"schedule": state.schedule})

        def record(index: Array) -> None:
            save_tensors(path, tensors | {"clients": torch.from_numpy(index)})
            self._remove_older({path: _segments_of(index)}, keep)
            then()

        state.clients.flush(record)

    def _path(self, round: int, is_concluded: bool = False) -> Path:
        return self._folder / f"round-{round:08d}{_CONCLUDED if is_concluded else ''}.safetensors"

    def _remove_older(self, newest: dict[Path, set[int]], rounds_to_keep: Collection[int]) -> None:
        kept, self._last_good = self._last_good | newest, newest
        for path in set(map(self._path, rounds_to_keep)) - kept.keys():
            with suppress(SafetensorError, OSError):  # whoever needs it will report that it is damaged
                kept[path] = _segments_named_by(path)
        # Partial files are from a process that was killed.
        for other in {*self.paths(), *self._folder.glob(f"*{PARTIAL_SUFFIX}")} - kept.keys():
            other.unlink()
        Segments(self._clients).keep_only(set().union(*kept.values()))

    def restore(
        self,
        warn: Callable[[str], None],
        budget: float = math.inf,
        rounds: int = 0,
        has_stopped: Callable[[Log], bool] = lambda log: False,
    ) -> tuple[RunState, Log] | None:
        """The newest whole checkpoint, if any.

        One that concluded a run of fewer `rounds` is passed over, unless that run `has_stopped` early.
        """
        problems = []
        for path in self.paths():
            try:
                parts = unflatten(load_tensors(path))
                log = json.loads(parts["log"].numpy().tobytes())
                if _is_concluded(path) and len(log) < rounds and not has_stopped(log):
                    continue
                state = self._state(path, parts, len(log), budget)
            except DamagedFileError as error:
                problems.append(str(error))
                continue
            for problem in problems:
                warn(f"{problem}. Going back to round {len(log)}.")
            self._last_good = {path: _segments_of(parts["clients"].numpy())}
            return state, log
        if problems:
            raise self._damaged("; ".join(dict.fromkeys(problems)))
        return None

    def restore_round(self, round: int, budget: float = math.inf) -> RunState:
        """Of a round that was kept."""
        path = self._path(round)
        try:
            return self._state(path, unflatten(load_tensors(path)), round, budget)
        except DamagedFileError as error:
            raise self._damaged(str(error)) from error

    def restore_final(self, best_round: int | None, budget: float = math.inf) -> RunState | None:
        """The state that a finished run has scored."""
        if best_round and not any(map(_is_concluded, self.paths()[:1])):
            return self.restore_round(best_round, budget)
        restored = self.restore(lambda _: None, budget)
        return restored[0] if restored else None

    def read_final(self, best_round: int | None, client: int | None) -> Tensors:
        """From that state, a client's saved tensors or else the server's, without reading the others'."""
        if not (paths := self.paths()):
            return {}
        try:
            parts = unflatten(
                load_tensors(
                    self._path(best_round) if best_round and not _is_concluded(paths[0]) else paths[0]
                )
            )
            if client is None:
                return parts.get("server", {})
            rows = [row[1:] for row in parts["clients"].tolist() if row[0] == client]
            return decode(Segments(self._clients).read(Place(*rows[0]))) if rows else {}
        except DamagedFileError as error:
            raise self._damaged(str(error)) from error

    def _state(self, path: Path, parts: dict[str, Any], rounds: int, budget: float) -> RunState:
        visits, last_visit, index = (parts[k].numpy() for k in ("visits", "last_visit", "clients"))
        clients = self.new_store(len(visits), budget)
        clients.adopt(index)
        return RunState(
            round=int(parts.get("round", rounds)),
            broadcast=Broadcast(parts.get("weights", {}), parts.get("broadcast", {})),
            server=parts.get("server", {}),
            visits=visits,
            last_visit=last_visit,
            clients=clients,
            is_concluded=_is_concluded(path),
            logged={name: values.numpy() for name, values in parts.get("logged", {}).items()},
            schedule=parts.get("schedule", {}),
        )

    def _damaged(self, problem: str) -> DamagedCheckpointsError:
        return DamagedCheckpointsError(f"{problem}. To train from the start, delete {self._folder}.")


def _is_concluded(path: Path) -> bool:
    return path.stem.endswith(_CONCLUDED)


def _segments_named_by(path: Path) -> set[int]:
    with safe_open(path, "np") as file:
        return _segments_of(file.get_tensor("clients"))


def _segments_of(index: Array) -> set[int]:
    return set(np.unique(index[:, 1]).tolist())
