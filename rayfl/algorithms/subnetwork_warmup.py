"""What the two forms of FedPeWS share: Tastan et al., "Personalized Warmup via Subnetworks", CPAL 2025.

During the warmup each client trains and uploads only a subnetwork: a mask z over the hidden neurons
keeps a weight if it keeps the neurons at both its ends. The server takes each weight's mean over the
clients that kept it, and leaves it alone if none did. After that, the `base` algorithm runs as usual.
The result is one dense model. Clients have `base`'s weights, where the paper counts them equally.

A base with a loss of its own, as MOON has, sees the step's subnetwork in every model that it consults. The
masks are still learned on the task's loss. Private weights are masked in training, and stay on the client.
"""

from abc import abstractmethod
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal, cast

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PrivateAttr
from torch import Tensor

from rayfl.algorithms.fedavg import FedAvg
from rayfl.algorithms.fedbn import FedBN
from rayfl.algorithms.fedopt import FedAdagrad, FedAdam, FedAvgM, FedYogi
from rayfl.algorithms.fedper import FedPer
from rayfl.algorithms.fedprox import FedProx
from rayfl.algorithms.fedrep import FedRep
from rayfl.algorithms.masked_training import MaskedClient, MaskedStep
from rayfl.algorithms.moon import Moon
from rayfl.core.client import Client, Loss, Step
from rayfl.core.errors import InputError
from rayfl.core.methods import Algorithm, Personalizer, Setup
from rayfl.core.model import Model
from rayfl.core.options import Registry, one_or_many
from rayfl.core.pure_loss import PureLoss
from rayfl.core.server import Server
from rayfl.core.tensors import State, Tensors
from rayfl.models.neurons import Neurons, find_neurons

BASES = Registry(
    "base for a warmup",
    FedAvg,
    {
        "fedavg": FedAvg,
        "fedprox": FedProx,
        "fedavgm": FedAvgM,
        "fedadagrad": FedAdagrad,
        "fedadam": FedAdam,
        "fedyogi": FedYogi,
        "moon": Moon,
        "fedper": FedPer,
        "fedrep": FedRep,
        "fedbn": FedBN,
    },
)


