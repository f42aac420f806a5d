"""Shifts: how one client's inputs or labels differ from another's. They apply to all of its splits."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Literal

import numpy as np
from pydantic import Field

from rayfl.core.errors import InputError
from rayfl.core.options import Component, Table
from rayfl.data.dataset import Array


class Shift(Component):
    def check(self, x: Array, classes: int) -> None:
        """Raise `InputError` for data that the shift cannot work on."""

    @abstractmethod
    def apply(self, x: Array, y: Array, client: int, random: np.random.Generator) -> tuple[Array, Array]:
        """The shifted form of some of a client's rows."""

    def require_images(self, x: Array) -> None:
        if x.dtype != np.uint8:
            raise InputError(
                f"data.shift: {self.name} needs 8-bit images, not {x.dtype} samples of shape {x.shape[1:]}"
            )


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


class Domains(Shift):
    """Clients take the image styles in turn: client i has `styles[i % len(styles)]`."""

    styles: tuple[Style, ...] = Field(("plain", "inverted", "noisy", "blurred", "mirrored"), min_length=1)

    def check(self, x: Array, classes: int) -> None:
        self.require_images(x)

    def apply(self, x: Array, y: Array, client: int, random: np.random.Generator) -> tuple[Array, Array]:
        styled = _STYLES[self.styles[client % len(self.styles)]](x.astype(np.float32), random)
        return styled.clip(0, 255).round().astype(np.uint8), y


SHIFTS = Table("shift", Shift, {"domains": Domains})
