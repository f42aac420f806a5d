"""A module together with what rayfl knows about it: its head, and the role of each tensor."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from rayfl.core.client import Output
from rayfl.core.model import Shape
from rayfl.core.tensors import Layout, Role, Tensors, is_within
from rayfl.models.input_adapter import InputAdapter
from rayfl.models.survey import Survey
from rayfl.models.tasks import Classification, Task
from rayfl.models.trials import nested_values


class Mode(NamedTuple):
    """Which parts run in training mode. BatchNorm layers follow their part unless `statistics` is set."""

    body: bool
    head: bool
    statistics: bool | None = None


TRAINING, EVALUATION = Mode(True, True), Mode(False, False)


@dataclass(eq=False)
class Network:
    """One live module, which every client of an actor loads its weights into in turn."""

    module: nn.Module
    head: str
    layout: Layout
    survey: Survey
    task: Task
    pass_size: int  # the batch size of passes that train nothing, such as scoring
    notices: tuple[str, ...] = ()  # for the user, about the model
    # The module as it was before each method's `prepare`, latest first. They share its tensors.
    earlier: tuple[nn.Module, ...] = ()
    is_personalizers: bool = False  # whether the latest of those methods is a personalizer
    task_on_gpu: Task | None = None  # the task with its tensors there. Scoring uses the other, on the CPU

    def __deepcopy__(self, memo: dict[int, Any]) -> "Network":
        """A model may keep an activation from its last pass, which PyTorch copies only if detached."""
        for value in nested_values([vars(layer) for layer in self.module.modules()]):
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
        twin = memo[id(self)] = object.__new__(Network)
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """PyTorch drops the hooks on a parameter's gradient when it copies or pickles the parameter."""
        named = self.module.named_parameters()
        hooks = {name: list(p._backward_hooks.values()) for name, p in named if p._backward_hooks}
        return vars(self) | {"hooks": hooks}

    def __setstate__(self, state: dict[str, Any]) -> None:
        hooks = state.pop("hooks")
        vars(self).update(state)
        for name, functions in hooks.items():
            parameter = self.module.get_parameter(name)
            if not parameter._backward_hooks:  # a copy may share the original's tensors
                was_trained = parameter.requires_grad
                for function in functions:
                    parameter.requires_grad_().register_hook(function)
                parameter.requires_grad_(was_trained)

    @property
    def predicts_classes(self) -> bool:
        """Whether its largest output is its prediction."""
        shape = self.survey.output_shape
        has_usual_accuracy = getattr(type(self.task), "accuracy", None) is Classification.accuracy
        return has_usual_accuracy and len(shape) == 1 and shape[0] > 1

    def tail(self, name: str) -> "Network | None":
        """The submodule `name`, one of `Survey.tails`, as a network with the same live tensors and names.

        None if it does not hold the head, or cannot be trained apart from the rest.
        """
        if not is_within(self.head, name):
            return None
        if any(is_within(alias, name) != is_within(first, name) for alias, first in self.aliases().items()):
            return None  # a tensor is tied to one outside
        roles = {tensor: role for tensor, role in self.layout.roles.items() if is_within(tensor, name)}
        return replace(self, module=_Path(name, self.module.get_submodule(name)), layout=Layout(roles, {}))

    def tensors(self) -> Tensors:
        """The live tensors. A tied one appears once, under its first name."""
        return dict(chain(self.module.named_parameters(), self.module.named_buffers()))

    def read(self, names: Iterable[str] | None = None) -> Tensors:
        """Copies of the named tensors; by default, of all that are not frozen."""
        live = self.tensors()
        return {
            name: live[name].detach().clone() for name in (self.layout.select() if names is None else names)
        }

    @torch.no_grad()
    def load(self, weights: Tensors) -> None:
        live = self.tensors()
        for name, tensor in weights.items():
            live[name].copy_(tensor)

    def set_trained(self, names: Iterable[str]) -> None:
        trained = set(names)
        for name, parameter in self.module.named_parameters():
            parameter.requires_grad_(name in trained)
            parameter.grad = None

    def set_mode(self, mode: Mode) -> None:
        self.module.train(mode.body)
        self.module.get_submodule(self.head).train(mode.head)
        if mode.statistics is not None:
            for layer in self.module.modules():
                if isinstance(layer, _BatchNorm):
                    layer.train(mode.statistics)

    def logits(self, x: Tensor, weights: Tensors | None = None) -> Tensor:
        """The module's output, with `weights` standing in for its own.

        A model's `squeeze()` drops the batch axis of a single sample. The axis is put back. If the model
        fails without it, the model is given the sample twice.
        """
        is_single = len(x) == 1
        if is_single and self.survey.smallest_batch > 1:
            x = torch.cat([x, x])
        output = torch.func.functional_call(self.module, weights, (x,)) if weights else self.module(x)
        return self.first_row(output, self.survey.output_shape) if is_single else output

    def losses(self, output: Tensor, y: Tensor) -> Tensor:
        """The task's, for each sample."""
        return (self.task if output.is_cpu or not self.task_on_gpu else self.task_on_gpu).losses(output, y)

    def first_row(self, tensor: Tensor, shape: Shape) -> Tensor:
        """A value that `logits` computed for a single sample, as a batch of one."""
        if tensor.dim() == 1 + len(shape) and len(tensor) == self.survey.smallest_batch:
            # A sequence may be shorter than `shape`. The tensor itself is the one that has a gradient.
            return tensor if len(tensor) == 1 else tensor[:1]
        return tensor.reshape(self.survey.smallest_batch, *shape)[:1]

    def forward(self, x: Tensor, weights: Tensors | None = None) -> Output:
        """The module's output and its head's input, with `weights` standing in for its own."""
        seen: list[Tensor] = []
        head = self.module.get_submodule(self.head)
        with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            logits = self.logits(x, weights)
        if isinstance(self.module, InputAdapter):
            if head is self.module:
                return Output(logits, x)
            seen = [self.module.in_batch_order(seen, x)]
        if len(x) == 1 and self.head in self.survey.shapes:
            return Output(logits, self.first_row(seen[-1], self.survey.shapes[self.head]))
        return Output(logits, seen[-1])

    def aliases(self) -> dict[str, str]:
        """For every name that a tensor has in the module, its name in `tensors`."""
        first = {id(tensor): name for name, tensor in self.tensors().items()}
        named = chain(
            self.module.named_parameters(remove_duplicate=False),
            self.module.named_buffers(remove_duplicate=False),
        )
        return {name: first[id(tensor)] for name, tensor in named}


