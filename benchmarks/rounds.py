"""Times a round of `rayfl run` against the plain loop, in turns, on each workload.

    python benchmarks/rounds.py [--repeats N] [WORKLOAD ...]

Exits with 1 if a ratio misses its target. Run nothing else on the machine meanwhile.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from commands import python
from rich.console import Console
from rich.table import Table

import rayfl

HERE = Path(__file__).parent
TARGETS = {"w1": 2.0, "w2": 1.5}
WARMUP_ROUNDS = 2


class Timing(NamedTuple):
    seconds: float  # for a round, with everything between rounds, such as checkpoints
    accuracy: float

    @classmethod
    def of(cls, elapsed: list[float], accuracy: float) -> "Timing":
        return cls((elapsed[-1] - elapsed[WARMUP_ROUNDS - 1]) / (len(elapsed) - WARMUP_ROUNDS), accuracy)


def time_rayfl(workload: Path) -> Timing:
    with tempfile.TemporaryDirectory() as out:
        python("-m", "rayfl", "run", workload, "runtime.actors=2", "runtime.gpus_per_actor=0", "--out", out)
        result = rayfl.load(out)
    return Timing.of(result.rounds["elapsed"].to_pylist(), result.results["fedavg"]["test"]["pooled"])


def time_plain_loop(workload: Path) -> Timing:
    return Timing.of(**json.loads(python(HERE / "plain_loop.py", workload)))


def spread(values: list[float], digits: int) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=list(TARGETS), help=f"of {', '.join(TARGETS)}")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - TARGETS.keys():
        parser.error(f"there is no workload {unknown.pop()!r}")

    headings = ("", "rayfl, s", "plain loop, s", "ratio", "target", "accuracy")
    table, missed = Table(*headings, title="A round: median (range)", box=None), False
    for name in arguments.workloads:
        workload, pairs = HERE / "workloads" / f"{name}.yaml", []
        for repeat in range(arguments.repeats):
            ours, plain = time_rayfl(workload), time_plain_loop(workload)
            print(
                f"{name}, repeat {repeat + 1}: {ours.seconds:.3f} s against {plain.seconds:.3f} s", flush=True
            )
            pairs.append((ours, plain))
        ratios = [plain.seconds / ours.seconds for ours, plain in pairs]
        met = statistics.median(ratios) >= TARGETS[name]
        missed |= not met
        table.add_row(
            name,
            *(spread([timing.seconds for timing in side], 3) for side in zip(*pairs, strict=True)),
            spread(ratios, 2),
            f"{TARGETS[name]:g} {'met' if met else 'MISSED'}",
            " / ".join(f"{timing.accuracy:.1%}" for timing in pairs[-1]),
        )
    Console(width=110).print(table)
    sys.exit(missed)


if __name__ == "__main__":
    main()
