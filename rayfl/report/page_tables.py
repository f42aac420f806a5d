"""The tables that only the page shows. A function that yields its table yields nothing if it has no rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from rich.filesize import decimal

from rayfl.config.sweep_schema import Cell
from rayfl.report.loading import RunOrSweep, kind_of, load_report_data, names_of
from rayfl.report.methods import ReportData, ReportedMethod
from rayfl.report.number_formats import ColumnFormat, format_value
from rayfl.report.plots.search_space import space_of, value_text
from rayfl.report.study_settings import by_setting
from rayfl.report.study_table import format_statuses
from rayfl.report.table import CENTRAL, COSTS, ResultTable, score_columns
from rayfl.report.titles import SPLIT_NAMES
from rayfl.runner.sweep_result import SweepResult

_SCORES = {
    "worst_tenth": "Worst tenth",
    "pooled": "Pooled",
    "central": CENTRAL[0],
    "new/local": "New clients",
}
_DIAGNOSTICS = {
    "distortion": "Distortion",
    "relative_distortion": "Relative distortion",
    "probe": "Probe (%)",
    "match": "Match (%)",
    "mismatch": "Mismatch (points)",
    "cosine": "Cosine",
    "own_activation": "Own activation (%)",
    "own_neurons": "Own neurons (%)",
    "own_weight": "Own weight",
    "other_weight": "Other weight",
    "prompt_attention": "Prompt attention (%)",
    "prompts_used": "Prompts used",
    "weight_auroc": "Weight AUROC (%)",
    "training/relative_gradient_divergence": "Relative gradient divergence",
}


def scores_table(report: ReportData) -> ResultTable:
    title = f"{SPLIT_NAMES[report.split].capitalize()} {report.score_name} (%)"
    columns = score_columns(report.runs[0].result.config) if report.runs else {}
    table = _means_table(report, report.methods, columns | _SCORES, title)
    if report.has_seeds or any(set(method.statuses) != {"finished"} for method in report.methods):
        rows = [
            [*row, format_statuses(method.statuses)]
            for row, method in zip(table.rows, report.methods, strict=True)
        ]
        table = replace(table, headings=[*table.headings, "Seeds"], rows=rows)
    return table


def diagnostics_table(report: ReportData) -> Iterator[ResultTable]:
    if any(report.methods_with(column) for column in _DIAGNOSTICS):
        scored = [method for method in report.methods if method.scored_runs]
        yield _means_table(report, scored, _DIAGNOSTICS, f"On {SPLIT_NAMES[report.split]} data")


def logged_table(report: ReportData) -> Iterator[ResultTable]:
    if methods := report.logging_methods:
        headings = {f"log/{name}": name for name in report.logged_names}
        table = _means_table(report, methods, headings, "What the methods logged last")
        yield replace(table, caption="A value that the clients log is their mean.")


def training_table(report: ReportData) -> Iterator[ResultTable]:
    has_target = any(run.target for run in report.runs)
    stops_early = any(run.result.summary["best_round"] for run in report.runs)
    measured = {name for run in report.runs for name in run.result.summary["training"]}
    costs = [name for name in ("epsilon", "simulated_seconds") if name in measured]
    has_clock, rows = "simulated_seconds" in costs, []
    for stage in report.stages:
        seeds = [run.result.summary["training"] for run in stage.runs if run.result.summary["training"]]
        if not seeds:
            continue
        seconds, up, down = (
            sum(seed[key] for seed in seeds) / len(seeds) for key in ("seconds", "bytes_up", "bytes_down")
        )
        played = [run.result.summary["rounds"] for run in stage.runs if run.result.summary["training"]]
        row = [stage.label, f"{sum(played) / len(played):,.0f}", _bytes(up), _bytes(down), f"{seconds:,.1f}"]
        row += [_mean_of(seeds, name) for name in costs]
        if stops_early:
            kept = [best for run in stage.runs if (best := run.result.summary["best_round"])]
            row.append(f"{sum(kept) / len(kept):,.0f}" if kept else "-")
        if has_target:
            row.append(_to_target(seeds, f"rounds_to_{report.split}_target") if stage.runs[0].target else "-")
        if has_target and has_clock:
            is_timed = stage.runs[0].target and "simulated_seconds" in seeds[0]
            row.append(_to_target(seeds, f"simulated_seconds_to_{report.split}_target") if is_timed else "-")
        rows.append(row)
    if not rows:
        return
    title = "What the rounds cost"
    if report.has_seeds:
        title += ", as means over seeds"
    headings = ["Method", "Rounds", "Sent up", "Sent down", "Seconds", *(COSTS[name] for name in costs)]
    if stops_early:
        headings.append("Best round")
    if has_target:
        headings.append("Rounds to target")
    if has_target and has_clock:
        headings.append("Simulated seconds to target")
    yield ResultTable(title, headings, rows)


def _mean_of(seeds: list[dict[str, float]], key: str) -> str:
    values = [seed[key] for seed in seeds if key in seed]
    return format_value(key, sum(values) / len(values)) if values else "-"


def _to_target(seeds: list[dict[str, float]], key: str) -> str:
    reached = [seed[key] for seed in seeds if key in seed]
    if not reached:
        return "not reached"
    text = f"{sum(reached) / len(reached):,.0f}" if key.startswith("rounds") else _mean_of(seeds, key)
    if len(reached) < len(seeds):
        text += f" ({len(reached)} of {len(seeds)} seeds)"
    return text


def failures_table(sweep: SweepResult) -> Iterator[ResultTable]:
    found: dict[tuple[str, str, str], list[dict[str, Any]]] = {}
    runs = sweep.results.to_pylist() if kind_of(sweep) == "study" else []
    for noun, rows in (("seed", runs), ("trial", sweep.trials.to_pylist())):
        for row in rows:
            if row["status"] in ("diverged", "failed"):
                found.setdefault((_cell_of(row), noun, row["status"]), []).append(row)
    lines = []
    for (label, noun, status), rows in found.items():
        numbers = ", ".join(str(row[noun]) for row in rows)
        which = f"{noun}s {numbers}" if len(rows) > 1 else f"{noun} {numbers}"
        cause = (rows[0]["error"] or "").strip().rpartition("\n")[2]  # a traceback's last line
        lines.append([label, which, status, cause])
    if lines:
        yield ResultTable("What diverged or failed", ["Method", "Which", "Status", "First error"], lines)


def trials_table(sweep: SweepResult) -> Iterator[ResultTable]:
    metric = sweep.config["metric"]
    rows = [
        [
            _cell_of(row),
            str(row["trial"]),
            " ".join(f"{key}={value_text(row[f'config/{key}'])}" for key in space_of(part, row["method"])),
            "-" if row["score"] is None else format_value(metric, row["score"]),
            "winner" if row["best"] else row["status"],
            str(row["rounds"]),
            row["folder"] or "-",
        ]
        for part in by_setting(sweep).values()
        for row in part.trials.to_pylist()
        if row["method"] in sweep.config["methods"]
    ]
    if rows:
        headings = ["Method", "Trial", "Values", metric, "Status", "Rounds", "Folder"]
        yield ResultTable(f"All {len(rows)} trials", headings, rows)


def runs_table(study: SweepResult) -> Iterator[ResultTable]:
    rows = [
        [
            _cell_of(row),
            str(row["seed"]),
            row["status"],
            str(row.get("rounds") or "-"),
            row.get("folder") or "-",
        ]
        for row in study.results.to_pylist()
    ]
    if rows:
        yield ResultTable(f"The {len(rows)} runs", ["Method", "Seed", "Status", "Rounds", "Folder"], rows)


def _cell_of(row: dict[str, Any]) -> str:
    return str(Cell(row["method"], row.get("setting")))


def folders_table(folders: Sequence[RunOrSweep]) -> ResultTable:
    """Each folder, and the settings in which it differs from another."""
    settings = [_common_settings(folder) for folder in folders]
    rows = []
    for name, folder, own in zip(names_of(folders), folders, settings, strict=True):
        unlike = [f"{k}={v}" for k, v in own.items() if any(other.get(k, v) != v for other in settings)]
        rows.append([name, kind_of(folder), folder.status, " ".join(unlike) or "-"])
    return ResultTable("The folders, and where they differ", ["Folder", "Kind", "Status", "Settings"], rows)


def _common_settings(folder: RunOrSweep) -> dict[str, str]:
    """The settings that all the folder's runs have in common, by dotted key."""
    each = [
        dict(_flattened(run.result.config | {"runtime": {}})) for run in load_report_data([folder]).runs
    ] or [{}]
    return {key: value for key, value in each[0].items() if all(other.get(key) == value for other in each)}


