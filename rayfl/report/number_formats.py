"""How the numbers of a column are written. A column is named as in results.parquet, such as `test/local`."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rayfl.evaluation.metrics import SHARES

_UNITS = ("B", "kB", "MB", "GB", "TB")


def scale_of(column: str) -> int:
    """What the column's values are multiplied by for display: 100 for shares, which are shown in percent."""
    return 100 if column.rpartition("/")[2] in SHARES and not column.startswith("log/") else 1


def format_value(column: str, value: float) -> str:
    """For a value that stands alone."""
    if scale_of(column) == 100:
        return f"{100 * value:.1f}"
    return f"{value:.0f}" if 999 < abs(value) < 1e7 else f"{value:.3g}"


@dataclass(frozen=True)
class ColumnFormat:
    """One precision and one unit for all of a column."""

    scale: float
    pattern: str
    unit: str = ""

    @classmethod
    def of(cls, column: str, cells: Iterable[Sequence[float]]) -> "ColumnFormat":
        """Each cell has its seeds' values. The smallest mean gets three digits."""
        if scale_of(column) == 100:
            return cls(100, ".1f")
        means = [abs(statistics.fmean(values)) for values in cells if values]
        sizes = [mean for mean in means if 0 < mean < math.inf] or [1.0]
        power = math.floor(math.log10(min(sizes)))
        if column.startswith("training/bytes"):
            thousands = min(max(power // 3, 0), len(_UNITS) - 1)
            return cls(1000.0**-thousands, ".1f" if thousands else ".0f", f" {_UNITS[thousands]}")
        if power < -4 or max(sizes) >= 1e7:
            return cls(1, ".2e")
        return cls(1, f".{max(2 - power, 0)}f")

    def text(self, value: float, sign: str = "") -> str:
        """With `sign="+"`, positive values get a sign too."""
        return f"{self.scale * value:{sign}z{self.pattern}}{self.unit}"

    def cell(self, values: Sequence[float], expected: int) -> str:
        """Mean ± standard deviation, and the number of values if that is less than `expected`."""
        if not values:
            return "-"
        text = self.text(statistics.mean(values))
        if len(values) > 1:
            spread = self.text(statistics.stdev(values))
            is_fixed_size = bool(self.unit) and spread == self.text(0)
            text += "" if is_fixed_size else f" ± {spread}"
        if len(values) < expected:
            text += f" (n={len(values)})"
        return text
