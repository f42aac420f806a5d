"""Where a plot is drawn: on a figure of its own, or on one setting's panels of a figure for all settings."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rayfl.report.figures import LegendEntry, Plot, legend, new_figure, panel, panel_legend, panels
from rayfl.report.table import short

T = TypeVar("T")
_MOST_LINES = 10  # in a figure's only panel. More get several panels
_LINES_IN_A_PART = 5
_SETTINGS_ACROSS = 4


def parts_for(lines: int) -> int:
    return 1 if lines <= _MOST_LINES else math.ceil(lines / _LINES_IN_A_PART)


def in_parts(items: Sequence[T], parts: int) -> list[Sequence[T]]:
    size = max(math.ceil(len(items) / parts), 1)
    return [items[part * size : (part + 1) * size] for part in range(parts)]


class Canvas:
    """A plot has one panel or, if it has too many lines for one, a panel for each part of them."""

    figure: Figure

    def __init__(self) -> None:
        self._parts: list[Axes] = []
        self._entries: list[dict[str, LegendEntry]] = []  # of each part, by label

    def panels(self, parts: int, height: float = 3.3, **settings: Any) -> list[Axes]:
        if parts == 1:
            self.figure, axes = panel(height)
            self._parts = [axes]
        else:
            self.figure, self._parts = panels(parts, across=3, height=2.9, sharey=True)
        self._entries = [{} for _ in self._parts]
        return _labelled(self._parts, settings)

    def panel(self, height: float = 3.3, **settings: Any) -> Axes:
        return self.panels(1, height, **settings)[0]

    def explain(self, entries: Sequence[LegendEntry], part: int = 0) -> None:
        for entry in entries:
            self._entries[part].setdefault(entry[0], entry)

    def finish(self) -> Figure:
        """With its legends."""
        if len(self._parts) > 1:
            for axes, entries in zip(self._parts, self._entries, strict=True):
                panel_legend(axes, list(entries.values()))
        elif self._entries[0]:
            legend(self.figure, list(self._entries[0].values()))
        return self.figure


class _SettingsCanvas(Canvas):
    """The settings stand side by side, and the parts of each one below the other."""

    def __init__(self, settings: Sequence[str], shares_y: bool) -> None:
        super().__init__()
        self._settings, self._shares_y = list(settings), shares_y
        self._grid: dict[str, list[Axes]] = {}
        self.setting = self._settings[0]  # that is being drawn
        self.drawn: set[str] = set()

    def panels(self, parts: int, height: float = 3.3, **settings: Any) -> list[Axes]:
        if not self._grid:
            self._lay_out(parts, 2.7 if height == 3.3 else height)
            self._parts, self._entries = self._grid[self.setting], [{} for _ in range(parts)]
        self.drawn.add(self.setting)
        return _labelled(self._grid[self.setting], settings)

    def _lay_out(self, parts: int, height: float) -> None:
        bands = math.ceil(len(self._settings) / _SETTINGS_ACROSS)
        across = math.ceil(len(self._settings) / bands)
        self.figure = new_figure(bands * parts * height + 0.3, is_wide=across > 1)
        grid = self.figure.subplots(bands * parts, across, squeeze=False, sharey=self._shares_y)
        for number in range(bands * across):
            band, place = divmod(number, across)
            own = list(grid[band * parts : (band + 1) * parts, place])
            if number < len(self._settings):
                self._grid[self._settings[number]] = own
                own[0].set_title(short(self._settings[number], 100 // across))
            else:
                for spare in own:
                    spare.remove()

    def finish(self) -> Figure:
        return self.figure

    def close(self) -> Figure:
        for setting in self._grid.keys() - self.drawn:
            for axes in self._grid[setting]:
                axes.set_axis_off()
        return super().finish()


def side_by_side(
    draw: Callable[[T, Canvas], Iterator[Plot]], settings: Mapping[str, T], shares_y: bool = True
) -> Iterator[Plot]:
    """One figure, with a panel for each setting. `draw` yields at most one plot."""
    canvas, plots = _SettingsCanvas(list(settings), shares_y), list[Plot]()
    for canvas.setting, data in settings.items():
        plots += draw(data, canvas)
    if plots:
        with_most_notes = max(plots, key=lambda plot: len(plot.caption))
        yield replace(with_most_notes, figure=canvas.close())


def _labelled(grid: list[Axes], settings: dict[str, Any]) -> list[Axes]:
    """Only the first of a row gets the label of the y axis."""
    for axes in grid:
        place = axes.get_subplotspec()
        is_first = place is None or place.is_first_col()
        axes.set(**{key: value for key, value in settings.items() if key != "ylabel" or is_first})
    return grid
