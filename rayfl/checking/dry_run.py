"""A few rounds of the user's experiment, on a few samples of a few of its clients."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import cycle
from typing import Any, TypeVar

import numpy as np

from rayfl.config.build_record import own_components
from rayfl.config.reading import read_experiment
from rayfl.config.schema import Experiment
from rayfl.core.randomness import generator
from rayfl.core.tensors import Tensors, copied, flatten
from rayfl.core.user_code import forget_files
from rayfl.data.federation import Federation, Rows
from rayfl.runner.preparation import Prepared, build_data, prepare
from rayfl.simulation.devices import repeatable
from rayfl.simulation.executor import LocalExecutor, WorkerTask, train_in_order
from rayfl.simulation.personalization import personalize
from rayfl.simulation.rounds import conclude, first_state, run_round
from rayfl.simulation.training import PartialSum, TreeWork
from rayfl.simulation.worker import Worker
from rayfl.storage.checkpoints import Log
from rayfl.storage.run_state import Broadcast

R = TypeVar("R")
ROUNDS = 3
SIZES = (20, 12, 17, 24, 9)  # of the clients: each takes several steps, and ends on a short batch
_PARTICIPANTS, _BATCH_SIZE = 4, 8


class SmallExperiment:
    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        self._federation, _ = build_data(experiment)

    def prepare(self, changes: Mapping[str, Any] | None = None, sizes: Sequence[int] = SIZES) -> Prepared:
        """The user's files are loaded afresh, as in a new process."""
        train, federation = self.experiment.train, _shrunk(self._federation, sizes)
        smaller = {
            "participation": None,
            "clients_per_round": min(_PARTICIPANTS, federation.clients),
            "new_clients": 0,
            "conditions": None,
            # These are rayfl's own, and are sized for the whole federation.
            **dict.fromkeys(("privacy", "aggregation", "attack", "clock", "asynchronous")),
            **{
                key: None
                for key in ("sampler", "compression")
                if not any(own_components(getattr(self.experiment, key)))
            },
            "train.batch_size": min(train.batch_size, _BATCH_SIZE),
            "train.epochs": min(train.epochs, 2),
            "eval": {"every": 0},
            "engine.cohort_size": 2,
            "engine.personal_cohort_size": 2,
            "on_divergence": "stop",
            "runtime.gpus_per_actor": 0,
        }
        forget_files()
        prepared = prepare(read_experiment(self.experiment, smaller | dict(changes or {})), (federation, ""))
        return replace(prepared, job=replace(prepared.job, rounds=ROUNDS))


def _shrunk(federation: Federation, sizes: Sequence[int]) -> Federation:
    """The largest clients' first rows, in a seeded order. They are scored on the same rows."""
    clients = np.argsort(-federation.train.sizes(), kind="stable")[: len(sizes)]
    rows = [
        generator("check").permutation(federation.train.of(c))[:n]
        for c, n in zip(clients, sizes, strict=False)
    ]
    rows = [own for own in rows if len(own)]
    kept, offsets = np.concatenate(rows), np.cumsum([0, *map(len, rows)])
    train, none = Rows(np.arange(len(kept)), offsets), Rows(np.arange(0), 0 * offsets)
    splits, names = {"train": train, "val": train, "test": none}, federation.names[clients[: len(rows)]]
    return replace(
        federation,
        x=federation.x[kept],
        y=federation.y[kept],
        splits=splits,
        names=names,
        notes=(),
        central=np.arange(0),
    )


class DryRun:
    """A driver, and stand-ins for client actors that take tasks in turn. Each may have its own job."""

    def __init__(self, driver: Prepared, *actors: Prepared) -> None:
        self.prepared, self.job = driver, driver.job
        self._actors = [
            LocalExecutor(actor.job, bool(actor.experiment.runtime.gpus_per_actor))
            for actor in actors or [driver]
        ]
        self._turns = cycle(self._actors)
        self.workers = len(self._actors)
        self.log: Log = []
        with repeatable(self.job):
            self.state = first_state(self.job)

    def devices(self) -> list[str]:
        return [device for actor in self._actors for device in actor.devices()]

    def map(self, tasks: Iterable[WorkerTask[R]], broadcast: Broadcast) -> Iterator[R]:
        next(self._turns)  # so that a client does not meet the same actor every time
        for task in tasks:
            yield from next(self._turns).map([task], copy.deepcopy(broadcast))

    def train(self, work: TreeWork, broadcast: Broadcast) -> PartialSum:
        return train_in_order(self, work, broadcast)

    def run_until(self, until: int = ROUNDS) -> "DryRun":
        with repeatable(self.job):
            while self.state.round < until:
                self.log.append(run_round(self.job, self.state, self).row)
            if until == ROUNDS and self.job.algorithm.concludes:
                conclude(self.job, self.state, self)
        return self

    def models(self, label: str | None) -> Tensors:
        """Those of the first two clients, under a personalizer or the algorithm itself.

        A tensor has the name that it had in the user's model, before any method added layers.
        """
        cohort = tuple(range(min(2, self.job.federation.clients)))
        original = {new: old for old, new in self.prepared.tensor_names.items()}
        if label is not None:
            renamed = self.job.personalizations[label].names
            original = {new: original.get(old, old) for old, new in renamed.items()}

        def task(worker: Worker, broadcast: Broadcast) -> Tensors:
            [made] = personalize(worker, broadcast, [cohort], self.state.saved_by(cohort), label)
            weights = {}
            for model in made.models:
                client = self.job.federation.names[model.client.index]
                with made.deployed(model):
                    for name, tensor in copied(model.weights).items():
                        weights[f"{original.get(name, name)} of client {client}"] = tensor
            return weights

        with repeatable(self.job):
            [tensors] = self.map([task], self.state.broadcast)
        return tensors

    def outcome(self) -> Tensors:
        """All that the rounds and the personalizers have made."""
        parts = {f"state of client {client}": saved for client, saved in self.state.clients.items()}
        parts |= {label.replace("/", " "): self.models(label) for label in self.job.personalizations}
        return self.state.server_tensors() | flatten(parts)
