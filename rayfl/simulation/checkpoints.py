"""A run's resumable state: one safetensors file for each checkpoint, of which the newest two are kept."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from rayfl.core.errors import InputError
from rayfl.core.tensors import Tensors, copied, digest, unflatten
from rayfl.simulation.state import Broadcast, RunState
from rayfl.simulation.storage import FORMAT, PARTIAL_SUFFIX, atomically

_KEPT = 2
Log = list[dict[str, Any]]  # a row for each round


class DamagedFileError(Exception):
    pass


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

    def paths(self) -> list[Path]:
        """Newest first."""
        return sorted(self._folder.glob("round-*.safetensors"), reverse=True)

    def save(self, state: RunState, log: Log) -> None:
        """The log goes in the same file, so the two always end at the same round."""
        encoded = torch.frombuffer(bytearray(json.dumps(log).encode()), dtype=torch.uint8)
        path = self._folder / f"round-{state.round:08d}.safetensors"
        save_tensors(
            path,
            state.tensors()
            | {
                "visits": torch.from_numpy(state.visits),
                "last_visit": torch.from_numpy(state.last_visit),
                "log": encoded,
            },
        )
        for old in [other for other in self.paths() if other <= path][_KEPT:]:
            old.unlink()
        for leftover in self._folder.glob(f"*{PARTIAL_SUFFIX}"):  # from a process that was killed
            leftover.unlink()

    def restore(self, warn: Callable[[str], None]) -> tuple[RunState, Log] | None:
        """The newest checkpoint that is whole, if there are any."""
        problems = []
        for path in self.paths():
            try:
                parts = unflatten(load_tensors(path))
            except DamagedFileError as error:
                problems.append(str(error))
                continue
            log = json.loads(parts["log"].numpy().tobytes())
            for problem in problems:
                warn(f"{problem}. Going back to round {len(log)}.")
            broadcast = Broadcast(parts.get("weights", {}), parts.get("broadcast", {}))
            clients = {int(key): saved for key, saved in parts.items() if key.isdigit()}
            return RunState(
                len(log),
                broadcast,
                parts.get("server", {}),
                parts["visits"].numpy(),
                parts["last_visit"].numpy(),
                clients,
            ), log
        if problems:
            raise InputError(f"{'; '.join(problems)}. To train from the start, delete {self._folder}.")
        return None
