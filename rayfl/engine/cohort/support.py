"""Tries a model and its task on the cohort engine before a run relies on it.

A trace that misses something raises no error. So the model's code is watched for what tracing leaves out, and
then a real training step and a scoring pass are compared with the loop engine's.
"""

import copy

import torch
from torch import Tensor, nn

from rayfl.core.randomness import global_states
from rayfl.data.federation import Federation
from rayfl.engine.cohort.comparison import CohortComparison
from rayfl.engine.cohort.widths import gaps_from_padding
from rayfl.engine.comparison import Gap, failure_of, without_dropout
from rayfl.engine.hidden_effects import refuse_hidden_effects, refuse_hooks
from rayfl.engine.tracing import UnsupportedModelError
from rayfl.models.network import Network
from rayfl.models.python_state import first_change, python_state
from rayfl.models.trials import left_unchanged, relative_gap, with_perturbed_weights, without_fast_path

_TOLERANCE = 1e-4
_TIPPED = 2e-2
_MANY_ACTIVATIONS = 2**16  # bytes for one sample. Among so many, rounding often tips one


def unsupported_reason(network: Network, federation: Federation) -> str | None:
    """Why the cohort engine cannot be shown to train and score `network` as `loop` does. None if it can."""
    return failure_of(_try, network, federation, "its forward pass cannot be stacked")


def _try(network: Network, federation: Federation, x: Tensor, y: Tensor) -> None:
    refuse_hooks(network.module)
    gaps = _first_gaps(network, federation, x, y)
    if changed := _too_wide(gaps_from_padding(network, federation), may_tip=False):
        raise UnsupportedModelError(f"in training, {changed[0].place} changes with the padding of a batch")
    is_large = network.survey.activation_bytes > _MANY_ACTIVATIONS
    if not _too_wide(gaps, may_tip=is_large):
        return
    try:  # in float64, rounding cannot be taken for a difference
        with without_dropout(torch.float64):
            wide = _too_wide(CohortComparison(network, federation, x.double(), y).gaps(), may_tip=False)
    except RuntimeError:  # the model or the task insists on float32
        wide = _too_wide(gaps, may_tip=True)
    if wide:
        raise UnsupportedModelError(f"in a trial, {wide[0].place} differed from the loop engine's")


def _too_wide(gaps: list[Gap], may_tip: bool) -> list[Gap]:
    """Rounding may tip a ReLU or a max-pool. That changes the gradients, but not the values."""
    return [gap for gap in gaps if gap.size > (_TIPPED if may_tip and gap.is_gradient else _TOLERANCE)]


def _first_gaps(network: Network, federation: Federation, x: Tensor, y: Tensor) -> list[Gap]:
    """Raises `UnsupportedModelError` for all that can be told without comparing the engines."""
    random_state = global_states()
    with without_dropout(x.dtype):
        comparison = CohortComparison(network, federation, x, y)
        sees_padding = comparison.sees_padding()
    if global_states() != random_state:
        raise UnsupportedModelError("it draws random numbers outside dropout")
    refuse_hidden_effects(network, x)
    if sees_padding:
        raise UnsupportedModelError("its output for a sample depends on the rest of the batch")
    _refuse_task_with_memory(network, x, y)
    _refuse_other_output_on_fast_path(network, x)
    with without_dropout(x.dtype):
        return comparison.gaps()


@torch.no_grad()
def _refuse_other_output_on_fast_path(network: Network, x: Tensor) -> None:
    """In scoring, torch's encoder may give zeros at masked positions, which a cohort computes."""
    if not any(isinstance(layer, nn.TransformerEncoder) for layer in network.module.modules()):
        return
    with left_unchanged(network.module), with_perturbed_weights(network.module):
        fast = network.module.eval()(x.clone())
    with left_unchanged(network.module), with_perturbed_weights(network.module), without_fast_path():
        plain = network.module.eval()(x.clone())
    if relative_gap(fast, plain) > _TOLERANCE:
        raise UnsupportedModelError(
            "its output changes on PyTorch's fast path for TransformerEncoder, which skips masked positions "
            "(enable_nested_tensor=False turns that off)"
        )


@torch.no_grad()
def _refuse_task_with_memory(network: Network, x: Tensor, y: Tensor) -> None:
    """The engines take the clients' steps in different orders."""
    with left_unchanged(network.module):
        output = network.module.eval()(x.clone())
    task = copy.deepcopy(network.task)
    task.losses(output.clone(), y.clone())  # which may fill a cache
    before = python_state(task)
    task.losses(output, y.clone())
    if changed := first_change(before, python_state(task)):
        raise UnsupportedModelError(f"the task's loss changes the Python value {changed}")
