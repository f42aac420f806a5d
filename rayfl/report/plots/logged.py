"""What the methods have logged, round by round and client by client."""

from collections.abc import Iterator

from rayfl.report.canvas import Canvas
from rayfl.report.figures import Plot
from rayfl.report.methods import ReportData
from rayfl.report.plots.curves import MASKS, column_panels
from rayfl.report.plots.dots import dot_plot
from rayfl.report.plots.search_space import file_part
from rayfl.report.table import short

_MOST_DRAWN = 24  # names. The table has them all


def by_round(report: ReportData) -> Iterator[Plot]:
    names = [name for name in report.logged_names if name not in MASKS]
    caption = "A value that the clients log is the mean over the round's participants."
    if len(names) > _MOST_DRAWN:
        caption += f" The first {_MOST_DRAWN} of {len(names)} names are shown."
    columns = {name: short(name, 30) for name in names[:_MOST_DRAWN]}
    return column_panels(report, columns, "logged_curves", "What the methods log", caption, scale=1)


def by_client(report: ReportData) -> Iterator[Plot]:
    used: set[str] = set()
    for number, name in enumerate(report.logged_names[:_MOST_DRAWN], 1):
        column = f"log/{name}"
        methods = [one for one in report.logging_methods if one.logs_by_client(column)]
        if not methods:
            continue
        canvas, file = Canvas(), f"logged_{file_part(name)}"
        dot_plot(canvas, methods, {column: ""}, short(name), clients=True)
        caption = (
            "Small dots are the values that the clients logged last. The large dot is the table's value."
        )
        file += f"_{number}" if file.casefold() in used or file == "logged_curves" else ""
        used.add(file.casefold())
        yield Plot(file, f"{name}, by client", caption, canvas.finish())
