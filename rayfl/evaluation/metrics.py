"""Metrics of A[i, j], the score of client i's model on client j's data.

Clients count equally, except in `pooled` and `loss`. A client without a score in the split is left out.
"""

from dataclasses import dataclass, field

import numpy as np

from rayfl.data.dataset import Array

OWN_METRICS = ("local", "c_std", "worst_tenth", "pooled", "loss")
# These need scores on other clients, which are taken only at the end.
CROSS_METRICS = ("global", "worst", "overall", "cross_std", "average", "three_way")
METRICS = OWN_METRICS + CROSS_METRICS
# The metrics that are shares, and so are shown as percentages.
SHARES = {
    *(set(METRICS) - {"loss"}),
    *("accuracy", "balanced_accuracy", "f1", "auroc", "r2", "rouge1", "exact_match"),
    *("probe", "match", "mismatch", "own_activation", "own_neurons", "weight_auroc"),
}


@dataclass(frozen=True)
class Scores:
    """One method's scores on one split."""

    own: Array  # A[i, i]
    loss: Array  # of each client's model on its own data
    samples: Array
    panel: Array  # the clients j that `cross` covers; empty if only own scores were taken
    cross: Array  # A[:, panel]; a single row where all clients have the same model
    counted: Array  # whether client i's model counts in the metrics
    further: dict[str, Array] = field(default_factory=dict)  # the task's other metrics, and the diagnostics

    def on_others(self) -> tuple[Array, Array]:
        """Each model's mean and lowest score on the panel's other clients; NaN if there are none."""
        if not len(self.panel):
            return np.full(len(self.own), np.nan), np.full(len(self.own), np.nan)
        others = np.ma.masked_invalid(np.broadcast_to(self.cross, (len(self.own), len(self.panel))).copy())
        others[self.panel, np.arange(len(self.panel))] = np.ma.masked
        return others.mean(axis=1).filled(np.nan), others.min(axis=1).filled(np.nan)

    def metrics(self) -> dict[str, float]:
        """Every metric that these scores define."""
        present = ~np.isnan(self.own) & self.counted
        if not present.any():
            return {}
        own, samples = self.own[present], self.samples[present]
        metrics = {
            "local": own.mean(),
            "c_std": own.std(),
            "worst_tenth": np.sort(own)[: -(-len(own) // 10)].mean(),
            "pooled": np.average(own, weights=samples),
            "loss": np.average(self.loss[present], weights=samples),
        }
        mean, lowest = self.on_others()
        if not np.isnan(mean[self.counted]).all():
            # The panel's mean stands for all the other clients.
            holders = np.count_nonzero(~np.isnan(self.own))
            rows = np.where(present, (self.own + (holders - 1) * np.nan_to_num(mean)) / holders, mean)
            spreads = np.broadcast_to(
                np.ma.masked_invalid(self.cross).std(axis=1).filled(np.nan), self.own.shape
            )
            columns = {"global": mean, "worst": lowest, "overall": rows, "cross_std": spreads}
            metrics |= {name: np.nanmean(column[self.counted]) for name, column in columns.items()}
            metrics["average"] = (metrics["local"] + metrics["global"]) / 2
            metrics["three_way"] = (metrics["local"] + metrics["overall"] + metrics["worst"]) / 3
        for name, column in self.further.items():
            if len(values := column[self.counted & np.isfinite(column)]):
                metrics[name] = values.mean()
        return {name: float(value) for name, value in metrics.items() if np.isfinite(value)}
