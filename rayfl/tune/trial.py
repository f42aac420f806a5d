"""One trial: an ordinary run, which takes its federated stage from a folder that others share."""

import json
import shutil
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from rayfl.core.errors import DivergenceError, failures_as_run_errors
from rayfl.experiment.events import Event
from rayfl.experiment.folder import RunFolder
from rayfl.experiment.preparation import Prepared
from rayfl.experiment.resuming import begin_run
from rayfl.runner.backends import Backend
from rayfl.simulation.state import short_hash
from rayfl.simulation.storage import atomically


@dataclass(frozen=True)
class Work:
    prepared: Prepared
    folder: Path
    stages: Path

    def run(self, backend: Backend) -> Generator[Event]:
        """Do what the folder lacks. A failure is recorded there, and raised."""
        folder, stage = RunFolder(self.folder), RunFolder(self.stages / self.prepared.stage_key())
        with folder.locked(wait=True), _recorded(self.prepared, folder):
            with stage.locked(wait=True):
                if not stage.summary.exists() or stage.read_summary().status != "finished":
                    shared = _stage_alone(self.prepared)
                    # The trial then takes up the last sound round, and diverges in its own folder too.
                    with (
                        suppress(DivergenceError),
                        _recorded(shared, stage),
                        closing(backend.run(shared, stage)) as events,
                    ):
                        yield from events
                for path in (*stage.checkpoints.paths()[:1], *stage.scores.glob("*.safetensors")):
                    _share(path, folder.path / path.relative_to(stage.path))
            with closing(backend.run(self.prepared, folder)) as events:
                yield from events


def trial_key(prepared: Prepared) -> str:
    """A hash of all that determines a run's results."""
    settings = prepared.experiment.to_dict()
    parts = [prepared.stage_key(), settings["personalize"], settings["eval"], prepared.personalizer_code]
    return short_hash(json.dumps(parts).encode())


def _stage_alone(prepared: Prepared) -> Prepared:
    experiment = prepared.experiment
    evaluation = experiment.eval.model_copy(update={"diagnostics": tuple(experiment.eval.during_rounds)})
    return replace(prepared, experiment=experiment.model_copy(update={"personalize": (), "eval": evaluation}))


@contextmanager
def _recorded(prepared: Prepared, folder: RunFolder) -> Iterator[None]:
    begin_run(folder, prepared)
    try:
        with failures_as_run_errors():
            yield
    except BaseException as error:
        folder.record_failure(error)
        raise


def _share(source: Path, target: Path) -> None:
    """A hard link where the file system has them. Files are replaced whole, never edited, so that is safe."""
    if target.exists():
        return
    target.parent.mkdir(exist_ok=True)
    try:
        target.hardlink_to(source)
    except OSError:
        with atomically(target) as scratch:
            shutil.copyfile(source, scratch)
