"""Metrics of A[i, j], the score of client i's model on client j's data.

Clients count equally, except in `pooled` and `loss`. A client without data in the split is left out.
"""

from dataclasses import dataclass

import numpy as np

from rayfl.data.dataset import Array


@dataclass(frozen=True)
class Scores:
    """One method's scores on one split."""

    own: Array  # A[i, i]
    loss: Array  # of each client's model on its own data
    samples: Array
    panel: Array  # the clients j that `cross` covers; empty if only own scores were taken
    cross: Array  # A[:, panel]; a single row where all clients have the same model

    def on_others(self) -> tuple[Array, Array]:
        """Each model's mean and lowest score on the panel's other clients; NaN if there are none."""
        others = np.ma.masked_invalid(np.broadcast_to(self.cross, (len(self.own), len(self.panel))).copy())
        others[self.panel, np.arange(len(self.panel))] = np.ma.masked
        return others.mean(axis=1).filled(np.nan), others.min(axis=1).filled(np.nan)

    def metrics(self) -> dict[str, float]:
        """Every metric that these scores define."""
        present = self.samples > 0
        own, samples = self.own[present], self.samples[present]
        metrics = {
            "local": own.mean(),
            "c_std": own.std(),
            "pooled": np.average(own, weights=samples),
            "loss": np.average(self.loss[present], weights=samples),
        }
        if len(self.panel) and not np.isnan((others := self.on_others())[0]).all():
            mean, lowest = others
            # The panel's mean stands for all the other clients.
            rows = np.where(present, (self.own + (len(own) - 1) * np.nan_to_num(mean)) / len(own), mean)
            metrics |= {"global": np.nanmean(mean), "worst": np.nanmean(lowest), "overall": np.nanmean(rows)}
            metrics["average"] = (metrics["local"] + metrics["global"]) / 2
        return {name: float(value) for name, value in metrics.items() if np.isfinite(value)}
