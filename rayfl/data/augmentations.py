"""Batched image augmentation.

An augmentation is a pure function of the images and of `draws` uniform numbers for each. The numbers
come from the client's own stream, so a sample is changed the same way in any batch or cohort.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from pydantic import Field, PositiveInt
from torch import Tensor
from torch.nn import functional

from rayfl.core.options import Component, Registry


class Augmentation(Component):
    draws: ClassVar[int] = 1

    @abstractmethod
    def apply(self, x: Tensor, uniform: Tensor) -> Tensor:
        """x: (samples, channels, height, width), not yet normalized; uniform: (samples, draws) in [0, 1)."""


class Flip(Augmentation):
    """Mirrors half of the images left to right."""

    def apply(self, x: Tensor, uniform: Tensor) -> Tensor:
        return torch.where(uniform[:, :, None, None] < 0.5, x.flip(3), x)


class Crop(Augmentation):
    """Pads with black, and cuts a random window of the original size."""

    draws = 2
    padding: PositiveInt = 4

    def apply(self, x: Tensor, uniform: Tensor) -> Tensor:
        top, left = (uniform * (2 * self.padding + 1)).long().clamp(max=2 * self.padding).T
        windows = functional.pad(x, [self.padding] * 4).unfold(2, x.shape[2], 1).unfold(3, x.shape[3], 1)
        return windows[torch.arange(len(x), device=x.device), :, top, left]


class Rotate(Augmentation):
    """Turns each image by up to `degrees`, either way."""

    degrees: float = Field(15.0, gt=0, le=180)

    def apply(self, x: Tensor, uniform: Tensor) -> Tensor:
        angle = (2 * uniform[:, 0] - 1) * math.radians(self.degrees)
        cos, sin = angle.cos(), angle.sin()
        zero = torch.zeros_like(angle)
        aspect = x.shape[2] / x.shape[3]
        theta = torch.stack([cos, -sin * aspect, zero, sin / aspect, cos, zero], dim=1).view(-1, 2, 3)
        grid = functional.affine_grid(theta, list(x.shape), align_corners=False)
        return functional.grid_sample(x, grid, align_corners=False)


def augment(x: Tensor, uniform: Tensor, augmentations: Sequence[Augmentation]) -> Tensor:
    parts = uniform.split([augmentation.draws for augmentation in augmentations], dim=1)
    for augmentation, part in zip(augmentations, parts, strict=True):
        x = augmentation.apply(x, part)
    return x


AUGMENTATIONS = Registry("augmentation", Augmentation, {"crop": Crop, "flip": Flip, "rotate": Rotate})
