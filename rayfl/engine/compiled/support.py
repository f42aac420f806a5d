"""Tries a model on the compiled engine before a run relies on it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from rayfl.core.randomness import global_states
from rayfl.core.training import Training
from rayfl.data.federation import Federation
from rayfl.engine.comparison import Comparison, Gap, failure_of, without_dropout
from rayfl.engine.compiled.compiled_part import compiled_part
from rayfl.engine.compiled.engine import CompiledEngine
from rayfl.engine.compiled.kernels.library import host_kernels
from rayfl.engine.contract import Fit
from rayfl.engine.hidden_effects import refuse_hidden_effects, refuse_hooks
from rayfl.engine.step import Forward
from rayfl.engine.tracing import UnsupportedModelError
from rayfl.models.network import EVALUATION, Network
from rayfl.models.trials import relative_gap

# Each operation has a kernel that is known to be right, so the comparison only has to catch a wrong trace. It
# leaves room for rounding, which may tip a ReLU or a max-pool, and so change a gradient.
_TOLERANCE, _TIPPED = 1e-3, 5e-2


def unsupported_reason(network: Network, federation: Federation) -> str | None:
    """Why the compiled engine cannot be shown to train and score `network` as `loop` does. None if it can."""
    return failure_of(_try, network, federation, "it could not be compiled")


def slower_reason(network: Network, federation: Federation) -> str | None:
    """Why the cohort engine is faster, for a network that the compiled engine can run. None if it is not."""
    part = compiled_part(network, tuple(federation.x.shape[1:]))
    has_images = any(node.is_image and len(node.shape) == 3 for node in part.graph(EVALUATION).whole.nodes)
    if part.tail and not has_images:
        return f"most of its time would go to {part.network.head}, which has no kernels"
    return None


def _try(network: Network, federation: Federation, x: Tensor, y: Tensor) -> None:
    if x.dtype != torch.float32:
        raise UnsupportedModelError("its inputs are not float32")
    refuse_hooks(network.module)
    random_state = global_states()
    part = compiled_part(network, tuple(x.shape[1:]))
    if global_states() != random_state:
        raise UnsupportedModelError("it draws random numbers outside dropout")
    refuse_hidden_effects(part.network, x)
    try:
        host_kernels()
    except Exception as error:
        raise UnsupportedModelError(f"the kernels cannot be built: {error}") from error
    with without_dropout(torch.float32):
        gaps = _CompiledComparison(CompiledEngine, network, federation, x, y).gaps()
    for gap in gaps:
        if gap.size > (_TIPPED if gap.is_gradient else _TOLERANCE):
            raise UnsupportedModelError(f"in a trial, {gap.place} differed from the loop engine's")


class _CompiledComparison(Comparison[CompiledEngine]):
    @torch.no_grad()
    def _output_gaps(self) -> Iterator[Gap]:
        network, weights = self._network, self._weights[-1]
        network.load(weights)
        network.set_mode(EVALUATION)
        fit = Fit(weights, (), EVALUATION, Training(), [], 0, None, None, None, {}, range(0))
        logits, features = self._engine.passes(network, fit).forward(Forward(self._x, {}, False, False))
        network.load(weights)
        real = network.forward(self._x.clone())
        yield Gap(relative_gap(logits, real.logits), "its output")
        yield Gap(relative_gap(features, real.features), "its head's input")
