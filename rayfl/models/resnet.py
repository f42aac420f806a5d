"""Residual networks: He et al., "Deep Residual Learning for Image Recognition", CVPR 2016.

The default stem is ImageNet's (a 7x7 convolution and a max-pool, each of stride 2) even on small
images, as in the federated literature. `stem: cifar` is a single 3x3 convolution.
"""

from typing import ClassVar, Literal

from pydantic import PositiveInt
from torch import Tensor, nn

from rayfl.core.model import Shape
from rayfl.models.architecture import Architecture, Norm, classifier, image_norm


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, norm: Norm) -> None:
        super().__init__()
        stride = 1 if inputs == outputs else 2
        self.conv1, self.norm1 = _conv(inputs, outputs, 3, stride), image_norm(norm, outputs)
        self.conv2, self.norm2 = _conv(outputs, outputs, 3), image_norm(norm, outputs)
        self.shortcut = nn.Sequential()
        if stride > 1:
            self.shortcut.extend([_conv(inputs, outputs, 1, stride), image_norm(norm, outputs)])

    def forward(self, x: Tensor) -> Tensor:
        inner = self.norm1(self.conv1(x)).relu()
        return (self.norm2(self.conv2(inner)) + self.shortcut(x)).relu()


class ResNet(Architecture):
    blocks: ClassVar[tuple[int, ...]]  # in each stage; the width doubles from one to the next
    is_built_from_sizes = True

    width: PositiveInt = 64
    norm: Norm = "batch"
    stem: Literal["imagenet", "cifar"] = "imagenet"

    def build(self, shape: Shape, classes: int) -> nn.Module:
        self.require_image(shape)
        width = self.width
        large = self.stem == "imagenet"
        stem = _conv(shape[0], width, 7, stride=2) if large else _conv(shape[0], width, 3)
        body = [stem, image_norm(self.norm, width), nn.ReLU()]
        if large:
            body.append(nn.MaxPool2d(3, stride=2, padding=1))
        for stage, count in enumerate(self.blocks):
            for _ in range(count):
                outputs = self.width * 2**stage
                body.append(Block(width, outputs, self.norm))
                width = outputs
        return classifier([*body, nn.AdaptiveAvgPool2d(1), nn.Flatten()], width, classes)


class ResNet8(ResNet):
    """Three stages of one block."""

    blocks = (1, 1, 1)


class ResNet10(ResNet):
    """Four stages of one block."""

    blocks = (1, 1, 1, 1)


class ResNet18(ResNet):
    """Four stages of two blocks."""

    blocks = (2, 2, 2, 2)
