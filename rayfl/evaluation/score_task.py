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
from rayfl.evaluation.model_scores import score_clients
from rayfl.evaluation.records import ScoreColumns, sheet_of
from rayfl.evaluation.stacked_panel import panel_scores
from rayfl.simulation.job import Job
from rayfl.simulation.plan import Cohort
from rayfl.simulation.worker import Worker
from rayfl.storage.run_state import Broadcast


class ClientModel(NamedTuple):
    worker: Worker  # whose network is the model
    client: EngineClient
    weights: Tensors
    start: Tensors  # before personalization
    has_diverged: bool
    on_panel: ScoreColumns  # its scores there by split, if they were taken for its whole cohort


@dataclass(frozen=True)
class ScoreTask:
    """Scores each client's model on its own data and on the panel's."""

    groups: list[Cohort]
    saved: dict[int, Tensors]
    label: str | None  # of a personalizer
    panel: Array
    diagnostics: Sequence[Diagnostic] = ()
    is_shared: bool = False  # whether all clients have the same model

    def __call__(self, worker: Worker, broadcast: Broadcast) -> ScoreColumns:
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
        context = replace(worker.context(broadcast, 0, training), keeps_epochs=keeps_epochs)

        for cohort in self.groups:
            saved, diverged = localized(cohort) if job.algorithm.localizes else (self.saved, set())
            if stage:
                saved = {index: stage.rename(saved[index], "weights/") for index in cohort if index in saved}
            clients = worker.clients(context, cohort, saved)
            starts = [client.weights for client in clients]
            if stage and (with_data := [client for client in clients if client.samples]):
                worker.run(stage.method.personalize, context, with_data)
                diverged = _undo_divergence(job, clients, starts, stage.method.title)
            models = [client.weights for client in clients]
            on_panel = self._on_panel(worker, method, models)
            for client, weights, start, scores in zip(clients, models, starts, on_panel, strict=True):
                with method.deployed(client):
                    worker.job.network.load(weights)
                    yield ClientModel(worker, client, weights, start, client.index in diverged, scores)

    def _localized(
        self, worker: Worker, broadcast: Broadcast, cohort: Cohort
    ) -> tuple[dict[int, Tensors], set[int]]:
        """The clients' saved tensors, with the weights that the algorithm makes; and who diverged."""
        job = worker.job
        context = worker.context(broadcast, 0, job.training)
        clients = worker.clients(context, cohort, self.saved)
        starts = [client.weights for client in clients]
        if with_data := [client for client in clients if client.samples]:
            worker.run(job.algorithm.localize, context, with_data)
        diverged = _undo_divergence(job, clients, starts, job.algorithm.title)
        return {c.index: c.to_save() | flatten({"weights": c.weights}) for c in clients}, diverged

    def _on_panel(self, worker: Worker, method: Method, models: list[Tensors]) -> list[ScoreColumns]:
        job = worker.job
        stacks = job.engine.name == "cohort" and len(models) > 1 and type(method).deployed is Method.deployed
        if self.is_shared or not (stacks and len(self.panel)) or worker.evaluation.varies_with_batches:
            return [{} for _ in models]
        return panel_scores(worker.evaluation, job.network, job.federation, models, self.panel, worker.device)

    def _shared(self, worker: Worker, broadcast: Broadcast) -> ScoreColumns:
        job, sheet = worker.job, ScoreColumns()
        job.network.load(job.initial | broadcast.weights)
        for split in job.federation.held_out:
            parts = [
                score_clients(job.network, job.federation, split, np.array(group), worker.device)
                for group in self.groups
            ]
            sheet |= {f"{split}/{name}": np.concatenate([part[name] for part in parts]) for name in parts[0]}
        return sheet

    def _row(self, model: ClientModel) -> ScoreColumns:
        job, client = model.worker.job, model.client
        subject = Subject(
            *(job.network, job.federation, model.worker.device, job.seed, self.panel),
            *(client.index, client.state, model.weights, model.start, client.epoch_weights),
        )
        row = {} if self.is_shared else subject.scores(known=model.on_panel)
        if self.label is not None or job.algorithm.localizes:
            row["diverged"] = np.array(model.has_diverged)
        if self.label is not None:
            row["digest"] = np.frombuffer(digest(model.weights), np.uint8)
        for diagnostic in self.diagnostics:
            row |= {f"{diagnostic.name}/{key}": value for key, value in diagnostic.measure(subject).items()}
        return row


def _undo_divergence(job: Job, clients: list[EngineClient], starts: list[Tensors], method: str) -> set[int]:
    """The clients whose weights were not finite, and who are back at their start."""
    diverged = set()
    for client, start in zip(clients, starts, strict=True):
        if fault := first_not_finite(client.weights):
            if job.on_divergence == "stop":
                raise DivergenceError(
                    f"client {job.federation.names[client.index]} diverged under {method}: tensor {fault} is "
                    "not finite. Lower its lr, or set on_divergence: exclude to go on."
                )
            client.load(start)
            diverged.add(client.index)
    return diverged
