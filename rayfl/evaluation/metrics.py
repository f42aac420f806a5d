"""Metrics of A[i, j], the score of client i's model on client j's data.

Clients count equally, except in `pooled` and `loss`. A client for which a metric is undefined is left out
of that metric alone.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from rayfl.data.dataset import Array
from rayfl.data.federation import JACKKNIFE_BLOCKS
from rayfl.evaluation.jackknife import Replicates
from rayfl.evaluation.pooling import OwnOutputs

OWN_METRICS = ("local", "c_std", "worst_tenth", "pooled", "loss")
# These need scores on other clients, which are taken only at the end.
CROSS_METRICS = ("global", "worst", "overall", "cross_std", "average", "three_way")
METRICS = OWN_METRICS + CROSS_METRICS
# The built-in tasks' metrics that are known to be a mean over samples, whatever the client.
SAMPLE_MEANS = {"accuracy", "rouge1", "exact_match"}
_TASK_SHARES = (
    *("accuracy", "balanced_accuracy", "f1", "auroc", "auprc", "recall", "specificity", "iou", "dice"),
    *("r2", "client_r2", "rouge1", "exact_match"),
)
# The metrics that are shares, and so are shown as percentages.
SHARES = {
    *(set(METRICS) - {"loss"}),
    *("central", "shared_local", "shared_pooled", "train_accuracy"),
    *(prefix + name for prefix in ("", "pooled_", "central_") for name in _TASK_SHARES),
    *("probe", "match", "mismatch", "own_activation", "own_neurons", "weight_auroc", "prompt_attention"),
}
_TITLES = {
    **{"auroc": "AUROC", "f1": "F1", "r2": "R²", "client_r2": "client R²"},
    **{"rmse": "RMSE", "mae": "MAE", "rouge1": "ROUGE-1", "auprc": "AUPRC", "iou": "IoU", "dice": "Dice"},
}


def metric_title(name: str) -> str:
    """The metric's name as it is written in the middle of a sentence."""
    return _TITLES.get(name, name.replace("_", " "))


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
    task_metrics: tuple[str, ...] = ("score",)  # the name of `own`, and then of some of `further`
    untrained: Array | None = None  # whether client i has no model, since it had no data to make one from
    outputs: OwnOutputs | None = None  # if any of the task's metrics is no mean over samples
    share: float = 1  # of all the federation's clients, that these are
    # By metric of the task, each client's value without each block of the jackknife; and each row's block.
    client_replicates: dict[str, Array] = field(default_factory=dict)
    blocks: Array | None = None

    @property
    def has_model(self) -> Array:
        return np.ones(len(self.own), bool) if self.untrained is None else ~self.untrained

    def over_rows(self, counted: Array) -> dict[str, float]:
        """Each of the task's metrics, on the rows of these clients together."""
        if not (has_data := counted & (self.samples > 0)).any():
            return {}
        means = {}
        for name in self.task_metrics:
            values = self.own if name == self.task_metrics[0] else self.further[name]
            known = has_data & ~np.isnan(values)
            means[name] = np.average(values[known], weights=self.samples[known]) if known.any() else np.nan
        return means | (self.outputs.pooled(has_data) if self.outputs else {})

    def on_others(self) -> tuple[Array, Array]:
        """Each model's mean and lowest score on the panel's other clients; NaN if there are none."""
        if not len(self.panel):
            return np.full(len(self.own), np.nan), np.full(len(self.own), np.nan)
        others = np.ma.masked_invalid(np.broadcast_to(self.cross, (len(self.own), len(self.panel))).copy())
        others[self.panel, np.arange(len(self.panel))] = np.ma.masked
        return others.mean(axis=1).filled(np.nan), others.min(axis=1).filled(np.nan)

    def metrics(self) -> dict[str, float]:
        """Every metric that these scores define."""
        counted = self.counted & self.has_model
        metrics = self._on_own_data(counted) | self._on_other_data(counted)
        if {"local", "global"} <= metrics.keys():
            metrics["average"] = (metrics["local"] + metrics["global"]) / 2
            metrics["three_way"] = (metrics["local"] + metrics["overall"] + metrics["worst"]) / 3
        for name, column in self.further.items():
            if len(values := column[counted & np.isfinite(column)]):
                metrics[name] = values.mean()
        for name, value in self.over_rows(counted).items():
            metrics["pooled" if name == self.task_metrics[0] else f"pooled_{name}"] = value
        return {name: float(value) for name, value in metrics.items() if np.isfinite(value)}

    def replicates(self, counted: Array | None = None) -> Replicates:
        """Of `local`, `pooled` and the task's further metrics. Each must be defined for every block."""
        if self.blocks is None or self.client_replicates.keys() != set(self.task_metrics):
            return {}
        counted = self.counted & self.has_model if counted is None else counted
        first, *further = self.task_metrics
        owner, rows = np.repeat(np.arange(len(self.own)), self.samples), []
        for block in range(JACKKNIFE_BLOCKS):
            is_kept = self.blocks != block
            values = {name: columns[:, block] for name, columns in self.client_replicates.items()}
            samples = np.bincount(owner[is_kept], minlength=len(self.own))
            part = replace(self, own=values[first], further=values, samples=samples, outputs=None)
            pooled: dict[str, float] = {}
            with suppress(ValueError, ArithmeticError):  # the user's metric may refuse the rows that are left
                exact = self.outputs.pooled(counted & (samples > 0), is_kept) if self.outputs else {}
                pooled = part.over_rows(counted) | exact
            means = {name: _mean_of_known(column[counted]) for name, column in values.items()}
            rows.append(
                {"local": means[first], "pooled": pooled.get(first, np.nan)}
                | {name: means[name] for name in further}
                | {f"pooled_{name}": pooled.get(name, np.nan) for name in further}
            )
        found = {name: np.array([row[name] for row in rows]) for name in rows[0]}
        return {name: values for name, values in found.items() if np.isfinite(values).all()}

    def _on_own_data(self, counted: Array) -> dict[str, float]:
        metrics = {}
        if (present := counted & ~np.isnan(self.own)).any():
            own = self.own[present]
            metrics = {
                "local": own.mean(),
                "c_std": own.std(),
                "worst_tenth": np.sort(own)[: -(-len(own) // 10)].mean(),
                "pooled": np.nan,  # holds its place among the columns
            }
        if (has_data := counted & (self.samples > 0)).any():
            metrics["loss"] = np.average(self.loss[has_data], weights=self.samples[has_data])
        return metrics

    def _on_other_data(self, counted: Array) -> dict[str, float]:
        mean, lowest = self.on_others()
        if np.isnan(mean[counted]).all():
            return {}
        # The panel's mean stands for all the other clients.
        holders = np.count_nonzero(~np.isnan(self.own)) / self.share
        rows = np.where(np.isnan(self.own), mean, (self.own + (holders - 1) * np.nan_to_num(mean)) / holders)
        spreads = np.broadcast_to(np.ma.masked_invalid(self.cross).std(axis=1).filled(np.nan), self.own.shape)
        columns = {"global": mean, "worst": lowest, "overall": rows, "cross_std": spreads}
        return {name: np.nanmean(column[counted]) for name, column in columns.items()}


def _mean_of_known(values: Array) -> float:
    known = values[np.isfinite(values)]
    return float(known.mean()) if len(known) else np.nan
