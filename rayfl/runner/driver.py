"""Carries a prepared experiment to its end, in whichever process calls it, and writes the run folder."""

import copy
import json
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import numpy as np
import pyarrow as pa

from rayfl.core.errors import DivergenceError, RunError
from rayfl.core.notices import Caution
from rayfl.evaluation.central import central_replicates, central_scores
from rayfl.evaluation.coverage import coverage_cautions, examples, unvisited_cautions
from rayfl.evaluation.labels import ScoredModel
from rayfl.evaluation.metrics import Scores
from rayfl.evaluation.model_scores import choose_panel
from rayfl.evaluation.scoring import Scoring
from rayfl.runner.best_round import BestRound
from rayfl.runner.description import describe_model
from rayfl.runner.events import Evaluated, Event, Notice, Progress
from rayfl.runner.preparation import Prepared
from rayfl.runner.recording import Recorder, training_measures
from rayfl.runner.round_log import (
    EXCLUDED,
    EXCLUDED_AT_THE_END,
    LOGGED,
    NEXT_DIVERGED,
    OWN_LOSS,
    SHARED_METRICS,
    exclusion_cautions,
    kind_of_loss,
    last_logged,
    log_table,
    numbers_of,
    rounds_to_target,
    score_columns,
)
from rayfl.simulation.devices import repeatable
from rayfl.simulation.executor import Executor
from rayfl.simulation.rounds import conclude, first_state, run_round
from rayfl.storage.checkpoints import Log, save_tensors
from rayfl.storage.files import DamagedFileError, write_text, writing
from rayfl.storage.folder import RunFolder
from rayfl.storage.summary import Summary, hardware, kind_of_hardware
from rayfl.storage.tables import write_table
from rayfl.storage.tensorboard_log import TensorBoardLog


@contextmanager
def _saving_if_stopped(save: Callable[[], None]) -> Iterator[None]:
    """Save after an error or an interrupt. `SystemExit` ends a driver that has lost the lock, so not then."""
    try:
        yield
    except (Exception, KeyboardInterrupt, GeneratorExit):
        with suppress(OSError, RunError):  # these must not hide the first error
            save()
        raise


