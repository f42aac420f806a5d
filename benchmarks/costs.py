"""Measures the terms of a round's cost on W1, and works out where more actors stop helping.

    python benchmarks/costs.py

The terms are CPU times, so eight actors can be measured on fewer cores. The prediction is for nodes of 16
cores, with links of 10 Gb/s.
"""

import math
import statistics
import tempfile
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import NamedTuple

import psutil
from rich.console import Console
from rich.table import Table

import rayfl

HERE = Path(__file__).parent
FEW, MANY = 2, 8  # actors
REPEATS = 5  # each term is a difference between two runs, so a drifting machine disturbs it
FIRST, LAST = 10, 70  # the rounds between which the times are taken
MODEL_BYTES, LINK_BYTES_A_SECOND, NODE_CORES = 797_000, 1.25e9, 16


class Terms(NamedTuple):
    """In seconds."""

    work: float
    fixed: float
    driver_call: float
    actor_call: float

    def round_on(self, actors: int) -> float:
        levels = math.ceil(math.log2(math.ceil(actors / NODE_CORES)))
        level = 2 * MODEL_BYTES / LINK_BYTES_A_SECOND + self.driver_call + self.actor_call
        return self.work / actors + self.fixed + self.actor_call + self.driver_call * actors + levels * level


class Clock(rayfl.Callback):
    def __init__(self) -> None:
        self.readings: list[dict[str, float]] = []

    def on_round(self, row: dict[str, float]) -> None:
        if row["round"] not in (FIRST, LAST):
            return
        seconds = 0.0
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if "".join(process.cmdline()).startswith("ray::ClientActor"):
                    seconds += sum(process.cpu_times()[:2])
        self.readings.append(row | {"actors_cpu": seconds})

    def per_round(self, name: str) -> float:
        return (self.readings[1][name] - self.readings[0][name]) / (LAST - FIRST)


def measure(algorithm: str, is_remote: bool, actors: int) -> Clock:
    changes = {
        "algorithm": {"name": f"{HERE / 'stand_ins.py'}:Counted{algorithm}", "is_remote": is_remote},
        "rounds": LAST + 3,
        "eval.clients": 2,
        "report": False,
        "runtime": {"actors": actors, "gpus_per_actor": 0, "checkpoint_seconds": 3600},
    }
    clock = Clock()
    with tempfile.TemporaryDirectory() as out:
        rayfl.run(HERE / "workloads" / "w1.yaml", out, overrides=changes, quiet=True, callbacks=[clock])
    return clock


def terms_of(algorithm: str, is_remote: bool) -> Terms:
    few, many = (measure(algorithm, is_remote, actors) for actors in (FEW, MANY))

    def line(name: str) -> tuple[float, float]:
        """Its time without any call, and that for each."""
        slope = (many.per_round(name) - few.per_round(name)) / (
            many.per_round("calls") - few.per_round("calls")
        )
        return few.per_round(name) - slope * few.per_round("calls"), slope

    (fixed, driver_call), (work, actor_call) = line("driver_cpu"), line("actors_cpu")
    return Terms(work, fixed, driver_call, actor_call)


def main() -> None:
    found = {}
    for algorithm, is_remote in product(("FedAvg", "FedPer"), (False, True)):
        repeats = [terms_of(algorithm, is_remote) for _ in range(REPEATS)]
        where = "a cluster" if is_remote else "one machine"
        found[f"{algorithm}, {where}"] = Terms(*map(statistics.median, zip(*repeats, strict=True)))
    measured = Table("", "clients' work", "driver, fixed", "driver, each call", "actor, each call", box=None)
    for algorithm, terms in found.items():
        measured.add_row(algorithm, *(f"{1000 * seconds:.1f} ms" for seconds in terms))
    cores, on_cluster = (4, 16, 64, 256, 1000), found["FedAvg, a cluster"]
    predicted = Table("work", *(f"{count} cores" for count in cores), "best", title="Predicted", box=None)
    for work in (on_cluster.work, 2.5, 25, 250, 2500):
        round_on = on_cluster._replace(work=work).round_on
        best = [min(range(1, count + 1), key=round_on) for count in cores]
        predicted.add_row(f"{work:.2f} s", *(f"{round_on(actors):.3f} s" for actors in best), str(best[-1]))
    Console(width=110).print(measured, predicted)


if __name__ == "__main__":
    main()
