"""What a method sees of a client.

A method is ordinary Python for one client. The engine owns the batch loop: it may pause a client
inside `fit`, and train it together with others that have reached the same point.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rayfl.core.tensors import Layout, State, Tensors
from rayfl.core.training import Training


class Output(NamedTuple):
    logits: Tensor
    features: Tensor  # the head's input


class Step(ABC):
    """One batch of a `fit`, as its `loss` function sees it."""

    x: Tensor
    y: Tensor

    @property
    @abstractmethod
    def weights(self) -> Tensors:
        """The weights at this step. Gradients flow into the ones being trained."""

    @abstractmethod
    def forward(
        self, x: Tensor | None = None, *, weights: Tensors | None = None, train: bool = True
    ) -> Output:
        """Run the model on the batch, or on `x`.

        Any tensors in `weights` stand in for the model's own, and are not changed.
        With `train=False` the model runs in evaluation mode.
        """

    @abstractmethod
    def task_loss(self, logits: Tensor, y: Tensor | None = None, factors: Tensor | None = None) -> Tensor:
        """The task's mean loss against the batch's labels, or against `y`, with a factor for each."""

    @abstractmethod
    def gradient(self, loss: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
        """As `torch.autograd.grad`, for a method that needs a gradient in the middle of a step."""

    def variable(self, tensor: Tensor) -> Tensor:
        """The tensor's value as a new leaf, for `gradient`. Inside a `PureLoss`, `requires_grad_` fails."""
        return tensor.detach().requires_grad_()


Loss = Callable[[Step], Tensor]
# From a parameter's name and current value to a term that is added to its gradient.
Correction = Callable[[str, Tensor], Tensor]
# From the trained parameters, as a step has left them, to new values for any of them.
AfterStep = Callable[[Tensors], Tensors]


class Client(ABC):
    """One client, for one round or one personalization."""

    index: int
    round: int  # counted from 1; one past the last in `conclude`, and 0 after that
    rounds: int  # in the whole run
    clients: int  # in the whole federation
    samples: int  # the size of its training set
    steps: int  # the optimizer steps that it has taken this round
    training: Training  # what `fit` uses unless told otherwise
    layout: Layout
    device: torch.device  # of its weights, its state and its batches
    state: State  # kept from round to round: tensors, numbers, or dicts of them
    received: State  # the server's `broadcast`; read-only
    log: dict[str, float]  # numbers for the run's tables and its report. Logging them costs no bytes

    @property
    @abstractmethod
    def mean_samples(self) -> float:
        """The mean size of all clients' training sets."""

    @property
    @abstractmethod
    def class_counts(self) -> Tensor:
        """How many training samples it has of each class, as floats."""

    @property
    @abstractmethod
    def weights(self) -> Tensors:
        """A read-only snapshot of the model's unfrozen tensors, which later training leaves alone."""

    @property
    @abstractmethod
    def shared(self) -> Tensors:
        """The part of `weights` that is not private."""

    @abstractmethod
    def load(self, weights: Tensors) -> None:
        """Replace some or all of the model's tensors."""

    @abstractmethod
    def fit(
        self,
        *groups: str,
        loss: Loss | None = None,
        correction: Correction | None = None,
        after_step: AfterStep | None = None,
        mask: Tensors | None = None,
        rates: Mapping[str, float] | None = None,
        update_statistics: bool | None = None,
        train_mode: bool | None = None,
        subset: Tensor | None = None,
        sample_weights: Tensor | None = None,
        stream: str = "train",
        **settings: object,
    ) -> float:
        """Train the parameters of `groups` (default: all) on the client's data, with a fresh optimizer.

        It gives the mean loss over the samples of all its batches, or NaN if there were none.

        Args:
            groups: `body`, `head`, `norm`, `batchnorm`, a method's own, or the names of submodules. A body
                or head with nothing to train runs in evaluation mode.
            loss: Replaces the task's loss.
            correction: Adds a term to each gradient.
            after_step: Changes the parameters after each step, as a projection or a second optimizer would.
            mask: Boolean tensors by name; an entry that is False keeps its value exactly. It is read
                at every step, so `loss` may change it.
            rates: Multiples of the learning rate, by group.
            update_statistics: Overrides whether BatchNorm layers run in training mode.
            train_mode: Overrides whether the whole model does.
            subset: The positions, below `samples`, of the only samples to train on.
            sample_weights: A factor for each sample's loss, in the order of `outputs`. It excludes `loss`.
            stream: Names the random stream of the batches. Fits on one stream take its epochs in turn, and
                do not disturb another.
            settings: Any key of `training`, such as `epochs` or `lr`.
        """

    @abstractmethod
    def outputs(self) -> tuple[Output, Tensor]:
        """The model's output on all the training data, in evaluation mode, and the labels."""

    @abstractmethod
    def loss(self) -> float:
        """The task's mean loss over all the training data, in evaluation mode."""

    @abstractmethod
    def gradient(self, *groups: str) -> Tensors:
        """The gradient of the task's mean loss over all the training data, in evaluation mode."""

    @abstractmethod
    def generator(self, purpose: str) -> torch.Generator:
        """A CPU generator that depends only on the seed, the round, the client and `purpose`."""

    @abstractmethod
    def send_weights(self, *groups: str, weight: float) -> None:
        """Upload the shared tensors of `groups` (default: all) as they are now, and none after `train`."""

    def send_no_weights(self) -> None:
        """Upload no weights in this round, for a method that sends its update in a form of its own."""
        self.send_mean("weights", {})

    @abstractmethod
    def send_mean(self, key: str, tensors: Tensors, weight: float | Tensors = 1.0) -> None:
        """Upload into a weighted mean. A weight per tensor broadcasts against it, and 0 leaves an entry out.

        The shared weights go up as `weights` by themselves, unless the method sends that key.
        """

    @abstractmethod
    def send_sum(self, key: str, tensors: Tensors) -> None:
        """Upload into a sum."""

    @abstractmethod
    def send_each(self, key: str, tensors: Tensors) -> None:
        """Upload a value that the server sees client by client. Its memory grows with the round's size."""

    @property
    @abstractmethod
    def model(self) -> nn.Module:
        """The module itself, holding this client's weights, for training that `fit` cannot express."""

    @abstractmethod
    def batches(self, stream: str = "train", *, plain: bool = False) -> Iterator[tuple[Tensor, Tensor]]:
        """The next epoch of `stream`: the batches that `fit` would have used.

        With `plain`, all the training data instead, in its own order and without augmentation.
        """
