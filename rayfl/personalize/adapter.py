"""Adapters: Houlsby et al., "Parameter-Efficient Transfer Learning for NLP", ICML 2019.

A residual bottleneck follows each block of a transformer (the numbered children of `blocks` or
`layers`, that take a sequence of tokens and keep their width). Any other network gets one, on the
head's input. A bottleneck takes each position by itself. The body is frozen, and the adapters and the
head train.
"""

import re
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from pydantic import PositiveInt
from torch import nn

from rayfl.core.client import Client
from rayfl.core.errors import InputError
from rayfl.core.methods import Personalizer
from rayfl.core.model import Model
from rayfl.models.adapters import AdaptedBlock, Bottleneck, ChannelBottleneck, Convolution
from rayfl.models.foundation.adapted import Adapted
from rayfl.models.foundation.encoder import TextEncoder
from rayfl.models.size_limit import require_memory_for
from rayfl.models.trials import left_unchanged, nested_values, without_fast_path

_BLOCK = re.compile(r"(.*\.)?(blocks|layers)\.\d+")
_ENCODER_BLOCK = re.compile(r"backbone\.(.*\.)?(blocks|layers?)\.\d+")  # BERT's are in `layer`


class AdapterTune(Personalizer):
    """Trains small bottleneck modules, and the head."""

    paper = "Houlsby et al., 2019"
    reduction: PositiveInt = 8  # the width of the features over that of the bottleneck

    def prepare(self, model: Model) -> None:
        if isinstance(model.module, Adapted):
            raise InputError("the model hf has adapters already. To tune them, use ft in place of adapter.")
        dtype = next(model.module.get_submodule(model.head).parameters()).dtype

        def adapter(features: int, kind: type[Bottleneck] = Bottleneck) -> Bottleneck:
            width = max(1, features // self.reduction)
            require_memory_for(f"personalize.{self.title}", lambda: kind(features, width))
            made = kind(features, width).to(dtype)
            model.group("adapters", made)
            return made

        blocks = _transformer_blocks(model)
        for name, features in blocks.items():
            block = model.module.get_submodule(name)
            model.replace(name, AdaptedBlock(block, adapter(features)))
        if not blocks:
            model.before_head(adapter(*_input_of_head(model)))

    def personalize(self, client: Client) -> None:
        client.fit("adapters", "head")


def _input_of_head(model: Model) -> tuple[int, type[Bottleneck]]:
    """How many features the head takes at each position, and the bottleneck that finds them."""
    head, shape = model.module.get_submodule(model.head), model.shapes.get(model.head, ())
    if len(shape) == 1:
        return shape[0], Bottleneck
    first = _first_map(head)
    if isinstance(first, nn.Linear) and (first is head or shape[-1:] == (first.in_features,)):
        return first.in_features, Bottleneck
    if isinstance(first, Convolution) and (first is head or shape[:1] == (first.in_channels,)):
        return first.in_channels, ChannelBottleneck
    raise InputError(
        f"adapter cannot tell which axis of the input of {model.head!r} holds the features. "
        "Name the last Linear layer or convolution in model.head."
    )


def _first_map(module: nn.Module) -> nn.Module | None:
    """Its first layer that has a matrix or a kernel."""
    owners = (one for one in module.modules() if any(p.dim() > 1 for p in one.parameters(recurse=False)))
    return next(owners, None)


def _transformer_blocks(model: Model) -> dict[str, int]:
    """Each block's width. Empty if one changes it, as the `layers` of a plain stack do."""
    pattern = _ENCODER_BLOCK if isinstance(model.module, TextEncoder) else _BLOCK
    shapes = {name: shape for name, shape in model.shapes.items() if pattern.fullmatch(name)}
    widths = {name: shape[1] for name, shape in shapes.items() if len(shape) == 2}
    for name in widths:
        first = _first_map(model.module.get_submodule(name))
        if isinstance(first, nn.Conv1d) and first.in_channels == shapes[name][0]:
            return {}  # the last axis holds the positions, which an adapter must not mix
    if not widths:
        return {}
    given: list[tuple[str, int]] = []

    def note(name: str, block: nn.Module, inputs: object, output: Any) -> None:
        given.append((name, nested_values(output)[0].size(-1)))

    with left_unchanged(model.module), ExitStack() as hooks, torch.no_grad(), without_fast_path():
        for name in widths:
            hooks.enter_context(model.module.get_submodule(name).register_forward_hook(partial(note, name)))
        model.module.eval()(torch.ones(2, *model.shapes[""]))
    return widths if all(widths[name] == width for name, width in given) else {}
