"""A study's tables, with the captions and the notes that say what they cover."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

from rayfl.config.objectives import default_mode
from rayfl.core.errors import InputError
from rayfl.report.number_formats import ColumnFormat, format_value, scale_of
from rayfl.report.study_settings import by_setting
from rayfl.report.study_statistics import (
    MethodRow,
    baseline_of,
    has_own_clients_for_each_seed,
    method_rows,
    on_other_data,
    study_columns,
)
from rayfl.report.table import CENTRAL, ResultTable, score_title, table_notes
from rayfl.report.titles import column_title, heading_of
from rayfl.runner.result import Result, load
from rayfl.runner.sweep_result import SweepResult

Rows = dict[str, list[MethodRow]]  # by setting
_WITH_NO_BETTER_END = ("best_round", "own_activation", "own_neurons", "epsilon", "noise_multiplier")


def study_rows(result: SweepResult) -> Rows:
    columns = study_columns(result)
    return {setting: method_rows(part, columns) for setting, part in by_setting(result).items()}


def study_tables(result: SweepResult) -> list[ResultTable]:
    """The main table. With settings, the differences from the baseline follow as a table of their own."""
    rows = study_rows(result)
    if not result.config.get("settings"):
        return [_table_of_one_setting(result, rows[""])]
    return [_table_of_settings(result, rows), *_table_of_differences(result, rows)]


def _table_of_one_setting(result: SweepResult, methods: list[MethodRow]) -> ResultTable:
    columns = study_columns(result)
    finished = [method.statuses["finished"] for method in methods]
    cells, best = _cells(result, [(methods, column) for column in columns], [finished] * len(columns))
    headings = ["Method", *map(heading_of, columns), "Seeds"]
    title, caption = "Mean ± standard deviation over seeds, scores in %", _caption(result, {"": methods})
    for row, method in zip(cells, methods, strict=True):
        others = [f"{count} {status}" for status, count in method.statuses.items() if status != "finished"]
        row.append(", ".join([str(method.statuses["finished"]), *others]))
    if any(method.difference for method in methods):
        headings.append(f"{heading_of(columns[0])} vs {baseline_of(result)}")
        for row, interval in zip(cells, _intervals(methods, columns[0]), strict=True):
            row.append(interval)
        title += "; paired 95% interval"
        caption += f" The last column is {_about_differences(result, methods)}"
    return ResultTable(title, headings, cells, caption, best=best)


def _table_of_settings(result: SweepResult, rows: Rows) -> ResultTable:
    columns = study_columns(result)
    parts = [(methods, column) for methods in rows.values() for column in columns]
    cells, best = _cells(result, parts, [[max(_seed_counts(rows))] * len(one) for one, _ in parts])
    title = "Mean ± standard deviation over seeds, in each setting"
    if len(columns) == 1:
        return ResultTable(title, ["Method", *rows], cells, _caption(result, rows), best=best)
    groups = ["", *(setting for setting in rows for _ in columns)]
    headings = ["Method", *(heading_of(column) for _, column in parts)]
    return ResultTable(title, headings, cells, _caption(result, rows), groups, best)


def _table_of_differences(result: SweepResult, rows: Rows) -> Iterator[ResultTable]:
    column, baseline = study_columns(result)[0], baseline_of(result)
    every = [method for methods in rows.values() for method in methods]
    if not any(method.difference for method in every):
        return
    intervals = zip(
        result.config["methods"], *(_intervals(one, column) for one in rows.values()), strict=True
    )
    caption = f"{column_title(column, _score_name(result))}: {_about_differences(result, every)}"
    cells = [list(row) for row in intervals if row[0] != baseline]
    yield ResultTable(
        f"Difference from {baseline}, with its paired 95% interval", ["Method", *rows], cells, caption
    )


def _cells(
    result: SweepResult, columns: list[tuple[list[MethodRow], str]], expected: list[list[int]]
) -> tuple[list[list[str]], frozenset[tuple[int, int]]]:
    """The rows, each with its label first; and the row and the position of each best cell.

    `expected` has, for each column and method, the number of values that goes without saying.
    """
    rows, best = [[label] for label in result.config["methods"]], set()
    for position, ((methods, column), counts) in enumerate(zip(columns, expected, strict=True), 1):
        values = [list(method.values[column].values()) for method in methods]
        written = ColumnFormat.of(column, values)
        for row, own, count in zip(rows, values, counts, strict=True):
            row.append(written.cell(own, count))
        # A mean over the seeds that happened to finish would be flattered.
        whole = {
            n: statistics.mean(own)
            for n, own in enumerate(values)
            if 0 < len(own) == methods[n].statuses.total()
        }
        if (mode := _mode_of(result, column)) and len(set(map(written.text, whole.values()))) > 1:
            top = written.text((max if mode == "max" else min)(whole.values()))
            best |= {(number, position) for number, mean in whole.items() if written.text(mean) == top}
    return rows, frozenset(best)


def _mode_of(result: SweepResult, column: str) -> str | None:
    """Which end is better, where that is known."""
    group, _, name = column.rpartition("/")
    if column.startswith("log/") or name in _WITH_NO_BETTER_END:
        return None
    if group == "training":
        return "min"
    if f"val/{name}" == result.config["metric"]:
        return result.config.get("mode", "max")
    return default_mode(name.removeprefix("central_"))


def _intervals(methods: list[MethodRow], column: str) -> list[str]:
    written = ColumnFormat.of(column, [list(method.values[column].values()) for method in methods])
    return [
        "{} [{}, {}]".format(*(written.text(value, "+") for value in method.difference))
        if method.difference
        else "-"
        for method in methods
    ]


def _caption(result: SweepResult, rows: Rows) -> str:
    columns, score = study_columns(result), _score_name(result)
    what = column_title(columns[0], score) if len(columns) == 1 else f"Scores are the test {score} in %"
    if len(columns) > 1 and not any(
        column.startswith("test/") and scale_of(column) == 100 for column in columns
    ):
        what = "The measures that the headings name"
    counts = _seed_counts(rows)
    seeds = f"{min(counts)} to {max(counts)}" if len(counts) > 1 else str(max(counts))
    redrawn = [setting for setting, part in by_setting(result).items() if has_own_clients_for_each_seed(part)]
    if counts == {1}:
        spread = "One seed was run."
    elif len(redrawn) == len(rows):
        spread = f"Mean ± standard deviation over {seeds} seeds, each with its own clients."
    elif redrawn:
        spread = f"Mean ± standard deviation over {seeds} seeds. They have their own clients only in "
        spread += f"{', '.join(redrawn)}."
    else:
        spread = f"Mean ± standard deviation over {seeds} seeds, all with the same clients."
    return " ".join([f"{what}.", spread, *_about_the_test_sample(rows, columns)])


def _seed_counts(rows: Rows) -> set[int]:
    """They differ only between studies that are joined."""
    return {method.statuses.total() for methods in rows.values() for method in methods} - {0} or {0}


def _about_the_test_sample(rows: Rows, columns: list[str]) -> Iterator[str]:
    methods, known, unknown = [method for own in rows.values() for method in own], [], []
    for column in (column for column in columns if "test" in column.split("/")[:-1]):
        errors = [method.test_errors.get(column) for method in methods if method.values[column]]
        if None in errors:
            unknown.append(heading_of(column))
        elif errors:
            largest = format_value(column, max(error or 0 for error in errors))
            known.append(largest if len(columns) == 1 else f"{largest} in {heading_of(column)}")
    if known:
        yield f"The test sample adds a standard error of up to {', '.join(known)}."
    if unknown:
        yield f"The error from the test sample is not known{' in ' + ', '.join(unknown) if known else ''}."


def _about_differences(result: SweepResult, methods: Sequence[MethodRow]) -> str:
    with_test_sample = [method.over_both is not None for method in methods if method.difference]
    covered = "the seeds alone"
    if all(with_test_sample):
        covered = "the seeds and the test sample"
    elif any(with_test_sample):
        covered = "the seeds, and the test sample where table.csv gives its error"
    return (
        f"the difference from {baseline_of(result)} on the same seeds, with its 95% interval. The "
        f"interval covers {covered}, and not the search."
    )


def study_notes(result: SweepResult) -> list[str]:
    """What the table's headings and empty cells do not say."""
    notes = list(pairing_notes(result))
    for setting, part in by_setting(result).items():
        statuses: dict[str, Counter[str]] = {}
        for run in part.results.to_pylist() if setting else ():
            statuses.setdefault(run["method"], Counter())[run["status"]] += 1
        unfinished = {label: own for label, own in statuses.items() if set(own) != {"finished"}}
        notes += [f"{label} in {setting}: {format_statuses(own)}." for label, own in unfinished.items()]
    if any(column.startswith("test/central") for column in study_columns(result)):
        notes.append(f"{CENTRAL[0]}: {CENTRAL[1]}.")
    notes += [note for run in _a_run_of_each_cell(result) for note in table_notes(run)]
    return list(dict.fromkeys(notes))


