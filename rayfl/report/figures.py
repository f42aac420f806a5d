"""What all the figures share: their style, the methods' colours, sizes, legends and files."""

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

from rayfl.core.errors import InputError, suggest
from rayfl.report.table import short
from rayfl.storage.files import DiskFullError, atomically

# The width of one column in inches, and the size of the type in points.
_SIZES = {"page": (5.6, 9.5), "column": (3.3, 7.5)}
_GUTTER = 0.07  # between two columns, as a share of one
TEXT_COLOUR, GREY, SHADE = "#1c2330", "#5b6472", "#eef0f4"
# Petroff, "Accessible Color Sequences for Data Visualization", 2021, with the paler colours last.
_COLOURS = (
    *("#3f90da", "#ffa90e", "#bd1f01", "#832db6", "#717581"),
    *("#a96b59", "#92dadd", "#e76300", "#b9ac70", "#94a4a2"),
)
# One more than the colours, so that no pair of colour and marker recurs among 110 methods.
_MARKERS = "osD^vPX<>hp"
_DASHES = ("solid", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)))
_CREATOR = "rayfl"
_STYLE: Any = {
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "text.color": TEXT_COLOUR,
    "text.parse_math": False,  # a label with $ in it stays text
    "axes.titlesize": "medium",
    "axes.labelcolor": TEXT_COLOUR,
    "axes.edgecolor": "#aab0bb",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e9ee",
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": TEXT_COLOUR,
    "ytick.labelcolor": TEXT_COLOUR,
    "lines.solid_capstyle": "butt",
    "legend.frameon": False,
    "legend.markerscale": 1.15,
    "legend.columnspacing": 1.2,
    "legend.handletextpad": 0.5,
    "svg.fonttype": "none",  # text, which the browser can set in any script
    "svg.hashsalt": "rayfl",
}

DrawOptions = dict[str, Any]  # matplotlib's keyword arguments for a line or a marker
LegendEntry = tuple[str, DrawOptions]


