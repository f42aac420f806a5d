"""The tables that only the page shows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from rayfl.report.gathering import Stored, gather, kind_of, names_of
from rayfl.report.methods import SPLIT_NAMES, Findings
from rayfl.report.plots.search_space import Row, space_of, value_text
from rayfl.report.study_table import cell_of, shown
from rayfl.report.table import ResultTable, score_columns
from rayfl.storage.sweep_folder import SweepResult

_SCORES = {
    "worst_tenth": "Worst tenth",
    "pooled": "Pooled",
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
    "weight_auroc": "Weight AUROC (%)",
    "training/relative_gradient_divergence": "Relative gradient divergence",
}


def scores_table(findings: Findings) -> Iterator[ResultTable]:
    title = f"{SPLIT_NAMES[findings.split].capitalize()} {findings.score} (%)"
    columns = score_columns(findings.runs[0].result.config) if findings.runs else {}
    for table in _measures(findings, columns | _SCORES, title, everyone=True):
        if findings.has_seeds or any(set(method.statuses) != {"finished"} for method in findings.methods):
            seeds = [", ".join(f"{n} {status}" for status, n in m.statuses.items()) for m in findings.methods]
            rows = [[*row, text] for row, text in zip(table.rows, seeds, strict=True)]
            table = replace(table, headings=[*table.headings, "Seeds"], rows=rows)
        yield table


def diagnostics_table(findings: Findings) -> Iterator[ResultTable]:
    return _measures(findings, _DIAGNOSTICS, f"On {SPLIT_NAMES[findings.split]} data")


def training_table(findings: Findings) -> Iterator[ResultTable]:
    target = f"rounds_to_{findings.split}_target"
    has_target = any(run.target for run in findings.runs)
    rows = []
    for stage in findings.stages:
        if not (done := [measures for run in stage.runs if (measures := run.result.summary["training"])]):
            continue
        seconds, up, down = (
            sum(m[k] for m in done) / len(done) for k in ("seconds", "bytes_up", "bytes_down")
        )
        rows.append([stage.label, f"{stage.runs[0].rounds:,}", _bytes(up), _bytes(down), f"{seconds:,.1f}"])
        if has_target:
            reached = [measures[target] for measures in done if target in measures]
            text = f"{sum(reached) / len(reached):,.0f}" if reached else "not reached"
            text += f" ({len(reached)} of {len(done)} seeds)" * (0 < len(reached) < len(done))
            rows[-1].append(text if stage.runs[0].target else "-")
    if rows:
        headings = ["Method", "Rounds", "Sent up", "Sent down", "Seconds", *["Rounds to target"] * has_target]
        yield ResultTable(
            "What the rounds cost" + ", as means over seeds" * findings.has_seeds, headings, rows
        )


def failures_table(sweep: SweepResult) -> Iterator[ResultTable]:
    found: dict[tuple[str, str, str], list[Row]] = {}
    runs = sweep.results.to_pylist() if kind_of(sweep) == "study" else []
    for noun, rows in (("seed", runs), ("trial", sweep.trials.to_pylist())):
        for row in rows:
            if row["status"] in ("diverged", "failed"):
                found.setdefault((row["method"], noun, row["status"]), []).append(row)
    lines = [
        [
            label,
            f"{noun}{'s' * (len(rows) > 1)} {', '.join(str(row[noun]) for row in rows)}",
            status,
            (rows[0]["error"] or "").strip().rpartition("\n")[2],  # a traceback ends with its cause
        ]
        for (label, noun, status), rows in found.items()
    ]
    if lines:
        yield ResultTable("What diverged or failed", ["Method", "Which", "Status", "First error"], lines)


def trials_table(sweep: SweepResult) -> Iterator[ResultTable]:
    metric = sweep.config["metric"]
    rows = [
        [
            row["method"],
            str(row["trial"]),
            " ".join(f"{key}={value_text(row[f'config/{key}'])}" for key in space_of(sweep, row["method"])),
            "-" if row["score"] is None else shown(metric, row["score"]),
            "winner" if row["best"] else row["status"],
            str(row["rounds"]),
            row["folder"] or "-",
        ]
        for row in sweep.trials.to_pylist()
        if row["method"] in sweep.config["methods"]
    ]
    if rows:
        headings = ["Method", "Trial", "Settings", metric, "Status", "Rounds", "Folder"]
        yield ResultTable(f"All {len(rows)} trials", headings, rows)


def folders_table(folders: Sequence[Stored]) -> ResultTable:
    """Each folder, and the settings in which it differs from another."""
    settings = [_common_settings(folder) for folder in folders]
    rows = []
    for name, folder, own in zip(names_of(folders), folders, settings, strict=True):
        unlike = [f"{k}={v}" for k, v in own.items() if any(other.get(k, v) != v for other in settings)]
        rows.append([name, kind_of(folder), folder.status, " ".join(unlike) or "-"])
    return ResultTable("The folders, and where they differ", ["Folder", "Kind", "Status", "Settings"], rows)


def _common_settings(folder: Stored) -> dict[str, str]:
    """Those that all its runs have."""
    each = [dict(_flattened(run.result.config | {"runtime": {}})) for run in gather([folder]).runs] or [{}]
    return {key: value for key, value in each[0].items() if all(other.get(key) == value for other in each)}


def _measures(
    findings: Findings, headings: dict[str, str], title: str, everyone: bool = False
) -> Iterator[ResultTable]:
    if not (columns := [column for column in headings if findings.having(column)]) and not everyone:
        return
    rows = [
        [method.label, *(cell_of(c, method.values(c).tolist(), len(method.scored)) for c in columns)]
        for method in findings.methods
        if everyone or method.scored
    ]
    title += ": mean ± standard deviation over seeds" * findings.has_seeds
    yield ResultTable(title, ["Method", *(headings[column] for column in columns)], rows)


def _bytes(count: float) -> str:
    power = sum(count >= 1000**step for step in range(1, 5))
    return f"{count / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{count:.0f} B"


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
