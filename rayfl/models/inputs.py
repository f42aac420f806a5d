"""What a model, a task and the input adapter know about a federation's inputs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rayfl.core.model import Shape
from rayfl.core.packing import IGNORED, LARGEST_ID, TABLE, TOKEN_NAMES, UNKNOWN_ID, InputPart, Packing

_NUMBERS_AT_ONCE = 2**22
_MASKS = ("attention_mask", "mask")
_PLACE_IN_LIST = re.compile(r"\[\d+\]$")


@dataclass(frozen=True)
class Scaling:
    """Undoes the standardizing of a table's columns."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True, eq=False)
class Inputs:
    x: NDArray[Any]  # of all the samples
    packing: Packing | None = None  # if a row has several inputs, or a sequence that may be shorter
    features: Sequence[Mapping[str, Any]] = ()  # how a table's columns were encoded
    vocabulary: int | None = None  # its size, if rayfl has made one
    is_text: bool = False
    are_pixels: bool = False
    most_tokens: int | None = None  # of a text, if the experiment sets that

    @property
    def parts(self) -> tuple[InputPart, ...]:
        if self.packing:
            return self.packing.parts
        return (InputPart(TABLE if self.features else "x", self.x.shape[1:], 0),)

    @property
    def is_ragged(self) -> bool:
        return bool(self.packing and self.packing.step)

    @property
    def positions(self) -> int:
        """Of the longest sequence."""
        if self.packing and self.is_ragged:
            return self.packing.positions(self.x.shape[1])
        return self.main.shape[0] if self.main.shape else 1

    @property
    def shape(self) -> Shape:
        """Of one sample, for a model that takes one tensor; or else of its first sequence."""
        return self.shape_of(self.main) if self.is_ragged else self.x.shape[1:]

    @property
    def main(self) -> InputPart:
        """The input that masks and lengths refer to: token ids, or a sequence, or else the first."""

        def rank(part: InputPart) -> tuple[bool, ...]:
            return part.name in _MASKS, part.length_at is None, not TOKEN_NAMES.fullmatch(part.name)

        return min(self.parts, key=rank)

    @cached_property
    def mask(self) -> InputPart | None:
        """The source's own input that marks the real positions of the main one."""
        shape = self.shape_of(self.main)[:1]
        alike = (part for part in self.parts if part != self.main and shape and self.shape_of(part) == shape)
        return next((part for part in alike if part.name == _MASKS[0] or self._marks_padding(part)), None)

    def _marks_padding(self, part: InputPart) -> bool:
        """Whether the part is 0 or 1, and the main input has one and the same id at all its zeros."""
        if part.kind == "float32" or self.main.kind != "int64" or len(self.shape_of(self.main)) != 1:
            return False
        marks = self.values(part)
        hidden = self.values(self.main)[(marks == 0) & self._within_rows()]
        is_named = part.name in _MASKS or _PLACE_IN_LIST.search(part.name)
        return bool(
            is_named and np.isin(marks, (0, 1)).all() and marks.any(1).all() and len(np.unique(hidden)) < 2
        )

    def _within_rows(self) -> NDArray[np.bool]:
        """For each sample and position, whether the source has given the main input a value."""
        if self.main.length_at is None:
            return np.ones((len(self.x), self.positions), bool)
        return np.arange(self.positions) < self.x[:, self.main.length_at, None]

    @property
    def padded(self) -> InputPart | None:
        """The input whose zeros mark the padding that the source has made."""
        return self.mask or (self.main if self.is_zero_padded else None)

    @property
    def padding_id(self) -> float | None:
        """The id that the source has padded with."""
        if not (self.padded and self.ids):
            return None
        hidden = self.values(self.main)[(self.values(self.padded) == 0) & self._within_rows()]
        return float(hidden[0]) if len(hidden) else None

    @property
    def is_named_as_tokens(self) -> bool:
        return bool(TOKEN_NAMES.fullmatch(self.main.name))

    @property
    def unknown(self) -> int | None:
        return UNKNOWN_ID if self.vocabulary else None

    def shape_of(self, part: InputPart) -> Shape:
        return part.shape if part.length_at is None else (self.positions, *part.shape)

    def columns(self) -> list[InputPart]:
        """The table's columns, each with its place in the row."""
        table = next((part for part in self.parts if part.name == TABLE and self.features), None)
        found, start = [], table.start if table else 0
        for name, own in groupby(self.features, lambda one: _PLACE_IN_LIST.sub("", one["column"])):
            features = list(own)
            is_number = features[0]["column"] == name and features[0]["category"] is None
            found.append(InputPart(name, () if is_number else (len(features),), start))
            start += len(features)
        return found

    def features_of(self, part: InputPart) -> Sequence[Mapping[str, Any]]:
        """Those that the part is made of, if it comes from a table."""
        table = next((one for one in self.parts if one.name == TABLE), None)
        if table is None or part.length_at is not None or not 0 <= part.start - table.start < table.size:
            return ()
        return self.features[part.start - table.start :][: part.size]

    def scaling_of(self, part: InputPart) -> Scaling | None:
        if not (features := self.features_of(part)):
            return None
        return Scaling(tuple(one["mean"] for one in features), tuple(one["std"] for one in features))

    def values(self, part: InputPart, rows: slice = slice(None)) -> NDArray[Any]:
        """Of that input, with a row of numbers for each sample, as the source had them."""
        x = self.x[rows].reshape(-1, self.x[0].size)
        if part.length_at is not None:
            assert self.packing
            return self.packing.sequence(x, part).reshape(len(x), -1)
        x = x[:, part.start : part.start + part.size]
        if scaling := self.scaling_of(part):
            x = x * np.array(scaling.std) + np.array(scaling.mean)
            return np.where(abs(x - x.round()) <= 1e-6 * (abs(x) + np.abs(scaling.mean) + 1), x.round(), x)
        return x

    def largest_whole(self, part: InputPart) -> int | None:
        """The input's largest value, if all are whole numbers from 0 that float32 has kept."""
        if self.are_pixels:
            return None
        # Standardizing and undoing it rounds more than once.
        limit = LARGEST_ID // 64 if self.features_of(part) else LARGEST_ID
        largest, step = 0, max(_NUMBERS_AT_ONCE // self.x[0].size, 1)
        for first in range(0, len(self.x), step):
            values = self.values(part, slice(first, first + step))
            if values.min() < 0 or values.max() >= limit or (values != values.round()).any():
                return None
            largest = max(largest, int(values.max()))
        return largest

    @cached_property
    def ids(self) -> int | None:
        """How many different ids the main input may have, if it is a sequence of ids."""
        if self.vocabulary:
            return self.vocabulary
        if len(self.shape_of(self.main)) != 1 or (largest := self.largest_whole(self.main)) is None:
            return None
        return largest + 1

    @cached_property
    def is_zero_padded(self) -> bool:
        """Whether the source has padded its ids: rows end in runs of zeros, and have no other zeros."""
        if self.is_text or self.mask or self.features_of(self.main) or not self.ids:
            return False
        is_zero = self.values(self.main) == 0
        has_run = (is_zero[:, :-1] & is_zero[:, 1:] & self._within_rows()[:, 1:]).any()
        return bool(has_run and not is_zero[:, 0].any() and not (is_zero[:, :-1] & ~is_zero[:, 1:]).any())

    @cached_property
    def lengths(self) -> NDArray[np.int64] | None:
        """Of the main input, without its padding. None if it has none, or has some before a real position."""
        if self.padded:
            is_real = self.values(self.padded) != 0
            return None if (~is_real[:, :-1] & is_real[:, 1:]).any() else is_real.sum(1)
        return self.given_lengths

    @property
    def given_lengths(self) -> NDArray[np.int64] | None:
        """Of the main input as the source has it, if they differ."""
        return None if self.main.length_at is None else self.x[:, self.main.length_at].astype(np.int64)

    def tokens(self) -> NDArray[np.int64] | None:
        """The main input's ids, with `IGNORED` for the padding. None if it has no ids."""
        if not self.ids:
            return None
        ids = self.values(self.main).astype(np.int64)
        if self.lengths is not None:
            ids[np.arange(ids.shape[1]) >= self.lengths[:, None]] = IGNORED
        if self.mask:
            ids[self.values(self.mask) == 0] = IGNORED
        return ids
