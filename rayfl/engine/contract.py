"""What passes between a client and an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from rayfl.core.client import Correction, Loss
from rayfl.core.tensors import Tensors
from rayfl.core.training import Training
from rayfl.data.federation import Federation
from rayfl.engine.batching import Batch
from rayfl.models.network import Mode, Network


@dataclass(frozen=True)
class Fit:
    """One client's call of `fit`, with everything decided."""

    weights: Tensors  # where it starts; an engine never writes to these
    trained: tuple[str, ...]
    mode: Mode
    training: Training
    batches: list[Batch]
    seed: int  # for the model's own randomness
    loss: Loss | None = None
    correction: Correction | None = None
    mask: Tensors | None = None


class Fitted(NamedTuple):
    weights: Tensors  # those that may have changed
    loss_sum: float  # over the samples of all batches


Submit = Callable[[Fit], Fitted]
# A method's work on one client. It calls its argument for every fit.
Work = Callable[[Submit], None]


class Engine(ABC):
    def __init__(self, network: Network, federation: Federation, device: torch.device) -> None:
        self.network = network
        self.federation = federation
        self.device = device

    @abstractmethod
    def run(self, cohort: Sequence[Work]) -> None:
        """Carry each client's work through to its end."""
