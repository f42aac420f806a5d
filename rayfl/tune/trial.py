"""One trial: an ordinary run, which takes its federated stage from a folder that others share."""

import shutil
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from rayfl.config.build_record import ROUNDS, SCORES, conflicts
from rayfl.config.identity import settings_changes
from rayfl.config.schema import Experiment
from rayfl.core.errors import DivergenceError, RunError, failures_as_run_errors
from rayfl.evaluation.labels import new_clients_label, shared_label
from rayfl.runner.backends import Backend
from rayfl.runner.events import Event
from rayfl.runner.footprint import require_room
from rayfl.runner.preparation import Prepared
from rayfl.runner.recovery import mend_named_folder
from rayfl.runner.resuming import begin_run
from rayfl.storage.checkpoints import DamagedCheckpointsError
from rayfl.storage.files import atomically
from rayfl.storage.folder import DamagedFolderError, RunFolder
from rayfl.storage.summary import Summary


@dataclass(frozen=True)
class TrialRun:
    prepared: Prepared
    folder: Path
    stage: Path
    shorter_stage: Path | None = None  # with the fewer rounds of the sweep that the folder held before
    marker_file: Path | None = None  # a file that shows whether this node sees the sweep's folder

    def run(self, backend: Backend) -> Generator[Event]:
        """Do what the folder lacks. A failure is recorded there, and raised."""
        if self.marker_file and not self.marker_file.exists():
            raise RunError(
                f"a node that joined later cannot see {self.marker_file.parent}. Run the same command again: "
                "it then keeps the trials' drivers on this node."
            )
        require_room(self.prepared, self.folder)
        try:
            yield from self._run(backend)
        except DamagedCheckpointsError:
            # The two folders share their files, so the user could not mend one without the other.
            for folder in map(RunFolder, (self.folder, self.stage)):
                with folder.locked(wait=True):
                    for path in reversed(folder.checkpoints.files()):
                        path.unlink()
            yield from replace(self, shorter_stage=None)._run(backend)

    def _run(self, backend: Backend) -> Generator[Event]:
        folder, stage = RunFolder(self.folder), RunFolder(self.stage)
        with folder.locked(wait=True), _recorded(self.prepared, folder):
            with stage.locked(wait=True):
                if self._takes_from(stage, folder):
                    yield from self._train_stage(backend, stage)
                    self._take_files(stage, folder)
            with closing(backend.run(self.prepared, folder)) as events:
                yield from events

    def _takes_from(self, stage: RunFolder, folder: RunFolder) -> bool:
        """Otherwise the trial has its rounds already, or plays them by itself."""
        if folder.checkpoints.paths() and not stage.checkpoints.paths():
            return False  # the stage was deleted
        return not conflicts(stage.build_record(), self.prepared.identity.built, ROUNDS)

    def _train_stage(self, backend: Backend, stage: RunFolder) -> Iterator[Event]:
        if _is_trained(stage):
            return
        shared = _stage_alone(self.prepared)
        # The trial then takes up the last sound round, and diverges in its own folder too.
        with suppress(DivergenceError), _recorded(shared, stage):
            self._continue_shorter_stage(stage)
            with closing(backend.run(shared, stage)) as events:
                yield from events

    def _take_files(self, stage: RunFolder, folder: RunFolder) -> None:
        paths = stage.checkpoints.files()
        if not conflicts(stage.build_record(), self.prepared.identity.built, SCORES):
            paths += stage.scores.glob("*.safetensors")
        for path in paths:
            _share(path, folder.path / path.relative_to(stage.path))

    def _continue_shorter_stage(self, stage: RunFolder) -> None:
        if self.shorter_stage is None or stage.checkpoints.paths():
            return
        shorter = RunFolder(self.shorter_stage)
        if shorter.has_trained_config() and not settings_changes(
            shorter.read_trained_config(), self.prepared.experiment, files_may_move=True
        ):
            with shorter.locked(wait=True):
                for path in shorter.checkpoints.files():
                    _share(path, stage.path / path.relative_to(shorter.path))


def final_results(experiment: Experiment, summary: Summary) -> dict[str, float]:
    """Of a finished run's last stage, by `SPLIT/METRIC`."""
    last = (experiment.algorithm, *experiment.personalize)[-1].title
    results = {f"training/{name}": value for name, value in summary.training.items()}
    if summary.best_round is not None:
        results["training/best_round"] = float(summary.best_round)
    for method in (experiment.algorithm.title, last):
        results |= {f"log/{name}": v for name, v in summary.logged.get(method, {}).items() if v is not None}
    errors = summary.test_errors.get(last, {})
    for prefix, label in (("", last), ("new/", new_clients_label(last))):
        for split, metrics in summary.results.get(label, {}).items():
            results |= {f"{prefix}{split}/{name}": value for name, value in metrics.items()}
    if not experiment.personalize:  # an algorithm with personal models has `central` under its shared one
        shared = summary.results.get(shared_label(last), {}).get("test", {})
        results |= {f"test/{name}": value for name, value in shared.items() if name.startswith("central")}
        of_shared = summary.test_errors.get(shared_label(last), {})
        errors = errors | {name: value for name, value in of_shared.items() if name.startswith("central")}
    return results | {f"test_error/{name}": value for name, value in errors.items()}


def without_final_diagnostics(experiment: Experiment) -> Experiment:
    evaluation = experiment.eval.model_copy(update={"diagnostics": tuple(experiment.eval.during_rounds)})
    return experiment.model_copy(update={"eval": evaluation})


def _is_trained(stage: RunFolder) -> bool:
    """A stage of release 1 is resumed once, which plays no round and gives it a build record."""
    try:
        summary = stage.read_summary()
    except DamagedFolderError:
        return False
    has_its_rounds = summary.rounds == stage.checkpoints.last_round()
    return summary.status == "finished" and has_its_rounds and bool(summary.built)


def _stage_alone(prepared: Prepared) -> Prepared:
    experiment = without_final_diagnostics(prepared.experiment).model_copy(update={"personalize": ()})
    return replace(prepared, identity=replace(prepared.identity, experiment=experiment))


@contextmanager
def _recorded(prepared: Prepared, folder: RunFolder) -> Iterator[None]:
    mend_named_folder(folder, prepared)
    begin_run(folder, prepared)
    try:
        with failures_as_run_errors():
            yield
    except BaseException as error:
        folder.record_failure(error)
        raise


def _share(source: Path, target: Path) -> None:
    """A hard link where the file system has them. A finished file is never edited, so that is safe."""
    if target.exists() and target.samefile(source):
        return
    with atomically(target) as scratch:
        scratch.unlink(missing_ok=True)
        try:
            scratch.hardlink_to(source)
        except OSError:
            shutil.copyfile(source, scratch)
