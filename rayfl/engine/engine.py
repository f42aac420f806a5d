"""What the engines share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rayfl.core.client import Output
from rayfl.core.tensors import Tensors
from rayfl.data.dataset import Array
from rayfl.data.federation import Federation
from rayfl.engine.batching import Batch, on_device
from rayfl.engine.contract import ClientWork, Fit, Fitted, Samples
from rayfl.engine.frozen_body import with_cached_inputs
from rayfl.engine.passes import inputs_of, logits_of, outputs_of
from rayfl.engine.precision import Precision
from rayfl.models.network import Network

if TYPE_CHECKING:  # the other engines work without LLVM
    from rayfl.engine.compiled.repeated_fit import RepeatedFit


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
    def run(self, cohort: Sequence[ClientWork]) -> None:
        """Carry each client's work through to its end."""

    @abstractmethod
    def train(self, network: Network, samples: Samples, fits: list[Fit]) -> list[Fitted]:
        """Take the steps of fits that agree in what they train and how."""

    def repeated(self, fit: Fit) -> "RepeatedFit | None":
        """A quick way to make this fit for many clients, if the engine has one."""
        return None

    def samples(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.federation.samples(batch.rows, batch.uniform, self.device, batch.longest)

    def planned(self, batches: list[Batch]) -> list[Batch]:
        """For `samples`. Where the samples lie on a GPU, the batches go there too, so that no step waits."""
        if self.federation.resident and batches:
            return on_device(batches, self.federation, self.device)
        return batches

    def logits(self, rows: Array) -> tuple[Tensor, Tensor]:
        """Of the weights that the network holds, in evaluation mode; and the labels. Both are condensed."""
        return logits_of(self.network, self.samples, rows)

    def outputs(self, weights: Tensors, rows: Array) -> tuple[Output, Tensor]:
        """In evaluation mode; and the labels."""
        self.network.load(weights)
        return outputs_of(self.network, self.samples, rows)

    def inputs_of(self, submodule: str, weights: Tensors, rows: Array) -> tuple[Tensor, Tensor]:
        """What enters `submodule` in evaluation mode; and the labels. The network then holds `weights`."""
        self.network.load(weights)
        return inputs_of(self.network, submodule, self.samples, rows)

    @torch.enable_grad()
    def fit(self, fits: list[Fit]) -> list[Fitted]:
        """Like `train` on the whole model, but a frozen body runs only once where that changes nothing."""
        first = fits[0]
        body_is_fixed = not (first.mode.body or first.mode.statistics or self.federation.draws)
        if body_is_fixed and first.loss is None and first.training.epochs > 1:
            for name, tail in self._tails.items():
                if tail and set(first.trained) <= tail.layout.roles.keys():
                    samples, tail_fits = with_cached_inputs(partial(self.inputs_of, name), tail, fits)
                    return self.train(tail, samples, tail_fits)
        return self.train(self.network, self.samples, fits)
