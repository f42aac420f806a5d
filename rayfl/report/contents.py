"""What the page of a run, a sweep, a study or a comparison holds, and in which order."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from rayfl.report import page_tables as tables
from rayfl.report import plots
from rayfl.report.canvas import Plot
from rayfl.report.gathering import SPLITS, Stored, gather, kind_of, names_of
from rayfl.report.methods import Findings
from rayfl.report.plots.heat_maps import heat_maps
from rayfl.report.plots.parameters import parameters
from rayfl.report.plots.scores import differences
from rayfl.report.study_table import study_table, winners_table
from rayfl.report.table import ADAPTER_COLUMNS, COLUMNS, ResultTable, matrix_tables, result_table
from rayfl.runner.result import Result
from rayfl.storage.sweep_folder import SweepResult
from rayfl.storage.yaml_files import dump_yaml

_MEANINGS = {
    **dict(COLUMNS.values()),
    **dict(ADAPTER_COLUMNS.values()),
    "Worst tenth": "Local, over the tenth of clients with the lowest",
    "Pooled": "Local, with clients weighted by their samples",
    "Overall": "every model on every client's data",
    "New clients": "Local, for clients that took no part in the rounds",
}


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
    findings: Findings
    facts: list[str] = field(default_factory=list)
    status: str = ""
    error: str | None = None
    notices: list[str] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    provenance: dict[str, str] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)  # by file


def contents_of(folders: Sequence[Stored]) -> Contents:
    findings, names, first = gather(folders), names_of(folders), folders[0]
    page = Contents(names[0], kind_of(first), findings, _facts(findings), first.status)
    for name, folder in zip(names, folders, strict=True):
        file = "config.yaml" if isinstance(folder, Result) else "sweep.yaml"
        page.settings[f"{name}/{file}"] = dump_yaml(folder.config)
        page.notices += [f"{name}: " * (len(folders) > 1) + text for text in _notices(folder)]
    page.provenance = _provenance(folders, findings)
    if len(folders) > 1:
        _add_comparison(page, folders)
    elif isinstance(first, Result):
        _add_run(page, first)
    else:
        _add_sweep(page, first)
    page.sections += [
        Section("Clients", [], _drawn(plots.CLIENTS, findings)),
        Section("Training", list(tables.training_table(findings)), _drawn(plots.TRAINING, findings)),
        Section("Diagnostics", list(tables.diagnostics_table(findings)), _drawn(plots.DIAGNOSTICS, findings)),
    ]
    return page


def _add_run(page: Contents, run: Result) -> None:
    page.error = run.summary["error"]
    page.facts.append(
        f"{page.findings.runs[0].names[0]}, {run.summary['rounds']} of {run.config['rounds']} rounds"
    )
    splits = [split for split in SPLITS if any(split in splits for splits in run.results.values())]
    shown = [result_table(run, split) for split in splits]
    matrices = [table for split in splits[:1] for table in matrix_tables(run, split)]
    note = _key(shown, page.findings)
    if shown and run.config["new_clients"]:
        note += f" Rows that end in .new are the {run.config['new_clients']} clients that joined afterwards."
    if page.findings.runs[0].has_shared_model:
        note += (
            " The row that ends in .shared is the algorithm's shared model, without any client's own part."
        )
    drawn = _drawn(plots.SCORES, page.findings)
    page.sections.append(Section("Results", shown, drawn, note, matrices, is_paired=True))


def _add_sweep(page: Contents, sweep: SweepResult) -> None:
    findings, config, failures = page.findings, sweep.config, list(tables.failures_table(sweep))
    search = Section(
        "Search",
        [winners_table(sweep)] if len(sweep.trials) else [],
        chain(parameters(sweep, findings), heat_maps(sweep)),
        f"A method's winner has the {'highest' if config['mode'] == 'max' else 'lowest'} "
        f"{config['metric']}{', among the trials that ASHA did not stop' if config['scheduler'] else ''}.",
        list(tables.trials_table(sweep)),
    )
    page.facts += [_count(len(sweep.trials), "trial")] * bool(len(sweep.trials))
    if page.kind == "study":
        page.facts.append(_count(len(config["seeds"]), "seed"))
        shown = [study_table(sweep)]
        more = [replace(t, title=f"All scores. {t.title}") for t in tables.scores_table(findings)]
        drawn = chain(differences(sweep, findings), _drawn(plots.SCORES, findings))
        page.sections += [
            Section("Results", shown + failures, drawn, _key(shown + more, findings), more),
            search,
        ]
        return
    search.tables.extend(failures)
    shown = list(tables.scores_table(findings)) if findings.runs else []
    note = "From here on, each method is its best trial, on the validation data that chose it. "
    note += "That flatters it: rayfl study gives test scores on fresh seeds. " + _key(shown, findings)
    page.sections += [search, Section("Winners", shown, _drawn(plots.SCORES, findings), note)]


def _add_comparison(page: Contents, folders: Sequence[Stored]) -> None:
    findings, names = page.findings, names_of(folders)
    page.kind, page.status = "comparison", ""
    page.title = " · ".join(names) if len(names) <= 4 else f"{names[0]} and {len(names) - 1} more"
    if len({run.data for run in findings.runs}) > 1:
        page.notices.append("The methods were not all scored on the same data.")
    if any(kind_of(folder) == "sweep" for folder in folders):
        page.notices.append("A sweep is among the folders, so all scores are on validation data.")
    shown = [*tables.scores_table(findings), tables.folders_table(folders)]
    page.sections.append(Section("Results", shown, _drawn(plots.SCORES, findings), _key(shown, findings)))


def _drawn(drawings: Sequence[plots.Drawing], findings: Findings) -> Iterator[Plot]:
    return chain.from_iterable(drawing(findings) for drawing in drawings)


def _notices(folder: Stored) -> Iterator[str]:
    yield from folder.summary["notices"]
    if folder.status != "finished" and not folder.summary.get("error"):
        yield f"This {kind_of(folder)} has not finished. The page shows what it has stored so far."
    if isinstance(folder, SweepResult) and kind_of(folder) == "study":
        finished = [row for row in folder.results.to_pylist() if row["status"] == "finished"]
        if gone := sum(not (folder.path / row["folder"]).is_dir() for row in finished):
            yield f"The figures lack {_count(gone, 'run')} whose folder is gone."


def _facts(findings: Findings) -> list[str]:
    """What all the runs have in common."""
    each = [(run.source, _count(run.result.summary["clients"], "client"), run.model) for run in findings.runs]
    return [values[0] for values in zip(*each, strict=True) if len(set(values)) == 1]


def _key(shown: list[ResultTable], findings: Findings) -> str:
    headings = {heading for table in shown for heading in table.headings}
    parts = [f"{heading}: {meaning}." for heading, meaning in _MEANINGS.items() if heading in headings]
    for run in findings.runs[:1] if "Global" in headings else ():
        if run.result.summary["clients"] > run.panel:
            parts.append(f"Global and Worst use a fixed panel of {run.panel} clients.")
    return " ".join(parts)


def _provenance(folders: Sequence[Stored], findings: Findings) -> dict[str, str]:
    summaries = [folder.summary for folder in folders] + [run.result.summary for run in findings.runs]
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
    return f"{count:,} {noun}{'s' * (count != 1)}"
