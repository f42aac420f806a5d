"""An experiment's `attack`: a fixed share of the clients is faulty, and is left out of the scores."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from rayfl.core.client import Client
from rayfl.core.errors import InputError
from rayfl.core.options import Component, Registry
from rayfl.core.randomness import generator
from rayfl.core.tensors import Tensors
from rayfl.data.dataset import Array
from rayfl.data.federation import Federation
from rayfl.simulation.updates import RoundStep, Uploads, update_of, with_update


class Attack(Component):
    share: float = Field(0.2, ge=0, lt=1)  # of the clients that take part in the rounds

    def choose_faulty(self, eligible: Array, seed: int) -> Array:
        """In order. A larger share keeps the faulty clients of a smaller one."""
        count = int(self.share * len(eligible) + 0.5)
        if self.share and not 0 < count < len(eligible):
            raise InputError(
                f"attack.share is {self.share:g}, so {count} of the {len(eligible)} clients would be faulty. "
                "Choose a share that leaves at least one faulty client and one honest client."
            )
        return np.sort(generator(seed, "faulty clients").permutation(eligible)[:count])


class LabelFlipAttack(Attack):
    """Trains on the label K − 1 − y, where there are K classes."""

    def poisoned(self, federation: Federation, faulty: Array) -> Federation:
        y, rows = federation.y.copy(), federation.train.of_clients(faulty).numbers
        y[rows] = len(federation.classes) - 1 - y[rows]
        return replace(federation, y=y)


class UpdateAttack(Attack):
    """Each faulty client trains as usual, and then sends something else."""

    @abstractmethod
    def spoiled(self, update: Tensor, client: Client) -> Tensor: ...


class SignFlip(UpdateAttack):
    """Sends its own update, reversed and multiplied by `scale`."""

    scale: PositiveFloat = 1.0

    def spoiled(self, update: Tensor, client: Client) -> Tensor:
        return update * -self.scale


class NoiseAttack(UpdateAttack):
    """Sends Gaussian noise."""

    mean: float = 0.0
    std: PositiveFloat = 1.0

    def spoiled(self, update: Tensor, client: Client) -> Tensor:
        noise = torch.randn(len(update), generator=client.generator("rayfl.attack"))
        return noise.mul_(self.std).add_(self.mean).to(update)


class InformedAttack(Attack):
    """The faulty clients know the round's honest updates, and all send one vector. The server forms it."""

    @abstractmethod
    def forged(self, honest: Tensor, faulty: int) -> Tensor:
        """`honest` has a row for each honest update, and may have only some of the columns."""


class InnerProductManipulation(InformedAttack):
    """Sends the mean of the honest updates, reversed and multiplied by `scale`."""

    paper = "Xie et al., 2019"
    scale: PositiveFloat = 2.0

    def forged(self, honest: Tensor, faulty: int) -> Tensor:
        return honest.mean(0) * -self.scale


class LittleIsEnough(InformedAttack):
    """Sends the mean of the honest updates, less `z` of their standard deviations."""

    paper = "Baruch et al., 2019"
    z: float | None = None  # default: `usual_z` of each round

    def forged(self, honest: Tensor, faulty: int) -> Tensor:
        mean = honest.mean(0)
        if len(honest) < 2:
            return mean
        z = self.usual_z(len(honest) + faulty, faulty) if self.z is None else self.z
        return mean - z * ((honest - mean).square_().sum(0) / (len(honest) - 1)).sqrt()

    @staticmethod
    def usual_z(count: int, faulty: int) -> float:
        """The largest shift that still leaves enough honest values beyond it to make a majority."""
        honest = count - faulty
        supporters = min(max(count // 2 + 1 - faulty, 1), honest - 1)
        return NormalDist().inv_cdf((honest - supporters) / honest)


ATTACKS = Registry(
    "attack",
    Attack,
    {
        "label_flip": LabelFlipAttack,
        "sign_flip": SignFlip,
        "noise": NoiseAttack,
        "ipm": InnerProductManipulation,
        "alie": LittleIsEnough,
    },
)


@dataclass(frozen=True)
class Fault(RoundStep):
    attack: UpdateAttack
    faulty: frozenset[int]

    def on_client(self, client: Client, uploads: Uploads, start: Tensors) -> Uploads:
        if client.index not in self.faulty:
            return uploads
        return with_update(uploads, self.attack.spoiled(update_of(uploads), client))
