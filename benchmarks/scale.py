"""Times a round of 100 participants among 1,000 clients and among 1,000,000, and watches the memory.

    python benchmarks/scale.py [--repeats N] [ALGORITHM ...]

Exits with 1 if a target is missed. Needs Linux; run nothing else on the machine meanwhile.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from rich.console import Console
from rich.table import Table
from rounds import spread
from sides import WARMUP_ROUNDS

import rayfl

WORKLOAD = Path(__file__).parent / "workloads" / "scale.yaml"
FEW, MANY = 1_000, 1_000_000
MOST_RATIO, MOST_BYTES, MOST_GROWTH = 1.1, 6e9, 1.05


class Measured(NamedTuple):
    seconds: float  # for a round, with everything between rounds, such as checkpoints
    peak: float  # of the process tree, from start to report
    growth: float  # of its memory, from a quarter of the way through the rounds to nearly their end


def tree_memory(root: psutil.Process) -> int:
    """Pages that processes share count once."""
    total = 0
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def measure(algorithm: str, clients: int) -> Measured:
    overrides = f"algorithm={algorithm} data.partition.clients={clients} data.source.samples={21 * clients}"
    if clients == FEW:  # only the large federation's memory is watched for growth
        overrides += " rounds=200"
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "rayfl", "run", str(WORKLOAD), *overrides.split(), "--out", out]
        process = psutil.Popen(command, stdout=subprocess.DEVNULL)
        samples = []
        began = None
        while process.poll() is None:
            with suppress(psutil.Error):
                samples.append((time.time(), tree_memory(process)))
            if began is None and (board := list(Path(out).glob("tensorboard/*"))):
                began = float(board[0].name.split(".")[3])  # the driver opens it just before round 1
            time.sleep(2)
        if process.returncode or began is None:
            sys.exit(f"{algorithm} with {clients:,} clients failed")
        elapsed = rayfl.load(out).rounds["elapsed"].to_numpy()
    times, memory = np.array(samples).T
    middle, end = np.interp(began + elapsed[[len(elapsed) // 4, -len(elapsed) // 20]], times, memory)
    seconds = (elapsed[-1] - elapsed[WARMUP_ROUNDS - 1]) / (len(elapsed) - WARMUP_ROUNDS)
    print(
        f"{algorithm}, {clients:,} clients: {seconds:.4f} s, {middle / 1e9:.2f} to {end / 1e9:.2f} GB",
        flush=True,
    )
    return Measured(seconds, memory.max(), end / middle)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("algorithms", nargs="*", default=["fedavg", "fedper"])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    headings = ("", f"{FEW:,}, s", f"{MANY:,}, s", "ratio", "peak, GB", "growth", "targets")
    table = Table(*headings, title="A round: median (range)", box=None)
    missed = False
    for algorithm in arguments.algorithms:
        pairs = [(measure(algorithm, FEW), measure(algorithm, MANY)) for _ in range(arguments.repeats)]
        ratios = [many.seconds / few.seconds for few, many in pairs]
        peak = max(many.peak for _, many in pairs)
        growth = max(many.growth for _, many in pairs)
        met = statistics.median(ratios) <= MOST_RATIO and peak < MOST_BYTES and growth <= MOST_GROWTH
        missed |= not met
        table.add_row(
            algorithm,
            *(spread([measured.seconds for measured in side], 4) for side in zip(*pairs, strict=True)),
            spread(ratios, 2),
            f"{peak / 1e9:.2f}",
            f"{growth - 1:+.1%}",
            "met" if met else "MISSED",
        )
    Console(width=120).print(table)
    sys.exit(missed)


if __name__ == "__main__":
    main()