def _means_table(
    report: ReportData, methods: list[ReportedMethod], headings: dict[str, str], title: str
) -> ResultTable:
    """A row for each of `methods`, and a column for each key of `headings` that some method has."""
    values = {column: [method.values(column).tolist() for method in methods] for column in headings}
    columns = [column for column in headings if any(values[column])]
    rows = [[method.label] for method in methods]
    for column in columns:
        written = ColumnFormat.of(column, values[column])
        for row, method, own in zip(rows, methods, values[column], strict=True):
            row.append(written.cell(own, len(method.scored_runs)))
    if report.has_seeds:
        title += ": mean ± standard deviation over seeds"
    return ResultTable(title, ["Method", *(headings[column] for column in columns)], rows)


def _bytes(mean: float) -> str:
    if mean < 1000:
        return f"{mean:.0f} B"
    return decimal(mean)  # type: ignore[arg-type]  # rounding the mean first would round it twice


def _flattened(settings: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if key == "personalize":
        titles = [part.get("label") or part["name"] for part in settings]
        yield key, f"[{', '.join(titles)}]"
        settings = dict(zip(titles, settings, strict=True))
    if isinstance(settings, dict):
        for name, value in settings.items():
            yield from _flattened(value, key if name == "name" else f"{key}.{name}".lstrip("."))
    else:
        yield key, value_text(settings)