class SubnetworkWarmup(Algorithm):
    base: Annotated[FedAvg, BASES.validator("fedavg")] = Field("fedavg", validate_default=True)
    warmup_rounds: NonNegativeInt | None = None
    warmup_share: float | None = Field(None, ge=0, le=1)  # of the rounds; 0.4 if neither is given
    dense: Annotated[tuple[str, ...], one_or_many] = ()  # layers to leave unmasked
    mask_streams: bool = False  # whether a residual stream has a mask, shared by all that touch it
    # Where z multiplies: `weights` as in the paper, so z² under ReLU; `activations` once, after any norm.
    gate: Literal["auto", "weights", "activations"] = "auto"
    _neurons: Neurons = PrivateAttr()
    _parameters: list[str] = PrivateAttr()

    @property
    def private(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.base.private

    def has_hook(self, name: str) -> bool:
        if name in ("conclude", "conclude_server", "deployed"):
            is_passed_on = getattr(type(self), name) is getattr(SubnetworkWarmup, name)
            return self.base.has_hook(name) or not is_passed_on
        return super().has_hook(name)

    def prepare(self, model: Model) -> None:
        vars(self)["base"] = self.base.model_copy()  # what `prepare` notes belongs to this run alone
        self.base.prepare(model)
        self._neurons = find_neurons(model.module, model.shapes[""], self.dense, self.mask_streams)
        self._parameters = [name for name, one in model.module.named_parameters() if one.requires_grad]

    def warmup(self, rounds: int) -> int:
        if self.warmup_rounds is not None:
            return self.warmup_rounds
        return round(rounds * (0.4 if self.warmup_share is None else self.warmup_share))

    def redundant_options(self, searched: Collection[str]) -> Collection[str]:
        return ["warmup_share"] if self.warmup_rounds is not None or "warmup_rounds" in searched else []

    def unused_reason(self, option: str, rounds: int) -> str | None:
        if self.warmup(rounds) or option.startswith(("base", "warmup_")):
            return None
        return "its warmup has no rounds"

    def check(self, setup: Setup) -> None:
        warmup = self.warmup(setup.rounds)
        if self.warmup_share is not None and round(self.warmup_share * setup.rounds) != warmup:
            raise InputError(
                f"algorithm: warmup_rounds and warmup_share disagree for {setup.rounds} rounds; keep one"
            )
        if warmup > setup.rounds:
            raise InputError(
                f"algorithm.warmup_rounds is {warmup}, but the run has only {setup.rounds} rounds"
            )
        if self.base.localizes:
            raise InputError(
                f"algorithm.base: {self.base.name} makes a second model for each client, but {self.name} "
                "trains one model"
            )
        private = setup.layout.select(*self.private) if self.private else ()
        if private and set(setup.layout.parameters("body")) <= set(private):
            raise InputError(
                f"algorithm.base: {self.base.name} keeps the body private, so clients share no neurons"
            )
        if self.base.pools_data:
            raise InputError(
                f"algorithm.base: {self.base.name} pools the data, so it has no clients to warm up"
            )
        self.base.check(setup)

    def accept(self, personalizer: Personalizer) -> None:
        self.base.accept(personalizer)

    def conclude(self, client: Client) -> None:
        self.base.conclude(client)

    def conclude_server(self, server: Server) -> None:
        self.base.conclude_server(server)

    def deployed(self, client: Client) -> AbstractContextManager[None]:
        return self.base.deployed(client)

    def start(self, server: Server) -> None:
        self.base.start(server)

    def weight(self, client: Client) -> float:
        return self.base.weight(client)

    def train(self, client: Client) -> None:
        if client.round > self.warmup(client.rounds):
            self.base.train(client)
            return
        z, shared = self.warm_up(client), client.shared
        masks, weight = self._neurons.masks(z), self.weight(client)
        client.send_mean(
            "weights", shared, {name: weight * masks.get(name, z.new_ones(())) for name in shared}
        )

    @abstractmethod
    def warm_up(self, client: Client) -> Tensor:
        """Train through `train_subnetwork`, and give the z to upload with."""

    def train_subnetwork(self, client: Client, choose: Callable[[Step], Tensor]) -> None:
        """`base`'s training, with each step confined to the neurons that `choose` gives for it.

        If `choose` has the form of a `PureLoss`, so has the loss.
        """
        choice = choose if isinstance(choose, PureLoss) else PureLoss(lambda step, own: choose(step))
        function = choice.function
        choice.own["mask"] = {}

        def draw(step: Step, own: State) -> tuple[Tensor, Tensors]:
            z = function(step, own)
            kept = self._neurons.masks(z)
            own["mask"].update({name: mask.bool() for name, mask in kept.items()})
            return z, kept

        def loss(step: Step, own: State) -> Tensor:
            z, kept = draw(step, own)
            return step.task_loss(step.forward(weights=self.masked(step.weights, z, kept=kept)).logits)

        def confine(base_loss: Loss | None) -> Loss:
            if base_loss is None:
                pure = replace(choice, function=loss)
                return pure if choice is choose else pure.__call__

            def confined(step: Step) -> Tensor:
                z, kept = draw(step, choice.own_for_step(step.x.device))
                return base_loss(MaskedStep(step, partial(self.masked, z=z, kept=kept)))

            return confined

        self.base.train(cast(Client, MaskedClient(client, confine, choice.own["mask"])))

    def masked(
        self, weights: Tensors, z: Tensor, client: Client | None = None, kept: Tensors | None = None
    ) -> Tensors:
        """`kept` has the masks of z's rows and columns, if they have been made. `client` is not read."""
        rows = self._neurons.is_plain if self.gate == "auto" else self.gate == "weights"
        masks = kept if rows and kept else self._neurons.masks(z, rows)
        return {name: weights[name] * masks[name] for name in self._parameters if name in masks}

    def update(self, server: Server) -> None:
        self.base.update(server)
        if server.round <= self.warmup(server.rounds):
            server.log |= self._describe(self.round_masks(server), server.parameters)

    @abstractmethod
    def round_masks(self, server: Server) -> Tensor:
        """Each participant's z, as the rows of a boolean matrix."""

    def _describe(self, kept: Tensor, parameters: Tensors) -> dict[str, float]:
        live, covered = 0.0, {name: torch.tensor(False) for name in parameters}
        for z in kept:
            masks = self._neurons.masks(z)
            for name, parameter in parameters.items():
                mask = masks.get(name, torch.tensor(True))
                live += float(mask.double().mean()) * parameter.numel()
                covered[name] = covered[name] | mask
        total = sum(parameter.numel() for parameter in parameters.values())
        described = {
            "neuron_density": float(kept.double().mean()),
            "weight_density": live / len(kept) / total,
            "coverage": sum(float(covered[n].double().mean()) * p.numel() for n, p in parameters.items())
            / total,
        }
        if len(kept) > 1:
            both = (kept.double() @ kept.double().T).numpy()
            either = both.diagonal()[:, None] + both.diagonal() - both
            described["mask_overlap"] = float(
                (both / either.clip(min=1))[np.triu_indices(len(kept), 1)].mean()
            )
        return described
