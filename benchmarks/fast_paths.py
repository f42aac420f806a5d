"""What each fast path of the cohort engine gains, on a model that `auto` gives to that engine on a CPU.

    python benchmarks/fast_paths.py [--repeats N] [PATH ...]

The same work runs in one process, in turns with the path on and off. No setting turns one off, so this
benchmark reaches into rayfl.
Exits with 1 if one gains under 10%.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
from sides import HERE, file_of

from rayfl.config.reading import read_experiment
from rayfl.core.uploads import Upload
from rayfl.engine.cohort import colour_inputs
from rayfl.evaluation.scoring import Scoring
from rayfl.runner.preparation import prepare
from rayfl.simulation.devices import repeatable
from rayfl.simulation.executor import LocalExecutor
from rayfl.simulation.process import keep_freed_memory
from rayfl.simulation.rounds import first_state, run_round

LEAST_GAIN = 1.1
ONE_COHORT = {"clients_per_round": 10, "engine.cohort_size": 10}
MLP = {"model": {"name": "mlp", "norm": "layer"}}
CNN = {"model": {"name": "cnn", "norm": "group"}}


@dataclass(frozen=True)
class FastPath:
    workload: str
    off: dict[str, Callable[..., Any]]  # what stands in for parts of rayfl
    overrides: dict[str, Any] = field(default_factory=dict)
    scores: bool = False  # in place of a round
    is_used: bool = True  # on this processor


PATHS = {
    "history": FastPath("w1", {"engine.cohort.stack.history_is_smaller": lambda *_: False}, MLP),
    "fused": FastPath(
        "w1",
        {"engine.cohort.stack.StackedFit._self_training": lambda *_: None},
        MLP | {"data.partition.clients": 100, "clients_per_round": 10},  # too many steps for a history
    ),
    "held_weights": FastPath(
        "w1",
        {
            "engine.held_weights.HeldWeights.upload": lambda held, names, w: Upload(
                "mean", held.read(names), w
            )
        },
        MLP | {"data.partition.clients": 3000},
    ),
    "product": FastPath(
        "w1",
        {"engine.cohort.layers.matmul": lambda x, weight: x @ weight.mT},
        MLP | {"algorithm": "fedprox"} | ONE_COHORT,
    ),
    "gradient_layout": FastPath(
        "w2",
        {"engine.cohort.rules.with_gradient_in_same_layout": lambda x: x},
        {"model": f"{HERE / 'workloads' / 'separable.py'}:build", "clients_per_round": 4},
    ),
    "early_pooling": FastPath(
        "w2", {"engine.cohort.program.pool_early": lambda *_, **__: {}}, CNN | {"clients_per_round": 4}
    ),
    "colour_inputs": FastPath(
        "w3",
        {"engine.cohort.layers.input_is_colour": lambda *_: False},
        CNN | {"train.batch_size": 20, "clients_per_round": 5, "engine.cohort_size": 5},
        is_used=colour_inputs.PAYS_ON_THIS_CPU,
    ),
    "small_maps": FastPath(
        "w3",
        {"engine.cohort.layers.map_is_small": lambda *_: False},
        {"model": {"name": "resnet18", "norm": "group"}, "clients_per_round": 1},
    ),
    "frozen_body": FastPath(
        "w2",
        {"models.network.Network.tail": lambda *_: None},
        CNN | {"algorithm": "fedrep", "clients_per_round": 5, "engine.cohort_size": 5},
    ),
    "stacked_panel": FastPath(
        "lp_ft",
        {"evaluation.score_task.panel_scores": lambda *given: [{} for _ in given[3]]},
        {"algorithm": "local", "data.partition.clients": 10, "data.subsample": {"train": 200, "test": 1000}}
        | CNN
        | ONE_COHORT,
        scores=True,
    ),
}


class Side:
    def __init__(self, path: FastPath, stand_ins: dict[str, Callable[..., Any]]) -> None:
        self._stand_ins = stand_ins
        self._job = job = prepare(read_experiment(file_of(path.workload), path.overrides)).job
        if job.engine.name != "cohort":
            sys.exit(f"auto gives this model to the {job.engine.name} engine")
        with self._patched():
            self._given = first_state(job), LocalExecutor(job, use_gpu=False)
        self._work: Callable[[], object] = partial(run_round, job, *self._given)
        self.seconds()
        if path.scores:
            self._work = lambda: list(
                Scoring(job, None, np.arange(job.federation.clients)).advance(*self._given)
            )

    def seconds(self) -> float:
        with self._patched(), repeatable(self._job):
            began = time.process_time()
            self._work()
            return time.process_time() - began

    def _patched(self) -> ExitStack:
        stack = ExitStack()
        for name, stand_in in self._stand_ins.items():
            stack.enter_context(patch(f"rayfl.{name}", stand_in))
        return stack


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("paths", nargs="*", help=f"of {', '.join(PATHS)}; default: all")
    parser.add_argument("--repeats", type=int, default=15)
    arguments = parser.parse_args()
    if unknown := set(arguments.paths) - PATHS.keys():
        parser.error(f"there is no fast path {unknown.pop()!r}")
    if arguments.repeats < 2:
        parser.error("--repeats must be at least 2")

    keep_freed_memory()
    gains = []
    for name in arguments.paths or PATHS:
        path = PATHS[name]
        if not path.is_used:
            print(f"{name:17}is not used on this processor")
            continue
        on, off = Side(path, {}), Side(path, path.off)
        low, gain, high = statistics.quantiles(off.seconds() / on.seconds() for _ in range(arguments.repeats))
        print(f"{name:17}{path.workload:7}{gain:.2f} (quartiles {low:.2f}-{high:.2f})", flush=True)
        gains.append(gain)
    sys.exit(any(gain < LEAST_GAIN for gain in gains))


if __name__ == "__main__":
    main()
