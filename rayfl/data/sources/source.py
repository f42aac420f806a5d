"""The contract of a source."""

from abc import abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar

from rayfl.core.errors import InputError, suggest
from rayfl.core.options import Component
from rayfl.data.dataset import Dataset


@dataclass(frozen=True)
class Columns:
    """The user's names for the parts of a file: `data.input`, `data.label` and so on."""

    input: tuple[str, ...] = ()
    label: str | None = None
    client: str | None = None
    split: str | None = None

    def require(self, present: Collection[str], origin: str) -> None:
        named = [("input", name) for name in self.input]
        for key, name in [*named, ("label", self.label), ("client", self.client), ("split", self.split)]:
            if name is not None and name not in present:
                raise InputError(f"{origin} has no {name!r} for data.{key}. {suggest(name, present)}")


class Source(Component):
    has_columns: ClassVar[bool] = False

    @abstractmethod
    def load(self, columns: Columns, seed: int) -> Dataset: ...
