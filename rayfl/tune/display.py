"""What a sweep shows in the terminal."""

from collections.abc import Iterator
from contextlib import contextmanager

from rayfl.core.notices import Caution
from rayfl.report.number_formats import format_value
from rayfl.report.study_table import study_notes, study_tables, winners_table
from rayfl.report.terminal import Display
from rayfl.runner.sweep_result import SweepResult
from rayfl.tune.planning import Trial
from rayfl.tune.trial_queue import TrialQueue


class SweepDisplay(Display):
    @contextmanager
    def following(self, queue: TrialQueue, place: str, cautions: list[str]) -> Iterator[None]:
        sweep = queue.sweep
        self.line("Methods", ", ".join(dict.fromkeys(_described(queue, label) for label in sweep.methods)))
        if sweep.settings:
            self.line("Settings", ", ".join(sweep.settings))
        if any(queue.trials.values()):
            self.line(
                "Search",
                f"{sweep.search}, for the {'highest' if sweep.mode == 'max' else 'lowest'} {sweep.metric}",
            )
        self.line("Runs on", place)
        self.line("Folder", queue.folder.path)
        for caution in cautions:
            self.notice(caution)
        with self.bars() as self._bars:
            self._bar = self._bars.add_task("trials", total=None, detail="")
            yield

    def update(self, queue: TrialQueue, trial: Trial | None) -> None:
        ended, expected = queue.progress
        self._bars.update(self._bar, completed=ended, total=expected)
        if trial:
            score, metric = queue.score(trial), queue.sweep.metric
            outcome = trial.status if score is None else f"{metric} {format_value(metric, score)}"
            self._console.print(f"{trial}: {outcome}", style="dim", soft_wrap=True)

    def conclude_sweep(self, result: SweepResult) -> None:
        if len(result.trials):
            self.table(winners_table(result))
        if result.summary["kind"] == "study":
            for table in study_tables(result):
                self.table(table)
                self.notice(table.caption)
            for note in study_notes(result):
                self.notice(note)
        cautions = result.summary["cautions"]
        for notice in result.summary["notices"]:
            if notice not in cautions:
                self.notice(notice)
        for caution in cautions:
            self.notice(Caution(caution))


def _described(queue: TrialQueue, label: str) -> str:
    """A label sets nothing, so say what stands behind it."""
    trials = [*queue.trials[label], *queue.runs.get(label, ())]
    stages = " or ".join(dict.fromkeys(trial.stages for trial in trials if trial.experiment))
    method = queue.sweep.cell(label).method
    return method if stages in ("", method) else f"{method} ({stages})"
