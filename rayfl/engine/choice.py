"""An experiment's `engine` section, and the fixed rule that resolves `auto`.

The rule reads the experiment alone, never the actor count or free memory: how clients are grouped
changes the rounding, and so the fingerprint.
"""

import math
from typing import Any, Literal

from pydantic import PositiveInt, model_validator

from rayfl.core.errors import InputError
from rayfl.core.methods import Algorithm
from rayfl.core.notices import Caution
from rayfl.core.options import Options
from rayfl.core.tensors import size_in_bytes
from rayfl.data.federation import Federation
from rayfl.engine.cohort.engine import CohortEngine
from rayfl.engine.cohort.support import unsupported_reason
from rayfl.engine.engine import Engine
from rayfl.engine.loop import LoopEngine
from rayfl.engine.precision import Precision
from rayfl.models.network import Network

ENGINES: dict[str, type[Engine]] = {"loop": LoopEngine, "cohort": CohortEngine}

# A cohort's weights and activations should stay in the CPU's last-level cache.
_COHORT_BYTES = 32 * 2**20
_ACTIVATION_COPIES = 4  # a layer's output, its rectified form, and the gradients of both
_LARGEST_COHORT = 32


class EngineSettings(Options):
    name: Literal["auto", "cohort", "loop"] = "auto"
    cohort_size: PositiveInt | None = None
    personal_cohort_size: PositiveInt | None = None  # for the personalizers alone
    threads: PositiveInt = 1
    precision: Precision = "float32"
    deterministic: bool = True  # on a GPU

    @model_validator(mode="before")
    @classmethod
    def _from_a_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given

    def cohort_keys(self) -> str:
        """For advice on memory."""
        keys = f"engine.cohort_size (now {self.cohort_size})"
        if self.personal_cohort_size in (None, self.cohort_size):
            return keys
        return f"{keys} or engine.personal_cohort_size (now {self.personal_cohort_size})"


def choose_engine(
    settings: EngineSettings,
    algorithm: Algorithm,
    network: Network,
    federation: Federation,
    participants: int,
    clients: int,
    batch_size: int,
    needs_loop: str | None = None,
    is_stored: bool = False,
) -> tuple[EngineSettings, str]:
    """The settings with nothing left open, and the reason for the choice. `needs_loop` is the model's.

    With `is_stored`, the settings are those that a folder was trained with. They are then kept even if the
    model no longer passes for the cohort engine, and the reason is a `Caution`.
    """
    name, reason = settings.name, "as the experiment asks"
    if name != "loop":
        problem = algorithm.needs_loop if name == "auto" else None
        if problem:
            name, reason = "loop", f"{algorithm.name} gains nothing from cohorts: {problem}"
        elif problem := needs_loop or unsupported_reason(network, federation):
            if name == "auto":
                name, reason = "loop", f"the model cannot run in cohorts: {problem}"
            elif is_stored:
                reason = Caution(
                    f"This folder stays on the cohort engine, which may get its model wrong: {problem}. "
                    "For results that you can trust, run the experiment with another --out."
                )
            else:
                raise InputError(f"engine: cohort cannot run this model: {problem}. Use auto or loop.")
        elif name == "auto":
            name, reason = "cohort", "every layer of the model has a cohort rule"

    def size(count: int) -> int:
        return settings.cohort_size or (1 if name == "loop" else _cohort_size(network, count, batch_size))

    personal = settings.personal_cohort_size or size(clients)
    resolved = {"name": name, "cohort_size": size(participants), "personal_cohort_size": personal}
    return settings.model_copy(update=resolved), reason


def activation_bytes(network: Network, batch_size: int) -> int:
    """Of one client's training step."""
    return _ACTIVATION_COPIES * batch_size * network.survey.activation_bytes


def _cohort_size(network: Network, clients: int, batch_size: int) -> int:
    """The largest size that fits the cache and cuts `clients` into 2, 4, 8, ... cohorts, to share out."""
    per_client = size_in_bytes(network.read()) + activation_bytes(network, batch_size)
    fitting = min(max(_COHORT_BYTES // per_client, 1), _LARGEST_COHORT)
    cohorts = 2 ** max(math.ceil(math.log2(clients / fitting)), 1)
    return math.ceil(clients / cohorts)
