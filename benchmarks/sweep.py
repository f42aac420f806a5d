"""Times `rayfl tune` on 24 personalization trials against running each by itself with `rayfl run`.

    python benchmarks/sweep.py [--separate N]

The separate runs differ only in a learning rate, so by default a few are timed and stand for all 24.
Exits with 1 if the ratio misses its target. Run nothing else on the machine meanwhile.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

from commands import python

import rayfl

SWEEP = Path(__file__).parent / "workloads" / "sweep.yaml"
TARGET = 8.0


def timed(*arguments: object) -> float:
    started = time.perf_counter()
    python("-m", "rayfl", *arguments)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--separate", type=int, default=3, choices=range(1, 25), metavar="N", help="runs to time"
    )
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        sweep_seconds = timed("tune", SWEEP, "--out", Path(scratch, "sweep"))
        sweep = rayfl.load_sweep(Path(scratch, "sweep"))
        trials = sweep.trials.to_pylist()
        seconds = []
        for number, trial in enumerate(trials[: arguments.separate]):
            out = Path(scratch, str(number))
            seconds.append(timed("run", sweep.path / trial["folder"] / "config.yaml", "--out", out))
            alone = rayfl.load(out)
            if alone.summary["fingerprints"]["ft"] != trial["personalized_fingerprint"]:
                sys.exit(f"trial {number} did other work than its separate run")

    total = statistics.mean(seconds) * len(trials)
    ratio = total / sweep_seconds
    stage = alone.summary["training"]["seconds"]
    print(f"sweep of {len(trials)} trials: {sweep_seconds:.0f} s")
    each = ", ".join(f"{one:.1f}" for one in seconds)
    print(f"separate runs: {each} s (rounds: {stage:.0f} s), so {total:.0f} s for all")
    print(f"ratio {ratio:.1f}, target {TARGET:g} {'met' if ratio >= TARGET else 'MISSED'}")
    sys.exit(ratio < TARGET)


if __name__ == "__main__":
    main()
