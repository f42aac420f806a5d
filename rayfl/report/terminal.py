"""What a run shows in the terminal. The user's text is always shown as text, never as markup."""

import re
import shlex
import warnings
from collections.abc import Iterable
from pathlib import Path

from rich import box, progress
from rich.console import JustifyMethod
from rich.table import Table
from rich.text import Text

from rayfl.core.notices import Caution
from rayfl.report.console import PlainConsole
from rayfl.report.table import ResultTable, main_split, matrix_tables, pooled_table, result_table, table_notes
from rayfl.runner.events import Event, Notice, Progress
from rayfl.runner.preparation import Prepared
from rayfl.runner.result import Result
from rayfl.storage.folder import RunFolder

_LONGEST_UNBROKEN_WORD = 16


class Display:
    def __init__(self, quiet: bool) -> None:
        self._console = PlainConsole(quiet)
        self._cautions: set[str] = set()  # those that have been shown

    def line(self, topic: str, text: object) -> None:
        self._console.print(Text.assemble((f"{topic:<10}", "bold"), str(text)), soft_wrap=True)

    def notice(self, text: str) -> None:
        if isinstance(text, Caution):
            self._cautions.add(text)
            shown = Text.assemble((f"{'CAUTION':<10}", "bold yellow"), (str(text), "yellow"))
        else:
            shown = Text(text, style="dim")
        self._console.print(shown, soft_wrap=True)

    def warn(self, text: str) -> None:
        """A notice that no file records, so it is given even when all else is quiet."""
        if self._console.quiet:
            warnings.warn(text, stacklevel=2)
        self.notice(Caution(text))

    def entries(self, rows: Iterable[tuple[str, str]]) -> None:
        grid = Table.grid(padding=(0, 2))
        grid.add_column(style="bold", no_wrap=True)
        grid.add_column(overflow="fold")
        for topic, text in rows:
            grid.add_row(Text(topic), Text(text, style="" if topic else "dim"))
        self._console.print(grid)

    def introduce(self, prepared: Prepared) -> None:
        experiment, job = prepared.experiment, prepared.job
        federation, engine = job.federation, job.engine
        sizes = " / ".join(f"{len(rows.numbers):,} {split}" for split, rows in federation.splits.items())
        parameters = sum(job.initial[name].numel() for name in job.network.layout.parameters())
        rest = f"head {job.network.head!r}"
        backbone = getattr(experiment.model, "backbone", None)
        if backbone and "backbone" in prepared.identity.inputs:
            rest = f"beside the frozen {backbone}"
        cohorts = f", up to {engine.cohort_size} clients at once" if engine.name == "cohort" else ""
        if cohorts and job.personalizations and engine.personal_cohort_size != engine.cohort_size:
            cohorts += f", and {engine.personal_cohort_size} to personalize"
        self.line("Data", f"{experiment.data.source.name}: {federation.clients:,} clients, {sizes} samples")
        self.line("Model", f"{experiment.model.title}: {parameters:,} parameters, {rest}")
        rounds = "1 round" if job.rounds == 1 else f"{job.rounds} rounds"
        participants = "1 client" if job.participants == 1 else f"{job.participants} clients"
        self.line("Training", f"{experiment.algorithm.title}: {rounds} of {participants}")
        self.line("Engine", f"{engine.name}{cohorts} ({prepared.engine_reason})")

    def bars(self) -> progress.Progress:
        return progress.Progress(
            progress.TextColumn("{task.description:<9}", style="bold", markup=False),
            progress.BarColumn(bar_width=24),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True, compact=True),
            progress.TextColumn("{task.fields[detail]}", markup=False),
            console=self._console,
            refresh_per_second=4,
            disable=self._console.quiet,
        )

    def follow(self, events: Iterable[Event]) -> None:
        """Show a bar for each stage until the events end."""
        stages: dict[str, progress.TaskID] = {}
        with self.bars() as bars:
            for event in events:
                if isinstance(event, Notice):
                    self.notice(event.text)
                if not isinstance(event, Progress):
                    continue
                if event.stage not in stages:
                    stages[event.stage] = bars.add_task(
                        event.stage, total=event.total, completed=event.done, detail=""
                    )
                bars.update(stages[event.stage], completed=event.done, detail=event.detail)

    def table(self, content: ResultTable) -> None:
        table = Table(title=content.title, box=box.SIMPLE_HEAD, title_style="bold")
        for position, heading in enumerate(content.full_headings):
            # In a narrow terminal the table sticks out, rather than cut a number or a short word in two.
            words = re.split(r"(?<!±) (?!±)", " ".join([heading, *(row[position] for row in content.rows)]))
            least = min(max(map(len, words), default=0), _LONGEST_UNBROKEN_WORD)
            justify: JustifyMethod = "right" if position else "left"
            table.add_column(Text(heading), justify=justify, overflow="fold", min_width=least)
        for row in content.rows:
            table.add_row(*map(Text, row))
        self._console.print()
        self._console.print(table, crop=False)

    def report_line(self, folder: Path) -> None:
        page = RunFolder(folder).report
        self.line("Report", page if page.exists() else f"none yet: rayfl report {shlex.quote(str(folder))}")

    def conclude(self, result: Result) -> None:
        split = main_split(result.results)
        for table in (
            *matrix_tables(result, split),
            result_table(result, split),
            *pooled_table(result, split),
        ):
            self.table(table)
        for note in table_notes(result):
            self.notice(note)
        earlier = len(self._cautions.intersection(result.summary["cautions"]))
        for text in result.summary["cautions"]:
            if text not in self._cautions:
                self.notice(Caution(text))
        if earlier:
            self.notice(Caution("These scores are subject to the cautions above the table."))

    def sign_off(self, result: Result) -> None:
        self.report_line(result.path)
        self.line("Bits", f"fingerprint {result.fingerprint}")
