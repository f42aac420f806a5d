"""Measures the terms of a round's cost on W1, and works out where more actors stop helping.

    python benchmarks/costs.py

The terms are CPU times, so eight actors can be measured on fewer cores. The network is not in them.
"""

import math
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
from rich.console import Console
from rich.table import Table

import rayfl

WORKLOAD = Path(__file__).parent / "workloads" / "w1.yaml"
FEW, MANY = 2, 8  # actors, each of which gets one task in a round
FIRST, LAST = 10, 70  # the rounds between which the times are taken


class Clock(rayfl.Callback):
    def __init__(self) -> None:
        self.readings: list[dict[str, float]] = []

    def on_round(self, row: dict[str, float]) -> None:
        if row["round"] not in (FIRST, LAST):
            return
        seconds = {"DriverActor": 0.0, "ClientActor": 0.0}
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                for kind in seconds:
                    if "".join(process.cmdline()).startswith(f"ray::{kind}"):
                        seconds[kind] += sum(process.cpu_times()[:2])
        self.readings.append(seconds)

    def per_round(self, kind: str) -> float:
        return (self.readings[1][kind] - self.readings[0][kind]) / (LAST - FIRST)


def measure(algorithm: str, actors: int) -> Clock:
    runtime = {"actors": actors, "gpus_per_actor": 0, "checkpoint_seconds": 3600}
    changes = {"algorithm": algorithm, "rounds": LAST + 3, "eval.clients": 2, "report": False}
    clock = Clock()
    with tempfile.TemporaryDirectory() as out:
        rayfl.run(WORKLOAD, out, overrides=changes | {"runtime": runtime}, quiet=True, callbacks=[clock])
    return clock


def main() -> None:
    table = Table("", "clients' work", "driver, fixed", "driver, each task", "best actors", "round", box=None)
    for algorithm in ("fedavg", "fedper"):
        few, many = measure(algorithm, FEW), measure(algorithm, MANY)
        work = few.per_round("ClientActor")
        each = (many.per_round("DriverActor") - few.per_round("DriverActor")) / (MANY - FEW)
        fixed = few.per_round("DriverActor") - FEW * each
        best = math.sqrt(work / each) if each > 0 else math.nan  # the least of work / A + fixed + each * A
        terms = (f"{1000 * seconds:.1f} ms" for seconds in (work, fixed, each))
        table.add_row(
            algorithm, *terms, f"{best:.0f}", f"{1000 * (work / best + fixed + each * best):.0f} ms"
        )
    Console(width=110).print(table)


if __name__ == "__main__":
    main()
