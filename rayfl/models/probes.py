"""Looks for likely slips in the user's own model. Such a model runs, but its scores mislead."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from rayfl.core.notices import Caution
from rayfl.core.randomness import seeded_torch
from rayfl.models.network import Network
from rayfl.models.python_state import first_change, python_state
from rayfl.models.tasks import Classification, Regression, Task
from rayfl.models.tasks.base import is_built_in
from rayfl.models.tasks.multilabel import Multilabel
from rayfl.models.trials import (
    backward_steps,
    buffers_left_unchanged,
    has_global_hooks,
    left_unchanged,
    nested_values,
    with_perturbed_weights,
)

# By the names of their backward steps.
_ACTIVATIONS = {"Softmax": "softmax", "Sigmoid": "sigmoid", "Relu": "ReLU", "Tanh": "tanh"}
_PASSING = {
    "Alias",
    "Clone",
    "LogSoftmax",
    "ReshapeAlias",
    "Select",
    "Slice",
    "Squeeze",
    "UnsafeView",
    "View",
}
_PASSES = 8  # a model may skip layers at random


def likely_slips(network: Network, examples: Tensor) -> list[Caution]:
    module = network.module
    found = [*_unsteady_output(network), *_unregistered_weights(module), *_global_hooks()]
    with left_unchanged(module), with_perturbed_weights(module), torch.enable_grad():
        module.train()
        found += _last_activation(module, examples, network.task)
        found += _weights_without_gradient(module, examples)
        found += _memory_outside_buffers(module, examples)
    return [Caution(text) for text in found]


def _unsteady_output(network: Network) -> Iterator[str]:
    if network.survey.variation == "chance":
        yield (
            "The model draws random numbers in evaluation mode, so its scores are noisy. If that is dropout, "
            "use nn.Dropout, or pass training=self.training. Make every layer in __init__, not in forward."
        )
    elif network.survey.variation == "batch":
        yield mixed_samples(network)


def mixed_samples(network: Network) -> str:
    """What to tell the user of a model whose output for a sample depends on its batch."""
    text = (
        "In evaluation mode, the model's output for a sample depends on the other samples of its batch, "
        "and so do its scores."
    )
    for name, layer in network.module.named_modules():
        if not getattr(layer, "batch_first", True):
            return f"{text} Samples lie along the first axis: does the layer {name} need batch_first=True?"
        if isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None):
            return f"{text} The BatchNorm layer {name} uses the batch's own statistics."
    return f"{text} Look for a mean, a softmax or a reshape across the first axis."


def _unregistered_weights(module: nn.Module) -> Iterator[str]:
    registered = set(map(id, module.parameters()))
    for path, layer in module.named_modules():
        for name, value in vars(layer).items():
            if any(weight.requires_grad and id(weight) not in registered for weight in _weights_in(value)):
                place = f"{path}.{name}".lstrip(".")
                yield (
                    f"The model's {place} holds weights that PyTorch does not know of, so they are never "
                    "trained or saved. Use nn.ModuleList, nn.ModuleDict or nn.Parameter."
                )


def _weights_in(attribute: object) -> Iterator[Tensor]:
    for value in nested_values(attribute):
        if isinstance(value, nn.Module):
            yield from value.parameters()
        elif isinstance(value, Tensor):
            yield value


def _global_hooks() -> Iterator[str]:
    if has_global_hooks():
        yield (
            "A hook is registered for all modules. It acts only in this process, and not on Ray's actors. "
            "Register it on the model's own layers."
        )


def _last_activation(module: nn.Module, examples: Tensor, task: Task) -> Iterator[str]:
    output = module(examples.clone())
    step = output.grad_fn
    while step is not None and step.name().partition("Backward")[0] in _PASSING:
        step = step.next_functions[0][0]
    activation = None if step is None else _ACTIVATIONS.get(step.name().partition("Backward")[0])
    output = output.detach()
    if _are_probabilities(output):
        activation = "softmax"
    if activation is None:
        yield from _softmax_in_evaluation(module, examples, task)
    elif type(task).losses is Regression.losses:
        yield (
            f"The model ends in a {activation}, which limits its output. But it must predict the "
            "standardized label, which can be any number, and is often negative. End it with a linear layer."
        )
    elif _has_a_logit_for_each_answer(task, output) and activation in ("sigmoid", "softmax", "ReLU"):
        yield (
            f"The model ends in a {activation}, but the loss takes logits, and any output above 0 counts as "
            "a yes. The scores will be wrong. End it with its linear layer."
        )
    elif _takes_logits(task, output):
        yield (
            f"The model ends in a {activation}, but the loss takes logits and applies a softmax of its own. "
            "The model will learn slowly or badly. End it with its linear layer."
        )


@torch.no_grad()
def _softmax_in_evaluation(module: nn.Module, examples: Tensor, task: Task) -> list[str]:
    with left_unchanged(module):
        output = module.eval()(examples.clone())
    if not (_are_probabilities(output) and _takes_logits(task, output)):
        return []
    return [
        "In evaluation mode the model ends in a softmax, but the loss takes logits and applies a softmax of "
        "its own. The losses that are reported will be wrong. Return logits in both modes."
    ]


def _are_probabilities(output: Tensor) -> bool:
    sums = output.reshape(len(output), -1).sum(1)
    return bool(output.numel() > len(output) and output.min() >= 0 and (sums - 1).abs().max() < 1e-4)


def _has_a_logit_for_each_answer(task: Task, output: Tensor) -> bool:
    is_binary = isinstance(task, Classification) and output.numel() == len(output)
    return is_built_in(type(task).losses) and (is_binary or isinstance(task, Multilabel))


def _takes_logits(task: Task, output: Tensor) -> bool:
    """A loss of logits does not change when all of a sample's rise alike."""
    if task.is_per_position:
        return is_built_in(type(task).losses)
    if task.numeric or output.dim() != 2:
        return False
    y, task = torch.arange(len(output)) % output.shape[1], task.model_copy(deep=True)
    try:
        return torch.allclose(task.losses(output + 1, y), task.losses(output.clone(), y), rtol=1e-3)
    except (RuntimeError, ValueError):  # it insists on probabilities
        return False


def _weights_without_gradient(module: nn.Module, examples: Tensor) -> Iterator[str]:
    unreached = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
    for _ in range(_PASSES):
        steps = backward_steps(module(examples.clone()))
        reached = {id(step.variable) for step in steps if hasattr(step, "variable")}
        unreached = {name: weight for name, weight in unreached.items() if id(weight) not in reached}
        if not unreached:
            return
    names = ", ".join(list(unreached)[:4]) + (", ..." if len(unreached) > 4 else "")
    yield (
        f"In a trial, no gradient reached the model's {names}. Does forward skip a layer, or detach its "
        "output? If that is meant, set requires_grad to False on such weights."
    )


@torch.no_grad()
def _memory_outside_buffers(module: nn.Module, examples: Tensor) -> Iterator[str]:
    """Two passes that are alike in all else leave different values only if one remembers the other."""
    states = []
    for _ in range(2):
        with buffers_left_unchanged(module), seeded_torch(0, "trial"):
            module(examples.clone())
        states.append(python_state(module))
    if changed := first_change(*states):
        yield (
            f"The model's forward pass changes the Python value {changed}. That value passes from client to "
            "client within an actor, and is in no checkpoint. If the output depends on it, make it a buffer."
        )