@dataclass(frozen=True)
class MethodStyle:
    """The colour, marker and dashes of a page's method number `number`, the same in every figure."""

    number: int

    @property
    def colour(self) -> str:
        return _COLOURS[self.number % len(_COLOURS)]

    @property
    def point(self) -> DrawOptions:
        return {"color": self.colour, "marker": _MARKERS[self.number % len(_MARKERS)], "linestyle": "none"}

    @property
    def line(self) -> DrawOptions:
        return self.point | {"linestyle": _DASHES[self.number // len(_COLOURS) % len(_DASHES)]}


class ReportFigure(Figure):
    """It shows itself in a notebook without pyplot, and saves with the fonts that publishers ask for."""

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with matplotlib.rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=130)
        return image.getvalue()


@dataclass(frozen=True)
class Plot:
    name: str  # of its file
    title: str
    caption: str
    figure: Figure

    @property
    def is_wide(self) -> bool:
        return self.figure.get_figwidth() > max(width for width, _ in _SIZES.values())


def check_size(size: str) -> None:
    if size not in _SIZES:
        raise InputError(f"figures have no size {size!r}. {suggest(size, _SIZES)}")


@contextmanager
def styled(truetype: bool = False, size: str = "page") -> Iterator[None]:
    """Make and save figures inside this context, so that the user's matplotlib settings have no effect.

    `truetype` embeds TrueType fonts in PDFs, since some publishers refuse Type 3. It doubles a page's time.
    """
    check_size(size)
    width, points = _SIZES[size]
    sized: Any = {
        "pdf.fonttype": 42 if truetype else 3,
        "figure.figsize": (width, width),
        "font.size": points,
        "lines.linewidth": points / 6,
        "lines.markersize": points / 2.1,
    }
    with matplotlib.style.context(["default", _STYLE, sized]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        yield


def new_figure(height: float, is_wide: bool = False) -> Figure:
    """One column wide, or two. Heights here are in inches on the page, and shrink with the type."""
    return ReportFigure(figsize=(_width(is_wide), _scaled(height)), layout="constrained")


def _width(is_wide: bool) -> float:
    return round(matplotlib.rcParams["figure.figsize"][0] * (2 + _GUTTER if is_wide else 1), 1)


def _scaled(length: float) -> float:
    return length * matplotlib.rcParams["font.size"] / _SIZES["page"][1]


def panel(height: float = 3.3, **settings: Any) -> tuple[Figure, Axes]:
    figure = new_figure(height)
    return figure, figure.add_subplot(**settings)


def panels(
    count: int, across: int, height: float, half: int = 1, sharey: bool = False
) -> tuple[Figure, list[Axes]]:
    """`count` panels, at most `across` in a row. With more than `half`, the figure takes the full width."""
    rows = math.ceil(count / across)
    columns = math.ceil(count / rows)
    figure = new_figure(rows * height + 0.4, is_wide=count > half)
    gaps = {"hspace": 0.2 / height, "wspace": 0.04}
    grid = list(figure.subplots(rows, columns, squeeze=False, sharey=sharey, gridspec_kw=gaps).flat)
    for spare in grid[count:]:
        spare.remove()
    return figure, grid[:count]


def legend(figure: Figure, entries: Sequence[LegendEntry]) -> None:
    """Adds a legend under the figure, which grows to hold it."""
    labels = [short(label, 50) for label, _ in entries]
    if len(labels) > 5 * _columns(labels, figure.get_figwidth()):
        figure.set_size_inches(_width(is_wide=True), figure.get_figheight() + _scaled(1))
    columns = _columns(labels, figure.get_figwidth())
    _add_legend(figure, entries, labels, loc="outside lower center", ncols=columns)
    figure.set_figheight(figure.get_figheight() + _scaled(0.2 * math.ceil(len(labels) / columns) + 0.1))


def panel_legend(axes: Axes, entries: Sequence[LegendEntry]) -> None:
    """Adds a legend inside the panel, where it hides the least."""
    if entries:
        labels = [short(label, 30) for label, _ in entries]
        _add_legend(
            axes, entries, labels, fontsize="small", frameon=True, edgecolor="none", labelspacing=0.25
        )


def _add_legend(
    owner: Figure | Axes, entries: Sequence[LegendEntry], labels: list[str], **options: Any
) -> None:
    handles = [Line2D([], [], **style) for _, style in entries]
    box = owner.legend(handles, ["-"] * len(labels), **options)
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set_text(label)  # afterwards, since matplotlib may drop one that begins with an underscore


def _columns(labels: list[str], width: float) -> int:
    """The number of legend columns that gives the fewest rows within `width` inches."""
    lengths = np.array([len(label) for label in labels])
    for rows in range(1, len(labels)):
        columns = np.array_split(lengths, math.ceil(len(labels) / rows))
        if sum(_scaled(0.53 + 0.076 * column.max()) for column in columns) <= width:
            return len(columns)
    return 1


def integer_ticks(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def log_ticks(axis: Axis) -> None:
    """Labels a logarithmic axis with plain numbers. Call it after setting the scale and the limits."""
    low, high = axis.get_view_interval()
    decades = math.log10(high / low)
    steps: tuple[int, ...]
    if decades > 3:
        steps = (1,)
    elif decades > 1.5:
        steps = (1, 3)
    else:
        steps = (1, 2, 5)
    axis.set_major_locator(LogLocator(subs=steps) if decades > 0.8 else MaxNLocator(5))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter("{x:g}")


def name_ticks(axis: Axis, names: Sequence[object], most: int, limit: int = 16) -> None:
    """Labels the rows or columns of an image, with at most `most` names of `limit` characters."""
    places = range(0, len(names), math.ceil(len(names) / most))
    labels = [short(names[place], limit) for place in places]
    is_crowded = axis is axis.axes.xaxis and (max(map(len, labels)) + 1) * len(labels) > 3 * most
    axis.set_ticks(places, labels, rotation=90 if is_crowded else 0, fontsize="small")
    axis.set_tick_params(length=0)


def value_ticks(axes: Axes, labels: list[str], room: int) -> None:
    """Labels the x axis. The labels are slanted if they need more than `room` characters in all."""
    slant: DrawOptions = {"rotation": 30, "ha": "right"} if max(map(len, labels)) * len(labels) > room else {}
    axes.set_xticks(range(len(labels)), labels, **slant)


def hide_frame(axes: Axes) -> None:
    axes.grid(False)
    axes.spines[:].set_visible(False)


def save(plot: Plot, folder: Path) -> str:
    """Writes the PDF, and gives the SVG as a data URI."""
    image = io.BytesIO()
    Figure.savefig(plot.figure, image, format="svg", metadata={"Date": None, "Creator": None})
    plot.figure.set_layout_engine(None)  # the layout is the slow part, and it is done
    metadata = {"Creator": _CREATOR, "Title": plot.name, "CreationDate": None}
    _write(plot.figure, folder / f"{plot.name}.pdf", format="pdf", metadata=metadata)
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def save_image(figure: Figure, path: Path) -> None:
    extension = path.suffix.lower().removeprefix(".")
    if extension not in ("png", "pdf", "svg"):
        raise InputError(f"{path}: a plot's name must end in .png, .pdf or .svg")
    try:
        _write(figure, path, format=extension, dpi=130)
    except DiskFullError:
        raise
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error


def _write(figure: Figure, path: Path, **options: Any) -> None:
    """By way of memory, because matplotlib answers a full disk with an unrelated error."""
    content = io.BytesIO()
    Figure.savefig(figure, content, **options)  # with the fonts of `styled`
    with atomically(path) as scratch:
        scratch.write_bytes(content.getbuffer())


def remove_stale(folder: Path, names: set[str]) -> None:
    """Deletes rayfl's figures that are not in `names`. The user's own files and renamed copies stay."""
    for path in folder.glob("*.pdf"):
        if path.stem not in names and path.is_file():
            content = path.read_bytes()
            if all(mark.encode() in content for mark in (f"/Creator ({_CREATOR})", f"/Title ({path.stem})")):
                path.unlink()
