"""The clients' half of scoring: a task brings some clients' models to life, and scores them."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from rayfl.core.errors import DivergenceError
from rayfl.core.methods import Method
from rayfl.core.tensors import Tensors, digest, first_not_finite, flatten
from rayfl.data.dataset import Array
from rayfl.engine.client import EngineClient
from rayfl.evaluation.diagnostics.diagnostic import Diagnostic, Subject
from rayfl.evaluation.diagnostics.epochs import Epochs
from rayfl.evaluation.scoring import score_clients
from rayfl.evaluation.sheet import Sheet, sheet_of
from rayfl.simulation.job import Job
from rayfl.simulation.plan import Cohort
from rayfl.simulation.state import Broadcast
from rayfl.simulation.worker import Worker


class ClientModel(NamedTuple):
    worker: Worker  # whose network is the model
    client: EngineClient
    weights: Tensors
    start: Tensors  # before personalization
    has_diverged: bool


@dataclass(frozen=True)
class ScoreTask:
    """Scores each client's model on its own data and on the panel's."""

    groups: list[Cohort]
    saved: dict[int, Tensors]
    label: str | None  # of a personalizer
    panel: Array
    diagnostics: Sequence[Diagnostic] = ()
    is_shared: bool = False  # whether all clients have the same model

    def __call__(self, worker: Worker, broadcast: Broadcast) -> Sheet:
        sheet = self._shared(worker, broadcast) if self.is_shared else {}
        if self.diagnostics or not self.is_shared:
            sheet |= sheet_of([self._row(model) for model in self.models(worker, broadcast)])
        return sheet

    def models(self, worker: Worker, broadcast: Broadcast) -> Generator[ClientModel]:
        """Each stays loaded and deployed until the next is asked for."""
        job, training = worker.job, worker.job.training
        method: Method = job.algorithm
        localized = partial(self._localized, worker, broadcast)
        if stage := self.label and job.personalizations[self.label]:
            worker, training = worker.personalizing(stage.method.title), stage.method.training(training)
            broadcast = Broadcast(stage.rename(broadcast.weights), broadcast.extras)
            method = method if type(stage.method).deployed is Method.deployed else stage.method
        keeps_epochs = any(isinstance(diagnostic, Epochs) for diagnostic in self.diagnostics)
        occasion = replace(worker.occasion(broadcast, 0, training), keeps_epochs=keeps_epochs)

        for cohort in self.groups:
            saved = localized(cohort) if job.algorithm.localizes else self.saved
            if stage:
                saved = {index: stage.rename(saved[index], "weights/") for index in cohort if index in saved}
            clients = worker.clients(occasion, cohort, saved)
            starts = [client.weights for client in clients]
            if stage and (with_data := [client for client in clients if client.samples]):
                worker.run(stage.method.personalize, occasion, with_data)
            for client, start in zip(clients, starts, strict=True):
                fault = stage and _undo_divergence(job, client, start, stage.method.title)
                weights = client.weights
                with method.deployed(client):
                    worker.job.network.load(weights)
                    yield ClientModel(worker, client, weights, start, bool(fault))

    def _localized(self, worker: Worker, broadcast: Broadcast, cohort: Cohort) -> dict[int, Tensors]:
        """The clients' saved tensors, with all the weights that the algorithm makes for them."""
        job, saved = worker.job, {}
        occasion = worker.occasion(broadcast, 0, job.training)
        clients = worker.clients(occasion, cohort, self.saved)
        starts = [client.weights for client in clients]
        if with_data := [client for client in clients if client.samples]:
            worker.run(job.algorithm.localize, occasion, with_data)
        for client, start in zip(clients, starts, strict=True):
            _undo_divergence(job, client, start, job.algorithm.title)
            saved[client.index] = client.to_save() | flatten({"weights": client.weights})
        return saved

    def _shared(self, worker: Worker, broadcast: Broadcast) -> Sheet:
        job, sheet = worker.job, Sheet()
        job.network.load(job.initial | broadcast.weights)
        for split in job.federation.held_out:
            parts = [
                score_clients(job.network, job.federation, split, np.array(group), worker.device)
                for group in self.groups
            ]
            sheet |= {f"{split}/{name}": np.concatenate([part[name] for part in parts]) for name in parts[0]}
        return sheet

    def _row(self, model: ClientModel) -> Sheet:
        job, client = model.worker.job, model.client
        subject = Subject(
            *(job.network, job.federation, model.worker.device, job.seed, self.panel),
            *(client.index, client.state, model.weights, model.start, client.epoch_weights),
        )
        row = {} if self.is_shared else subject.scores()
        if self.label is not None:
            row["diverged"] = np.array(model.has_diverged)
            row["digest"] = np.frombuffer(digest(model.weights), np.uint8)
        for diagnostic in self.diagnostics:
            row |= {f"{diagnostic.name}/{key}": value for key, value in diagnostic.measure(subject).items()}
        return row


def _undo_divergence(job: Job, client: EngineClient, start: Tensors, method: str) -> bool:
    """Whether the client's weights were not finite, and are `start` again."""
    if fault := first_not_finite(client.weights):
        if job.on_divergence == "stop":
            raise DivergenceError(
                f"client {job.federation.names[client.index]} diverged under {method}: tensor {fault} is not "
                "finite. Lower its lr, or set on_divergence: exclude to go on."
            )
        client.load(start)
    return bool(fault)
