"""The figures. Each function yields those whose data exists. docs/reports.md lists them."""

from collections.abc import Callable, Iterator

from rayfl.report.figures import Plot
from rayfl.report.methods import ReportData
from rayfl.report.plots import clients, curves, diagnostics, label_map, matrix, scores, tsne

PlotFunction = Callable[[ReportData], Iterator[Plot]]

SCORES: tuple[PlotFunction, ...] = (scores.local_vs_global, scores.worst_tenth, scores.new_clients)
TRAINING: tuple[PlotFunction, ...] = (
    curves.accuracy,
    curves.central,
    curves.loss,
    curves.against_bytes,
    curves.masks,
)
CLIENTS: tuple[PlotFunction, ...] = (
    label_map.label_maps,
    clients.ranked,
    clients.staleness,
    clients.gains,
    matrix.cross_client,
)
DIAGNOSTICS: tuple[PlotFunction, ...] = (
    diagnostics.distortion,
    diagnostics.mismatch,
    diagnostics.cosine,
    diagnostics.own_activation,
    curves.own_activation,
    diagnostics.epochs,
    curves.features,
    curves.gradient_divergence,
    tsne.tsne,
)
