"""Small trainable modules for a frozen network. Each starts as no change at all."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

Convolution = nn.Conv1d | nn.Conv2d | nn.Conv3d
_CONVOLUTIONS: dict[int, type[Convolution]] = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}

# The matrices of nn.MultiheadAttention that give queries and values. The first gives the keys as well.
_PROJECTIONS = ("in_proj_weight", "q_proj_weight", "v_proj_weight")


def low_rank(layer: nn.Linear | Convolution, rank: int, outputs: int) -> nn.Sequential:
    """x ↦ B·A·x, shaped like `layer`, with A random and B zero."""
    down: nn.Module
    up: nn.Linear | Convolution
    if isinstance(layer, nn.Linear):
        down = nn.Linear(layer.in_features, rank, bias=False)
        up = nn.Linear(rank, outputs, bias=False)
    else:
        geometry = {
            key: getattr(layer, key)
            for key in ("kernel_size", "stride", "padding", "dilation", "padding_mode")
        }
        convolution = _CONVOLUTIONS[len(layer.kernel_size)]
        down = convolution(layer.in_channels, rank, bias=False, **geometry)
        up = convolution(rank, outputs, 1, bias=False)
    nn.init.zeros_(up.weight)
    return nn.Sequential(down, up).to(next(layer.parameters()).dtype)


class _Wrapper(nn.Module):
    """Stands in for its first child, whose attributes a model may still read through it."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            children = vars(self).get("_modules")
            if name.startswith("_") or not children:
                raise
            return getattr(next(iter(children.values())), name)


class Lora(_Wrapper):
    """A layer whose weight W acts as W + scale·B·A.

    With `qkv`, the layer gives queries, keys and values at once, and the keys are left alone.
    """

    def __init__(self, base: nn.Linear | Convolution, rank: int, scale: float, qkv: bool = False) -> None:
        super().__init__()
        self.base = base
        self.scale = scale
        outputs = len(base.weight)
        sizes = [outputs // 3, outputs // 3] if qkv else [outputs]
        self.lora = nn.ModuleList(low_rank(base, rank, size) for size in sizes)
        self._channels = -1 if isinstance(base, nn.Linear) else 1

    @property
    def weight(self) -> Tensor:
        """W + scale·B·A. Attention and the fast path of torch's transformers read it, and call no layer."""
        return self.base.weight + self.scale * _product(self.lora).view_as(self.base.weight)

    def forward(self, x: Tensor) -> Tensor:
        change = _joined([branch(x) for branch in self.lora], self._channels)
        return self.base(x) + self.scale * change


class EmbeddingLora(_Wrapper):
    """An embedding whose table W acts as W + scale·A·B. The row of its padding token stays as it is."""

    def __init__(self, base: nn.Embedding, rank: int, scale: float) -> None:
        super().__init__()
        self.base = base
        self.scale = scale
        down = nn.Embedding(base.num_embeddings, rank, base.padding_idx)
        up = nn.Linear(rank, base.embedding_dim, bias=False)
        nn.init.zeros_(up.weight)
        self.lora = nn.Sequential(down, up).to(base.weight.dtype)

    @property
    def weight(self) -> Tensor:
        """A model may read it, to add a table of positions or to score the next token."""
        down, up = self.lora.parameters()
        return self.base.weight + self.scale * down @ up.T

    def forward(self, ids: Tensor) -> Tensor:
        return self.base(ids) + self.scale * self.lora(ids)


def matrices_of(layer: nn.Module) -> list[str]:
    """The names of the weights that `MatrixLora` would change. Empty if it does not know the layer."""
    names = [name for name, weight in layer.named_parameters(recurse=False) if weight.dim() == 2]
    if isinstance(layer, nn.MultiheadAttention):
        return [name for name in names if name in _PROJECTIONS]
    return names if isinstance(layer, nn.RNNBase | nn.RNNCellBase | nn.Embedding | nn.EmbeddingBag) else []


class MatrixLora(_Wrapper):
    """Runs a layer with W + scale·B·A in place of each of its matrices W.

    It is for layers such as LSTM and attention, whose output is not linear in their weights.
    """

    def __init__(self, base: nn.Module, rank: int, scale: float) -> None:
        super().__init__()
        self.base = base
        self.scale = scale
        self.lora = nn.ModuleDict()
        for name in matrices_of(base):
            weight = base.get_parameter(name)
            outputs, inputs = weight.shape
            like = nn.Linear(inputs, outputs, device="meta", dtype=weight.dtype)
            sizes = [outputs // 3, outputs // 3] if name == _PROJECTIONS[0] else [outputs]
            self.lora[name] = nn.ModuleList(low_rank(like, rank, size) for size in sizes)

    def __getattr__(self, name: str) -> Any:
        """The fast path of torch's transformers reads these attributes of attention, and calls no layer."""
        if name in vars(self).get("_modules", {}).get("lora", ()):
            return self._changed(name)
        if name == "_qkv_same_embed_dim":
            return getattr(self.base, name)
        return super().__getattr__(name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return functional_call(self.base, {name: self._changed(name) for name in self.lora}, args, kwargs)

    def _changed(self, name: str) -> Tensor:
        return getattr(self.base, name) + self.scale * _product(self.lora[name])


def _product(branches: Any) -> Tensor:
    """B·A, as a matrix."""
    return _joined([up.weight.flatten(1) @ down.weight.flatten(1) for down, up in branches], 0)


def _joined(changes: list[Tensor], axis: int) -> Tensor:
    if len(changes) == 1:
        return changes[0]
    queries, values = changes
    return torch.cat([queries, torch.zeros_like(queries), values], dim=axis)


class Bottleneck(nn.Module):
    """z ↦ z + U·GELU(D·z + b) + c, with U and c zero at first."""

    def __init__(self, features: int, width: int, bias: bool = True) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(features, width, bias), nn.Linear(width, features, bias)
        for parameter in self.up.parameters():
            nn.init.zeros_(parameter)

    def forward(self, z: Tensor) -> Tensor:
        return z + self.up(functional.gelu(self.down(z)))


class ChannelBottleneck(Bottleneck):
    """For the input of a convolution, which has its features along the second axis."""

    def forward(self, z: Tensor) -> Tensor:
        return super().forward(z.movedim(1, -1)).movedim(-1, 1)


class AdaptedBlock(_Wrapper):
    """A transformer's block, and then an adapter. Masks and other arguments go to the block."""

    def __init__(self, block: nn.Module, adapter: nn.Module) -> None:
        super().__init__()
        self.block = block
        self.adapter = adapter

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self.block(*args, **kwargs)
        if isinstance(output, tuple):  # the tokens, and then attention weights or a state
            return self.adapter(output[0]), *output[1:]
        return self.adapter(output)
