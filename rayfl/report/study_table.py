"""A study's table, as Markdown, LaTeX and CSV. A label stays text in each."""

import csv
import io
import math
import re
import statistics
from collections import Counter
from dataclasses import dataclass
from typing import Any

from rich.filesize import decimal

from rayfl.evaluation.metrics import SHARES
from rayfl.report.table import COLUMNS, ResultTable, capitalized, metric_title
from rayfl.storage.files import write_text
from rayfl.storage.sweep_folder import SweepResult

_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # which the line break before them would take
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "`": r"\textasciigrave{}", "±": r"$\pm$"},
}


@dataclass(frozen=True)
class MethodRow:
    label: str
    values: dict[str, dict[int, float]]  # by column, then seed, for the runs that have it
    statuses: Counter[str]
    # The mean difference from the baseline in the first column, seed by seed, and its 95% interval.
    difference: tuple[float, float, float] | None


def study_columns(result: SweepResult) -> list[str]:
    """By default, the objective's counterpart on test data comes first."""
    split = "test" if "test/local" in result.results.column_names else "val"
    names = dict.fromkeys((result.config["metric"].removeprefix("val/"), "local", "global", "worst"))
    return list(result.config["columns"]) or [f"{split}/{name}" for name in names]


def baseline_of(result: SweepResult) -> str:
    return result.config["baseline"] or next(iter(result.config["methods"]))


def method_rows(result: SweepResult) -> list[MethodRow]:
    runs, columns, baseline = result.results.to_pylist(), study_columns(result), baseline_of(result)

    def values(label: str, column: str) -> dict[int, float]:
        return {
            run["seed"]: run[column] for run in runs if run["method"] == label and run.get(column) is not None
        }

    return [
        MethodRow(
            label,
            {column: values(label, column) for column in columns},
            Counter(run["status"] for run in runs if run["method"] == label),
            None
            if label == baseline
            else paired_interval(values(label, columns[0]), values(baseline, columns[0])),
        )
        for label in result.config["methods"]
    ]


def paired_interval(ours: dict[int, float], theirs: dict[int, float]) -> tuple[float, float, float] | None:
    """Student's t, over the seeds that both have."""
    from scipy import stats  # a slow import

    differences = [value - theirs[seed] for seed, value in ours.items() if seed in theirs]
    if len(differences) < 2:
        return None
    mean, count = statistics.mean(differences), len(differences)
    margin = float(stats.t.ppf(0.975, count - 1)) * statistics.stdev(differences) / math.sqrt(count)
    return mean, mean - margin, mean + margin


def scale_of(column: str) -> int:
    """Shares are shown in percent."""
    return 100 if column.rpartition("/")[2] in SHARES else 1


def shown(column: str, value: float, sign: str = "") -> str:
    if column.startswith("training/bytes"):
        return f"{'-' if value < 0 else sign}{decimal(round(abs(value)))}"
    return f"{100 * value:{sign}.1f}" if scale_of(column) == 100 else f"{value:{sign}.3g}"


def study_table(result: SweepResult) -> ResultTable:
    columns, methods, rows = study_columns(result), method_rows(result), []
    for method in methods:
        finished = method.statuses["finished"]
        cells = [cell_of(column, list(values.values()), finished) for column, values in method.values.items()]
        others = [f"{count} {status}" for status, count in method.statuses.items() if status != "finished"]
        interval = (
            "{} [{}, {}]".format(*(shown(columns[0], v, "+") for v in method.difference))
            if method.difference
            else "-"
        )
        rows.append([method.label, *cells, ", ".join([str(finished), *others]), interval])
    headings = [
        "Method",
        *map(heading_of, columns),
        "Seeds",
        f"{heading_of(columns[0])} vs {baseline_of(result)}",
    ]
    return ResultTable(
        "Mean ± standard deviation over seeds, scores in %; paired 95% interval", headings, rows
    )


