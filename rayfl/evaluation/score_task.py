"""The clients' half of scoring: a task scores some clients' models where they are made."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rayfl.core.tensors import digest
from rayfl.data.dataset import Array
from rayfl.evaluation.diagnostics.diagnostic import Diagnostic, Subject
from rayfl.evaluation.model_scores import HeldOutRows, score_on_panel
from rayfl.evaluation.records import ScoreRecord, stack_rows
from rayfl.evaluation.stacked_panel import panel_scores
from rayfl.simulation.personalization import ClientModel, CohortModels, personalize
from rayfl.simulation.plan import Cohort
from rayfl.simulation.worker import Worker
from rayfl.storage.run_state import Broadcast
from rayfl.storage.saved_states import SavedState


@dataclass(frozen=True)
class ScoreTask:
    """Scores each client's model on its own data and on the panel's. The rows are in the cohorts' order."""

    cohorts: list[Cohort]
    saved: dict[int, SavedState]
    personalizer: str | None
    panel: Array
    diagnostics: Sequence[Diagnostic] = ()
    has_one_model: bool = False  # whether all clients have the global model
    with_replicates: bool = False  # of the test scores, for the jackknife

    def __call__(self, worker: Worker, broadcast: Broadcast) -> ScoreRecord:
        record, length = ScoreRecord(), sum(map(len, self.cohorts))
        if self.has_one_model:
            first = 0
            for cohort, part in zip(self.cohorts, self._score_global_model(worker, broadcast), strict=True):
                record.place(part, range(first, first + len(cohort)), length)
                first += len(cohort)
        if self.diagnostics or not self.has_one_model:
            for position, row in enumerate(self._score_own_models(worker, broadcast)):
                record.place(row, [position], length)
        return record

    def _score_global_model(self, worker: Worker, broadcast: Broadcast) -> list[ScoreRecord]:
        """A record for each cohort."""
        job = worker.job
        job.network.load(job.initial | broadcast.weights)
        records = [ScoreRecord() for _ in self.cohorts]
        for split in job.federation.held_out:
            for cohort, record in zip(self.cohorts, records, strict=True):
                rows = HeldOutRows(
                    job.network, job.federation, split, np.array(cohort), worker.device, worker.engine
                )
                record.splits[split] = rows.scores(self.with_replicates and split == "test")
        return records

    def _score_own_models(self, worker: Worker, broadcast: Broadcast) -> Iterator[ScoreRecord]:
        """A record for each client."""
        keeps_epochs = any(diagnostic.needs_epoch_weights for diagnostic in self.diagnostics)
        for cohort in personalize(
            worker, broadcast, self.cohorts, self.saved, self.personalizer, keeps_epochs
        ):
            for model, on_panel in zip(cohort.models, self._stacked_scores(cohort), strict=True):
                with cohort.deployed(model):
                    record = self._score_client(cohort, model, on_panel)
                yield record

    def _stacked_scores(self, cohort: CohortModels) -> list[dict[str, Array]]:
        """Each model's scores on the panel by split, if the whole cohort can be scored at once."""
        worker, job = cohort.worker, cohort.worker.job
        models = [model.weights for model in cohort.models]
        is_wanted = not self.has_one_model and len(self.panel) > 0 and len(models) > 1
        is_possible = job.engine.name == "cohort" and not cohort.predictor.has_hook("deployed")
        if not (is_wanted and is_possible) or worker.evaluation.varies_with_batches:
            return [{} for _ in models]
        return panel_scores(worker.evaluation, job.network, job.federation, models, self.panel, worker.device)

    def _score_client(
        self, cohort: CohortModels, model: ClientModel, on_panel: dict[str, Array]
    ) -> ScoreRecord:
        worker, job, client, record = cohort.worker, cohort.worker.job, model.client, ScoreRecord()
        engine = None if cohort.predictor.has_hook("deployed") else worker.engine
        if not self.has_one_model:
            record.splits = score_on_panel(
                job.network,
                job.federation,
                client.index,
                self.panel,
                worker.device,
                on_panel,
                engine,
                self.with_replicates,
            )
        if self.personalizer is not None or job.algorithm.localizes:
            record.diverged = np.array([model.has_diverged])
            record.logged = {name: np.array([value]) for name, value in model.logged.items()}
        if self.personalizer is not None:
            record.digests = np.frombuffer(digest(model.weights), np.uint8)[None]
        subject = Subject(
            network=job.network,
            federation=job.federation,
            device=worker.device,
            seed=job.seed,
            panel=self.panel,
            index=client.index,
            place=int(job.scored.searchsorted(client.index)),
            state=client.state,
            weights=model.weights,
            start=model.start,
            epoch_weights=client.epoch_weights,
            engine=engine,
        )
        for diagnostic in self.diagnostics:
            record.diagnostics[diagnostic.name] = stack_rows([diagnostic.measure(subject)])
        return record
