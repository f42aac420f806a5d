"""Forward passes for torch's transformer encoder that can be traced.

torch's own branch on their inputs, to choose a fast path. These call the same submodules in the same order,
so a trace also reaches an adapter that a method has put among them.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


def _encoder_layer(
    layer: nn.TransformerEncoderLayer,
    src: Tensor,
    src_mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool = False,
) -> Tensor:
    def attended(x: Tensor) -> Tensor:
        masks = {"attn_mask": src_mask, "key_padding_mask": src_key_padding_mask}
        return layer.dropout1(layer.self_attn(x, x, x, need_weights=False, is_causal=is_causal, **masks)[0])

    def fed_forward(x: Tensor) -> Tensor:
        return layer.dropout2(layer.linear2(layer.dropout(layer.activation(layer.linear1(x)))))

    if layer.norm_first:
        x = src + attended(layer.norm1(src))
        return x + fed_forward(layer.norm2(x))
    x = layer.norm1(src + attended(src))
    return layer.norm2(x + fed_forward(x))


def _encoder(
    encoder: nn.TransformerEncoder,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    x = src
    for layer in encoder.layers:
        x = layer(x, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal))
    return x if encoder.norm is None else encoder.norm(x)


TRACEABLE_FORWARDS: dict[type[nn.Module], Callable[..., Any]] = {
    nn.TransformerEncoderLayer: _encoder_layer,
    nn.TransformerEncoder: _encoder,
}
