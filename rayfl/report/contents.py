"""What the page of a run, a sweep, a study or a comparison holds, and in which order."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from rayfl.core.notices import Caution, prefixed
from rayfl.report import page_tables as tables
from rayfl.report import plots
from rayfl.report.figures import Plot
from rayfl.report.loading import SPLITS, RunOrSweep, kind_of, load_report_data, names_of
from rayfl.report.methods import ReportData
from rayfl.report.plots.heat_maps import heat_maps
from rayfl.report.plots.parameters import parameters
from rayfl.report.plots.scores import differences
from rayfl.report.study_table import pairing_notes, study_table, winners_table
from rayfl.report.table import (
    ADAPTER_COLUMNS,
    CENTRAL,
    COLUMNS,
    ResultTable,
    matrix_tables,
    pooled_table,
    result_table,
    table_notes,
)
from rayfl.runner.result import Result
from rayfl.storage.sweep_folder import SweepResult
from rayfl.storage.yaml_files import dump_yaml

_MEANINGS = {
    **dict(COLUMNS.values()),
    **dict(ADAPTER_COLUMNS.values()),
    "Worst tenth": "Local, over the tenth of clients with the lowest",
    "Pooled": "each client's model on its own data, scored on all those rows together",
    CENTRAL[0]: CENTRAL[1],
    "Overall": "every model on every client's data",
    "New clients": "Local, for clients that took no part in the rounds",
}
_MOST_PAIRED_COLUMNS = 6  # a table with more does not fit half of the page


@dataclass(frozen=True)
class Section:
    title: str
    tables: list[ResultTable]
    plots: Iterable[Plot]  # drawn as they are asked for
    note: str = ""
    folded: list[ResultTable] = field(default_factory=list)  # long tables, shown on request
    is_paired: bool = False  # whether its tables stand side by side


@dataclass
class Contents:
    title: str
    kind: str
    report: ReportData
    facts: list[str] = field(default_factory=list)
    status: str = ""
    error: str | None = None
    notices: list[str] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    provenance: dict[str, str] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)  # by file

    @property
    def cautions(self) -> list[str]:
        return [text for text in self.notices if isinstance(text, Caution)]

    @property
    def routine_notices(self) -> list[str]:
        return [text for text in self.notices if not isinstance(text, Caution)]


def contents_of(folders: Sequence[RunOrSweep]) -> Contents:
    report = load_report_data(folders)
    names = names_of(folders)
    first = folders[0]
    page = Contents(names[0], kind_of(first), report, _facts(report), first.status)
    for name, folder in zip(names, folders, strict=True):
        file = "config.yaml" if isinstance(folder, Result) else "sweep.yaml"
        page.settings[f"{name}/{file}"] = dump_yaml(folder.config)
        prefix = f"{name}: " if len(folders) > 1 else ""
        page.notices += [prefixed(prefix, text) for text in _notices(folder)]
    page.provenance = _provenance(folders, report)
    if len(folders) > 1:
        _add_comparison(page, folders)
    elif isinstance(first, Result):
        _add_run(page, first)
    else:
        _add_sweep(page, first)
    page.sections += [
        Section("Clients", [], _drawn(plots.CLIENTS, report)),
        Section("Training", list(tables.training_table(report)), _drawn(plots.TRAINING, report)),
        Section("Diagnostics", list(tables.diagnostics_table(report)), _drawn(plots.DIAGNOSTICS, report)),
    ]
    return page


def _add_run(page: Contents, run: Result) -> None:
    page.error = run.summary["error"]
    page.facts.append(
        f"{page.report.runs[0].labels[0]}, {run.summary['rounds']} of {run.config['rounds']} rounds"
    )
    splits = [split for split in SPLITS if any(split in splits for splits in run.results.values())]
    shown = [result_table(run, split) for split in splits]
    shown += [table for split in splits for table in pooled_table(run, split)]
    matrices = list(matrix_tables(run, splits[0])) if splits else []
    note = _heading_note(shown, page.report)
    if shown and run.config["new_clients"]:
        note += f" Rows that end in .new are the {run.config['new_clients']} clients that joined afterwards."
    if page.report.runs[0].has_shared_model:
        note += (
            " The row that ends in .shared is the algorithm's shared model, without any client's own part."
        )
    drawn = _drawn(plots.SCORES, page.report)
    is_paired = all(len(table.headings) <= _MOST_PAIRED_COLUMNS for table in shown)
    page.sections.append(Section("Results", shown, drawn, note, matrices, is_paired))


def _add_sweep(page: Contents, sweep: SweepResult) -> None:
    report = page.report
    config = sweep.config
    failures = list(tables.failures_table(sweep))
    rule = (
        f"A method's winner has the {'highest' if config['mode'] == 'max' else 'lowest'} {config['metric']}"
    )
    if config["scheduler"]:
        rule += ", among the trials that ASHA did not stop"
    search = Section(
        "Search",
        tables=[],
        plots=chain(parameters(sweep, report), heat_maps(sweep)),
        note=f"{rule}.",
        folded=list(tables.trials_table(sweep)),
    )
    if len(sweep.trials):
        search.tables.append(winners_table(sweep))
        page.facts.append(_count(len(sweep.trials), "trial"))
    if page.kind == "study":
        page.facts.append(_count(len(config["seeds"]), "seed"))
        main = study_table(sweep)
        scores = tables.scores_table(report)
        more = [replace(scores, title=f"All scores. {scores.title}")]
        drawn = chain(differences(sweep, report), _drawn(plots.SCORES, report))
        note = " ".join([_heading_note([main, *more], report), *pairing_notes(sweep)])
        results = Section("Results", [main, *failures], drawn, note, folded=more)
        page.sections += [results, search]
        return
    search.tables.extend(failures)
    shown = [tables.scores_table(report)] if report.runs else []
    note = "From here on, each method is its best trial, on the validation data that chose it. "
    note += "That flatters it: rayfl study gives test scores on fresh seeds. " + _heading_note(shown, report)
    page.sections += [search, Section("Winners", shown, _drawn(plots.SCORES, report), note)]


def _add_comparison(page: Contents, folders: Sequence[RunOrSweep]) -> None:
    report = page.report
    names = names_of(folders)
    page.kind = "comparison"
    page.status = ""
    page.title = " · ".join(names) if len(names) <= 4 else f"{names[0]} and {len(names) - 1} more"
    if len({(run.data_digest, run.scored_clients) for run in report.runs}) > 1:
        page.notices.append(Caution("The methods were not all scored on the same data."))
    if any(kind_of(folder) == "sweep" for folder in folders):
        page.notices.append("A sweep is among the folders, so all scores are on validation data.")
    shown = [tables.scores_table(report), tables.folders_table(folders)]
    page.sections.append(
        Section("Results", shown, _drawn(plots.SCORES, report), _heading_note(shown, report))
    )


def _drawn(functions: Sequence[plots.PlotFunction], report: ReportData) -> Iterator[Plot]:
    for function in functions:
        yield from function(report)


def _notices(folder: RunOrSweep) -> Iterator[str]:
    cautions = folder.summary.get("cautions", ())
    yield from (Caution(text) if text in cautions else text for text in folder.summary["notices"])
    if folder.status != "finished" and not folder.summary.get("error"):
        yield Caution(f"This {kind_of(folder)} has not finished. The page shows what it has stored so far.")
    if isinstance(folder, SweepResult) and kind_of(folder) == "study":
        finished = [row for row in folder.results.to_pylist() if row["status"] == "finished"]
        if gone := sum(not (folder.path / row["folder"]).is_dir() for row in finished):
            yield f"The figures lack {_count(gone, 'run')} whose folder is gone."


def _facts(report: ReportData) -> list[str]:
    """What all the runs have in common."""
    each = [(run.source, _count(run.result.summary["clients"], "client"), run.model) for run in report.runs]
    return [values[0] for values in zip(*each, strict=True) if len(set(values)) == 1]


def _heading_note(shown: list[ResultTable], report: ReportData) -> str:
    """The note under the tables that says what their headings mean."""
    headings = {heading for table in shown for heading in table.headings}
    parts = [f"{heading}: {meaning}." for heading, meaning in _MEANINGS.items() if heading in headings]
    if "Global" in headings and report.runs:
        run = report.runs[0]
        if run.scored_clients > run.panel:
            parts.append(f"Global and Worst use a fixed panel of {run.panel} clients.")
    parts += dict.fromkeys(note for run in report.runs for note in table_notes(run.result))
    return " ".join(parts)


def _provenance(folders: Sequence[RunOrSweep], report: ReportData) -> dict[str, str]:
    summaries = [folder.summary for folder in folders] + [run.result.summary for run in report.runs]
    machines = [hardware for summary in summaries if (hardware := summary.get("hardware"))]
    lines = {
        "Fingerprint": [folder.fingerprint or "" for folder in folders if isinstance(folder, Result)],
        "Versions": [", ".join(f"{name} {v}" for name, v in s["versions"].items()) for s in summaries],
        "Hardware": [
            f"{', '.join(dict.fromkeys(m['devices']))} ({m['cpu_kernels']}), {m['platform']}"
            for m in machines
        ],
    }
    return {
        topic: "; ".join(filter(None, dict.fromkeys(texts))) for topic, texts in lines.items() if any(texts)
    }


def _count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