def winners_table(result: SweepResult) -> ResultTable:
    metric, trials, rows = result.config["metric"], result.trials.to_pylist(), []
    for label in dict.fromkeys(trial["method"] for trial in trials):
        own = [trial for trial in trials if trial["method"] == label]
        score = next((shown(metric, trial["score"]) for trial in own if trial["best"]), "-")
        statuses = ", ".join(
            f"{n} {status}" for status, n in Counter(trial["status"] for trial in own).items()
        )
        rows.append(
            [
                label,
                score,
                " ".join(f"{k}={'null' if v is None else v}" for k, v in result.best.get(label, {}).items()),
                statuses,
            ]
        )
    return ResultTable("Each method's best trial", ["Method", metric, "Settings", "Trials"], rows)


def write_study_tables(result: SweepResult) -> None:
    table = study_table(result)
    for suffix, text in (("md", _markdown(table)), ("tex", _latex(table)), ("csv", _csv(result))):
        write_text(result.path / f"table.{suffix}", text)


def heading_of(column: str) -> str:
    *where, name = column.split("/")
    words = [word for word in where if word not in ("test", "training")]
    return " ".join(
        [
            COLUMNS[name][0] if name in COLUMNS else capitalized(metric_title(name)),
            *(f"({w})" for w in words),
        ]
    )


def cell_of(column: str, values: list[float], finished: int) -> str:
    if not values:
        return "-"
    has_spread = len(set(values) if column.startswith("training/bytes") else values) > 1
    spread = f" ± {shown(column, statistics.stdev(values))}" if has_spread else ""
    return (
        shown(column, statistics.mean(values))
        + spread
        + (f" (n={len(values)})" if len(values) < finished else "")
    )


def _markdown(table: ResultTable) -> str:
    def line(cells: list[str]) -> str:
        # An underscore inside a word means nothing, and brackets only before a parenthesis.
        escaped = (
            re.sub(r"[\\`*|<>&~$]|(?<![^\W_])_|_(?![^\W_])|\](?=\()", r"\\\g<0>", " ".join(c.split()))
            for c in cells
        )
        return f"| {' | '.join(escaped)} |\n"

    rule = "|:--|" + "--:|" * (len(table.headings) - 1) + "\n"
    return line(table.headings) + rule + "".join(map(line, table.rows)) + f"\n{table.title}.\n"


def _latex(table: ResultTable) -> str:
    def line(cells: list[str], texts: int = 1) -> str:
        """The cells after the first `texts` hold numbers."""
        escaped = [re.sub("-(?=-)", "-{}", cell.translate(str.maketrans(_LATEX))) for cell in cells]
        numbers = [re.sub(r"(?<!e)-(?=\d)", "$-$", cell) for cell in escaped[texts:]]
        return " & ".join([*escaped[:texts], *numbers]) + " \\\\\n"

    return (
        f"% {table.title}. Needs \\usepackage{{booktabs}}.\n"
        f"\\begin{{tabular}}{{l{'r' * (len(table.headings) - 1)}}}\n"
        f"\\toprule\n{line(table.headings, len(table.headings))}\\midrule\n"
        f"{''.join(map(line, table.rows))}\\bottomrule\n\\end{{tabular}}\n"
    )


def _csv(result: SweepResult) -> str:
    """Unrounded, with scores as fractions."""
    columns, text = study_columns(result), io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    statuses = ("finished", "diverged", "failed")
    headings = [f"{column} {part}" for column in columns for part in ("mean", "std")]
    writer.writerow(["method", *headings, *statuses, "difference", "difference low", "difference high"])
    for method in method_rows(result):
        # A spreadsheet would run a cell that begins like a formula.
        row: list[Any] = ["'" + method.label if method.label.lstrip()[:1] in tuple("=+-@") else method.label]
        for values in (list(by_seed.values()) for by_seed in method.values.values()):
            row += [
                statistics.mean(values) if values else "",
                statistics.stdev(values) if len(values) > 1 else "",
            ]
        writer.writerow(
            [*row, *(method.statuses[status] for status in statuses), *(method.difference or [""] * 3)]
        )
    return text.getvalue()
