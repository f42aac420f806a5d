"""Networks for sequences of token ids or of numbers: a linear model, an LSTM and a small transformer.

Each takes a batch and, if it is padded, the true lengths. The padding changes no output that counts.
"""

import math
from typing import Literal, Self

import torch
from pydantic import Field, PositiveInt, PrivateAttr, model_validator
from torch import Tensor, nn
from torch.nn import functional

from rayfl.core.errors import InputError
from rayfl.core.model import Shape
from rayfl.models.architecture import Architecture, classifier
from rayfl.models.inputs import Inputs
from rayfl.models.row_wise import row_wise


class SequenceArchitecture(Architecture):
    is_built_from_sizes = True

    inputs: Literal["auto", "ids", "numbers"] = "auto"
    _ids: int | None = PrivateAttr(None)
    _is_per_position: bool = PrivateAttr(False)

    def for_inputs(self, inputs: Inputs, per_position: bool) -> Self:
        settled = self.model_copy()
        settled._is_per_position = per_position
        if self.inputs == "numbers" and inputs.is_text:
            raise InputError("model.inputs is numbers, but the data is text")
        if self.inputs == "ids" or (self.inputs == "auto" and self._expects_ids(inputs, per_position)):
            settled._ids = inputs.ids
        if self.inputs == "ids" and not inputs.ids:
            raise InputError("model.inputs is ids, but a sample is no sequence of whole numbers from 0")
        return settled

    @property
    def sequence_kind(self) -> Literal["ids", "numbers"] | None:
        return "ids" if self._ids else "numbers"

    def _expects_ids(self, inputs: Inputs, per_position: bool) -> bool:
        """Whether whole numbers are ids. A table's are measurements."""
        return per_position or not inputs.features_of(inputs.main)

    def _channels(self, shape: Shape) -> int:
        if len(shape) not in (1, 2):
            raise InputError(
                f"model: {self.name} needs sequences, of shape (positions,) or (positions, channels), but a "
                f"sample has shape {shape}"
            )
        return math.prod(shape[1:])


class LinearModel(SequenceArchitecture):
    """Logistic or linear regression. For text, on a bag of its tokens; for `next_token`, on the last one."""

    def _expects_ids(self, inputs: Inputs, per_position: bool) -> bool:
        return inputs.is_text or inputs.is_ragged or per_position or inputs.is_named_as_tokens

    @property
    def sequence_kind(self) -> Literal["ids", "numbers"] | None:
        return "ids" if self._ids else None

    def build(self, shape: Shape, classes: int) -> nn.Module:
        if self._ids:
            return BagOfTokens(self._ids, classes, self._is_per_position)
        return classifier([nn.Flatten()], math.prod(shape), classes)


class LstmModel(SequenceArchitecture):
    """By default, LEAF's character model (Caldas et al., 2018)."""

    embedding: PositiveInt = 8
    hidden: PositiveInt = 256
    layers: PositiveInt = 2

    def build(self, shape: Shape, classes: int) -> nn.Module:
        width = self.embedding if self._ids else self._channels(shape)
        first = nn.Embedding(self._ids, width) if self._ids else Channels()
        lstm = nn.LSTM(width, self.hidden, self.layers, batch_first=True)
        return Recurrent(first, lstm, nn.Linear(self.hidden, classes), self._is_per_position)


class Transformer(SequenceArchitecture):
    """Pre-norm blocks on sinusoidal positions. For `next_token`, a position attends only to earlier ones."""

    width: PositiveInt = 64
    heads: PositiveInt = 4
    layers: PositiveInt = 2
    dropout: float = Field(0.0, ge=0, lt=1)
    causal: bool | None = None  # by default, where there is a label for each position

    @model_validator(mode="after")
    def _heads_share_the_width(self) -> Self:
        if self.width % self.heads:
            raise InputError(f"width is {self.width}, which {self.heads} heads cannot share equally")
        return self

    def build(self, shape: Shape, classes: int) -> nn.Module:
        if self._ids:
            first: nn.Module = nn.Embedding(self._ids, self.width)
        else:
            first = nn.Sequential(Channels(), nn.Linear(self._channels(shape), self.width))
        is_causal = self._is_per_position if self.causal is None else self.causal
        blocks = [AttentionBlock(self.width, self.heads, self.dropout, is_causal) for _ in range(self.layers)]
        return Attending(first, blocks, nn.Linear(self.width, classes), self._is_per_position)


class Channels(nn.Module):
    """Gives a series of single numbers an axis of one channel."""

    def forward(self, x: Tensor) -> Tensor:
        return with_channels(x)


