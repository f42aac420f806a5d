"""A study's table, as Markdown, LaTeX and CSV. Users' labels are escaped, so they stay text in each."""

import csv
import io
import math
import re
import statistics
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from rich.filesize import decimal

from rayfl.evaluation.metrics import SHARES
from rayfl.report.table import COLUMNS, ResultTable, capitalized, metric_title
from rayfl.storage.files import write_text
from rayfl.storage.sweep_folder import SweepResult

_LATEX_ESCAPES = str.maketrans(
    {
        **{character: "\\" + character for character in "&%$#_{}"},
        # At the start of a row, LaTeX would read these as options of the line break before them.
        **{character: f"{{{character}}}" for character in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "|": r"\textbar{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "`": r"\textasciigrave{}",
        "±": r"$\pm$",
    }
)
# An underscore inside a word is not markup, and a bracket makes a link only before a parenthesis.
_MARKDOWN_MARKUP = re.compile(r"[\\`*|<>&~$]|(?<![^\W_])_|_(?![^\W_])|\](?=\()")


class PairedDifference(NamedTuple):
    """The mean difference between two methods on the same seed, and its 95% confidence interval."""

    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class MethodRow:
    label: str
    values: dict[str, dict[int, float]]  # by column, then seed, for the runs that have it
    statuses: Counter[str]
    difference: PairedDifference | None  # from the baseline, in the first column


def study_columns(result: SweepResult) -> list[str]:
    """The sweep's `columns`. The default is the objective, Local, Global and Worst, on test data if any."""
    split = "test" if "test/local" in result.results.column_names else "val"
    names = dict.fromkeys((result.config["metric"].removeprefix("val/"), "local", "global", "worst"))
    return list(result.config["columns"]) or [f"{split}/{name}" for name in names]


def baseline_of(result: SweepResult) -> str:
    return result.config["baseline"] or next(iter(result.config["methods"]))


def method_rows(result: SweepResult) -> list[MethodRow]:
    runs = result.results.to_pylist()
    columns = study_columns(result)
    baseline = baseline_of(result)

    def values(label: str, column: str) -> dict[int, float]:
        return {
            run["seed"]: run[column] for run in runs if run["method"] == label and run.get(column) is not None
        }

    rows = []
    for label in result.config["methods"]:
        by_column = {column: values(label, column) for column in columns}
        statuses = Counter(run["status"] for run in runs if run["method"] == label)
        difference = None
        if label != baseline:
            difference = paired_interval(by_column[columns[0]], values(baseline, columns[0]))
        rows.append(MethodRow(label, by_column, statuses, difference))
    return rows


def paired_interval(ours: dict[int, float], theirs: dict[int, float]) -> PairedDifference | None:
    """By Student's t, over the seeds that both methods have. None if there are fewer than two."""
    from scipy import stats  # a slow import

    differences = [value - theirs[seed] for seed, value in ours.items() if seed in theirs]
    if len(differences) < 2:
        return None
    count = len(differences)
    mean = statistics.mean(differences)
    # scipy's own intervals round differently, which would change the last digits in table.csv.
    margin = float(stats.t.ppf(0.975, count - 1)) * statistics.stdev(differences) / math.sqrt(count)
    return PairedDifference(mean, mean - margin, mean + margin)


def scale_of(column: str) -> int:
    """What the column's values are multiplied by for display: 100 for shares, which are shown in percent."""
    return 100 if column.rpartition("/")[2] in SHARES else 1


def format_value(column: str, value: float, sign: str = "") -> str:
    """With `sign="+"`, positive values get a sign too."""
    if column.startswith("training/bytes"):
        return f"{'-' if value < 0 else sign}{decimal(round(abs(value)))}"
    return f"{100 * value:{sign}.1f}" if scale_of(column) == 100 else f"{value:{sign}.3g}"


def format_cell(column: str, values: list[float], finished: int) -> str:
    """Mean ± standard deviation, and the number of values if some of the `finished` runs have none."""
    if not values:
        return "-"
    text = format_value(column, statistics.mean(values))
    is_fixed_size = column.startswith("training/bytes") and len(set(values)) == 1
    if len(values) > 1 and not is_fixed_size:
        text += f" ± {format_value(column, statistics.stdev(values))}"
    if len(values) < finished:
        text += f" (n={len(values)})"
    return text


def format_statuses(statuses: Counter[str]) -> str:
    """Such as "2 finished, 1 diverged"."""
    return ", ".join(f"{count} {status}" for status, count in statuses.items())


def heading_of(column: str) -> str:
    """Such as "Local" for `test/local`, and "Local (val)" for `val/local`."""
    *groups, name = column.split("/")
    heading = COLUMNS[name][0] if name in COLUMNS else capitalized(metric_title(name))
    return heading + "".join(f" ({group})" for group in groups if group not in ("test", "training"))


def study_table(result: SweepResult) -> ResultTable:
    columns = study_columns(result)
    rows = []
    for method in method_rows(result):
        finished = method.statuses["finished"]
        cells = [format_cell(c, list(by_seed.values()), finished) for c, by_seed in method.values.items()]
        others = [f"{count} {status}" for status, count in method.statuses.items() if status != "finished"]
        interval = "-"
        if method.difference:
            mean, low, high = (format_value(columns[0], value, "+") for value in method.difference)
            interval = f"{mean} [{low}, {high}]"
        rows.append([method.label, *cells, ", ".join([str(finished), *others]), interval])
    comparison = f"{heading_of(columns[0])} vs {baseline_of(result)}"
    title = "Mean ± standard deviation over seeds, scores in %; paired 95% interval"
    return ResultTable(title, ["Method", *map(heading_of, columns), "Seeds", comparison], rows)


def winners_table(result: SweepResult) -> ResultTable:
    metric = result.config["metric"]
    trials = result.trials.to_pylist()
    rows = []
    for label in dict.fromkeys(trial["method"] for trial in trials):
        own = [trial for trial in trials if trial["method"] == label]
        score = next((format_value(metric, trial["score"]) for trial in own if trial["best"]), "-")
        best = result.best.get(label, {})
        settings = " ".join(f"{key}={'null' if value is None else value}" for key, value in best.items())
        rows.append([label, score, settings, format_statuses(Counter(trial["status"] for trial in own))])
    return ResultTable("Each method's best trial", ["Method", metric, "Settings", "Trials"], rows)


def write_study_tables(result: SweepResult) -> None:
    table = study_table(result)
    # Not with tabulate, which pads the cells, escapes no Markdown, and misses [ * | and -- in LaTeX.
    for suffix, text in (("md", _markdown(table)), ("tex", _latex(table)), ("csv", _csv(result))):
        write_text(result.path / f"table.{suffix}", text)


def _markdown(table: ResultTable) -> str:
    def line(cells: list[str]) -> str:
        escaped = (_MARKDOWN_MARKUP.sub(r"\\\g<0>", " ".join(cell.split())) for cell in cells)
        return f"| {' | '.join(escaped)} |"

    rule = "|:--|" + "--:|" * (len(table.headings) - 1)
    return "\n".join([line(table.headings), rule, *map(line, table.rows), "", f"{table.title}."]) + "\n"


def _latex(table: ResultTable) -> str:
    def text(cell: str) -> str:
        return re.sub("-(?=-)", "-{}", cell.translate(_LATEX_ESCAPES))  # or two hyphens would become a dash

    def number(cell: str) -> str:
        return re.sub(r"(?<!e)-(?=\d)", "$-$", text(cell))

    lines = [
        rf"% {table.title}. Needs \usepackage{{booktabs}}.",
        rf"\begin{{tabular}}{{l{'r' * (len(table.headings) - 1)}}}",
        r"\toprule",
        " & ".join(map(text, table.headings)) + r" \\",
        r"\midrule",
        *(" & ".join([text(label), *map(number, cells)]) + r" \\" for label, *cells in table.rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def _csv(result: SweepResult) -> str:
    """Unrounded, with scores as fractions."""
    columns = study_columns(result)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    statuses = ("finished", "diverged", "failed")
    headings = [f"{column} {part}" for column in columns for part in ("mean", "std")]
    writer.writerow(["method", *headings, *statuses, "difference", "difference low", "difference high"])
    for method in method_rows(result):
        # A spreadsheet would run a cell that begins like a formula.
        is_formula = method.label.lstrip().startswith(("=", "+", "-", "@"))
        row: list[Any] = [f"'{method.label}" if is_formula else method.label]
        for by_seed in method.values.values():
            values = list(by_seed.values())
            row.append(statistics.mean(values) if values else "")
            row.append(statistics.stdev(values) if len(values) > 1 else "")
        row += [method.statuses[status] for status in statuses]
        row += method.difference or ["", "", ""]
        writer.writerow(row)
    return text.getvalue()
