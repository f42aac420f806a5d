"""Plays the whole experiment on a few samples before round 1, so that nothing fails only after the training.

The rehearsal works on copies, and leaves no trace in the results. A user's method may have a good reason to
fail in it, such as too few clients or rounds. So its failure counts only if a fuller rehearsal repeats it.
"""

import copy
import io
import time
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace

import numpy as np

from rayfl.config.build_record import own_components
from rayfl.config.schema import Experiment
from rayfl.core.errors import DivergenceError
from rayfl.core.heartbeat import listening
from rayfl.core.notices import Caution
from rayfl.data.dataset import Array
from rayfl.data.federation import Federation, Rows
from rayfl.evaluation.diagnostics.diagnostic import Diagnostic
from rayfl.evaluation.score_task import ScoreTask
from rayfl.runner.preparation import Prepared
from rayfl.runner.stage_errors import StageError, as_error, describe_failure, rehearsed_stage
from rayfl.simulation.conditions import Conditions
from rayfl.simulation.devices import gpu_count, repeatable
from rayfl.simulation.executor import LocalExecutor
from rayfl.simulation.job import Job
from rayfl.simulation.rounds import conclude, first_state, run_round
from rayfl.storage.run_state import RunState

_QUICK_SECONDS = 10  # a rehearsal that takes longer, as with a large model on a CPU, is given up
_FAITHFUL_SECONDS = 20


class _OutOfTime(BaseException):
    """Not an `Exception`, so that the user's code does not catch it."""


def rehearse(prepared: Prepared) -> Prepared:
    """Raises what the run would raise later. A failure that stays in doubt becomes a caution."""
    experiment, job = prepared.experiment, prepared.job
    clients = _telling_clients(job)
    try:
        failure = _attempt(experiment, _shrunk(experiment, job, clients), clients, is_quick=True)
    except _OutOfTime:
        return prepared
    if failure is None:
        return prepared
    of_rounds = experiment.algorithm, experiment.task, experiment.train, experiment.round_components
    rounds_have_own_code = any(own_components(of_rounds))
    if failure.is_in_rounds and rounds_have_own_code:
        return prepared  # round 1 will show at once whether it is real
    if not (rounds_have_own_code or any(own_components((experiment.personalize, experiment.eval)))):
        raise as_error(failure) from failure.error

    try:
        confirmed = _attempt(experiment, job, clients, is_quick=False)
        if confirmed is None:
            return prepared
        may_run_elsewhere = experiment.runtime.joins_a_cluster or (
            experiment.runtime.gpus_per_actor != 0 and gpu_count()
        )
        if not (confirmed.is_in_rounds or may_run_elsewhere):
            raise as_error(confirmed) from confirmed.error
    except _OutOfTime:
        pass
    raised = describe_failure(failure)
    caution = f"{failure.stage} may fail after the rounds. In a short rehearsal it raised {raised}"
    return replace(prepared, notices=[*prepared.notices, Caution(caution)])


def _telling_clients(job: Job) -> Array:
    """The clients with the most and the least training data, and the one with the least held-out data."""
    federation, eligible = job.federation, np.sort(job.sampler.eligible)
    sizes = federation.train.sizes(eligible)
    held_out = np.min([federation.splits[split].sizes(eligible) for split in federation.held_out], axis=0)
    least_held_out = np.where(held_out > 0, held_out, np.inf).argmin()
    return np.unique(eligible[[sizes.argmax(), sizes.argmin(), least_held_out]])


def _shrunk(experiment: Experiment, job: Job, clients: Array) -> Job:
    """One round of these clients, with a few rows each. They keep their indices."""
    federation, count = job.federation, experiment.model.examples
    # The user's method may keep what it learns about a client's data in a cache that outlives the rehearsal.
    keeps_training_rows = any(own_components((experiment.algorithm, experiment.personalize)))
    splits = {
        name: rows if name == "train" and keeps_training_rows else _few_rows(federation, rows, clients, count)
        for name, rows in federation.splits.items()
    }
    is_left_out = ~np.isin(np.arange(federation.clients), clients)
    sampler = replace(
        job.sampler, train=splits["train"], is_new=is_left_out, count=len(clients), conditions=Conditions()
    )
    return replace(job, federation=replace(federation, splits=splits), sampler=sampler)


def _few_rows(federation: Federation, rows: Rows, clients: Array, count: int) -> Rows:
    sizes = np.zeros(federation.clients, np.int64)
    sizes[clients] = rows.sizes(clients).clip(max=count)
    kept = [rows.of(c)[np.linspace(0, len(rows.of(c)) - 1, sizes[c], dtype=int)] for c in clients]
    return Rows(np.concatenate(kept), np.concatenate([[0], sizes.cumsum()]))


def _attempt(experiment: Experiment, job: Job, clients: Array, is_quick: bool) -> StageError | None:
    """Each fit of the rounds takes one step. A quick attempt has one round, and later fits as short."""
    try:
        job = copy.deepcopy(job, {id(part): part for part in (job.federation, job.sampler, job.own_modules)})
    except Exception:
        return None  # the local backend runs a model that cannot be copied
    deadline = time.monotonic() + (_QUICK_SECONDS if is_quick else _FAITHFUL_SECONDS)

    def check_time() -> None:
        if time.monotonic() > deadline:
            raise _OutOfTime

    short = replace(job, step_limit=1)
    with repeatable(job), listening(check_time), redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            state = _play_rounds(experiment, short, min(job.rounds, 1) if is_quick else job.rounds)
            _finish(experiment, short if is_quick else job, state, clients)
        except DivergenceError:
            return None  # it says nothing about the real run
        except StageError as failure:
            return failure
    return None


def _play_rounds(experiment: Experiment, job: Job, rounds: int) -> RunState:
    with rehearsed_stage(job.algorithm.title, is_in_rounds=True):
        executor, state = LocalExecutor(job, use_gpu=False), first_state(job)
        while state.round < rounds:
            run_round(job, state, executor, experiment.eval.observers)
    return state


def _finish(experiment: Experiment, job: Job, state: RunState, clients: Array) -> None:
    """All that follows the rounds."""
    executor, cohort = LocalExecutor(job, use_gpu=False), tuple(clients.tolist())
    if job.algorithm.concludes:
        with rehearsed_stage(job.algorithm.title):
            conclude(job, state, executor)

    for model in experiment.scored_models:
        has_one_model = model.is_shared or not (job.has_personal_models or model.is_personalized)
        task = ScoreTask([cohort], state.saved_by(cohort), model.personalizer, clients, (), has_one_model)
        diagnostics: Sequence[Diagnostic] = () if model.is_shared else experiment.eval.diagnostics
        try:
            with rehearsed_stage(model.label):
                list(executor.map([replace(task, diagnostics=diagnostics)], state.broadcast))
        except StageError:
            # Find the part that fails.
            for part in ((), *((diagnostic,) for diagnostic in diagnostics)):
                with rehearsed_stage(
                    f"the diagnostic {part[0].title} after {model.label}" if part else model.label
                ):
                    list(executor.map([replace(task, diagnostics=part)], state.broadcast))
            raise