class BagOfTokens(nn.Module):
    def __init__(self, ids: int, classes: int, is_per_position: bool) -> None:
        super().__init__()
        self.ids, self.is_per_position = ids, is_per_position
        self.head = nn.Linear(ids, classes)

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        return self.head(one_hot(x, self.ids) if self.is_per_position else occurring(x, lengths, self.ids))


class Recurrent(nn.Module):
    def __init__(self, embedding: nn.Module, lstm: nn.LSTM, head: nn.Linear, is_per_position: bool) -> None:
        super().__init__()
        self.embedding, self.lstm, self.head, self.is_per_position = embedding, lstm, head, is_per_position

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        states = self.lstm(self.embedding(x))[0]
        return self.head(states if self.is_per_position else last_position(states, lengths))


class AttentionBlock(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float, is_causal: bool) -> None:
        super().__init__()
        self.heads, self.is_causal = heads, is_causal
        self.attention_norm = nn.LayerNorm(width)
        # A bias of the keys would cancel in the softmax.
        self.query, self.key = nn.Linear(width, width), nn.Linear(width, width, bias=False)
        self.value, self.output = nn.Linear(width, width), nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        own = self.attention_norm(x)
        found = attend(self.query(own), self.key(own), self.value(own), lengths, self.heads, self.is_causal)
        x = x + self.dropout(self.output(found))
        return x + self.dropout(self.feed_forward(x))


class Attending(nn.Module):
    def __init__(
        self, embedding: nn.Module, blocks: list[AttentionBlock], head: nn.Linear, is_per_position: bool
    ) -> None:
        super().__init__()
        self.embedding, self.blocks = embedding, nn.ModuleList(blocks)
        self.norm, self.head, self.is_per_position = nn.LayerNorm(head.in_features), head, is_per_position

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        x = with_positions(self.embedding(x))
        for block in self.blocks:
            x = block(x, lengths)
        x = self.norm(x)
        return self.head(x if self.is_per_position else mean_of_positions(x, lengths))


def _are_real(x: Tensor, lengths: Tensor) -> Tensor:
    """An empty sequence counts as one position of padding."""
    return torch.arange(x.shape[1], device=x.device) < lengths.clamp(min=1).unsqueeze(1)


@row_wise
def with_channels(x: Tensor) -> Tensor:
    return x.unsqueeze(2) if x.dim() == 2 else x


@row_wise
def one_hot(x: Tensor, ids: int) -> Tensor:
    return torch.zeros(*x.shape, ids, device=x.device).scatter(2, x.unsqueeze(2), 1.0)


@row_wise
def occurring(x: Tensor, lengths: Tensor | None, ids: int) -> Tensor:
    """For each id, 1 if the sequence has it."""
    if lengths is not None:
        x = torch.where(_are_real(x, lengths), x, x[:, :1])
    return torch.zeros(x.shape[0], ids, device=x.device).scatter(1, x, 1.0)


@row_wise
def last_position(states: Tensor, lengths: Tensor | None) -> Tensor:
    if lengths is None:
        return states[:, -1]
    is_last = torch.arange(states.shape[1], device=states.device) == (lengths - 1).clamp(min=0).unsqueeze(1)
    return torch.where(is_last.unsqueeze(2), states, 0).sum(1)  # a gather's gradient does not repeat on a GPU


@row_wise
def mean_of_positions(x: Tensor, lengths: Tensor | None) -> Tensor:
    if lengths is None:
        return x.mean(1)
    return torch.where(_are_real(x, lengths).unsqueeze(2), x, 0).sum(1) / lengths.clamp(min=1).unsqueeze(1)


@row_wise
def with_positions(x: Tensor) -> Tensor:
    channels = torch.arange(x.shape[2], device=x.device)
    rates = 10_000 ** (-(channels - channels % 2) / x.shape[2])
    angles = torch.arange(x.shape[1], device=x.device).unsqueeze(1) * rates + channels % 2 * (math.pi / 2)
    return x + angles.sin().to(x.dtype)


@row_wise
def attend(
    query: Tensor, key: Tensor, value: Tensor, lengths: Tensor | None, heads: int, is_causal: bool
) -> Tensor:
    # Padding comes last, so causal attention never reaches it.
    mask = None if lengths is None or is_causal else _are_real(key, lengths)[:, None, None]
    query, key, value = (one.unflatten(2, (heads, -1)).transpose(1, 2) for one in (query, key, value))
    found = functional.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal)
    return found.transpose(1, 2).flatten(2)
