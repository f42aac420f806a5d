"""Networks without branches: an MLP, LeNet-5 and a small CNN."""

import math
from itertools import pairwise
from typing import Literal

from pydantic import Field, PositiveInt
from torch import nn

from rayfl.core.model import Shape
from rayfl.models.architecture import Architecture, Norm, classifier, image_norm


def _dense(widths: list[int], dropout: float = 0.0, norm: str | None = None) -> list[nn.Module]:
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in pairwise(widths):
        layers.append(nn.Linear(inputs, outputs, bias=norm != "batch"))
        if norm:
            layers.append(nn.BatchNorm1d(outputs) if norm == "batch" else nn.LayerNorm(outputs))
        layers.append(nn.ReLU())
        if dropout:
            layers.append(nn.Dropout(dropout))
    return layers


class Mlp(Architecture):
    """Fully connected layers with ReLU."""

    is_built_from_sizes = True

    hidden: tuple[PositiveInt, ...] = (200, 200)
    norm: Literal["batch", "layer"] | None = None
    dropout: float = Field(0.0, ge=0, lt=1)
    init: Literal["pytorch", "he"] = "pytorch"

    def build(self, shape: Shape, classes: int) -> nn.Module:
        widths = [math.prod(shape), *self.hidden]
        module = classifier(_dense(widths, self.dropout, self.norm), widths[-1], classes)
        for layer in module.modules():
            if self.init == "he" and isinstance(layer, nn.Linear):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        return module


class LeNet(Architecture):
    """LeNet-5 with ReLU and max-pooling. Images smaller than its 32x32 are padded by 2."""

    is_built_from_sizes = True

    def build(self, shape: Shape, classes: int) -> nn.Module:
        self.require_image(shape, side=12)
        padding = 2 if min(shape[1:]) < 32 else 0
        pixels = math.prod(((side + 2 * padding - 4) // 2 - 4) // 2 for side in shape[1:])
        body = [
            *(nn.Conv2d(shape[0], 6, 5, padding=padding), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
            *_dense([16 * pixels, 120, 84]),
        ]
        return classifier(body, 84, classes)


class Cnn(Architecture):
    """Blocks of a 3x3 convolution, ReLU and 2x2 max-pooling, then fully connected layers."""

    is_built_from_sizes = True

    channels: tuple[PositiveInt, ...] = Field((16, 32), min_length=1)
    hidden: tuple[PositiveInt, ...] = (128,)
    norm: Norm | None = None
    dropout: float = Field(0.0, ge=0, lt=1)

    def build(self, shape: Shape, classes: int) -> nn.Module:
        shrink = 2 ** len(self.channels)
        self.require_image(shape, side=shrink)
        body: list[nn.Module] = []
        for inputs, outputs in pairwise((shape[0], *self.channels)):
            body.append(nn.Conv2d(inputs, outputs, 3, padding=1, bias=self.norm != "batch"))
            if self.norm:
                body.append(image_norm(self.norm, outputs))
            body += [nn.ReLU(), nn.MaxPool2d(2)]
        widths = [self.channels[-1] * (shape[1] // shrink) * (shape[2] // shrink), *self.hidden]
        return classifier(body + _dense(widths, self.dropout), widths[-1], classes)
