"""Finds what a model does that its trace leaves out.

A comparison of numbers misses an effect that begins later in training, such as a limit that no weight has
reached yet, or a warmup that ends at step 100. So these are found by what the code does, whatever the values.
"""

import copy
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.autograd.function import BackwardCFunction
from torch.fx.proxy import Attribute
from torch.overrides import TorchFunctionMode

from rayfl.engine.tracing import ModelTracer, UnsupportedModelError
from rayfl.models.network import EVALUATION, TRAINING, Network
from rayfl.models.python_state import first_change, python_state
from rayfl.models.trials import HOOKS, backward_steps, has_global_hooks, nested_values


def refuse_hooks(module: nn.Module) -> None:
    if has_global_hooks():
        raise UnsupportedModelError("a hook is registered for all modules")
    for name, layer in module.named_modules():
        if any(getattr(layer, f"_{kind}") for kind in HOOKS):
            raise UnsupportedModelError(f"{name or 'the model'} has hooks")
        # Tracing takes the model itself and torch's layers by their classes.
        if "forward" in vars(layer) and (not name or fx.Tracer().is_leaf_module(layer, name)):
            raise UnsupportedModelError(f"the forward method of {name or 'the model'} has been replaced")
    for name, parameter in module.named_parameters():
        if parameter._backward_hooks:
            raise UnsupportedModelError(f"{name} has a hook on its gradient")


def refuse_hidden_effects(network: Network, x: Tensor) -> None:
    """Raises `UnsupportedModelError`."""
    for mode in (TRAINING, EVALUATION):
        spare = copy.deepcopy(network)
        spare.set_trained(spare.layout.parameters())
        spare.set_mode(mode)
        _refuse_hidden_effects(spare.module, x)


def _refuse_hidden_effects(module: nn.Module, x: Tensor) -> None:
    if any(isinstance(step, BackwardCFunction) for step in backward_steps(module(x.clone()))):
        raise UnsupportedModelError("it has a backward pass of its own, in a torch.autograd.Function")
    state, tensors = python_state(module), _tensors(module)
    with _UntracedUse(tensors):
        graph = _MarkingTracer().trace(module)
    now = _tensors(module)
    for name, tensor in tensors.items():
        if now.get(name) is not tensor:
            raise UnsupportedModelError(f"its forward pass changes the tensor {name}")
    if changed := first_change(state, python_state(module)):
        raise UnsupportedModelError(f"its forward pass changes the Python value {changed}")

    writers = [node for node in graph.nodes if _writes_in_place(node, module)]
    untracked = [node for node in graph.nodes if not node.meta["is_tracked"]]
    if writers or untracked:
        values = _values(module, graph, x)
        for node in writers:
            _refuse_shared_write(node, values)
        for node in untracked:
            tracked_users = [user for user in node.users if user.meta["is_tracked"]]
            if _has_gradient(values[node]) and any(_has_gradient(values[user]) for user in tracked_users):
                raise UnsupportedModelError("it stops gradients in a way that tracing does not see")


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


class _UntracedUse(TorchFunctionMode):
    """Refuses work on a real weight, as from `self.parameters()`. Tracing would do that work only once."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self._names = {id(tensor): name for name, tensor in tensors.items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # Reading a shape, a type or a device is harmless.
        if isinstance(result, Tensor | float | list) or func.__name__ in ("__set__", "__setitem__"):
            for name in filter(None, map(self._names.get, map(id, nested_values((args, kwargs))))):
                raise UnsupportedModelError(f"it uses {name} in a way that tracing does not see")
        return result


def _augmented(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def assign(self: Any, other: Any) -> Any:
        result = function(self, other)
        result.node.meta["is_augmented"] = True
        return result

    return assign


class _MarkingProxy(fx.Proxy):
    """A plain proxy turns `a += b` into `a = a + b`, and ignores `a.data = b`."""

    __iadd__ = _augmented(operator.add)
    __isub__ = _augmented(operator.sub)
    __imul__ = _augmented(operator.mul)
    __itruediv__ = _augmented(operator.truediv)
    __ifloordiv__ = _augmented(operator.floordiv)
    __imod__ = _augmented(operator.mod)
    __ipow__ = _augmented(operator.pow)
    __iand__ = _augmented(operator.and_)
    __ior__ = _augmented(operator.or_)
    __ixor__ = _augmented(operator.xor)

    def __getattr__(self, name: str) -> Attribute:
        return _MarkingAttribute(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("data", "requires_grad"):
            raise UnsupportedModelError(f"its forward pass assigns to a tensor's .{name}")
        super().__setattr__(name, value)


class _MarkingAttribute(Attribute, _MarkingProxy):
    pass


class _MarkingTracer(ModelTracer):
    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _MarkingProxy(node, self)

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        node.meta["is_tracked"] = torch.is_grad_enabled() or node.op == "get_attr"
        return node


def _writes_in_place(node: fx.Node, module: nn.Module) -> bool:
    if node.op == "call_module":
        return bool(getattr(module.get_submodule(str(node.target)), "inplace", False))
    return bool(node.meta.get("is_augmented") or node.kwargs.get("inplace"))


def _values(module: nn.Module, graph: fx.Graph, x: Tensor) -> dict[fx.Node, Any]:
    """What each node gives, in the graph's order."""
    interpreter = fx.Interpreter(module, garbage_collect_values=False, graph=graph)
    interpreter.args_iter = iter([x.clone()])
    for node in graph.nodes:
        interpreter.env[node] = interpreter.run_node(node)
    return interpreter.env


def _refuse_shared_write(writer: fx.Node, values: dict[fx.Node, Any]) -> None:
    """The engines write to a new tensor instead. That is the same only if nothing reads the old one again."""
    written = _memory(values[writer.all_input_nodes[0]])
    for node, value in values.items():
        if node is writer:
            return
        if written & _memory(value):
            # Asking for its size does not read it.
            readers = [user for user in node.users if user > writer and _memory(values[user])]
            if node.op == "get_attr" or readers:
                raise UnsupportedModelError("it changes a tensor in place that is also used elsewhere")


def _memory(value: Any) -> set[int]:
    return {leaf.untyped_storage().data_ptr() for leaf in nested_values(value) if isinstance(leaf, Tensor)}


def _has_gradient(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in nested_values(value))
