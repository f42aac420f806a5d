"""Everything about a run that never changes. Each client actor receives it once."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from rayfl.core.methods import Algorithm, Personalizer
from rayfl.core.randomness import generator
from rayfl.core.tensors import Tensors
from rayfl.core.training import Training
from rayfl.data.dataset import Array
from rayfl.data.federation import Federation
from rayfl.engine.choice import EngineSettings
from rayfl.models.network import Network
from rayfl.simulation.conditions import Conditions

OnDivergence = Literal["stop", "exclude"]


@dataclass(frozen=True)
class Personalization:
    """A personalizer, with the network as it has prepared it."""

    method: Personalizer
    network: Network
    initial: Tensors
    names: dict[str, str]  # of the job's tensors, in this network
    engine: EngineSettings

    def rename(self, tensors: Tensors, prefix: str = "") -> Tensors:
        names = {prefix + old: prefix + new for old, new in self.names.items()}
        return {names.get(name, name): tensor for name, tensor in tensors.items()}


@dataclass(frozen=True)
class Job:
    seed: int
    federation: Federation
    network: Network
    initial: Tensors  # the network's first weights; the network itself is scratch space
    algorithm: Algorithm
    training: Training
    rounds: int
    participants: int
    is_new: Array  # whether each client is held out of the rounds
    engine: EngineSettings  # resolved
    on_divergence: OnDivergence
    conditions: Conditions
    personalizations: dict[str, Personalization] = field(default_factory=dict)  # by label

    @property
    def cohort_size(self) -> int:
        assert self.engine.cohort_size is not None
        return self.engine.cohort_size

    @property
    def personal_cohort_size(self) -> int:
        assert self.engine.personal_cohort_size is not None
        return self.engine.personal_cohort_size

    @cached_property
    def private(self) -> frozenset[str]:
        groups = self.algorithm.private
        return frozenset(self.network.layout.select(*groups) if groups else ())

    @property
    def has_personal_models(self) -> bool:
        return bool(self.private) or self.algorithm.localizes

    @cached_property
    def eligible(self) -> Array:
        """The clients that rounds are sampled from; if only some are online at a time, in their turns."""
        clients = np.flatnonzero((self.federation.train.sizes() > 0) & ~self.is_new)
        return generator(self.seed, "turns").permutation(clients) if self.conditions.take_turns else clients

    @cached_property
    def pooled_rows(self) -> Array:
        train = self.federation.train
        return train.numbers[np.repeat(~self.is_new, train.sizes())]
