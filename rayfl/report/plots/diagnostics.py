"""The diagnostics of the final models."""

from collections.abc import Iterator

from rayfl.report.canvas import Plot, legend, panels, whole_ticks
from rayfl.report.methods import Findings, numbers, where
from rayfl.report.plots.dots import plane, rows, seed_note
from rayfl.report.plots.series import BAND_NOTE, Series


def distortion(findings: Findings) -> Iterator[Plot]:
    # Personalizers, and the models that they start from.
    related = [
        m for stage in findings.stages if any(m.is_personalizer for m in stage.methods) for m in stage.methods
    ]
    methods = [m for m in findings.having("relative_distortion") if m in related and len(m.values("global"))]
    if any(method.is_personalizer for method in methods):
        figure = plane(
            methods, "relative_distortion", "global", "Relative distortion", findings.accuracy("global")
        )
        caption = (
            "How far personalization moves the features, as a share of their length, against the score on "
            "other clients' data." + seed_note(methods, "Whiskers")
        )
        yield Plot("distortion", "Feature distortion", caption, figure)


def mismatch(findings: Findings) -> Iterator[Plot]:
    if methods := findings.having("match"):
        columns = {"local": "origin", "match": "match", "probe": "probe"}
        figure = rows(methods, columns, findings.accuracy())
        caption = (
            "Origin is the model as it is; match adds a fitted linear map before its head; probe fits a new "
            "head. The gap from origin to match is the mismatch." + seed_note(methods)
        )
        yield Plot("mismatch", "Do the features fit the head?", caption, figure)


def cosine(findings: Findings) -> Iterator[Plot]:
    if methods := findings.having("cosine"):
        figure = rows(methods, {"cosine": ""}, "Cosine", clients=True)
        caption = "Between a sample's features and its class's row of the head. Small dots are the clients."
        yield Plot("cosine", "Feature–classifier cosine", caption, figure)


def own_activation(findings: Findings) -> Iterator[Plot]:
    if methods := findings.having("own_activation"):
        columns = {"own_activation": "of the activation", "own_neurons": "of the neurons"}
        figure = rows(methods, columns, "Share of a client's own neurons (%)", clients=True)
        caption = (
            "In the final model. Where the two shares are equal, a client's data excites its own neurons no "
            "more than the rest. Small dots are the clients."
        )
        yield Plot("own_activation", "Specialization of the neurons", caption, figure)


def epochs(findings: Findings) -> Iterator[Plot]:
    found = [(method, tables) for method in findings.methods if (tables := method.tables("epochs"))]
    if not found:
        return
    figure, grid = panels(2, across=2, height=3)
    for axes, metric in zip(grid, ("local", "global"), strict=True):
        axes.set(xlabel="Epochs of personalization", ylabel=findings.accuracy(metric))
        whole_ticks(axes.xaxis)
        for method, tables in found:
            seeds = [where(table, split=findings.split) for table in tables]
            if series := Series.of((numbers(t, "epoch"), 100 * numbers(t, metric)) for t in seeds):
                series.draw(axes, method.label, method.look, len(found))
    legend(figure, [(method.label, method.look.line) for method, _ in found])
    caption = (
        "Epoch 0 is the federated model. A method that fits several times counts the epochs of all its fits."
    ) + BAND_NOTE * findings.has_seeds
    yield Plot("personalization_epochs", "Personalization, epoch by epoch", caption, figure)
