"""What a notebook gets of a run or a sweep: HTML, figures, and a study's table as a frame."""

from typing import TYPE_CHECKING, Any

from matplotlib.figure import Figure

from rayfl.core.errors import InputError, suggest
from rayfl.report.contents import contents_of
from rayfl.report.figures import styled
from rayfl.report.loading import kind_of
from rayfl.report.page import render
from rayfl.report.table_files import table_records
from rayfl.runner.sweep_result import SweepResult

if TYPE_CHECKING:
    import pandas as pd


def as_html(result: Any) -> str:
    page = contents_of([result])
    return render("notebook.html", page=page, section=page.sections[0])


def figures_of(result: Any, size: str, name: str | None = None) -> dict[str, Figure]:
    """All of them, or only the one of this name."""
    figures: dict[str, Figure] = {}
    with styled(size=size):
        for plot in (plot for section in contents_of([result]).sections for plot in section.plots):
            figures[plot.name] = plot.figure
            if name in (None, plot.name):
                plot.figure.draw_without_rendering()  # it makes the ticks, while the style holds
            if name == plot.name:
                return {plot.name: plot.figure}
    if name is not None:
        raise InputError(f"the report has no figure {name!r}. {suggest(name, figures)}")
    return figures


def study_frame(result: SweepResult) -> "pd.DataFrame":
    import pandas as pd

    if kind_of(result) != "study":
        raise InputError("only a study has a table. A sweep has frame('trials').")
    return pd.DataFrame(table_records(result))
