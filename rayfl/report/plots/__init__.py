"""The figures. Each function yields those whose data exists. docs/reports.md lists them."""

from collections.abc import Callable, Iterator

from rayfl.report.canvas import Canvas
from rayfl.report.figures import Plot
from rayfl.report.methods import ReportData
from rayfl.report.plots import clients, curves, diagnostics, label_map, logged, matrix, scores, spending, tsne

PlotFunction = Callable[[ReportData], Iterator[Plot]]
# Such a function yields at most one plot, and can draw it as one setting's panel.
PanelFunction = Callable[[ReportData, Canvas], Iterator[Plot]]

SCORE_PANELS: tuple[PanelFunction, ...] = (
    scores.local_vs_global,
    scores.local_vs_global_close,
    scores.worst_tenth,
    scores.new_clients,
)
TRAINING_PANELS: tuple[PanelFunction, ...] = (
    curves.accuracy,
    curves.central,
    curves.train_accuracy,
    curves.loss,
    spending.against_bytes,
    spending.against_uploads,
    spending.against_time,
    spending.against_epsilon,
)
OWN_SCALES = (curves.loss,)  # two settings' losses need not be comparable
CLIENT_PANELS: tuple[PanelFunction, ...] = (clients.ranked,)
TRAINING: tuple[PlotFunction, ...] = (curves.other_losses, curves.masks)
LOGGED: tuple[PlotFunction, ...] = (logged.by_round, logged.by_client)
CLIENTS: tuple[PlotFunction, ...] = (
    label_map.label_maps,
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
