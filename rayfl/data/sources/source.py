"""The contract of a source."""

from abc import abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar

from rayfl.core.errors import InputError, suggest
from rayfl.core.options import Component
from rayfl.data.dataset import Dataset
from rayfl.data.images import Size


@dataclass(frozen=True)
class Columns:
    """The user's names for the parts of a file: `data.input`, `data.label` and so on."""

    input: tuple[str, ...] = ()
    label: str | None = None
    client: str | None = None
    split: str | None = None
    attribute: str | None = None

    def first_named(self) -> str | None:
        return next((key for key, value in vars(self).items() if value not in (None, ())), None)

    def require(self, present: Collection[str], origin: str) -> None:
        if leaked := [name for name in self.input if name in (self.label, self.split)]:
            raise InputError(f"data.input lists {leaked[0]!r}, which is the label or the split")
        named = [("input", name) for name in self.input]
        for key, name in [*named, *((key, name) for key, name in vars(self).items() if key != "input")]:
            if name is not None and name not in present:
                raise InputError(f"{origin} has no {name!r} for data.{key}. {suggest(name, present)}")


class Source(Component):
    has_columns: ClassVar[bool] = False
    size: ClassVar[Size | None] = None  # the default of `data.resize`

    @property
    def has_clients(self) -> bool:
        """Whether it says who holds each row, so that no partition is needed."""
        return False

    def accept(self, columns: Columns) -> None:
        """Refuse names of columns that would be ignored."""
        if (key := columns.first_named()) and not self.has_columns:
            hint = f". Write {{name: {self.name}, {key}: ...}}" if key in type(self).model_fields else ""
            raise InputError(f"{key} names a column of a file, but the source {self.name} has none{hint}")

    @abstractmethod
    def load(self, columns: Columns, seed: int) -> Dataset: ...