class _Path(nn.Module):
    """Holds a module at a dotted name, and runs it."""

    def __init__(self, name: str, module: nn.Module) -> None:
        super().__init__()
        first, _, rest = name.partition(".")
        self.add_module(first, _Path(rest, module) if rest else module)

    def forward(self, x: Tensor) -> Tensor:
        return next(self.children())(x)


def layout_of(module: nn.Module, head: str, survey: Survey, added: dict[str, list[Tensor]]) -> Layout:
    """`added` has the tensors of the groups that methods have made."""
    roles = {
        name: Role.PARAMETER if parameter.requires_grad else Role.FROZEN
        for name, parameter in module.named_parameters()
    }
    persistent = module.state_dict().keys()
    for name, buffer in module.named_buffers():
        role = Role.STATISTIC if buffer.is_floating_point() else Role.COUNTER
        # An infinity marks a constant, such as an attention mask. An unsaved buffer is one unless it changes.
        is_constant = name not in survey.changing and not (name in persistent and buffer.isfinite().all())
        roles[name] = Role.FROZEN if is_constant else role

    def inside(*kinds: type[nn.Module]) -> frozenset[str]:
        layers = {path for path, layer in module.named_modules() if isinstance(layer, kinds)}
        return frozenset(name for name in roles if name.rpartition(".")[0] in layers)

    names = {id(tensor): name for name, tensor in chain(module.named_parameters(), module.named_buffers())}
    own = {group: frozenset(names[id(tensor)] for tensor in tensors) for group, tensors in added.items()}
    original = frozenset(roles).difference(*own.values())
    in_head = frozenset(name for name in original if is_within(name, head))
    groups = {
        "all": frozenset(roles),
        "body": original - in_head,
        "head": in_head,
        "norm": inside(_NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm),
        "batchnorm": inside(_BatchNorm),
    }
    return Layout(roles, groups | own, own)
