"""Takes measures in turns, and prints each beside its target."""

import argparse
import statistics
import sys
from collections.abc import Callable, Mapping
from typing import NamedTuple

from rich.console import Console
from rich.table import Table
from rounds import spread


class Target(NamedTuple):
    what: str
    measure: Callable[[], float]  # a ratio takes its two sides one after the other
    least: float | None = None
    most: float | None = None


def run_targets(description: str, targets: Mapping[str, Target]) -> None:
    """Exits with 1 if a median misses its target."""
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("measures", nargs="*", help=f"of {', '.join(targets)}; default: all")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.measures) - targets.keys():
        parser.error(f"there is no measure {unknown.pop()!r}")
    found: dict[str, list[float]] = {name: [] for name in arguments.measures or targets}
    for repeat in range(1, arguments.repeats + 1):
        for name, values in found.items():
            values.append(targets[name].measure())
            print(f"{name}, repeat {repeat}: {values[-1]:.3f}", flush=True)

    table, missed = Table("", "median (range)", "target", box=None), False
    for name, values in found.items():
        what, _, least, most = targets[name]
        is_met = (least or 0) <= statistics.median(values) <= (most or float("inf"))
        bound = f"at least {least:g}" if least else f"at most {most:g}"
        table.add_row(what, spread(values, 2), f"{bound}: {'met' if is_met else 'MISSED'}")
        missed |= not is_met
    Console(width=120).print(table)
    sys.exit(missed)
