"""What all the figures share: their style, sizes, legends and files."""

import base64
import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from rayfl.core.errors import InputError
from rayfl.report.labels import short
from rayfl.report.looks import GREY, INK, Drawn
from rayfl.storage.files import atomically

HALF, FULL = 5.6, 11.6  # inches, for one column of the page and for both
_CREATOR = "rayfl"
_STYLE: Any = {
    "font.size": 9.5,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "text.color": INK,
    "text.parse_math": False,  # a label with $ in it stays text
    "axes.titlesize": 10,
    "axes.labelcolor": INK,
    "axes.edgecolor": "#aab0bb",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e9ee",
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "lines.linewidth": 1.6,
    "lines.markersize": 4.5,
    "lines.solid_capstyle": "butt",
    "legend.frameon": False,
    "legend.fontsize": 9,
    "legend.markerscale": 1.15,
    "legend.columnspacing": 1.2,
    "legend.handletextpad": 0.5,
    "svg.fonttype": "none",  # text, which the browser can set in any script
    "svg.hashsalt": "rayfl",
}

Entry = tuple[str, Drawn]  # of a legend


@dataclass(frozen=True)
class Plot:
    name: str  # of its file
    title: str
    caption: str
    figure: Figure

    @property
    def is_wide(self) -> bool:
        return self.figure.get_figwidth() > HALF


@contextmanager
def styled(truetype: bool = False) -> Iterator[None]:
    """Figures are made and saved inside this, so the user's own matplotlib settings play no part.

    Some publishers refuse Type 3 fonts, but embedding `truetype` doubles the time that a page takes.
    """
    fonts: Any = {"pdf.fonttype": 42 if truetype else 3}
    with matplotlib.style.context(["default", _STYLE, fonts]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        yield


def panel(height: float = 3.3, **settings: Any) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(HALF, height), layout="constrained")
    return figure, figure.add_subplot(**settings)


def panels(
    count: int, across: int, height: float, half: int = 1, sharey: bool = False
) -> tuple[Figure, list[Axes]]:
    """Even rows of at most `across` panels. Up to `half` of them fit in one column of the page."""
    rows = math.ceil(count / across)
    columns = math.ceil(count / rows)
    figure = Figure(figsize=(HALF if count <= half else FULL, rows * height + 0.4), layout="constrained")
    gaps = {"hspace": 0.2 / height, "wspace": 0.04}
    grid = list(figure.subplots(rows, columns, squeeze=False, sharey=sharey, gridspec_kw=gaps).flat)
    for spare in grid[count:]:
        spare.remove()
    return figure, grid[:count]


def legend(figure: Figure, entries: Sequence[Entry]) -> None:
    """Under the figure, which grows to hold it."""
    labels = [short(label, 50) for label, _ in entries]
    if len(labels) > 5 * _columns(labels, figure.get_figwidth()):
        figure.set_size_inches(FULL, figure.get_figheight() + 1)
    columns = _columns(labels, figure.get_figwidth())
    handles = [Line2D([], [], **drawn) for _, drawn in entries]
    box = figure.legend(handles, ["-"] * len(labels), loc="outside lower center", ncols=columns)
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set_text(label)  # afterwards, since matplotlib may drop one that begins with an underscore
    figure.set_figheight(figure.get_figheight() + 0.2 * math.ceil(len(labels) / columns) + 0.1)


def _columns(labels: list[str], width: float) -> int:
    """For the fewest rows that fit."""
    lengths = np.array([len(label) for label in labels])
    for rows in range(1, len(labels)):
        columns = np.array_split(lengths, math.ceil(len(labels) / rows))
        if sum(0.5 + 0.072 * column.max() for column in columns) <= width:
            return len(columns)
    return 1


def whole_ticks(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def log_ticks(axis: Axis) -> None:
    """Plain numbers, for an axis whose scale and limits are set."""
    low, high = axis.get_view_interval()
    decades = math.log10(high / low)
    steps = (1,) if decades > 3 else (1, 3) if decades > 1.5 else (1, 2, 5)
    axis.set_major_locator(LogLocator(subs=steps) if decades > 0.8 else MaxNLocator(5))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter("{x:g}")


def name_ticks(axis: Axis, names: Sequence[object], most: int, limit: int = 16) -> None:
    """For the rows or columns of an image. Of more than `most`, only some are named."""
    places = range(0, len(names), math.ceil(len(names) / most))
    labels = [short(names[place], limit) for place in places]
    is_crowded = axis is axis.axes.xaxis and (max(map(len, labels)) + 1) * len(labels) > 3 * most
    axis.set_ticks(places, labels, rotation=90 if is_crowded else 0, fontsize=8.5)
    axis.set_tick_params(length=0)


def value_ticks(axes: Axes, labels: list[str], room: int) -> None:
    """Along x, and slanted if they take more than `room` characters."""
    slant: Drawn = {"rotation": 30, "ha": "right"} if max(map(len, labels)) * len(labels) > room else {}
    axes.set_xticks(range(len(labels)), labels, **slant)


def bare(axes: Axes) -> None:
    axes.grid(False)
    axes.spines[:].set_visible(False)


def save(plot: Plot, folder: Path) -> str:
    """Writes the PDF, and gives the SVG as a data URI."""
    image = io.BytesIO()
    plot.figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    plot.figure.set_layout_engine(None)  # the layout is the slow part, and it is done
    with atomically(folder / f"{plot.name}.pdf") as scratch:
        metadata = {"Creator": _CREATOR, "Title": plot.name, "CreationDate": None}
        plot.figure.savefig(scratch, format="pdf", metadata=metadata)
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def save_image(figure: Figure, path: Path) -> None:
    if (form := path.suffix.lower()[1:]) not in ("png", "pdf", "svg"):
        raise InputError(f"{path}: a plot's name must end in .png, .pdf or .svg")
    try:
        with atomically(path) as scratch:
            figure.savefig(scratch, format=form, dpi=130)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error


def remove_stale(folder: Path, names: set[str]) -> None:
    """Figures of an earlier page. The user's own files, and copies under other names, stay."""
    for path in folder.glob("*.pdf"):
        if path.stem not in names and path.is_file():
            content = path.read_bytes()
            if all(mark.encode() in content for mark in (f"/Creator ({_CREATOR})", f"/Title ({path.stem})")):
                path.unlink()
