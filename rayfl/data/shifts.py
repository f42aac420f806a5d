"""Shifts: how one client's inputs or labels differ from another's. They apply to all of its splits."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import numpy as np
from pydantic import AfterValidator, Field

from rayfl.core.errors import InputError, suggest
from rayfl.core.options import Component, Registry, one_or_many
from rayfl.data.corruptions import CORRUPTIONS, corrupt
from rayfl.data.dataset import Array, ClassName, Dataset, find_classes
from rayfl.data.shares import Correlations, random_ranks


@dataclass(frozen=True)
class ShiftedClient:
    """The client whose rows are being shifted."""

    client: int
    classes: int  # how many the dataset has
    traits: np.random.Generator  # gives the same draws for each of the client's splits
    noise: np.random.Generator  # gives other draws for each split


class Shift(Component):
    def prepare(self, dataset: Dataset) -> Dataset:
        """Changes the whole dataset before `apply`. Raises `InputError` if the shift cannot work on it."""
        return dataset

    @abstractmethod
    def apply(self, x: Array, y: Array, holder: ShiftedClient) -> tuple[Array, Array]:
        """The shifted form of one split of one client."""


class ImageShift(Shift):
    def prepare(self, dataset: Dataset) -> Dataset:
        x = dataset.x
        if x.dtype != np.uint8:
            raise InputError(
                f"data.shift: {self.name} needs 8-bit images, not {x.dtype} samples of shape {x.shape[1:]}"
            )
        return dataset


def _blurred(x: Array) -> Array:
    padded = np.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1)), mode="edge")
    rows = padded[:, :, :-2] + 2 * padded[:, :, 1:-1] + padded[:, :, 2:]
    return (rows[..., :-2] + 2 * rows[..., 1:-1] + rows[..., 2:]) / 16


Style = Literal["plain", "inverted", "upside_down", "noisy", "blurred", "mirrored", "faded", "striped"]
_STYLES: dict[Style, Callable[[Array, np.random.Generator], Array]] = {
    "plain": lambda x, random: x,
    "inverted": lambda x, random: 255 - x,
    "upside_down": lambda x, random: x[:, :, ::-1, ::-1],
    "noisy": lambda x, random: x + random.normal(0, 64, x.shape),
    "blurred": lambda x, random: _blurred(x),
    "mirrored": lambda x, random: x[..., ::-1],
    "faded": lambda x, random: 128 + 0.4 * (x - 128),
    "striped": lambda x, random: x + 96 * (np.arange(x.shape[-1]) % 2),
}


class Domains(ImageShift):
    """Clients take the image styles in turn: client i has `styles[i % len(styles)]`."""

    styles: Annotated[tuple[Style, ...], Field(min_length=1), one_or_many] = (
        "plain",
        "inverted",
        "noisy",
        "blurred",
        "mirrored",
    )

    def apply(self, x: Array, y: Array, holder: ShiftedClient) -> tuple[Array, Array]:
        style = self.styles[holder.client % len(self.styles)]
        styled = _STYLES[style](x.astype(np.float32), holder.noise)
        return styled.clip(0, 255).round().astype(np.uint8), y


def _known_corruption(name: str) -> str:
    if name not in CORRUPTIONS:
        raise InputError(f"unknown corruption {name!r}. {suggest(name, CORRUPTIONS)}")
    return name


Corruption = Annotated[str, AfterValidator(_known_corruption)]
Severity = Annotated[int, Field(ge=1, le=5)]


class Corruptions(ImageShift):
    """Each client has one corruption at one severity. No pair comes twice until all have come once."""

    types: Annotated[tuple[Corruption, ...], Field(min_length=1), one_or_many] = tuple(CORRUPTIONS)
    severities: Annotated[tuple[Severity, ...], Field(min_length=1), one_or_many] = (1, 2, 3, 4, 5)

    def of(self, client: int) -> tuple[str, int]:
        """A client's corruption and severity."""
        repeat, index = divmod(client, len(self.types))
        return self.types[index], self.severities[(repeat + index) % len(self.severities)]

    def apply(self, x: Array, y: Array, holder: ShiftedClient) -> tuple[Array, Array]:
        return corrupt(x, *self.of(holder.client), holder.noise), y


class Spurious(ImageShift):
    """Makes the label binary, and tints images blue or red: as the label says, for a share of a client's."""

    correlations: Correlations = (0.9, 0.1)  # P(tint = label), which clients take in turn
    positive: Annotated[tuple[ClassName, ...], one_or_many] = ()  # default: the later half of the classes
    strength: float = Field(0.25, gt=0, le=1)

    def prepare(self, dataset: Dataset) -> Dataset:
        dataset.require_classes("data.shift: spurious")
        x = super().prepare(dataset).x
        classes = np.array(dataset.classes)
        if x.shape[1] not in (1, 3):
            raise InputError(f"data.shift: spurious needs grey or RGB images, not {x.shape[1]} channels")
        named = find_classes(self.positive, dataset.classes, "data.shift.positive")
        positive = np.isin(np.arange(len(classes)), named or range(len(classes) // 2, len(classes)))
        if positive.all():
            raise InputError("data.shift.positive names every class, which leaves none to be negative")
        return replace(
            dataset,
            x=np.broadcast_to(x, (len(x), 3, *x.shape[2:])),
            y=positive[dataset.y].astype(np.int64),
            classes=("+".join(classes[~positive]), "+".join(classes[positive])),
        )

    def apply(self, x: Array, y: Array, holder: ShiftedClient) -> tuple[Array, Array]:
        share = self.correlations[holder.client % len(self.correlations)]
        # Counts are exact for each label. They are rounded at random, or small splits would always agree.
        agreeing = np.floor(share * np.bincount(y, minlength=2) + holder.noise.random(2))
        red = np.where(random_ranks(y, holder.noise) < agreeing[y], y, 1 - y)
        tints = np.array([[0, 0, 255], [255, 0, 0]], np.float32)[red, :, None, None]
        return (x + self.strength * (tints - x)).round().astype(np.uint8), y


class LabelFlip(Shift):
    """Each client picks a share of the classes, and relabels them in a cycle of its own."""

    ratio: float = Field(0.3, ge=0, le=1)

    def prepare(self, dataset: Dataset) -> Dataset:
        dataset.require_classes("data.shift: label_flip")
        if self.ratio and len(dataset.classes) < 3:
            raise InputError("data.shift: label_flip needs 3 classes; with 2, all clients would flip alike")
        return dataset

    def apply(self, x: Array, y: Array, holder: ShiftedClient) -> tuple[Array, Array]:
        flipped = max(2, int(self.ratio * holder.classes + 0.5)) if self.ratio else 0
        cycle = holder.traits.permutation(holder.classes)[:flipped]
        labels = np.arange(holder.classes)
        labels[cycle] = np.roll(cycle, 1)
        return x, labels[y]


SHIFTS = Registry(
    "shift",
    Shift,
    {"domains": Domains, "corruptions": Corruptions, "spurious": Spurious, "label_flip": LabelFlip},
)


Holder = ShiftedClient  # its name in release 1
