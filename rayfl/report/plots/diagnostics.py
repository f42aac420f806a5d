"""The diagnostics of the final models."""

from collections.abc import Iterator

from rayfl.report.canvas import Canvas
from rayfl.report.figures import Plot, integer_ticks, legend, panels
from rayfl.report.methods import ReportData, float_column, where
from rayfl.report.plots.dots import dot_plot, scatter_plot, seed_note
from rayfl.report.plots.series import BAND_NOTE, Series


def distortion(report: ReportData) -> Iterator[Plot]:
    # Personalizers, and the models that they start from.
    related = [
        m for stage in report.stages if any(m.is_personalizer for m in stage.methods) for m in stage.methods
    ]
    methods = [
        m for m in report.methods_with("relative_distortion") if m in related and len(m.values("global"))
    ]
    if any(method.is_personalizer for method in methods):
        canvas = Canvas()
        scatter_plot(
            canvas,
            methods,
            "relative_distortion",
            "global",
            "Relative distortion",
            report.score_label("global"),
        )
        caption = (
            "How far personalization moves the features, as a share of their length, against the score on "
            "other clients' data." + seed_note(methods, "Whiskers")
        )
        yield Plot("distortion", "Feature distortion", caption, canvas.finish())


def mismatch(report: ReportData) -> Iterator[Plot]:
    if methods := report.methods_with("match"):
        columns = {"local": "origin", "match": "match", "probe": "probe"}
        canvas = Canvas()
        dot_plot(canvas, methods, columns, report.score_label())
        caption = (
            "Origin is the model as it is; match adds a fitted linear map before its head; probe fits a new "
            "head. The gap from origin to match is the mismatch." + seed_note(methods)
        )
        yield Plot("mismatch", "Do the features fit the head?", caption, canvas.finish())


def cosine(report: ReportData) -> Iterator[Plot]:
    if methods := report.methods_with("cosine"):
        canvas = Canvas()
        dot_plot(canvas, methods, {"cosine": ""}, "Cosine", clients=True)
        caption = "Between a sample's features and its class's row of the head. Small dots are the clients."
        yield Plot("cosine", "Feature–classifier cosine", caption, canvas.finish())


def own_activation(report: ReportData) -> Iterator[Plot]:
    if methods := report.methods_with("own_activation"):
        columns = {"own_activation": "of the activation", "own_neurons": "of the neurons"}
        canvas = Canvas()
        dot_plot(canvas, methods, columns, "Share of a client's own neurons (%)", clients=True)
        caption = (
            "In the final model. Where the two shares are equal, a client's data excites its own neurons no "
            "more than the rest. Small dots are the clients."
        )
        yield Plot("own_activation", "Specialization of the neurons", caption, canvas.finish())


def epochs(report: ReportData) -> Iterator[Plot]:
    found = [(method, tables) for method in report.methods if (tables := method.diagnostic_tables("epochs"))]
    if not found:
        return
    figure, grid = panels(2, across=2, height=3)
    for axes, metric in zip(grid, ("local", "global"), strict=True):
        axes.set(xlabel="Epochs of personalization", ylabel=report.score_label(metric))
        integer_ticks(axes.xaxis)
        for method, tables in found:
            seeds = [where(table, split=report.split) for table in tables]
            if series := Series.of((float_column(t, "epoch"), 100 * float_column(t, metric)) for t in seeds):
                series.draw(axes, method.label, method.style, len(found))
    legend(figure, [(method.label, method.style.line) for method, _ in found])
    caption = (
        "Epoch 0 is the federated model. A method that fits several times counts the epochs of all its fits."
    )
    if report.has_seeds:
        caption += BAND_NOTE
    yield Plot("personalization_epochs", "Personalization, epoch by epoch", caption, figure)
