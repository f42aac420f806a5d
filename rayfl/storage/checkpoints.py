"""A run's resumable state. The newest two checkpoints are kept.

Each is one safetensors file, with the server's state and an index of where in clients/ each client's
lies. So it writes only the clients that have changed.
"""

import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from rayfl.core.errors import InputError
from rayfl.core.tensors import Tensors, copied, digest, unflatten
from rayfl.data.dataset import Array
from rayfl.storage.client_store import ClientStore
from rayfl.storage.files import FORMAT, PARTIAL_SUFFIX, DamagedFileError, atomically
from rayfl.storage.run_state import Broadcast, RunState
from rayfl.storage.segments import Segments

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
                with safe_open(path, "np") as file:
                    named |= _segments_of(file.get_tensor("clients"))
            Segments(self._clients).keep_only(named)

    def new_store(self, clients: int, budget: float) -> ClientStore:
        return ClientStore(clients, Segments(self._clients), budget)

    def save(self, state: RunState, log: Log) -> None:
        self.begin_saving(state, log)
        state.clients.wait()

    def begin_saving(self, state: RunState, log: Log, then: Callable[[], None] = lambda: None) -> None:
        """Save in the background, and call `then` there. The state may move on meanwhile.

        The log goes in the same file, so the two always end at the same round.
        """
        suffix = _CONCLUDED if state.is_concluded else ""
        path = self._folder / f"round-{state.round:08d}{suffix}.safetensors"
        encoded = np.frombuffer(bytearray(json.dumps(log).encode()), np.uint8)
        arrays = {"visits": state.visits.copy(), "last_visit": state.last_visit.copy(), "log": encoded}
        tensors = state.server_tensors() | {name: torch.from_numpy(a) for name, a in arrays.items()}

        def record(index: Array) -> None:
            save_tensors(path, tensors | {"clients": torch.from_numpy(index)})
            self._remove_older({path: _segments_of(index)})
            then()

        state.clients.flush(record)

    def _remove_older(self, newest: dict[Path, set[int]]) -> None:
        kept, self._last_good = self._last_good | newest, newest
        # Partial files are from a process that was killed.
        for other in {*self.paths(), *self._folder.glob(f"*{PARTIAL_SUFFIX}")} - kept.keys():
            other.unlink()
        Segments(self._clients).keep_only(set().union(*kept.values()))

    def restore(
        self, warn: Callable[[str], None], budget: float = math.inf, rounds: int = 0
    ) -> tuple[RunState, Log] | None:
        """The newest whole checkpoint, if any. One that concluded a run of fewer `rounds` is passed over."""
        problems = []
        for path in self.paths():
            is_concluded = path.stem.endswith(_CONCLUDED)
            if is_concluded and path.name < f"round-{rounds:08d}":
                continue
            try:
                parts = unflatten(load_tensors(path))
                visits, last_visit, index = (parts[k].numpy() for k in ("visits", "last_visit", "clients"))
                clients = self.new_store(len(visits), budget)
                clients.adopt(index)
            except DamagedFileError as error:
                problems.append(str(error))
                continue
            log = json.loads(parts["log"].numpy().tobytes())
            for problem in problems:
                warn(f"{problem}. Going back to round {len(log)}.")
            self._last_good = {path: _segments_of(index)}
            broadcast = Broadcast(parts.get("weights", {}), parts.get("broadcast", {}))
            server = parts.get("server", {})
            return RunState(len(log), broadcast, server, visits, last_visit, clients, is_concluded), log
        if problems:
            listed = "; ".join(dict.fromkeys(problems))
            raise DamagedCheckpointsError(f"{listed}. To train from the start, delete {self._folder}.")
        return None


def _segments_of(index: Array) -> set[int]:
    return set(np.unique(index[:, 1]).tolist())
