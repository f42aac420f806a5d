"""Everything about a run that never changes. Each client actor receives it once."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from rayfl.core.methods import Algorithm
from rayfl.core.tensors import Tensors
from rayfl.core.training import Training
from rayfl.data.dataset import Array
from rayfl.data.federation import Federation
from rayfl.engine.choice import EngineSettings
from rayfl.models.network import Network

OnDivergence = Literal["stop", "exclude"]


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
    engine: EngineSettings  # resolved
    on_divergence: OnDivergence

    @property
    def cohort_size(self) -> int:
        assert self.engine.cohort_size is not None
        return self.engine.cohort_size

    @cached_property
    def private(self) -> frozenset[str]:
        groups = self.algorithm.private
        return frozenset(self.network.layout.select(*groups) if groups else ())

    @cached_property
    def eligible(self) -> Array:
        """The clients that have something to train on."""
        return np.flatnonzero(self.federation.train.sizes())
