"""The contents of summary.json."""

import os
import platform
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any, Literal

import torch
from pydantic import BaseModel

from rayfl.core.notices import Caution
from rayfl.storage.files import FORMAT

Status = Literal["running", "finished", "diverged", "failed", "interrupted"]
# By label, then split, then metric.
Results = dict[str, dict[str, dict[str, float]]]
Mark = str | list[float]  # a hash, or a sketch of tensors
BuildRecord = dict[str, dict[str, Mark]]  # see config/build_record.py


class Summary(BaseModel):
    format: int = FORMAT
    status: Status = "running"
    error: str | None = None
    rounds: int = 0  # those done and saved
    best_round: int | None = None  # with early stopping, the one that is scored
    engine: str
    fingerprint: str | None = None
    results: Results = {}
    fingerprints: dict[str, str] = {}  # of each personalizer's models
    training: dict[str, float] = {}  # what the rounds add up to
    training_loss: Literal["task", "own"] | None = None  # which of the two `train_loss` is, if that is known
    test_errors: dict[str, dict[str, float]] = {}  # standard errors of the test scores, by label and metric
    logged: dict[str, dict[str, float | None]] = {}  # the last values that each method has logged, by label
    clients: int
    faulty_clients: int = 0  # under an `attack`. They are left out of the scores
    classes: list[str]
    notices: list[str] = []
    cautions: list[str] = []  # those of the notices that report something suspect
    inputs: dict[str, str]
    built: BuildRecord = {}
    changed_defaults: dict[str, Any] = {}  # when the folder was made; see config/defaults.py
    versions: dict[str, str]
    hardware: dict[str, Any] = {}

    def add_notices(self, notices: Iterable[str]) -> None:
        for notice in notices:
            if notice not in self.notices:
                self.notices.append(str(notice))
                if isinstance(notice, Caution):
                    self.cautions.append(str(notice))

    def marked_notices(self) -> list[str]:
        """The notices, with each caution as a `Caution`."""
        return [Caution(notice) if notice in self.cautions else notice for notice in self.notices]


def versions() -> dict[str, str]:
    packages = {name: version(name) for name in ("rayfl", "torch", "numpy", "ray")}
    return packages | {"python": platform.python_version()}


def hardware(devices: list[str]) -> dict[str, Any]:
    return {
        "platform": platform.platform(),
        "cpus": os.cpu_count(),
        "cpu_kernels": torch.backends.cpu.get_cpu_capability(),
        "devices": devices,
    }


def kind_of_hardware(described: dict[str, Any]) -> str:
    """All that the bits depend on."""
    return f"{', '.join(sorted(set(described['devices'])))} ({described['cpu_kernels']})"
