"""The kernels have no second derivatives. For a loss that takes one, PyTorch repeats the pass."""

from collections.abc import Callable
from contextlib import ExitStack
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from rayfl.core.tensors import Tensors
from rayfl.engine.compiled.compiled_part import CompiledPart
from rayfl.engine.compiled.forward import CompiledForward, Draws
from rayfl.engine.compiled.graph import Stage
from rayfl.models.network import Mode


def in_pytorch(
    part: CompiledPart,
    kernels: CompiledForward,
    mode: Mode,
    weights: Tensors,
    draws: Draws,
    stage: Stage,
    x: Tensor,
    parameters: Tensors,
) -> Tensor:
    """The result of a pass through `stage`, with the masks that its dropouts drew."""
    network, whole = part.network, part.graph(mode).whole
    stand_ins = parameters | {name: weights[name].clone() for name in network.layout.buffers()}

    def drop(number: int, values: Tensor) -> Tensor:
        if dropout := stage.dropouts.get(number):
            return values * kernels.on_batch(dropout, (dropout.last,), {}, torch.ones_like(values), draws)[0]
        return values

    with ExitStack() as stack:
        for layer in network.module.modules():
            stack.callback(setattr, layer, "training", layer.training)
        network.set_mode(mode)
        stack.enter_context(_GivenDropout(drop))
        if stage.first is whole.first:
            logits, features = network.forward(x, stand_ins)
            return logits if stage.last is whole.last else features
        head = network.module.get_submodule(network.head)
        stack.enter_context(head.register_forward_pre_hook(lambda _, inputs: (x, *inputs[1:])))
        return network.logits(x.new_zeros(len(x), *whole.first.shape), stand_ins)


class _GivenDropout(TorchFunctionMode):
    def __init__(self, drop: Callable[[int, Tensor], Tensor]) -> None:
        super().__init__()
        self._drop, self._numbers = drop, count()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # These two pass on all their options by keyword.
        if func in (functional.dropout, functional.dropout2d) and kwargs["training"] and kwargs["p"]:
            return self._drop(next(self._numbers), args[0])
        return func(*args, **(kwargs or {}))
