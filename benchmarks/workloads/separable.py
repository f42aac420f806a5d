"""A small network in MobileNet's style, which ends in a global average."""

from torch import nn


def build() -> nn.Module:
    convolutions = nn.Conv2d(1, 16, 3, 2, 1), nn.Conv2d(16, 16, 3, 1, 1, groups=16), nn.Conv2d(16, 32, 1)
    body = (layer for one in convolutions for layer in (one, nn.BatchNorm2d(one.out_channels), nn.ReLU()))
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
