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
    group: str | None = None
    targets: bool = False  # whether the label is a number to predict, and not a class

    def named(self) -> list[tuple[str, str]]:
        """Each key with each name that it gives."""
        roles = [(key, name) for key, name in vars(self).items() if isinstance(name, str)]
        lists = [(key, names) for key, names in vars(self).items() if isinstance(names, tuple)]
        return [*((key, name) for key, names in lists for name in names), *roles]

    def first_named(self) -> str | None:
        return next((key for key, _ in self.named()), None)

    def require(self, present: Collection[str], origin: str) -> None:
        if leaked := [name for name in self.input if name in (self.label, self.split)]:
            raise InputError(f"data.input lists {leaked[0]!r}, which is the label or the split")
        for key, name in self.named():
            if name not in present:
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

    def dataset(self, columns: Columns, seed: int) -> Dataset:
        dataset = self.load(columns, seed)
        if columns.targets and dataset.classes:
            raise InputError(
                f"data.source: regression needs numbers as labels, but {self.name} has classes such as "
                f"{dataset.classes[0]!r}. Check task."
            )
        return dataset

    @abstractmethod
    def load(self, columns: Columns, seed: int) -> Dataset: ...
