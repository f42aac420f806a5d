"""The cohort engine against the loop engine on sequence models, on one core. The rule for `auto` rests on this.

    python benchmarks/sequence_engines.py [--repeats N] [CASE ...]

Both engines play the same rounds of 16 clients in one process, in turns, on made-up token ids. The figures are
ratios of CPU time. Exits with 1 if `auto` takes an engine that needs over 1.2 times as long as the other.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from rayfl.config.reading import read_experiment
from rayfl.runner.preparation import prepare
from rayfl.simulation.devices import repeatable
from rayfl.simulation.executor import LocalExecutor
from rayfl.simulation.job import Job
from rayfl.simulation.process import keep_freed_memory
from rayfl.simulation.rounds import first_state, run_round

CLIENTS, STEPS, IDS, CLASSES = 16, 2, 80, 4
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


# The model, the sequences' length and the batch size.
CASES: dict[str, tuple[Any, int, int]] = {
    "lstm": ("lstm", 80, 10),
    "lstm_64": ({"name": "lstm", "hidden": 64, "layers": 1}, 80, 10),
    "lstm_16": ({"name": "lstm", "hidden": 16, "layers": 1}, 20, 10),
    "gru_64": ({"name": f"{__file__}:Gru", "hidden": 64}, 80, 10),
    "gru_256": ({"name": f"{__file__}:Gru", "hidden": 256}, 80, 50),
    "transformer_short": ("transformer", 20, 10),
    "transformer": ("transformer", 80, 10),
    "transformer_large_batch": ("transformer", 80, 50),
    "cnn_16": ({"name": f"{__file__}:TextCnn", "width": 16}, 80, 10),
    "cnn_100": ({"name": f"{__file__}:TextCnn", "width": 100}, 80, 50),
}


def job_of(case: str, engine: str, folder: Path) -> Job:
    model, length, batch_size = CASES[case]
    samples, random = STEPS * batch_size + 1, np.random.default_rng(0)
    x = random.integers(1, IDS, (CLIENTS * samples, length))
    np.savez(folder / "ids.npz", x=x, y=np.arange(len(x)) % CLASSES)
    data = {"source": str(folder / "ids.npz"), "partition": {"name": "iid", "clients": CLIENTS}}
    experiment = {
        "data": data | {"split": {"val": 0, "test": 1 / samples}},
        "model": model,
        "train": {"batch_size": batch_size, "lr": 0.01},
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
        with tempfile.TemporaryDirectory() as folder:
            auto, loop, cohort = (job_of(case, engine, Path(folder)) for engine in ("auto", "loop", "cohort"))
            gain = speed_up(loop, cohort, arguments.repeats)
        size = cohort.engine.cohort_size
        print(f"{case:24}{gain:5.2f} in cohorts of {size}; auto takes {auto.engine.name}", flush=True)
        losses.append(gain if auto.engine.name == "loop" else 1 / gain)
    sys.exit(max(losses) > LARGEST_LOSS)


if __name__ == "__main__":
    main()
