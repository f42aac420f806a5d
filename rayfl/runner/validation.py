"""Refuses parts of an experiment that are valid by themselves, but do not fit its model."""

import torch
from torch import Tensor

from rayfl.core.errors import InputError
from rayfl.core.methods import Algorithm, Setup
from rayfl.evaluation.diagnostics.diagnostic import Diagnostic
from rayfl.evaluation.metrics import METRICS
from rayfl.models.network import Network
from rayfl.models.tasks import TASKS


@torch.no_grad()
def check_task(network: Network, examples: Tensor, y: Tensor) -> None:
    """Try the user's own task now, so that a mistake in it does not wait for the first evaluation."""
    task = network.task
    if task.name in TASKS.entries or task.takes_text:  # generating text would take too long for a check
        return
    output = network.module(examples.clone())
    if (shape := tuple(task.losses(output, y).shape)) != (len(y),):
        raise InputError(
            f"task: {task.title}.losses must give a loss for each of the {len(y)} samples, but gave the "
            f"shape {shape}. PyTorch's losses do that with reduction='none'."
        )
    for name in task.metrics:
        if name in METRICS:
            raise InputError(f"task: rayfl has a metric {name!r} already. Give yours another name.")
        getattr(task, name)(output, y)


def check_diagnostic(diagnostic: Diagnostic, network: Network) -> None:
    if diagnostic.needs and not network.task.provides(diagnostic.needs):
        raise InputError(
            f"the diagnostic {diagnostic.name} needs {diagnostic.needs}, which {network.task.title} lacks"
        )
    diagnostic.check(network)


def check_private_groups(algorithm: Algorithm) -> None:
    if isinstance(algorithm.private, str) and len(algorithm.private) > 1:
        raise InputError(f'{algorithm.title}.private must be a tuple. Write ("{algorithm.private}",)')


def check_batch_size(key: str, setup: Setup) -> None:
    if setup.training.batch_size == 1 and setup.layout.select("batchnorm"):
        raise InputError(f"{key}.batch_size is 1, but the model's BatchNorm layers need at least 2")
