"""An experiment's `engine` section, and the fixed rule that resolves `auto`.

The rule reads the experiment and whether there is a GPU, never the actor count, free memory or a timing: the
engine and its cohorts change the rounding, and so the fingerprint.
"""

import math
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, Literal

from pydantic import PositiveInt, model_validator
from torch import nn

from rayfl.core.errors import InputError
from rayfl.core.methods import Algorithm
from rayfl.core.notices import Caution
from rayfl.core.options import Options
from rayfl.core.tensors import digest, size_in_bytes
from rayfl.data.federation import Federation
from rayfl.engine.cohort.engine import CohortEngine
from rayfl.engine.cohort.support import unsupported_reason
from rayfl.engine.engine import Engine
from rayfl.engine.loop import LoopEngine
from rayfl.engine.precision import Precision
from rayfl.engine.sequence_costs import has_layer, inner_activation_bytes, takes_sequences
from rayfl.models.network import Network

EngineName = Literal["auto", "compiled", "cohort", "loop"]


def _compiled_engine(*arguments: Any) -> Engine:
    from rayfl.engine.compiled.engine import CompiledEngine

    return CompiledEngine(*arguments)


ENGINES: dict[str, Callable[..., Engine]] = {
    "loop": LoopEngine,
    "cohort": CohortEngine,
    "compiled": _compiled_engine,
}
_STORED_ANYWAY = {
    "cohort": "This folder stays on the cohort engine, which may get its model wrong: {}. "
    "For results that you can trust, run the experiment with another --out.",
    "compiled": "This folder was made on the compiled engine, which cannot run it here: {}. "
    "The loop engine stands in, so the last bits of the results may differ.",
}

# A cohort's weights and activations should stay in the CPU's last-level cache.
_COHORT_BYTES = 32 * 2**20
_ACTIVATION_COPIES = 4  # a layer's output, its rectified form, and the gradients of both
_LARGEST_COHORT = 32
# How many clients of a sequence model must fit there, for cohorts to be faster than the loop engine.
_FEWEST_FITTING, _FEWEST_FITTING_LSTMS = 4, 10
# On a GPU, a cohort may fill the actor's share of most of a small card's memory. Where the experiment names
# no share, a run counts with that of a sweep's trial, so that the two give the same bits.
_GPU_COHORT_BYTES, USUAL_GPU_SHARE = 12 * 10**9, 0.25
_GPU_WEIGHT_COPIES = 6  # a client's weights, their gradient, two moments, a state and an upload
_LARGEST_GPU_COHORT = 256


class EngineSettings(Options):
    name: EngineName = "auto"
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


class EngineVerdicts:
    """What trials of networks on engines have shown. It knows a network by its layers and tensors alone."""

    def __init__(self) -> None:
        self._known: dict[Hashable, str | None] = {}

    def recall(self, network: Network, question: Hashable, answer: Callable[[], str | None]) -> str | None:
        key = question, repr(network.module), repr(network.layout.roles), digest(network.tensors())
        if key not in self._known:
            self._known[key] = answer()
        return self._known[key]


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
    has_gpu: Callable[[], bool] = lambda: False,
    verdicts: EngineVerdicts | None = None,
    gpu_share: float | None = None,
) -> tuple[EngineSettings, str]:
    """The settings with nothing left open, and the reason for the choice. `needs_loop` is the model's.

    With `is_stored`, the settings are those that a folder was trained with. They are then kept even if the
    model no longer passes for that engine, and the reason is a `Caution`.
    """
    has_gpu = cache(has_gpu)
    name, reason = settings.name, "as the experiment asks"
    if name == "auto":
        name, reason = _fastest(
            settings, algorithm, network, federation, participants, batch_size, needs_loop, has_gpu, verdicts
        )
    elif name != "loop" and (
        problem := needs_loop or unsupported_on(settings, network, federation, verdicts)
    ):
        if not is_stored:
            raise InputError(f"engine: {name} cannot run this model: {problem}. Use auto or loop.")
        reason = Caution(_STORED_ANYWAY[name].format(problem))

    def size(count: int) -> int:
        if settings.cohort_size or name == "loop":
            return settings.cohort_size or 1
        if name == "cohort" and has_gpu():
            largest_batch = min(batch_size, int(federation.train.sizes().max()))
            return _gpu_cohort_size(network, count, largest_batch, gpu_share or USUAL_GPU_SHARE)
        return _cohort_size(network, count, batch_size)

    personal = settings.personal_cohort_size or size(clients)
    resolved = {"name": name, "cohort_size": size(participants), "personal_cohort_size": personal}
    return settings.model_copy(update=resolved), reason


