"""What the two engines share: where a fit trains only the model's last part, the rest runs just once."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rayfl.core.heartbeat import beat
from rayfl.data.federation import Federation
from rayfl.engine.batching import Batch
from rayfl.engine.contract import Fit, Fitted, Samples, Work
from rayfl.engine.passes import inputs_of
from rayfl.engine.precision import Precision
from rayfl.models.network import Network


class Engine(ABC):
    def __init__(
        self, network: Network, federation: Federation, device: torch.device, precision: Precision = "float32"
    ) -> None:
        self.network = network
        self.federation = federation
        self.device = device
        self.precision = precision
        self._tails = {name: network.tail(name) for name in network.survey.tails}

    @abstractmethod
    def run(self, cohort: Sequence[Work]) -> None:
        """Carry each client's work through to its end."""

    @abstractmethod
    def train(self, network: Network, samples: Samples, fits: list[Fit]) -> list[Fitted]:
        """Take the steps of fits that agree in what they train and how."""

    def samples(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.federation.samples(*batch, self.device)

    @torch.enable_grad()
    def fit(self, fits: list[Fit]) -> list[Fitted]:
        first = fits[0]
        body_is_fixed = not (first.mode.body or first.mode.statistics or self.federation.draws)
        if body_is_fixed and first.loss is None and first.training.epochs > 1:
            for name, tail in self._tails.items():
                if tail and set(first.trained) <= tail.layout.roles.keys():
                    return self._fit_tail(name, tail, fits)
        return self.train(self.network, self.samples, fits)

    def _fit_tail(self, name: str, tail: Network, fits: list[Fit]) -> list[Fitted]:
        """The same fits, on a table of the tail's inputs."""
        parts, shortened, offset = [], [], 0
        for fit in fits:
            rows = np.unique(np.concatenate([batch.rows for batch in fit.batches]))
            self.network.load(fit.weights)
            parts.append(inputs_of(self.network, name, self.samples, rows))
            batches = [Batch(offset + np.searchsorted(rows, batch.rows), None) for batch in fit.batches]
            weights = {tensor: fit.weights[tensor] for tensor in tail.layout.select()}
            shortened.append(replace(fit, weights=weights, batches=batches))
            offset += len(rows)
        x, y = (torch.cat(column) for column in zip(*parts, strict=True))

        def looked_up(batch: Batch) -> tuple[Tensor, Tensor]:
            beat()
            return x[batch.rows], y[batch.rows]

        return self.train(tail, looked_up, shortened)
