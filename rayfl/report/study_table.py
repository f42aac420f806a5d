"""A study's table, as Markdown, LaTeX and CSV. Users' labels are escaped, so they stay text in each."""

import csv
import io
import math
import re
import statistics
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from rich.filesize import decimal

from rayfl.core.errors import InputError
from rayfl.evaluation.metrics import SHARES, metric_title
from rayfl.report.table import CENTRAL, COLUMNS, ResultTable, capitalized, short, table_notes
from rayfl.runner.result import load
from rayfl.storage.files import write_text
from rayfl.storage.sweep_folder import DIFFERENT_DATA, SweepResult

_MOST_CAUTIONS = 10
_LONGEST_NOTE = 1000  # characters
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
        "²": r"$^2$",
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
    """The sweep's `columns`, or else the objective, Local, Global, Worst and Central, on test data if any."""
    if result.config["columns"]:
        return list(result.config["columns"])
    split = "test" if "test/local" in result.results.column_names else "val"
    names = dict.fromkeys((result.config["metric"].removeprefix("val/"), "local", "global", "worst"))
    columns = [f"{split}/{name}" for name in names]
    if "test/central" in result.results.column_names:
        columns.append("test/central")
    return columns


def baseline_of(result: SweepResult) -> str:
    return result.config["baseline"] or next(iter(result.config["methods"]))


def method_rows(result: SweepResult) -> list[MethodRow]:
    runs = result.results.to_pylist()
    columns = study_columns(result)
    baseline, unpaired = baseline_of(result), _on_other_data(result)

    def values(label: str, column: str) -> dict[int, float]:
        return {
            run["seed"]: run[column] for run in runs if run["method"] == label and run.get(column) is not None
        }

    rows = []
    for label in result.config["methods"]:
        by_column = {column: values(label, column) for column in columns}
        statuses = Counter(run["status"] for run in runs if run["method"] == label)
        difference = None
        if label != baseline and label not in unpaired:
            difference = paired_interval(by_column[columns[0]], values(baseline, columns[0]))
        rows.append(MethodRow(label, by_column, statuses, difference))
    return rows


def _on_other_data(result: SweepResult) -> list[str]:
    """The methods that were not scored on the baseline's data."""
    baseline = baseline_of(result)
    others = [label for label in result.config["methods"] if label != baseline]
    if "data" not in result.results.column_names:  # release 1 recorded only whether any of them differed
        return others if DIFFERENT_DATA in result.summary.get("notices", ()) else []
    data = {run["method"]: run["data"] for run in result.results.to_pylist() if run["data"]}
    return [label for label in others if label in data and data[label] != data.get(baseline, data[label])]


def pairing_notes(result: SweepResult) -> Iterator[str]:
    if labels := _on_other_data(result):
        yield f"{', '.join(labels)}: no paired interval, since the data is not that of {baseline_of(result)}."


def study_notes(result: SweepResult) -> list[str]:
    """What the table's headings and empty cells do not say."""
    notes = list(pairing_notes(result))
    if any(column.startswith("test/central") for column in study_columns(result)):
        notes.append(f"{CENTRAL[0]}: {CENTRAL[1]}.")
    runs = result.results.to_pylist()
    for folder in {run["method"]: run["folder"] for run in runs if run.get("folder")}.values():
        with suppress(InputError):  # the run has not begun, or its folder is gone
            notes += table_notes(load(result.path / folder))
    return list(dict.fromkeys(notes))


def _table_cautions(result: SweepResult) -> list[str]:
    """As many as fit under a table, with the one about different data first."""
    cautions = sorted(result.summary.get("cautions", ()), key=lambda text: text != DIFFERENT_DATA)
    if len(cautions) <= _MOST_CAUTIONS:
        return cautions
    shown = cautions[: _MOST_CAUTIONS - 1]
    return [*shown, f"{len(cautions) - len(shown)} more cautions are in summary.json."]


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
    rows, _, further = name.partition("_")
    if rows in ("pooled", "central") and further:
        heading = f"{capitalized(rows)} {metric_title(further)}"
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
    cautions = [short(text, _LONGEST_NOTE) for text in _table_cautions(result)]
    notes = [short(text, _LONGEST_NOTE) for text in study_notes(result)]
    # Not with tabulate, which pads the cells, escapes no Markdown, and misses [ * | and -- in LaTeX.
    write_text(result.path / "table.md", _markdown(table, cautions, notes))
    write_text(result.path / "table.tex", _latex(table, cautions, notes))
    write_text(result.path / "table.csv", _csv(result, cautions, notes))


def _markdown(table: ResultTable, cautions: list[str], notes: list[str]) -> str:
    def text(cell: str) -> str:
        return _MARKDOWN_MARKUP.sub(r"\\\g<0>", " ".join(cell.split()))

    def line(cells: list[str]) -> str:
        return f"| {' | '.join(map(text, cells))} |"

    rule = "|:--|" + "--:|" * (len(table.headings) - 1)
    paragraphs = [
        "\n".join([line(table.headings), rule, *map(line, table.rows)]),
        " ".join([f"{table.title}.", *map(text, notes)]),
        *(f"**Caution:** {text(caution)}" for caution in cautions),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _latex(table: ResultTable, cautions: list[str], notes: list[str]) -> str:
    def text(cell: str) -> str:
        return re.sub("-(?=-)", "-{}", cell.translate(_LATEX_ESCAPES))  # or two hyphens would become a dash

    def number(cell: str) -> str:
        return re.sub(r"(?<!e)-(?=\d)", "$-$", text(cell))

    def footnote(content: str) -> str:
        """A row, so that the file stays one tabular, which a paper may put in any box."""
        return rf"\multicolumn{{{len(table.headings)}}}{{p{{0.8\linewidth}}}}{{\footnotesize {content}}} \\"

    lines = [
        rf"% {table.title}. Needs \usepackage{{booktabs}}.",
        rf"\begin{{tabular}}{{l{'r' * (len(table.headings) - 1)}}}",
        r"\toprule",
        " & ".join(map(text, table.headings)) + r" \\",
        r"\midrule",
        *(" & ".join([text(label), *map(number, cells)]) + r" \\" for label, *cells in table.rows),
        r"\bottomrule",
        *(footnote(text(note)) for note in notes),
        *(footnote(rf"\textbf{{Caution:}} {text(caution)}") for caution in cautions),
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def _csv(result: SweepResult, cautions: list[str], notes: list[str]) -> str:
    """Unrounded, with scores as fractions. Any cautions and notes get columns of their own."""
    remarks = {name: " ".join(texts) for name, texts in (("cautions", cautions), ("notes", notes)) if texts}
    columns = study_columns(result)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    statuses = ("finished", "diverged", "failed")
    headings = [f"{column} {part}" for column in columns for part in ("mean", "std")]
    differences = ("difference", "difference low", "difference high")
    writer.writerow(["method", *headings, *statuses, *differences, *remarks])
    for method in method_rows(result):
        row: list[Any] = [_as_text(method.label)]
        for by_seed in method.values.values():
            values = list(by_seed.values())
            row.append(statistics.mean(values) if values else "")
            row.append(statistics.stdev(values) if len(values) > 1 else "")
        row += [method.statuses[status] for status in statuses]
        row += method.difference or ["", "", ""]
        writer.writerow([*row, *map(_as_text, remarks.values())])
    return text.getvalue()


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
