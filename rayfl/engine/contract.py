"""What passes between a client and an engine."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rayfl.core.client import AfterStep, Correction, Loss
from rayfl.core.tensors import Tensors
from rayfl.core.training import Training
from rayfl.core.uploads import Stack
from rayfl.engine.batching import Batch
from rayfl.models.network import Mode


@dataclass(frozen=True)
class Fit:
    """One client's call of `fit`, with everything decided."""

    weights: Tensors  # where it starts; an engine never writes to these
    trained: tuple[str, ...]
    mode: Mode
    training: Training
    batches: list[Batch]
    seed: int  # for the model's own randomness
    loss: Loss | None
    correction: Correction | None
    mask: Tensors | None
    rates: dict[str, float]  # multiples of the learning rate, by tensor
    snapshots: range  # the steps, counted from 1, after which to copy the weights
    after_step: AfterStep | None = None
    holds_module: bool = False  # whether the method has taken `client.model`, and so may have changed it
    round: int = 0

    @property
    def device(self) -> torch.device:
        return self.weights[self.trained[0]].device


class Fitted(NamedTuple):
    """The outcome of a `Fit`."""

    weights: Tensors  # the tensors that may have changed, apart from those in `stacks`
    loss_sum: float  # over the samples of all batches
    snapshots: list[Tensors]
    stacks: Mapping[str, Stack] = {}  # the whole cohort's trained tensors, by name
    position: int = 0  # of this client in `stacks`
    hits: float = 0  # the samples whose class the model predicted as it trained on them
    predicted: int = 0  # the samples for which that is known


# A batch's inputs and labels, on the engine's device.
Samples = Callable[[Batch], tuple[Tensor, Tensor]]
Submit = Callable[[Fit], Fitted]
# A method's work on one client. It calls its argument for every fit.
ClientWork = Callable[[Submit], None]
