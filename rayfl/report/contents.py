"""What the page of a run, a sweep, a study or a comparison holds, and in which order."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

from rayfl.core.notices import Caution, prefixed
from rayfl.report import page_tables as tables
from rayfl.report import plots
from rayfl.report.canvas import Canvas, side_by_side
from rayfl.report.figures import Plot
from rayfl.report.loading import SPLITS, RunOrSweep, kind_of, load_report_data, names_of
from rayfl.report.methods import ReportData, ReportedRun
from rayfl.report.plots import settings as setting_plots
from rayfl.report.plots.heat_maps import heat_maps
from rayfl.report.plots.parameters import parameters
from rayfl.report.plots.scores import differences
from rayfl.report.study_settings import by_setting, joined
from rayfl.report.study_statistics import baseline_of
from rayfl.report.study_table import pairing_notes, study_rows, study_tables, winners_table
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
from rayfl.runner.sweep_result import SweepResult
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

Reports = Mapping[str, ReportData]  # by setting. A page without settings has one, with an empty label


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
    reports: Reports
    facts: list[str] = field(default_factory=list)
    status: str = ""
    error: str | None = None
    notices: list[str] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    provenance: dict[str, str] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)  # by file
    study: SweepResult | None = None  # whose table it shows

    @property
    def runs(self) -> list[ReportedRun]:
        return [run for report in self.reports.values() for run in report.runs]

    @property
    def colours(self) -> dict[str, str]:
        """By the label of a method or a stage."""
        reports = self.reports.values()
        of_stages = {stage.label: stage.style.colour for report in reports for stage in report.stages}
        return of_stages | {one.label: one.style.colour for report in reports for one in report.methods}

    @property
    def cautions(self) -> list[str]:
        return [text for text in self.notices if isinstance(text, Caution)]

    @property
    def routine_notices(self) -> list[str]:
        return [text for text in self.notices if not isinstance(text, Caution)]


def contents_of(folders: Sequence[RunOrSweep]) -> Contents:
    names, first = names_of(folders), folders[0]
    sweep = first if len(folders) == 1 and isinstance(first, SweepResult) else None
    studies = {n: one for n, one in zip(names, folders, strict=True) if isinstance(one, SweepResult)}
    if len(folders) > 1 and all(kind_of(folder) == "study" for folder in folders):
        sweep = joined(studies)
    if sweep:
        reports = {setting: load_report_data([part]) for setting, part in by_setting(sweep).items()}
    else:
        reports = {"": load_report_data(folders)}
    page = Contents(names[0], kind_of(first), reports, status=first.status)
    page.facts = _facts(page.runs)
    for name, folder in zip(names, folders, strict=True):
        file = "config.yaml" if isinstance(folder, Result) else "sweep.yaml"
        page.settings[f"{name}/{file}"] = dump_yaml(folder.config)
        prefix = f"{name}: " if len(folders) > 1 else ""
        page.notices += [prefixed(prefix, text) for text in _notices(folder)]
    page.provenance = _provenance(folders, page.runs)
    if sweep:
        _add_sweep(page, sweep)
    elif len(folders) == 1 and isinstance(first, Result):
        _add_run(page, first)
    else:
        _add_comparison(page, folders)
    if len(folders) > 1:
        page.kind, page.status = "comparison", ""
        page.title = " · ".join(names) if len(names) <= 4 else f"{names[0]} and {len(names) - 1} more"
        page.sections[0].tables.append(tables.folders_table(folders))
    if sweep and "" not in reports:
        _add_settings(page, sweep)
    else:
        _add_details(page, reports[""])
    return page


def _add_details(page: Contents, report: ReportData) -> None:
    clients = chain(_drawn(plots.CLIENTS[:1], report), _panels(plots.CLIENT_PANELS, page.reports))
    training = chain(_panels(plots.TRAINING_PANELS, page.reports), _drawn(plots.TRAINING, report))
    page.sections += [
        Section("Clients", [], chain(clients, _drawn(plots.CLIENTS[1:], report))),
        Section("Training", list(tables.training_table(report)), training),
        Section("Logged", list(tables.logged_table(report)), _drawn(plots.LOGGED, report)),
        Section("Diagnostics", list(tables.diagnostics_table(report)), _drawn(plots.DIAGNOSTICS, report)),
    ]


def _add_settings(page: Contents, sweep: SweepResult) -> None:
    """The figures that have a panel for each setting, and then all else setting by setting."""
    page.facts.append(_count(len(page.reports), "setting"))
    page.sections += [
        Section("Training", [], _panels(plots.TRAINING_PANELS, page.reports)),
        Section("Clients", [], _panels(plots.CLIENT_PANELS, page.reports)),
    ]
    for number, (setting, part) in enumerate(by_setting(sweep).items(), 1):
        report = page.reports[setting]
        shown = [tables.scores_table(report)] if report.runs else []
        shown += [
            *tables.training_table(report),
            *tables.logged_table(report),
            *tables.diagnostics_table(report),
        ]
        functions = (*plots.CLIENTS, *plots.TRAINING, *plots.LOGGED, *plots.DIAGNOSTICS)
        drawn = chain(parameters(part, report), heat_maps(part, report), _drawn(functions, report))
        renamed = map(partial(_of_setting, number), drawn)
        page.sections.append(Section(f"Setting {setting}", shown, renamed, _heading_note(shown, report.runs)))


def _of_setting(number: int, plot: Plot) -> Plot:
    return replace(plot, name=f"setting_{number}_{plot.name}")


def _add_run(page: Contents, run: Result) -> None:
    page.error = run.summary["error"]
    page.facts.append(f"{page.runs[0].labels[0]}, {run.summary['rounds']} of {run.config['rounds']} rounds")
    if run.summary["best_round"]:
        page.facts.append(f"round {run.summary['best_round']} is the best, and is scored")
    splits = [split for split in SPLITS if any(split in splits for splits in run.results.values())]
    shown = [result_table(run, split) for split in splits]
    shown += [table for split in splits for table in pooled_table(run, split)]
    matrices = list(matrix_tables(run, splits[0])) if splits else []
    note = _heading_note(shown, page.runs)
    if shown and run.config["new_clients"]:
        note += f" Rows that end in .new are the {run.config['new_clients']} clients that joined afterwards."
    if page.runs[0].has_shared_model:
        note += (
            " The row that ends in .shared is the algorithm's shared model, without any client's own part."
        )
    drawn = _panels(plots.SCORE_PANELS, page.reports)
    is_paired = all(len(table.headings) <= _MOST_PAIRED_COLUMNS for table in shown)
    page.sections.append(Section("Results", shown, drawn, note, matrices, is_paired))


def _add_sweep(page: Contents, sweep: SweepResult) -> None:
    config, report = sweep.config, page.reports.get("")  # with settings, each has its own section
    failures = list(tables.failures_table(sweep))
    rule = (
        f"A method's winner has the {'highest' if config['mode'] == 'max' else 'lowest'} {config['metric']}"
    )
    if config["scheduler"]:
        rule += ", among the trials that ASHA did not stop"
    search = Section(
        "Search",
        tables=[],
        plots=chain(parameters(sweep, report), heat_maps(sweep, report)) if report else (),
        note=f"{rule}.",
        folded=list(tables.trials_table(sweep)),
    )
    if len(sweep.trials):
        search.tables.append(winners_table(sweep))
        page.facts.append(_count(len(sweep.trials), "trial"))
    if page.kind == "study":
        page.facts.append(_count(len(config["seeds"]), "seed"))
        page.study, main = sweep, study_tables(sweep)
        more = [
            replace(one, title=f"All scores. {one.title}")
            for one in ([tables.scores_table(report)] if report else ())
        ]
        drawn = chain(_study_plots(sweep, page.reports), _panels(plots.SCORE_PANELS, page.reports))
        note = " ".join([_heading_note([*main, *more], page.runs), *pairing_notes(sweep)])
        results = Section("Results", [*main, *failures], drawn, note, [*more, *tables.runs_table(sweep)])
        page.sections += [results, search]
        return
    search.tables.extend(failures)
    shown = [tables.scores_table(report)] if report and report.runs else []
    note = "From here on, each method is its best trial, on the validation data that chose it. "
    note += "That flatters it: rayfl study gives test scores on fresh seeds. " + _heading_note(
        shown, page.runs
    )
    page.sections += [search, Section("Winners", shown, _panels(plots.SCORE_PANELS, page.reports), note)]


def _study_plots(study: SweepResult, reports: Reports) -> Iterator[Plot]:
    rows = study_rows(study)

    def paired(setting: str, canvas: Canvas) -> Iterator[Plot]:
        return differences(rows[setting], baseline_of(study), reports[setting], canvas)

    if "" in reports:
        yield from paired("", Canvas())
        return
    yield from setting_plots.scores(study, rows, reports)
    yield from side_by_side(paired, {setting: setting for setting in reports})
    yield from setting_plots.sensitivity(study, rows, reports)


def _add_comparison(page: Contents, folders: Sequence[RunOrSweep]) -> None:
    report = page.reports[""]
    data = {
        frozenset((run.data_digest, run.scored_clients) for run in one.runs)
        for one in report.methods
        if one.runs
    }
    if len(data) > 1:
        page.notices.append(Caution("The methods were not all scored on the same data."))
    if any(kind_of(folder) == "sweep" for folder in folders):
        page.notices.append("A sweep is among the folders, so all scores are on validation data.")
    shown = [tables.scores_table(report)]
    drawn = _panels(plots.SCORE_PANELS, page.reports)
    page.sections.append(Section("Results", shown, drawn, _heading_note(shown, page.runs)))


def _panels(functions: Sequence[plots.PanelFunction], reports: Reports) -> Iterator[Plot]:
    for function in functions:
        if "" in reports:
            yield from function(reports[""], Canvas())
        else:
            yield from side_by_side(function, reports, shares_y=function not in plots.OWN_SCALES)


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


def _facts(runs: list[ReportedRun]) -> list[str]:
    """What all the runs have in common."""
    each = [(run.source, _count(run.result.summary["clients"], "client"), run.model) for run in runs]
    return [values[0] for values in zip(*each, strict=True) if len(set(values)) == 1]


def _heading_note(shown: list[ResultTable], runs: list[ReportedRun]) -> str:
    """The note under the tables that says what their headings mean."""
    headings = {heading for table in shown for heading in table.headings}
    parts = [f"{heading}: {meaning}." for heading, meaning in _MEANINGS.items() if heading in headings]
    if "Global" in headings and runs:
        run = runs[0]
        if run.scored_clients > run.panel:
            parts.append(f"Global and Worst use a fixed panel of {run.panel} clients.")
    parts += dict.fromkeys(note for run in runs for note in table_notes(run.result))
    return " ".join(parts)


def _provenance(folders: Sequence[RunOrSweep], runs: list[ReportedRun]) -> dict[str, str]:
    summaries = [folder.summary for folder in folders] + [run.result.summary for run in runs]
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
