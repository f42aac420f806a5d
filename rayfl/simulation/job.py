"""Everything about a run that never changes. Each client actor receives it once."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from rayfl.core.methods import Algorithm, Personalizer
from rayfl.core.tensors import Tensors
from rayfl.core.training import Training
from rayfl.core.user_imports import Importable
from rayfl.data.dataset import Array
from rayfl.data.federation import Federation
from rayfl.engine.choice import EngineSettings
from rayfl.models.network import Network
from rayfl.simulation.aggregation import Aggregator, UpdateStep
from rayfl.simulation.participation import Sampler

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
    engine: EngineSettings  # resolved
    on_divergence: OnDivergence
    sampler: Sampler
    update_steps: tuple[UpdateStep, ...] = ()
    aggregator: Aggregator = field(default_factory=Aggregator)
    personalizations: dict[str, Personalization] = field(default_factory=dict)  # by label
    scored_sample: Array | None = None  # sorted; the only clients that are scored, if not all are
    faulty: Array = field(default_factory=lambda: np.zeros(0, np.int64))  # sorted; under an `attack`
    step_limit: int | None = None  # the most steps that a fit takes, in a rehearsal
    own_modules: list[Importable] = field(default_factory=list)  # for imports inside the user's functions

    @property
    def participants(self) -> int:
        """How many clients a round asks for."""
        return self.sampler.count

    @property
    def is_new(self) -> Array:
        """Whether each client is held out of the rounds."""
        return self.sampler.is_new

    def steps_of(self, concludes: bool) -> tuple[UpdateStep, ...]:
        """Those of a round, or of the algorithm's closing phase."""
        if concludes:
            return tuple(step for step in self.update_steps if step.acts_in_closing_phase)
        return self.update_steps

    @cached_property
    def scored(self) -> Array:
        """The clients that are personalized and scored, in order. Scores have a row for each."""
        return np.arange(self.federation.clients) if self.scored_sample is None else self.scored_sample

    @cached_property
    def scored_federation(self) -> Federation:
        return self.federation if self.scored_sample is None else self.federation.of_clients(self.scored)

    @property
    def cohort_size(self) -> int:
        assert self.engine.cohort_size is not None
        return self.engine.cohort_size

    @property
    def personal_cohort_size(self) -> int:
        assert self.engine.personal_cohort_size is not None
        return self.engine.personal_cohort_size

    @property
    def can_use_gpu(self) -> bool:
        return self.engine.name != "compiled"

    @property
    def keeps_clients_apart(self) -> bool:
        """Whether each client is seeded and summed by itself, so that its cohort changes no result."""
        return self.engine.name == "compiled"

    @cached_property
    def private(self) -> frozenset[str]:
        groups = self.algorithm.private
        return frozenset(self.network.layout.select(*groups) if groups else ())

    @property
    def has_personal_models(self) -> bool:
        return bool(self.private) or self.algorithm.localizes or self.algorithm.has_hook("deployed")
