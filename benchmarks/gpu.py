"""Tests and times rayfl on this machine's GPU, with neither Ray nor a network.

    python benchmarks/gpu.py [--out DIR] [STEP ...]

Each step ends within ten minutes. The step `fedpft` needs longer in all: it stops in time, and goes on where
it stopped when it is run again. Fashion-MNIST and CIFAR-10 must be in rayfl's cache. `data` puts them there,
and is the one step that needs a network. Exits with 1 if a step fails or a goal is missed.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from commands import python
from rich.console import Console
from rich.table import Table
from rounds import Measure, take
from sides import HERE, file_of, plain_loop, rayfl_run

import rayfl
from rayfl.simulation.devices import describe_device, gpu_count, pick_device

ROOT = HERE.parent
LOCAL = "runtime.backend=local"
STEP_SECONDS = 540
GOALS = {"w1": 20, "w2": 10, "w3": 3, "w1_fedprox": None}  # times as fast as the plain loop on the same GPU
PAPER = ROOT / "examples" / "paper_scale" / "fedpft.yaml"
# Five local epochs each, as in the paper.
PAPER_METHODS = {
    "fedpft": (),
    **{name: (f"algorithm={name}", "train.epochs=5") for name in ("fedavg", "fedper", "fedbn", "local")},
    "fedrep": ("algorithm={name: fedrep, head_epochs: 4}",),
}


def data(_: Path) -> bool:
    for workload in ("w1", "w3"):
        python("-m", "rayfl", "inspect", file_of(workload), LOCAL)
    return True


def tests(_: Path) -> bool:
    command = sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/gpu"
    return subprocess.run(command, cwd=ROOT, timeout=STEP_SECONDS).returncode == 0


def same_bits(_: Path) -> bool:
    """Each in a new process: a run, the same again, and one that is resumed."""

    def fingerprint(workload: str, *stops: int) -> str:
        with tempfile.TemporaryDirectory() as out:
            for rounds in stops:
                overrides = LOCAL, "report=false", "eval.clients=10", f"rounds={rounds}"
                python("-m", "rayfl", "run", file_of(workload), *overrides, "--out", out)
            return rayfl.load(out).fingerprint

    are_same = True
    for workload in ("w1_scaffold", "w2_fedpews", "w3"):
        # A warmup that is a share of the rounds would change with their number.
        resumed = (3,) if workload == "w2_fedpews" else (1, 3)
        found = [fingerprint(workload, *stops) for stops in ((3,), (3,), resumed)]
        print(f"{workload}: {', '.join(found)}", flush=True)
        are_same &= len(set(found)) == 1
    return are_same


def against_the_plain_loop(workload: str, _: Path) -> bool:
    sides = {
        "rayfl": partial(rayfl_run, workload, LOCAL),
        "plain loop": partial(plain_loop, workload, "cuda"),
    }
    table = Table("", "", "seconds", "over rayfl", "goal", "start, s", "accuracy", box=None)
    is_met = take(workload, Measure(sides, GOALS[workload]), 3, table)
    Console(width=120).print(table)
    return is_met


def fedpft(out: Path) -> bool:
    """It takes up the first of the runs that has not finished."""
    folders = {name: out / name for name in PAPER_METHODS}
    left = [name for name, folder in folders.items() if not _has_finished(folder)]
    if left:
        overrides = LOCAL, "eval.diagnostics=[]", *PAPER_METHODS[left[0]]
        command = sys.executable, "-m", "rayfl", "run", PAPER, *overrides, "--out", folders[left[0]]
        with subprocess.Popen(command) as run:
            try:
                if run.wait(STEP_SECONDS):
                    return False
            except subprocess.TimeoutExpired:
                run.terminate()  # it writes a checkpoint
    if left := [name for name in left if not _has_finished(folders[name])]:
        print(f"Run the step fedpft again. These have not finished: {', '.join(left)}.")
    else:
        print(python("-m", "rayfl", "report", *folders.values(), "--out", out / "comparison"))
    return True


def _has_finished(folder: Path) -> bool:
    return (folder / "summary.json").exists() and rayfl.load(folder).status == "finished"


STEPS: dict[str, Callable[[Path], bool]] = {
    "tests": tests,
    "same_bits": same_bits,
    **{workload: partial(against_the_plain_loop, workload) for workload in GOALS},
    "fedpft": fedpft,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("steps", nargs="*", help=f"data, or of {', '.join(STEPS)}; default: all of those")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-bench"), help="for the runs of fedpft")
    arguments, known = parser.parse_args(), {"data": data} | STEPS
    if unknown := set(arguments.steps) - known.keys():
        parser.error(f"there is no step {unknown.pop()!r}")
    if arguments.steps != ["data"] and not gpu_count():
        parser.error("PyTorch finds no GPU. `make gpu-check` runs the tests on a stand-in.")
    failed = []
    for name in arguments.steps or STEPS:
        print(f"The step {name}, on {describe_device(pick_device(use_gpu=True))}", flush=True)
        if not known[name](arguments.out):
            failed.append(name)
    sys.exit(f"These failed or missed their goal: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
