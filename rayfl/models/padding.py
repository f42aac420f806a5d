"""Finds the way to give a model sequences of unequal length in which their padding has no effect."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from rayfl.core.notices import Caution
from rayfl.models.input_adapter import Binding, InputAdapter, PaddingMode
from rayfl.models.inputs import Inputs
from rayfl.models.trials import left_unchanged, relative_gap, with_perturbed_weights, without_fast_path

_ADVICE = "Let forward take lengths, attention_mask or padding_mask, and use it to leave the padding out."


def with_padding_mode(module: nn.Module, binding: Binding, inputs: Inputs) -> tuple[Binding, list[str]]:
    """The model is known to run on the longest sequence."""
    assert inputs.packing
    lengths = inputs.x[:, inputs.packing.length_columns]
    by_length = np.argsort(lengths.max(1), kind="stable")
    rows = np.unique([*lengths.argmin(0), *lengths.argmax(0), by_length[0], by_length[len(by_length) // 2]])
    x = torch.from_numpy(inputs.x[rows])
    shortest = torch.from_numpy(inputs.x[[by_length[0]] * 2])
    shortest = shortest[:, : inputs.packing.width(max(int(lengths[by_length[0]].max()), 1))]

    def output(mode: PaddingMode, batch: Tensor) -> Tensor | None:
        try:
            return InputAdapter(module, replace(binding, padding=mode)).eval()(batch)
        except Exception:  # whatever it is, the model does not take that length
            return None

    with left_unchanged(module), with_perturbed_weights(module), torch.no_grad(), without_fast_path():
        padded, takes_shortest = output("batch", x), output("batch", shortest) is not None
        alone = [output("by_length", row[None]) for row in x]
    unpadded = [one for one in alone if one is not None]
    if padded is None or not takes_shortest:
        return _at_longest(binding, "does not take the shortest sequence")
    if all(one is None or _gap(whole, one[0]) < 1e-5 for whole, one in zip(padded, alone, strict=True)):
        return binding, []
    if len(unpadded) < len(alone):
        return _at_longest(binding, "does not take some sequences without padding")
    if any(isinstance(layer, _BatchNorm) for layer in module.modules()):
        return _at_longest(binding, "is affected by padding, and its BatchNorm needs whole batches")
    notice = (
        "Padding changes the model's output, so the model runs on the sequences of each length by "
        f"themselves, which is slow. {_ADVICE}"
    )
    return replace(binding, padding="by_length"), [Caution(notice)]


def _at_longest(binding: Binding, reason: str) -> tuple[Binding, list[str]]:
    notice = (
        f"The model {reason}. So each sequence is padded with zeros to the longest, {binding.positions:,}, "
        "and the model sees that padding."
    )
    return replace(binding, padding="longest"), [Caution(notice)]


def _gap(padded: Tensor, alone: Tensor) -> float:
    """An output for each position is compared on the real ones."""
    return relative_gap(padded[tuple(map(slice, alone.shape))], alone)