def unsupported_on(
    settings: EngineSettings,
    network: Network,
    federation: Federation,
    verdicts: EngineVerdicts | None = None,
    batch_size: int | None = None,
) -> str | None:
    """Why the engine that `settings` name cannot run the network. None if it can.

    With a `batch_size`, it is also a reason against the compiled engine that it would be slower.
    """

    def answer() -> str | None:
        if settings.name == "compiled":
            return _not_compiled_reason(settings, network, federation, batch_size)
        return unsupported_reason(network, federation) if settings.name == "cohort" else None

    if verdicts is None or settings.name == "loop":
        return answer()
    largest_batch = batch_size and min(batch_size, int(federation.train.sizes().max()))
    question = settings.name, settings.precision, largest_batch, federation.x.shape[1:], repr(network.task)
    return verdicts.recall(network, question, answer)


def _not_compiled_reason(
    settings: EngineSettings, network: Network, federation: Federation, batch_size: int | None
) -> str | None:
    if settings.precision == "bfloat16":
        return "there are no kernels for bfloat16"
    try:
        from rayfl.engine.compiled import support  # here, so that the other engines work without LLVM
    except (ImportError, OSError) as error:
        return f"the kernels cannot be built: {error}"
    return support.unsupported_reason(network, federation, batch_size)


def _fastest(
    settings: EngineSettings,
    algorithm: Algorithm,
    network: Network,
    federation: Federation,
    participants: int,
    batch_size: int,
    needs_loop: str | None,
    has_gpu: Callable[[], bool],
    verdicts: EngineVerdicts | None,
) -> tuple[EngineName, str]:
    def problem_on(name: EngineName) -> str | None:
        return unsupported_on(
            settings.model_copy(update={"name": name}), network, federation, verdicts, batch_size
        )

    if algorithm.needs_loop:
        return "loop", f"{algorithm.name} gains nothing from the other engines: {algorithm.needs_loop}"
    if needs_loop:
        return "loop", f"the model cannot run in cohorts: {needs_loop}"
    if settings.threads > 1:
        not_compiled = "not compiled, since engine.threads is above 1"
    elif has_gpu():
        not_compiled = "the clients train on a GPU"
    elif problem := problem_on("compiled"):
        not_compiled = f"not compiled, since {problem}"
    else:
        return "compiled", "the fastest for this model on a CPU"
    size = min(settings.cohort_size or _cohort_size(network, participants, batch_size), participants)
    largest_batch = min(batch_size, int(federation.train.sizes().max()))
    if not has_gpu() and (slower := _slower_in_cohorts_reason(network, size, largest_batch)):
        return "loop", slower
    if cohort_problem := problem_on("cohort"):
        return "loop", f"the model cannot run in cohorts: {cohort_problem}"
    return "cohort", not_compiled


def _slower_in_cohorts_reason(network: Network, cohort_size: int, batch_size: int) -> str | None:
    """On a CPU, where cohorts save only the overhead of small steps. docs/engines.md has the measurements."""
    has_lstm = has_layer(network, nn.LSTM)
    # PyTorch has a fused kernel for an LSTM, but none for a GRU, whose rule gains even for one client.
    if not takes_sequences(network) or (has_layer(network, nn.GRU) and not has_lstm):
        return None
    if _fitting_the_cache(network, batch_size) < (_FEWEST_FITTING_LSTMS if has_lstm else _FEWEST_FITTING):
        return "on a CPU, cohorts would not be faster for a sequence model of this size"
    if cohort_size == 1:
        return "on a CPU, cohorts of one client would not be faster for a sequence model"
    return None


def activation_bytes(network: Network, batch_size: int) -> int:
    """Of one client's training step."""
    of_sample = network.survey.activation_bytes + inner_activation_bytes(network)
    return _ACTIVATION_COPIES * batch_size * of_sample


def _fitting_the_cache(network: Network, batch_size: int) -> int:
    """How many clients' weights and activations do."""
    return _COHORT_BYTES // (size_in_bytes(network.read()) + activation_bytes(network, batch_size))


def _cohort_size(network: Network, clients: int, batch_size: int) -> int:
    """The largest size that fits the cache and cuts `clients` into 2, 4, 8, ... cohorts, to share out."""
    fitting = min(max(_fitting_the_cache(network, batch_size), 1), _LARGEST_COHORT)
    cohorts = 2 ** max(math.ceil(math.log2(clients / fitting)), 1)
    return math.ceil(clients / cohorts)


def _gpu_cohort_size(network: Network, clients: int, batch_size: int, share: float) -> int:
    """The size that cuts `clients` into the fewest even cohorts that fit."""
    per_client = _GPU_WEIGHT_COPIES * size_in_bytes(network.read()) + activation_bytes(network, batch_size)
    fitting = min(max(int(share * _GPU_COHORT_BYTES / per_client), 1), _LARGEST_GPU_COHORT)
    return math.ceil(clients / math.ceil(clients / fitting))