class Driver:
    """Does only what the folder lacks, so a second driver takes up where a dead one stopped."""

    def __init__(self, prepared: Prepared, folder: RunFolder, executor: Executor) -> None:
        self._prepared = prepared
        self._experiment, self._job = prepared.experiment, prepared.job
        self._folder = folder
        self._executor = executor
        self._summary = folder.read_summary()
        self._saved_at = time.monotonic()
        self._score_columns = score_columns(self._experiment)
        self._best = BestRound(self._experiment)

    def run(self) -> Generator[Event]:
        yield from self._note_hardware()
        folder = self._folder
        with (
            writing(folder.path),
            repeatable(self._job),
            closing(TensorBoardLog(folder.tensorboard)) as board,
        ):
            yield from self._restore()
            yield from self._train(board)
            yield from self._go_back_to_best_round()
            yield from self._conclude()
            self._save_model()
            self._sum_up_rounds()
            recorder = Recorder(self._job, self._state, self._folder)
            for model in self._experiment.scored_models:
                yield from self._score(model, recorder, board)
        self._summary.status = "finished"
        self._folder.write_summary(self._summary)

    def _notify(self, text: str) -> Iterator[Event]:
        """Tell the user once, and keep it in the summary."""
        if text not in self._summary.notices:
            self._summary.add_notices([text])
            yield Notice(text)

    def _note_hardware(self) -> Iterator[Event]:
        summary, now = self._summary, hardware(self._executor.devices())
        old, new = (kind_of_hardware(one) for one in (summary.hardware or now, now))
        summary.hardware = now
        if summary.rounds and old != new:
            text = f"Resumed on other hardware ({old} -> {new}): the bits may differ from a fresh run's."
            yield from self._notify(text)
        runtime = self._experiment.runtime
        wants_gpu = runtime.gpus_per_actor and self._job.can_use_gpu
        if runtime.backend == "local" and wants_gpu and now["devices"] == ["cpu"]:
            yield Notice("PyTorch finds no GPU, so the clients train on the CPU.")

    def _restore(self) -> Iterator[Event]:
        warnings: list[str] = []
        checkpoints, budget = self._folder.checkpoints, self._experiment.runtime.state_memory
        restored = checkpoints.restore(warnings.append, budget, self._job.rounds, self._best.has_stopped)
        if restored is None:
            store = checkpoints.new_store(self._job.federation.clients, budget)
            restored = first_state(self._job, store), []
        self._state, self._log = restored
        if not warnings:
            checkpoints.remove_unused_segments()
        self._saved_round = len(self._log)
        yield from map(Notice, warnings)
        if self._log:
            yield Notice(f"Resuming after round {len(self._log)}.")

    def _train(self, board: TensorBoardLog) -> Iterator[Event]:
        job, state = self._job, self._state
        was_due = self._log and self._is_evaluated(state.round) and not state.is_concluded
        if was_due and not self._is_scored(self._log[-1]):
            self._log[-1] |= self._evaluate()  # the run was stopped between the round and its evaluation
        for row in self._log:
            board.add(row["round"], numbers_of(row))
        observed = (name for one in self._experiment.eval.observers for name in one.round_metrics)
        reserved = {
            "elapsed",
            EXCLUDED,
            EXCLUDED_AT_THE_END,
            LOGGED,
            NEXT_DIVERGED,
            OWN_LOSS,
            *observed,
            *self._score_columns,
        }
        origin = time.perf_counter() - (self._log[-1]["elapsed"] if self._log else 0)
        yield self._training_progress()
        with _saving_if_stopped(self._save_last_round):
            has_stopped = self._best.has_stopped(self._log)
            while len(self._log) < job.rounds and not has_stopped:
                is_evaluated = self._is_evaluated(state.round + 1)
                observers = self._experiment.eval.observers if is_evaluated else []
                try:
                    report = run_round(job, state, self._executor, observers, reserved)
                except DivergenceError:
                    if not self._best.so_far(self._log):
                        raise
                    # A new row, since a checkpoint may be reading the old one.
                    self._log[-1] = self._log[-1] | {NEXT_DIVERGED: True}
                    break
                logged: dict[str, Any] = report.row | {"elapsed": time.perf_counter() - origin}
                logged[OWN_LOSS] = report.has_own_loss
                if report.logged:
                    logged[LOGGED] = report.logged
                if report.exclusions:
                    logged[EXCLUDED] = list(report.exclusions)
                self._log.append(logged)
                if is_evaluated:
                    logged |= self._evaluate()
                    has_stopped = self._best.has_stopped(self._log)
                row = numbers_of(logged)
                board.add(state.round, row)
                is_best = is_evaluated and self._best.so_far(self._log) == state.round
                if is_best or self._is_time_to_save() or state.clients.needs_checkpoint:
                    self._begin_checkpoint()
                    if not self._experiment.runtime.checkpoint_seconds:
                        state.clients.wait()
                state.clients.write_ahead()
                for why in report.exclusions.values():
                    yield Notice(f"{why}. It is left out of the round.")
                for entry, column in report.renamed.items():
                    yield from self._notify(f"{entry} is written as {column}: its name is taken.")
                yield self._training_progress(row)
                if is_evaluated and not has_stopped:
                    yield Evaluated(row | self._best_scores())
            self._save_last_round()

    def _best_scores(self) -> dict[str, float | None]:
        """With early stopping, a scheduler must judge a trial by the round that the trial would keep."""
        best = self._best.so_far(self._log)
        return {k: v for k, v in self._log[best - 1].items() if k in self._score_columns} if best else {}

    def _go_back_to_best_round(self) -> Iterator[Event]:
        best = self._summary.best_round = self._best.at_the_end(self._log)
        if best and best != self._state.round:
            self._state = self._folder.checkpoints.restore_round(best, self._experiment.runtime.state_memory)
        for text in self._best.notices(self._log):
            yield from self._notify(text) if isinstance(text, Caution) else [Notice(text)]

    def _conclude(self) -> Iterator[Event]:
        if self._job.algorithm.concludes and not self._state.is_concluded:
            yield Progress("conclude", 0, 1)
            exclusions = conclude(self._job, self._state, self._executor)
            if exclusions and self._log:
                self._log[-1][EXCLUDED_AT_THE_END] = list(exclusions)
            self._folder.checkpoints.save(self._state, self._log, self._rounds_to_keep())
            yield from (Notice(f"{why}. It keeps the state that it had.") for why in exclusions.values())
            yield Progress("conclude", 1, 1)

    def _sum_up_rounds(self) -> None:
        summary, job = self._summary, self._job
        summary.training = training_measures(self._log)
        self._note_log(summary, self._log[: self._state.round])
        summary.add_notices(exclusion_cautions(self._log, job.federation.names))
        summary.add_notices(unvisited_cautions(job, self._state.visits))
        if (target := self._experiment.eval.target) is not None:
            measures, cautions = rounds_to_target(self._log, target, self._is_evaluated, self._is_scored)
            summary.training |= measures
            summary.add_notices(cautions)

    def _note_log(self, summary: Summary, log: Log) -> None:
        summary.training_loss = kind_of_loss(log)
        if values := last_logged(log):
            summary.logged = {self._job.algorithm.title: dict(values)}

    def _is_scored(self, row: dict[str, Any]) -> bool:
        return not self._score_columns.isdisjoint(row)

    def _is_evaluated(self, round: int) -> bool:
        every = self._experiment.eval.every
        return round == self._job.rounds or bool(every and round % every == 0)

    def _evaluate(self) -> dict[str, float | None]:
        """Each client's model on its own data, and the shared model on the source's test set."""
        scoring = Scoring(self._job, None, np.arange(0), self._experiment.eval.curves)
        list(scoring.advance(self._state, self._executor))
        scores = scoring.scores()
        results = {split: values.metrics() for split, values in scores.items()}
        of_shared_model = scores if scoring.has_one_model else {}
        if self._job.algorithm.has_shared_model and not scoring.has_one_model:
            shared = Scoring(self._job, None, np.arange(0), is_shared=True)
            list(shared.advance(self._state, self._executor))
            of_shared_model = shared.scores()
            for split, values in of_shared_model.items():
                found = values.metrics()
                results[split] |= {f"shared_{name}": found[name] for name in SHARED_METRICS if name in found}
        is_sample = self._experiment.eval.clients and self._job.scored_sample is not None
        if of_shared_model and not is_sample:  # that set may have every client's rows
            self._add_central(results, of_shared_model)
        return {f"{split}/{name}": value for split, found in results.items() for name, value in found.items()}

    def _add_central(self, results: dict[str, dict[str, float]], of_shared_model: dict[str, Scores]) -> None:
        if central := central_scores(self._job, self._state, self._executor, of_shared_model.get("test")):
            results["test"] = results.get("test", {}) | central

    def _training_progress(self, latest: dict[str, float | None] | None = None) -> Progress:
        details, every = [], self._experiment.eval.every
        if self._log and (loss := self._log[-1]["train_loss"]) is not None:
            details.append(f"loss {loss:.3f}")
        if recent := [row["val/local"] for row in self._log[-max(every, 1) :] if "val/local" in row]:
            details.append(f"val {recent[-1]:.1%}")
        return Progress("rounds", len(self._log), self._job.rounds, "  ".join(details), latest)

    def _is_time_to_save(self) -> bool:
        return time.monotonic() - self._saved_at >= self._experiment.runtime.checkpoint_seconds

    def _begin_checkpoint(self) -> None:
        """It is written in the background, once the one before is whole."""
        state, folder = self._state, self._folder
        state.clients.wait()
        if state.round > len(self._log):
            return  # an interrupt has landed in the middle of a commit
        log, summary = list(self._log), copy.deepcopy(self._summary)

        def record() -> None:
            self._saved_round = self._summary.rounds = summary.rounds = len(log)
            self._note_log(summary, log)
            write_table(folder.rounds, log_table(log, self._job.federation.names))
            folder.write_summary(summary)

        if len(log) > self._saved_round:
            folder.checkpoints.begin_saving(state, log, record, self._rounds_to_keep())
        else:
            record()
        self._saved_at = time.monotonic()

    def _rounds_to_keep(self) -> set[int]:
        """The best so far, and the best as of the last checkpoint, to which a resume may have to go back."""
        return {
            best for log in (self._log, self._log[: self._saved_round]) if (best := self._best.so_far(log))
        }

    def _save_last_round(self) -> None:
        self._begin_checkpoint()
        self._state.clients.wait()

    def _save_model(self) -> None:
        self._summary.fingerprint = self._state.fingerprint()
        weights, aliases = self._state.broadcast.weights, self._job.network.aliases()
        shared = {name: weights[first] for name, first in aliases.items() if first in weights}
        save_tensors(self._folder.model, shared)
        description = describe_model(self._prepared, self._job.algorithm.title, None)
        description["missing"] = [
            name for name in self._job.network.module.state_dict() if name not in shared
        ]
        write_text(self._folder.model_description, json.dumps(description, indent=2) + "\n")
        if self._job.scored_sample is not None and self._state.clients.largest:
            write_table(self._folder.client_names, pa.table({"client": self._job.federation.names}))

    def _score(self, model: ScoredModel, recorder: Recorder, board: TensorBoardLog) -> Iterator[Event]:
        """Personalize, if `model` is a personalizer's, and score."""
        experiment, clients, label = self._experiment, len(self._job.scored), model.label
        panel = choose_panel(clients, experiment.eval.panel, experiment.data.seed)
        diagnostics = () if model.is_shared else experiment.eval.diagnostics
        scoring = Scoring(self._job, model.personalizer, panel, diagnostics, model.is_shared)
        path = self._folder.scores_file(self._prepared.identity.scores_key(self._summary.fingerprint, model))
        try:
            if path.exists():
                scoring.load(path)
        except DamagedFileError as error:
            yield Notice(f"{error}. Scoring {label} again.")

        def save() -> None:
            if scoring.done:
                scoring.save(path)
            self._saved_at = time.monotonic()

        yield Progress(label, scoring.done, clients)
        with _saving_if_stopped(save):
            for _ in scoring.advance(self._state, self._executor):
                if scoring.done == clients or self._is_time_to_save():
                    save()
                yield Progress(label, scoring.done, clients)

        if model.is_personalized:
            self._summary.fingerprints[label] = scoring.fingerprint()
        if len(diverged := scoring.diverged):
            text = f"{len(diverged)} clients diverged under {label}, and keep their starting model"
            self._summary.add_notices([Caution(f"{text}: {examples(diverged)}.")])
        scores = scoring.scores()
        self._summary.add_notices(coverage_cautions(self._job, label, scores))
        results = recorder.record(model, scoring, scores)
        replicates = scores["test"].replicates() if "test" in scores else {}
        if scoring.has_one_model:
            self._add_central(results[label], scores)
            replicates |= central_replicates(self._job, self._state, self._executor, scores.get("test"))
        if errors := recorder.record_replicates(label, replicates):
            self._summary.test_errors[label] = errors
        if means := recorder.logged_means(label):
            # A round's mean over its participants stands, since rounds.parquet has it under that name.
            self._summary.logged[label] = {**means, **self._summary.logged.get(label, {})}
            board.add(self._state.round, {f"final/{label}/log/{name}": v for name, v in means.items()})
        for name, splits in results.items():
            for split, metrics in splits.items():
                board.add(self._state.round, {f"final/{name}/{split}/{key}": v for key, v in metrics.items()})
        self._summary.results |= results
        self._folder.write_summary(self._summary)
