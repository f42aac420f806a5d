"""A sweep's keys as axes, and where its trials lie on them."""

import json
import math
import re
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from rayfl.report.number_formats import scale_of
from rayfl.report.titles import column_title
from rayfl.runner.sweep_result import SweepResult

Trial = dict[str, Any]  # a row of trials.parquet
UNSCORED = ("stopped", "diverged", "failed")
_BINS = 5


def space_of(sweep: SweepResult, label: str) -> dict[str, dict[str, Any]]:
    """What a method searches, as sweep.yaml has it."""
    method = sweep.config["methods"][label]
    return {key: v for key, v in sweep.config["space"].items() if key not in method["set"]} | method["space"]


def ended_trials(sweep: SweepResult, label: str) -> list[Trial]:
    return [row for row in sweep.trials.to_pylist() if row["method"] == label and row["status"] != "pending"]


def objective(sweep: SweepResult, score_name: str) -> tuple[str, int]:
    """The axis's label, and what a score is multiplied by."""
    metric = sweep.config["metric"]
    return column_title(metric, score_name), scale_of(metric)


def file_part(key: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.]", "_", key)[:60]


def value_text(value: Any) -> str:
    if type(value) is float:
        return f"{value:g}"
    return value if isinstance(value, str) else json.dumps(value, default=str)


@dataclass(frozen=True)
class Dimension:
    """A searched key as an axis. It has either listed `values`, or the `ends` of a continuous range."""

    key: str
    values: tuple[Any, ...] = ()
    ends: tuple[float, float] = (0, 0)
    is_log: bool = False
    is_integer: bool = False

    @classmethod
    def of(cls, key: str, ranges: list[dict[str, Any]]) -> "Dimension":
        """The union of ranges that are all lists, or all continuous."""
        kinds = [next(iter(given.items())) for given in ranges]
        everything = [value for _, values in kinds for value in values]
        if not is_listed(ranges[0]):
            is_log = any(kind == "loguniform" for kind, _ in kinds) and min(everything) > 0
            is_integer = all(kind == "randint" for kind, _ in kinds)
            low, high = min(everything), max(everything)
            if is_integer:
                high -= 1  # randint leaves out its upper bound
            return cls(key, ends=(low, high), is_log=is_log, is_integer=is_integer)
        listed = list({value_text(v) if type(v) is not float else v: v for v in everything}.values())
        others = [value for value in listed if not _is_number(value)]
        return cls(key, (*others, *sorted({value for value in listed if _is_number(value)})))

    @property
    def is_ordered(self) -> bool:
        return sum(map(_is_number, self.values)) > 1

    def place(self, row: Trial) -> float:
        """The trial's value or, among listed values, its position."""
        cell = row[f"config/{self.key}"]
        if not self.values:
            return float(cell)
        if not isinstance(cell, str):
            return [value if _is_number(value) else None for value in self.values].index(cell)
        # A column that holds anything but numbers holds everything as text, where 1.0 may stand for 1.
        texts = [value if isinstance(value, str) else json.dumps(value) for value in self.values]
        return texts.index(cell) if cell in texts else self.place({f"config/{self.key}": float(cell)})

    def bins(self) -> list[str]:
        """The labels of a heat map's cells along this axis."""
        if self.values:
            return [value_text(value) for value in self.values]
        edges = self._edges()
        if self.is_integer:
            spans = [(int(low), int(high) - 1) for low, high in pairwise(edges)]
            return [f"{low}–{high}" if low < high else str(low) for low, high in spans]
        return [f"{_brief(low)}–{_brief(high)}" for low, high in pairwise(edges)]

    def bin_of(self, row: Trial) -> int:
        return int(self.place(row) if self.values else np.digitize(self.place(row), self._edges()[1:-1]))

    def _edges(self) -> list[float]:
        low, high = self.ends
        if self.is_integer:
            return sorted({math.ceil(edge) for edge in np.linspace(low, high + 1, _BINS + 1)})
        return list((np.geomspace if self.is_log else np.linspace)(low, high, _BINS + 1))


def is_listed(given: dict[str, Any]) -> bool:
    return "grid" in given or "choice" in given


def _brief(value: float) -> str:
    return value_text(float(f"{value:.3g}"))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)
