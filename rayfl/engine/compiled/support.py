"""Tries a model on the compiled engine before a run relies on it."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from rayfl.core.randomness import global_states
from rayfl.core.training import Training
from rayfl.data.federation import Federation
from rayfl.engine.comparison import Comparison, Gap, failure_of, without_dropout
from rayfl.engine.compiled.compiled_part import CompiledPart, compiled_part
from rayfl.engine.compiled.convolution import Convolution
from rayfl.engine.compiled.engine import CompiledEngine
from rayfl.engine.compiled.kernels.library import host_kernels
from rayfl.engine.compiled.linear import Linear
from rayfl.engine.contract import Fit
from rayfl.engine.hidden_effects import refuse_hidden_effects, refuse_hooks
from rayfl.engine.step import Forward
from rayfl.engine.tracing import UnsupportedModelError
from rayfl.models.input_adapter import InputAdapter
from rayfl.models.network import EVALUATION, Network
from rayfl.models.trials import relative_gap

# Each operation has a kernel that is known to be right, so the comparison only has to catch a wrong trace. It
# leaves room for rounding, which may tip a ReLU or a max-pool, and so change a gradient.
_TOLERANCE, _TIPPED = 1e-3, 5e-2
# The kernels are made for work that stays in cache. Past these sizes, the cohort engine was measured faster.
_MOST_LINEAR_WEIGHTS, _MOST_BATCH_BYTES = 2**22, 32 * 2**20


def unsupported_reason(network: Network, federation: Federation, batch_size: int | None = None) -> str | None:
    """Why the compiled engine cannot be shown to train and score `network` as `loop` does. None if it can.

    With a `batch_size`, it is also a reason that the cohort engine would be faster.
    """
    return failure_of(partial(_try, batch_size), network, federation, "it could not be compiled")


def _slower_reason(
    network: Network, part: CompiledPart, federation: Federation, batch_size: int
) -> str | None:
    nodes = part.graph(EVALUATION).whole.nodes
    if part.tail and not any(isinstance(node.layer, Convolution) for node in nodes):
        return f"most of its time would go to {part.network.head}, which has no kernels"
    matrices = [node.shape[0] * node.inputs[0].shape[0] for node in nodes if isinstance(node.layer, Linear)]
    if sum(matrices) > _MOST_LINEAR_WEIGHTS:
        return "PyTorch is faster on such large Linear layers"
    if min(batch_size, federation.train.sizes().max()) * network.survey.activation_bytes > _MOST_BATCH_BYTES:
        return "PyTorch is faster on such large batches of activations"
    return None


def _try(batch_size: int | None, network: Network, federation: Federation, x: Tensor, y: Tensor) -> None:
    if x.dtype != torch.float32:
        raise UnsupportedModelError("its inputs are not float32")
    if isinstance(network.module, InputAdapter):
        raise UnsupportedModelError("there are no kernels for ids, sequences or several inputs")
    refuse_hooks(network.module)
    random_state = global_states()
    part = compiled_part(network, tuple(x.shape[1:]))
    if global_states() != random_state:
        raise UnsupportedModelError("it draws random numbers outside dropout")
    if batch_size and (reason := _slower_reason(network, part, federation, batch_size)):
        raise UnsupportedModelError(reason)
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
