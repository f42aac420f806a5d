"""The programs that are compared. Each runs a workload in a process of its own, and gives its timing."""

import json
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from commands import python

import rayfl

HERE = Path(__file__).parent
WARMUP_ROUNDS = 2
ON_RAY = ("runtime.actors=2", "runtime.gpus_per_actor=0")
IN_PROCESS = ("runtime.backend=local", "runtime.gpus_per_actor=0")


class Timing(NamedTuple):
    round: float  # seconds, with everything between rounds, such as checkpoints
    start: float  # from the command to the end of round 1
    personalizing: float | None  # with the scoring of the personal models
    accuracy: float

    @classmethod
    def of(cls, began: float, ends: list[float], accuracy: float, personalizing: float | None) -> "Timing":
        timed = ends[WARMUP_ROUNDS - 1 :]
        return cls((timed[-1] - timed[0]) / (len(timed) - 1), ends[0] - began, personalizing, accuracy)


def file_of(workload: str) -> Path:
    return HERE / "workloads" / f"{workload}.yaml"


def rayfl_run(workload: str, *overrides: str) -> Timing:
    with tempfile.TemporaryDirectory() as out:
        clock = f"runtime.callbacks={HERE / 'clock.py'}:Clock"
        began = time.time()
        python("-m", "rayfl", "run", file_of(workload), *overrides, clock, "--out", out)
        result = rayfl.load(out)
        ends = json.loads(Path(out, "ends.json").read_text())
        # A method's scores are saved as its last client is done.
        scored = sorted(path.stat().st_mtime for path in Path(out, "scores").iterdir())
    if personal := result.results.get("lp_ft"):
        return Timing.of(began, ends, personal["test"]["overall"], scored[-1] - scored[0])
    return Timing.of(began, ends, next(iter(result.results.values()))["test"]["pooled"], None)


def plain_loop(workload: str, device: str = "cpu") -> Timing:
    return _script(HERE / "plain_loop.py", file_of(workload), device)


def peer(name: str, workload: str) -> Timing:
    interpreter = HERE.parent / f".venv-{name}" / "bin" / "python"
    return _script(HERE / "peers" / f"{name}_fedavg.py", file_of(workload), interpreter=interpreter)


def _script(*arguments: object, interpreter: Path | None = None) -> Timing:
    began = time.time()
    printed = json.loads(python(*arguments, interpreter=interpreter).splitlines()[-1])
    return Timing.of(began, printed["ends"], printed["accuracy"], printed.get("personalizing"))
