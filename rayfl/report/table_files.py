"""A study's table, as Markdown, LaTeX and CSV. Users' labels are escaped, so they stay text in each."""

import csv
import io
import re
import statistics
from pathlib import Path
from typing import Any

from rayfl.report.latex import latex_table
from rayfl.report.study_table import study_notes, study_rows, study_tables
from rayfl.report.table import ResultTable, short
from rayfl.report.titles import heading_of
from rayfl.runner.sweep_result import SweepResult
from rayfl.storage.files import write_text
from rayfl.storage.sweep_folder import DIFFERENT_DATA

TABLE_FILES = ("table.md", "table.tex", "table.csv", "differences.tex")
_MOST_CAUTIONS = 10
_LONGEST_NOTE = 1000  # characters
# An underscore inside a word is not markup, and a bracket makes a link only before a parenthesis.
_MARKDOWN_MARKUP = re.compile(r"[\\`*|<>&~$]|(?<![^\W_])_|_(?![^\W_])|\](?=\()")


def write_study_tables(result: SweepResult, out: Path | None = None) -> None:
    """By default, to the study's own folder."""
    markdown, latex, numbers, differences = (Path(out or result.path, name) for name in TABLE_FILES)
    main, *further = tables = study_tables(result)
    cautions = [short(text, _LONGEST_NOTE) for text in _table_cautions(result)]
    notes = [short(text, _LONGEST_NOTE) for text in study_notes(result)]
    options = result.config.get("table", {})
    own_latex = {
        heading_of(name) if name in result.config["columns"] else name: text
        for name, text in options.get("latex", {}).items()
    }
    caption, label = " ".join(f"{options.get('caption') or ''} {main.caption}".split()), options.get("label")
    # Not with tabulate, which pads the cells, escapes no Markdown, and misses [ * | and -- in LaTeX.
    write_text(markdown, _markdown(tables, cautions, notes))
    write_text(latex, latex_table(main, caption, label, own_latex, notes, cautions))
    write_text(numbers, _csv(result, cautions, notes))
    if further:
        text = latex_table(
            further[0], further[0].caption, label and f"{label}-differences", own_latex, (), cautions
        )
        write_text(differences, text)
    else:
        differences.unlink(missing_ok=True)


def table_records(result: SweepResult) -> list[dict[str, Any]]:
    """A row for each method in each setting. The numbers are unrounded, and scores are fractions."""
    records = []
    for setting, methods in study_rows(result).items():
        for method in methods:
            record: dict[str, Any] = {"method": method.label} | ({"setting": setting} if setting else {})
            for column, by_seed in method.values.items():
                values = list(by_seed.values())
                record[f"{column} mean"] = statistics.mean(values) if values else None
                record[f"{column} std"] = statistics.stdev(values) if len(values) > 1 else None
            record |= {status: method.statuses[status] for status in ("finished", "diverged", "failed")}
            mean, low, high = method.over_seeds or (None,) * 3
            record |= {"difference": mean, "difference low": low, "difference high": high}
            _, low, high = method.over_both or (None,) * 3
            record["difference test error"] = method.difference_error
            record |= {"difference total low": low, "difference total high": high}
            tested = (column for column in method.values if column.startswith("test/"))
            records.append(
                record | {f"{column} test error": method.test_errors.get(column) for column in tested}
            )
    return records


def _table_cautions(result: SweepResult) -> list[str]:
    """As many as fit under a table, with the one about different data first."""
    cautions = sorted(result.summary.get("cautions", ()), key=lambda text: text != DIFFERENT_DATA)
    if len(cautions) <= _MOST_CAUTIONS:
        return cautions
    shown = cautions[: _MOST_CAUTIONS - 1]
    return [*shown, f"{len(cautions) - len(shown)} more cautions are in summary.json."]


def _markdown(tables: list[ResultTable], cautions: list[str], notes: list[str]) -> str:
    def text(cell: str) -> str:
        return _MARKDOWN_MARKUP.sub(r"\\\g<0>", " ".join(cell.split()))

    def line(cells: list[str]) -> str:
        return f"| {' | '.join(map(text, cells))} |"

    paragraphs = []
    for table in tables:
        rule = "|:--|" + "--:|" * (len(table.headings) - 1)
        paragraphs.append("\n".join([line(table.full_headings), rule, *map(line, table.rows)]))
        paragraphs.append(" ".join(map(text, [table.caption, *(notes if table is tables[0] else ())])))
    return "\n\n".join([*paragraphs, *(f"**Caution:** {text(caution)}" for caution in cautions)]) + "\n"


def _csv(result: SweepResult, cautions: list[str], notes: list[str]) -> str:
    """Any cautions and notes get columns of their own."""
    remarks = {name: " ".join(texts) for name, texts in (("cautions", cautions), ("notes", notes)) if texts}
    records, text = [record | remarks for record in table_records(result)], io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(records[0])
    writer.writerows(
        [_as_text(cell) if isinstance(cell, str) else cell for cell in one.values()] for one in records
    )
    return text.getvalue()


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
