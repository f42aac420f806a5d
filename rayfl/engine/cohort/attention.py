"""`nn.MultiheadAttention` and `scaled_dot_product_attention` for a whole cohort.

Attention itself has no weights, so the clients are one large batch to it. PyTorch's fused kernels would draw
dropout's masks from the global generator, so with dropout the products are written out.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from rayfl.engine.cohort.layers import Pass, dropout
from rayfl.engine.cohort.product import affine


def multihead_attention(
    run: Pass,
    layer: nn.MultiheadAttention,
    prefix: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`is_causal` only says what `attn_mask` holds. In a boolean mask, True hides a key."""
    is_batch = query.dim() == 4

    def as_heads(x: Tensor) -> Tensor:
        """To (clients, batch, heads, positions, features)."""
        if not is_batch:
            x = x.unsqueeze(1)
        elif not layer.batch_first:
            x = x.transpose(1, 2)
        return x.unflatten(-1, (layer.num_heads, -1)).transpose(2, 3)

    query, key, value = map(as_heads, _projected(run, prefix, query, key, value))
    clients, batch, heads = query.shape[:3]
    mask = None
    if attn_mask is not None:
        leading = (batch, heads) if attn_mask.dim() == 4 else (1, 1)
        mask = _added(attn_mask.reshape(clients, *leading, *attn_mask.shape[-2:]), query.dtype)
    if key_padding_mask is not None:
        padding = _added(key_padding_mask.reshape(clients, batch, 1, 1, key.shape[3]), query.dtype)
        mask = padding if mask is None else mask + padding

    p, weights = layer.dropout if layer.training else 0.0, None
    if need_weights:  # as in PyTorch, a query that may see no key then gives NaN
        scores = _scores(query, key, None)
        weights = dropout(run, (scores if mask is None else scores + mask).softmax(-1), p, True)
        mixed = weights @ value
        weights = weights.mean(2) if average_attn_weights else weights
    else:
        mixed = dot_product_attention(run, query, key, value, mask, p)
    mixed = mixed.transpose(2, 3).flatten(3)
    out = affine(mixed, run.weights[prefix + "out_proj.weight"], run.weights.get(prefix + "out_proj.bias"))
    if not is_batch:
        return out.squeeze(1), None if weights is None else weights.squeeze(1)
    return out if layer.batch_first else out.transpose(1, 2), weights


def _projected(run: Pass, prefix: str, *inputs: Tensor) -> list[Tensor]:
    """The queries, keys and values."""
    packed, bias = run.weights.get(prefix + "in_proj_weight"), run.weights.get(prefix + "in_proj_bias")
    if packed is None:
        weights = [run.weights[f"{prefix}{letter}_proj_weight"] for letter in "qkv"]
    elif all(x is inputs[0] for x in inputs):
        return list(affine(inputs[0], packed, bias).chunk(3, -1))
    else:
        weights = list(packed.chunk(3, 1))
    return list(map(affine, inputs, weights, [None] * 3 if bias is None else bias.chunk(3, 1)))


def dot_product_attention(
    run: Pass,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """In a boolean mask, True lets a query see a key."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    rank = max(x.dim() for x in (query, key, value))
    query, key, value = (_with_rank(x, rank) for x in (query, key, value))
    mask = None if attn_mask is None else _with_rank(attn_mask, rank)
    if not dropout_p:
        return _fused(query, key, value, mask, is_causal, scale)

    scores = _scores(query, key, scale)
    if is_causal:
        scores = scores + scores.new_full(scores.shape[-2:], -math.inf).triu(1)
    if mask is None:
        return dropout(run, scores.softmax(-1), dropout_p, True) @ value
    mask = _added(~mask if mask.dtype == torch.bool else mask, scores.dtype)
    sees_nothing = (mask == -math.inf).all(-1, keepdim=True)  # such a query gives zeros
    weights = (scores + mask.masked_fill(sees_nothing, 0)).softmax(-1)
    return (dropout(run, weights, dropout_p, True) @ value).masked_fill(sees_nothing, 0)


def _fused(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    """The fused kernels take (batch, heads, positions, features)."""
    if query.dim() != 5:
        return functional.scaled_dot_product_attention(query, key, value, mask, 0.0, is_causal, scale=scale)
    leading = torch.broadcast_shapes(*(x.shape[:2] for x in (query, key, value)))

    def folded(x: Tensor) -> Tensor:
        return x.expand(*leading, *x.shape[2:]).flatten(0, 1)

    query, key, value = folded(query), folded(key), folded(value)
    mask = None if mask is None else folded(mask)
    mixed = functional.scaled_dot_product_attention(query, key, value, mask, 0.0, is_causal, scale=scale)
    return mixed.unflatten(0, leading)


def _scores(query: Tensor, key: Tensor, scale: float | None) -> Tensor:
    return (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT


def _with_rank(x: Tensor, rank: int) -> Tensor:
    """With new axes after the clients', where broadcasting puts them for one client."""
    return x[(slice(None), *[None] * (rank - x.dim()))] if x.dim() < rank else x


def _added(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """As numbers to add to the scores. True hides a key."""
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -math.inf)
    return mask.to(dtype)
