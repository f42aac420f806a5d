"""A model as a `torch.export` program, which takes what the model's own `forward` takes."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.utils._pytree import tree_leaves

from rayfl.core.errors import InputError
from rayfl.core.model import Shape
from rayfl.models.foundation.encoder import TextEncoder
from rayfl.models.input_adapter import InputAdapter


def export_program(module: nn.Module, trained: nn.Module, shape: Shape) -> tuple[ExportedProgram, int | None]:
    """For any batch size. Also the length that sequences must have, if the trace has fixed it.

    `trained` is the module as the run has called it, on samples of that shape.
    """
    arguments: tuple[Any, ...] = (torch.zeros(2, *shape),)  # so that the file holds no one's sample
    keywords: dict[str, Any] = {}
    positions, axis = 0, 1
    if isinstance(trained, InputAdapter):
        arguments, keywords = trained.arguments_for(trained.at_full_length(torch.ones(2, *shape)))
        positions = trained.binding.positions if trained.binding.padding != "longest" else 0
    elif isinstance(trained, TextEncoder):
        positions, axis = shape[1], 2
    sizes, tensors = ShapesCollection(), tree_leaves((arguments, keywords))
    for tensor in tensors:
        sizes[tensor] = {0: Dim.DYNAMIC} | ({axis: Dim.AUTO} if _has_size(tensor, axis, positions) else {})
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*_flat_weights")  # PyTorch's own LSTM sets them
            program = torch.export.export(module, arguments, keywords, dynamic_shapes=sizes)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"torch.export cannot trace this model ({cause}). Export its weights, as .pt."
        ) from error
    given = [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    lengths = [
        node.meta["val"].shape[axis]
        for node, tensor in zip(given, tensors, strict=True)
        if _has_size(tensor, axis, positions)
    ]
    if not (lengths and all(map(_is_fixed, lengths))):
        return program, None
    if isinstance(trained, InputAdapter) and trained.binding.padding == "by_length":
        raise InputError(
            "torch.export fixes the length of this model's sequences, and padding would change its output. "
            "Export its weights, as .pt."
        )
    return program, positions


def _has_size(tensor: Tensor, axis: int, positions: int) -> bool:
    return positions > 1 and tensor.shape[axis : axis + 1] == (positions,)


def _is_fixed(size: int | torch.SymInt) -> bool:
    return isinstance(size, int) or bool(size.node.expr.is_number)
