"""The cohort engine against the loop engine on sequence models, on one core. `auto`'s rule rests on this.

    python benchmarks/sequence_engines.py [--repeats N] [CASE ...]

Both engines play the same rounds in one process, in turns, on made-up token ids. The figures are ratios of
CPU time. Exits with 1 if `auto` takes an engine that needs over 1.2 times as long as the other.
"""

import argparse
import statistics
import sys
import time
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from rayfl.config.reading import read_experiment
from rayfl.runner.preparation import prepare
from rayfl.simulation.devices import repeatable
from rayfl.simulation.executor import LocalExecutor
from rayfl.simulation.job import Job
from rayfl.simulation.process import keep_freed_memory
from rayfl.simulation.rounds import first_state, run_round

STEPS, IDS, CLASSES = 2, 80, 4
LARGEST_LOSS = 1.2


class Gru(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.embedding, self.gru = nn.Embedding(IDS, 8), nn.GRU(8, hidden, batch_first=True)
        self.head = nn.Linear(hidden, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.gru(self.embedding(x))[0][:, -1])


class TextCnn(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding, self.conv = nn.Embedding(IDS, width), nn.Conv1d(width, width, 5)
        self.head = nn.Linear(width, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.conv(self.embedding(x).transpose(1, 2)).relu().amax(2))


class Case(NamedTuple):
    model: Any
    length: int = 80
    batch_size: int = 10
    clients: int = 16  # in a round
    task: str = "classification"
    is_ragged: bool = False  # whether the lengths are spread evenly from 2 to `length`


def lstm(hidden: int) -> dict[str, Any]:
    return {"name": "lstm", "hidden": hidden, "layers": 1}


CASES = {
    "lstm": Case("lstm", clients=4, task="next_token"),
    "lstm_64": Case(lstm(64)),
    "lstm_32": Case(lstm(32), task="next_token"),
    "lstm_64_short": Case(lstm(64), 20, is_ragged=True),
    "lstm_64_short_two_clients": Case(lstm(64), 20, clients=2, is_ragged=True),
    "gru_64": Case({"name": f"{__file__}:Gru", "hidden": 64}),
    "gru_256": Case({"name": f"{__file__}:Gru", "hidden": 256}, clients=4),
    "transformer": Case("transformer", clients=8, task="next_token"),
    "transformer_short": Case("transformer", 20, is_ragged=True),
    "cnn_16": Case({"name": f"{__file__}:TextCnn", "width": 16}),
    "cnn_100": Case({"name": f"{__file__}:TextCnn", "width": 100}, batch_size=50),
    "linear": Case("linear", is_ragged=True),
    "linear_next_token": Case("linear", task="next_token"),
}


def job_of(case: Case, engine: str) -> Job:
    samples, random = STEPS * case.batch_size + 1, np.random.default_rng(0)
    x = list(random.integers(1, IDS, (case.clients * samples, case.length)))
    if case.is_ragged:
        x = [row[: random.integers(2, case.length + 1)] for row in x]
    source = {"x": x} if case.task == "next_token" else {"x": x, "y": np.arange(len(x)) % CLASSES}
    data = {"source": source, "partition": {"name": "iid", "clients": case.clients}}
    experiment = {
        "data": data | {"split": {"val": 0, "test": 1 / samples}},
        "task": case.task,
        "model": case.model,
        "train": {"batch_size": case.batch_size, "lr": 0.01},
        "engine": engine,
        "runtime": {"backend": "local", "gpus_per_actor": 0},
    }
    return prepare(read_experiment(experiment)).job


def speed_up(loop: Job, cohort: Job, repeats: int) -> float:
    """The median of the loop engine's time over the cohort engine's."""
    sides = [(job, first_state(job), LocalExecutor(job, use_gpu=False)) for job in (loop, cohort)]
    ratios = []
    for _ in range(1 + repeats):
        seconds = []
        for side in sides:
            with repeatable(side[0]):
                began = time.process_time()
                run_round(*side)
                seconds.append(time.process_time() - began)
        ratios.append(seconds[0] / seconds[1])
    return statistics.median(ratios[1:])  # the first round also traces the model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; default: all")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"there is no case {unknown.pop()!r}")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")

    keep_freed_memory()
    losses = []
    for case in arguments.cases or CASES:
        auto, loop, cohort = (job_of(CASES[case], engine) for engine in ("auto", "loop", "cohort"))
        gain = speed_up(loop, cohort, arguments.repeats)
        size = cohort.engine.cohort_size
        print(f"{case:28}{gain:5.2f} in cohorts of {size}; auto takes {auto.engine.name}", flush=True)
        losses.append(gain if auto.engine.name == "loop" else 1 / gain)
    sys.exit(max(losses) > LARGEST_LOSS)


if __name__ == "__main__":
    main()
