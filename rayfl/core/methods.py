"""The two kinds of method: algorithms run the rounds, and personalizers follow them."""

from abc import abstractmethod
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rayfl.core.client import Client
from rayfl.core.errors import InputError
from rayfl.core.model import Model
from rayfl.core.options import Component
from rayfl.core.server import Server
from rayfl.core.tensors import Layout, Tensors
from rayfl.core.training import OptimizerName, Training

Hook = TypeVar("Hook")


@dataclass(frozen=True)
class Setup:
    """What a method may want to know before a run starts."""

    layout: Layout
    training: Training
    rounds: int
    clients: int

    def require_head(self, method: str) -> None:
        if not self.layout.parameters("head"):
            raise InputError(f"{method} trains the head, but this model's is frozen. Use ft.")


class Method(Component):
    """Its fields are its options; what it remembers from round to round goes in a `state`."""

    # What a sweep's `space: default` tries besides the learning rate: ranges, by option.
    search_space: ClassVar[dict[str, dict[str, Any]]] = {}

    if not TYPE_CHECKING:  # or mypy would allow any assignment

        def __setattr__(self, name: str, value: Any) -> None:
            if not name.startswith("_"):
                raise AttributeError(
                    f"self.{name} cannot be set: any actor may run any client. Keep what must last in "
                    "client.state or server.state."
                )
            super().__setattr__(name, value)

    def has_hook(self, name: str) -> bool:
        """Whether the method does something in this hook. rayfl skips the work around a hook that is absent.

        A class has the hooks that it defines or inherits from another method. A method that wraps another one
        overrides this, to answer for the hooks that it only passes on.
        """
        return getattr(getattr(self, name), "__module__", None) != __name__

    def redundant_options(self, searched: Collection[str]) -> Collection[str]:
        """The options that `space: default` skips, because one that is set or searched covers them."""
        return ()

    def unused_reason(self, option: str, rounds: int) -> str | None:
        """Why a run of this length would never read the option. A sweep then refuses to search it."""
        return None

    def prepare(self, model: Model) -> None:
        """Add to the model, or note what the method needs to know about it in private attributes."""

    def check(self, setup: Setup) -> None:
        """Raise `InputError` for a run that makes no sense."""

    def deployed(self, client: Client) -> AbstractContextManager[None]:
        """Is entered while the client's model is scored, to set up `client.model` for prediction."""
        return nullcontext()


class Algorithm(Method):
    """A federated algorithm."""

    # Groups that each client keeps to itself. They start from the initial model.
    private: ClassVar[tuple[str, ...]] = ()
    # Why the algorithm gains nothing from cohorts, as when it trains through `client.model`.
    needs_loop: ClassVar[str | None] = None
    # Whether one stand-in client trains on the pooled data. It chooses the run's sampler, and nothing else.
    pools_data: ClassVar[bool] = False
    # Whether to score the global model too, with no client's own part. It gets a row of its own.
    has_shared_model: ClassVar[bool] = False

    def check(self, setup: Setup) -> None:
        for group in self.private:
            if not setup.layout.select(group):
                raise InputError(f"{self.name} keeps {group!r} private, but the model has nothing there")

    def accept(self, personalizer: "Personalizer") -> None:
        """Raise `InputError` for one that makes no sense after this algorithm."""

    def warmup(self, rounds: int) -> int:
        """How many of a run's first rounds say nothing about its final score."""
        return 0

    def start(self, server: Server) -> None:
        """Fill in the server's first `state` and `broadcast`."""

    @abstractmethod
    def train(self, client: Client) -> None:
        """One participant's work in one round."""

    def weight(self, client: Client) -> float:
        """The client's weight in the mean of the shared tensors."""
        return client.samples

    def update(self, server: Server) -> None:
        """The server's step, once the round's uploads are in."""
        server.weights = server.received["weights"]

    def conclude(self, client: Client) -> None:
        """Every client's work after the last round, on the final weights. Nothing is uploaded unasked."""

    def conclude_server(self, server: Server) -> None:
        """The server's step, once the uploads of `conclude` are in."""

    def localize(self, client: Client) -> None:
        """Make the model that the client is scored with, and that personalizers start from.

        The client comes with the global and its private weights. Nothing done here is kept or uploaded.
        """

    @property
    def localizes(self) -> bool:
        return self.has_hook("localize")

    @property
    def concludes(self) -> bool:
        return self.has_hook("conclude") or self.has_hook("conclude_server")


class Personalizer(Method):
    """Adapts the federated result to one client, with no communication."""

    trains: ClassVar[bool] = True  # whether it has any use for the options below
    label: str | None = Field(None, min_length=1, coerce_numbers_to_str=True)
    epochs: NonNegativeInt = 15
    lr: NonNegativeFloat = 0.01
    batch_size: PositiveInt | None = None  # default: train.batch_size
    optimizer: OptimizerName = "sgd"
    momentum: float = Field(0.9, ge=0, lt=1)
    weight_decay: NonNegativeFloat = 0.0
    flooding: PositiveFloat | None = None

    @model_validator(mode="before")
    @classmethod
    def _adam_has_no_momentum(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("optimizer", "sgd") != "sgd":
            return {"momentum": 0.0, **given}
        return given

    @property
    def title(self) -> str:
        return self.label or super().title

    def training(self, federated: Training) -> Training:
        """What `client.fit` uses during personalization."""
        return Training(
            epochs=self.epochs,
            lr=self.lr,
            batch_size=self.batch_size or federated.batch_size,
            optimizer=self.optimizer,
            momentum=self.momentum,
            weight_decay=self.weight_decay,
            max_grad_norm=federated.max_grad_norm,
            flooding=self.flooding,
        )

    @abstractmethod
    def personalize(self, client: Client) -> None:
        """Train the client's copy of the model. The weights that it ends with are scored."""


class ExchangingPersonalizer(Personalizer):
    """Starts from the shared model, after one exchange in which clients describe their data under it."""

    @abstractmethod
    def contribute(self, client: Client) -> Tensors:
        """What one client uploads. Every client then finds the unweighted mean in `received["mean"]`."""


_COMMON_HOOKS: set[object] = {Algorithm.weight}


def common_hook(hook: Hook) -> Hook:
    """Marks a `train` that simulation/common_client.py can run on formulas, in place of tensors.

    It makes one fit, with at most a `GradientTerm`. Beside that it only adds, subtracts and scales whole
    models, treats all their tensors alike, and sends the same keys for every client.

    Or it marks a `weight` that reads only `client.samples`. A hook that overrides a marked one is not marked.
    """
    _COMMON_HOOKS.add(hook)
    return hook


def has_common_fit(algorithm: Algorithm) -> bool:
    return {type(algorithm).train, type(algorithm).weight} <= _COMMON_HOOKS
