"""Whether a task's loss may be taken for a whole cohort at once, padding and all."""

import copy
import warnings
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from rayfl.core.randomness import global_states, seeded_torch
from rayfl.data.dataset import Array
from rayfl.data.federation import Federation
from rayfl.models.network import Network
from rayfl.models.tasks import Task
from rayfl.models.trials import relative_gap

_CUTS = (0, 1, 3, 8, 40)  # into batches of several sizes
_ROWS = 256
_ROWS_OF_ARRAYS = 64  # where a label is an array, and its output may be large
_SCALES = (0.1, 3.0, 30.0)  # of the outputs, from an untrained model's to an overconfident one's


def loss_ignores_the_batch(network: Network, federation: Federation) -> bool:
    """Whether each sample's loss and gradient are the same in any batch, and no chance is involved."""
    if network.task.has_independent_losses:
        return True
    y = torch.from_numpy(_trial_labels(federation))
    random = torch.Generator().manual_seed(0)
    outputs = torch.randn(len(y), *network.survey.output_shape, generator=random)
    with seeded_torch(0, "loss"), warnings.catch_warnings(action="ignore"), torch.enable_grad():
        before = global_states()
        try:
            task = copy.deepcopy(network.task)
            agrees = all(_is_same_in_parts(task, outputs * scale, y) for scale in _SCALES)
        except Exception:  # it may need a real model's outputs, or be on another device
            return False
        return agrees and global_states() == before


def _trial_labels(federation: Federation) -> Array:
    def some(values: Array, count: int) -> Array:
        return values[np.linspace(0, len(values) - 1, count, dtype=int)]

    if federation.y.ndim > 1:
        return federation.y[some(federation.train.numbers, _ROWS_OF_ARRAYS)]
    labels = federation.y[federation.train.numbers]
    # Rare classes and extreme values too, since those are the ones that a loss tends to weigh.
    return np.concatenate([some(labels, _ROWS), some(np.unique(labels), _ROWS)])


def _is_same_in_parts(task: Task, outputs: Tensor, y: Tensor) -> bool:
    outputs.requires_grad_()
    whole = task.losses(outputs.clone(), y.clone())
    cuts = pairwise([*_CUTS, len(y)])
    parts = torch.cat([task.losses(outputs[a:b].clone(), y[a:b].clone()).reshape(b - a) for a, b in cuts])
    weights = torch.linspace(1, 2, len(y))
    ours, theirs = (torch.autograd.grad((losses * weights).sum(), outputs)[0] for losses in (parts, whole))
    return relative_gap(parts, whole) < 1e-6 and relative_gap(ours, theirs) < 1e-6
