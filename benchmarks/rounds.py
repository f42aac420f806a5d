"""Times `rayfl run` against the plain loop, in turns, and with --peers against pfl and Flower too.

    python benchmarks/rounds.py [--repeats N] [--peers] [MEASURE ...]

Exits with 1 if a median misses its target. Run nothing else on the machine meanwhile.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from rich.console import Console
from rich.table import Table
from sides import IN_PROCESS, ON_RAY, Timing, peer, plain_loop, rayfl_run

Side = Callable[[], Timing]


@dataclass(frozen=True)
class Measure:
    """The first side is rayfl's. The target is for the second side's time over that."""

    sides: dict[str, Side]
    target: float | None
    time: str = "round"
    starts: dict[str, float] | None = None  # the most seconds to the end of round 1, by side


def without_ray() -> Timing:
    """Two runs at once, each in one process with half of W1's participants. Neither waits for the other."""
    half = "clients_per_round=50", "rounds=200"
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: rayfl_run("w1", *IN_PROCESS, *half), range(2))
    return first._replace(round=(first.round + second.round) / 2)


def measures(with_peers: bool) -> dict[str, Measure]:
    def sides(workload: str, *overrides: str, peers: bool = with_peers) -> dict[str, Side]:
        ours = partial(rayfl_run, workload, *ON_RAY, *overrides)
        own = {"rayfl": ours, "plain loop": partial(plain_loop, workload)}
        if peers:
            own |= {name: partial(peer, name, workload) for name in ("pfl", "flower")}
        return own

    short_w1 = partial(rayfl_run, "w1", "rounds=3")
    short_w3 = partial(rayfl_run, "w3", *ON_RAY, "rounds=3")
    return {
        "w1": Measure(sides("w1"), 4),
        "w2": Measure(sides("w2"), 3.5),
        "w3": Measure(sides("w3"), 1.17),
        "own_cnn": Measure(sides("own_cnn", peers=False), 3),
        "w1_unequal": Measure(sides("w1_unequal", peers=False), 3),
        "w1_fedprox": Measure(sides("w1_fedprox", peers=False), 3.5),
        "w1_scaffold": Measure(sides("w1_scaffold", peers=False), 3.5),
        "w1_scaffold_long": Measure(sides("w1_scaffold_long", peers=False), 3.5),
        "w2_moon": Measure(sides("w2_moon", peers=False), 2.5),
        "w2_fedpews": Measure(sides("w2_fedpews", peers=False), 2.5),
        "lp_ft": Measure(sides("lp_ft", peers=False), 2.5, "personalizing"),
        "fedpft": Measure(
            {
                "fedpft, 4 + 1 epochs": partial(short_w3, "algorithm=fedpft", "eval.panel=2"),
                "fedavg, 5 epochs": partial(short_w3, "train.epochs=5"),
            },
            2,
        ),
        # Ray's share of the round is one less this ratio.
        "ray_share": Measure({"on Ray": partial(rayfl_run, "w1", *ON_RAY), "without": without_ray}, 0.8),
        "start": Measure(
            {"on Ray": partial(short_w1, *ON_RAY), "in-process": partial(short_w1, *IN_PROCESS)},
            None,
            "start",
            {"on Ray": 10, "in-process": 5},
        ),
    }


def spread(values: list[float], digits: int) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def take(name: str, measure: Measure, repeats: int, table: Table) -> bool:
    """Adds the measure's rows to `table`, and says whether it met its targets."""
    timings: dict[str, list[Timing]] = {side: [] for side in measure.sides}
    for repeat in range(1, repeats + 1):
        for side, run in measure.sides.items():
            timing = run()
            timings[side].append(timing)
            shown = f"{getattr(timing, measure.time):.3f} s, start {timing.start:.1f} s"
            print(f"{name}, {side}, repeat {repeat}: {shown}, {timing.accuracy:.1%}", flush=True)

    seconds = {side: [getattr(timing, measure.time) for timing in own] for side, own in timings.items()}
    ours = next(iter(seconds.values()))
    verdicts = []
    for place, (side, own) in enumerate(timings.items()):
        ratios = [theirs / one for theirs, one in zip(seconds[side], ours, strict=True)]
        target = ""
        if measure.starts and side in measure.starts:
            verdicts.append(statistics.median(seconds[side]) < measure.starts[side])
            target = f"under {measure.starts[side]:g} s"
        elif place == 1 and measure.target:
            verdicts.append(statistics.median(ratios) >= measure.target)
            target = f"{measure.target:g}"
        table.add_row(
            name if place == 0 else "",
            side,
            spread(seconds[side], 3),
            spread(ratios, 2) if place > 0 else "",
            f"{target}: {'met' if verdicts[-1] else 'MISSED'}" if target else "",
            f"{statistics.median(timing.start for timing in own):.1f}",
            f"{statistics.median(timing.accuracy for timing in own):.1%}",
        )
    return all(verdicts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measures", nargs="*", help=f"of {', '.join(measures(False))}; default: all")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peers", action="store_true", help="after benchmarks/peers/install.py")
    arguments = parser.parse_args()
    known = measures(arguments.peers)
    if unknown := set(arguments.measures) - known.keys():
        parser.error(f"there is no measure {unknown.pop()!r}")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")

    headings = ("", "", "seconds", "over the first", "target", "start, s", "accuracy")
    table = Table(*headings, title="Median (range)", box=None)
    met = [take(name, known[name], arguments.repeats, table) for name in arguments.measures or known]
    Console(width=120).print(table)
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
