"""Small trainable modules for a frozen network. Each starts as no change at all."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def low_rank(layer: nn.Linear | nn.Conv2d, rank: int, outputs: int) -> nn.Sequential:
    """x ↦ B·A·x, shaped like `layer`, with A random and B zero."""
    down: nn.Module
    up: nn.Linear | nn.Conv2d
    if isinstance(layer, nn.Linear):
        down = nn.Linear(layer.in_features, rank, bias=False)
        up = nn.Linear(rank, outputs, bias=False)
    else:
        geometry = {
            key: getattr(layer, key)
            for key in ("kernel_size", "stride", "padding", "dilation", "padding_mode")
        }
        down = nn.Conv2d(layer.in_channels, rank, bias=False, **geometry)
        up = nn.Conv2d(rank, outputs, 1, bias=False)
    nn.init.zeros_(up.weight)
    return nn.Sequential(down, up)


class Lora(nn.Module):
    """A layer whose weight W acts as W + scale·B·A.

    With `qkv`, the layer gives queries, keys and values at once, and the keys are left alone.
    """

    def __init__(self, base: nn.Linear | nn.Conv2d, rank: int, scale: float, qkv: bool = False) -> None:
        super().__init__()
        self.base = base
        self.scale = scale
        outputs = len(base.weight)
        sizes = [outputs // 3, outputs // 3] if qkv else [outputs]
        self.lora = nn.ModuleList(low_rank(base, rank, size) for size in sizes)

    def forward(self, x: Tensor) -> Tensor:
        changes = [branch(x) for branch in self.lora]
        if len(changes) == 2:
            queries, values = changes
            change = torch.cat([queries, torch.zeros_like(queries), values], dim=-1)
        else:
            [change] = changes
        return self.base(x) + self.scale * change


class Bottleneck(nn.Module):
    """z ↦ z + U·GELU(D·z + b) + c, with U and c zero at first."""

    def __init__(self, features: int, width: int, bias: bool = True) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(features, width, bias), nn.Linear(width, features, bias)
        for parameter in self.up.parameters():
            nn.init.zeros_(parameter)

    def forward(self, z: Tensor) -> Tensor:
        return z + self.up(functional.gelu(self.down(z)))