def pairing_notes(result: SweepResult) -> Iterator[str]:
    for part in by_setting(result).values():
        if labels := on_other_data(part):
            baseline = baseline_of(result)
            yield f"{', '.join(labels)}: no paired interval, since the data is not that of {baseline}."


def _a_run_of_each_cell(result: SweepResult, by: str = "method") -> Iterator[Result]:
    runs = [run for run in result.results.to_pylist() if run.get("folder")]
    for folder in {(run.get(by), run.get("setting")): run["folder"] for run in runs}.values():
        with suppress(InputError):  # the run has not begun, or its folder is gone
            yield load(result.path / folder)


def _score_name(result: SweepResult) -> str:
    names = {score_title(run.config) for run in _a_run_of_each_cell(result, by="setting")}
    return names.pop() if len(names) == 1 else "score"


def format_statuses(statuses: Counter[str]) -> str:
    """Such as "2 finished, 1 diverged"."""
    return ", ".join(f"{count} {status}" for status, count in statuses.items())


def winners_table(result: SweepResult) -> ResultTable:
    metric, rows = result.config["metric"], []
    for setting, part in by_setting(result).items():
        trials = part.trials.to_pylist()
        for label in dict.fromkeys(trial["method"] for trial in trials):
            own = [trial for trial in trials if trial["method"] == label]
            score = next((format_value(metric, trial["score"]) for trial in own if trial["best"]), "-")
            best = part.best.get(label, {})
            values = " ".join(f"{key}={'null' if value is None else value}" for key, value in best.items())
            statuses = format_statuses(Counter(trial["status"] for trial in own))
            rows.append([label, *([setting] if setting else []), score, values, statuses])
    headings = ["Method", *(["Setting"] if result.config.get("settings") else []), metric, "Values", "Trials"]
    return ResultTable("Each method's best trial", headings, rows)
