"""Takes images from the range that the data has them in, to the one that a pretrained backbone expects."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from statistics import fmean
from typing import Annotated, Any, Literal, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import AfterValidator, FiniteFloat
from torch import Tensor, nn

from rayfl.core.errors import InputError
from rayfl.core.notices import Caution

Range = tuple[float, float]  # the values of black and of white, as a model receives them

_USUAL = ((0.0, 1.0), (-1.0, 1.0), (0.0, 255.0))
_OVERSHOOT = 0.1  # a share of the range: scaling an image can overshoot a little
_ROWS_AT_ONCE = 256


def _checked(pixels: Any) -> Any:
    if isinstance(pixels, tuple) and pixels[0] == pixels[1]:
        raise InputError("give the values of black and of white, as in [0, 1]")
    return pixels


# None stands for images that are normalized already.
Pixels = Annotated[Literal["auto"] | tuple[FiniteFloat, FiniteFloat] | None, AfterValidator(_checked)]


class HasRowNumbers(Protocol):
    @property
    def numbers(self) -> NDArray[Any]: ...


class Images(Protocol):
    """A model receives x * scale + offset."""

    @property
    def x(self) -> NDArray[Any]: ...

    @property
    def scale(self) -> NDArray[Any] | None: ...

    @property
    def offset(self) -> NDArray[Any] | None: ...

    @property
    def train(self) -> HasRowNumbers: ...


def find_range(images: Images) -> tuple[Range | None, list[str]]:
    """What `pixels: auto` stands for, and notices. It looks at the training images alone."""
    if images.scale is not None and images.offset is not None:
        is_default = np.allclose(images.offset, -1) and np.allclose(images.scale * 255, 2)
        return ((-1.0, 1.0) if is_default else None), []
    rows = images.train.numbers
    low, high = math.inf, -math.inf
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        part = images.x[rows[start : start + _ROWS_AT_ONCE]]
        low, high = min(low, float(part.min())), max(high, float(part.max()))
    for black, white in _USUAL:
        slack = _OVERSHOOT * min(white - black, 10)
        if low >= black - slack and black + (white - black) / 8 < high <= white + slack:
            return (black, white), [
                f"The images are taken to run from {black:g} to {white:g}, and get the backbone's "
                "normalization. model.pixels sets another range."
            ]
    return None, [
        Caution(
            f"The images run from {low:.3g} to {high:.3g}, so they reach the backbone as they are. If they "
            "have its normalization already, set model.pixels: null. Else set model.pixels: [BLACK, WHITE]."
        )
    ]


def gain_and_shift(pixels: Range | None, mean: Any, std: Any) -> tuple[Tensor, Tensor]:
    """By channel. `mean` and `std` are the backbone's, for pixels from 0 to 1."""
    mean, std = (torch.tensor(values, dtype=torch.float32).view(-1, 1, 1) for values in (mean, std))
    if pixels is None:
        return torch.ones_like(std), torch.zeros_like(mean)
    black, white = pixels
    return 1 / (white - black) / std, (-black / (white - black) - mean) / std


class Normalize(nn.Module):
    """Its constants are frozen parameters, so that they are exported with the weights but never averaged."""

    def __init__(self, gain: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.gain = nn.Parameter(gain, requires_grad=False)
        self.shift = nn.Parameter(shift, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gain + self.shift


def with_normalization(
    module: nn.Module, pixels: Pixels, mean: Sequence[float], std: Sequence[float], channels: int
) -> nn.Module:
    """A sequence of layers, behind its backbone's normalization unless that would change nothing."""
    if not isinstance(pixels, tuple):
        return module
    if len(mean) == channels:
        gain, shift = gain_and_shift(pixels, mean, std)
    else:  # the first layer's channels have been merged or repeated
        gain, shift = gain_and_shift(pixels, fmean(mean), fmean(std))
    if (gain == 1).all() and (shift == 0).all():
        return module
    return nn.Sequential(OrderedDict([("normalize", Normalize(gain, shift)), *module.named_children()]))
