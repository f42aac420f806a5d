"""The base class of sources, and the names of a source's columns."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from rayfl.core.errors import InputError, suggest
from rayfl.core.options import Component
from rayfl.data.dataset import TRAIN, Dataset
from rayfl.data.images import Size
from rayfl.data.limits import require_memory
from rayfl.data.parts import Part
from rayfl.data.wording import matching_names


@dataclass(frozen=True)
class Columns:
    """The user's names for the parts of a file: `data.input`, `data.label` and so on."""

    input: tuple[str, ...] = ()
    label: str | None = None
    client: str | None = None
    split: str | None = None
    attribute: str | None = None
    group: str | None = None
    categorical: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    targets: bool = False  # whether the label is a number to predict, and not a class
    needs_client: bool = True  # false for a val or test file, which may lack the column `client`

    def named(self) -> list[tuple[str, str]]:
        """Pairs of a setting and a column that it names, such as `("label", "outcome")`."""
        pairs = []
        for key, names in vars(self).items():
            if isinstance(names, tuple):
                pairs += [(key, name) for name in names]
        return pairs + [(key, name) for key, name in vars(self).items() if isinstance(name, str)]

    def first_named(self) -> str | None:
        return next((key for key, _ in self.named()), None)

    def among(self, present: Collection[str]) -> "Columns":
        """These columns, without `client` if that may be missing and is."""
        if self.client and not self.needs_client and not matching_names(self.client, present):
            return replace(self, client=None)
        return self

    def require(self, present: Collection[str], origin: str) -> None:
        if leaked := [name for name in self.input if name in (self.label, self.split)]:
            raise InputError(f"data.input lists {leaked[0]!r}, which is the label or the split")
        for key, name in self.named():
            if name not in present:
                raise InputError(f"{origin} has no {name!r} for data.{key}. {suggest(name, present)}")


def read_parts(
    readers: Sequence[tuple[int, Callable[[Columns], Part]]],
    columns: Columns,
    origin: str,
    notes: Sequence[str] = (),
) -> Dataset:
    """Reads and joins a source's parts, each with its split. The first part decides the input columns."""
    if columns.split and len({split for split, _ in readers}) > 1:
        raise InputError(f"data.split names a column, but {origin} is already split")
    parts = []
    for split, read in readers:
        part = read(replace(columns, needs_client=split == TRAIN))
        parts.append((split, part))
        columns = replace(columns, input=columns.input or part.inputs, ignore=())
        require_memory(sum(part.x.nbytes for _, part in parts), origin)
    dataset = Dataset.of_parts(parts, columns.targets)
    return replace(dataset, notes=(*notes, *dataset.notes))


class Source(Component):
    has_columns: ClassVar[bool] = False
    is_text: ClassVar[bool] = False
    size: ClassVar[Size | None] = None  # the default of `data.resize`

    @property
    def has_clients(self) -> bool:
        """Whether the source says which client holds each row, so that no partition is needed."""
        return False

    def as_written(self) -> Any:
        """Its settings, in a form that gives the same source when it is read again."""
        return self.to_dict()

    def accept(self, columns: Columns) -> None:
        """Refuses column settings that this source would ignore."""
        if columns.input and columns.ignore:
            raise InputError("input and ignore both say which columns are the inputs; keep one")
        key = columns.first_named()
        if key and not self.has_columns:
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


gather = read_parts  # its name in release 1
