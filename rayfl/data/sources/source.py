"""The base class of sources, and the names of a source's columns."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator

from rayfl.core.errors import InputError, suggest
from rayfl.core.options import Component
from rayfl.data.dataset import SPLITS, TRAIN, Array, Dataset
from rayfl.data.images import Size
from rayfl.data.limits import require_memory
from rayfl.data.parts import Part, blank_values
from rayfl.data.tokens import Tokens
from rayfl.data.unread import memory_of_inputs
from rayfl.data.wording import matching_names

# YAML reads a name such as 2024 as a number.
ColumnName = Annotated[str, BeforeValidator(lambda given: str(given) if type(given) is int else given)]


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
    order: str | None = None
    is_held_out: bool = False  # a val or test file, which may lack `client` and `order`
    is_one_of_many: bool = False  # one client's file, which may lack a column in `ignore`
    text: tuple[str, ...] = ()
    further_labels: tuple[str, ...] = ()  # those after `label`
    has_optional_label: bool = False  # since the task can find its labels in the inputs
    tokens: Tokens = field(default_factory=Tokens)

    @property
    def labels(self) -> tuple[str, ...]:
        return (self.label, *self.further_labels) if self.label else ()

    @property
    def landmark(self) -> str:
        """A column that the table must have, by which its header is found."""
        return self.label or (self.text[0] if self.text and self.has_optional_label else "label")

    def named(self) -> list[tuple[str, str]]:
        """Pairs of a setting and a column that it names, such as `("label", "outcome")`."""
        pairs = []
        for key, names in vars(self).items():
            if isinstance(names, tuple):
                pairs += [(key, name) for name in names]
        return pairs + [(key, name) for key, name in vars(self).items() if isinstance(name, str)]

    def first_named(self) -> str | None:
        return next((setting_of(key) for key, _ in self.named()), None)

    def among(self, present: Collection[str]) -> "Columns":
        """These columns, without those that this file may lack and does."""
        columns = self
        if self.is_held_out:
            columns = replace(columns, order=None)
            if self.client and not matching_names(self.client, present):
                columns = replace(columns, client=None)
        if self.is_one_of_many:
            columns = replace(columns, ignore=tuple(n for n in self.ignore if matching_names(n, present)))
        return columns

    def require(self, present: Collection[str], origin: str) -> None:
        for key, names in {"input": self.input, "text": self.text}.items():
            if leaked := [name for name in names if name in (*self.labels, self.split)]:
                raise InputError(f"data.{key} lists {leaked[0]!r}, which is the label or the split")
        for key, name in self.named():
            if name not in present:
                raise InputError(
                    f"{origin} has no {name!r} for data.{setting_of(key)}. {suggest(name, present)}"
                )


def setting_of(key: str) -> str:
    """Where in the `data` section a field of `Columns` is set."""
    return {"order": "split.order", "further_labels": "label"}.get(key, key)


def read_parts(
    readers: Sequence[tuple[int, Callable[[Columns], Part]]],
    columns: Columns,
    origin: str,
    notes: Sequence[str] = (),
    are_peers: bool = False,
) -> Dataset:
    """Reads and joins a source's parts, each with its split.

    The first part decides the input columns, unless the training parts `are_peers`, which must agree on them.
    """
    if columns.split and len({split for split, _ in readers}) > 1:
        raise InputError(f"data.split names a column, but {origin} is already split")
    given = replace(columns, is_one_of_many=columns.is_one_of_many or are_peers)
    parts: list[tuple[int, Part]] = []
    notes = list(notes)
    size = 0
    for split, read in readers:
        if not parts or (are_peers and split == TRAIN):
            part = read(given)
        else:
            inputs = given.input or parts[0][1].inputs
            part = read(replace(given, input=inputs, ignore=(), is_held_out=split != TRAIN))
            part = replace(part, listed=frozenset())
        if part.x.shape[:1] == (0,) and part.client is not None and len(readers) > 1:  # LEAF writes these
            notes += [*part.notes, f"{part.origin} holds no samples."]
        elif parts and split != TRAIN and _is_unlabelled(part, [own for code, own in parts if code == TRAIN]):
            notes.append(
                f"{part.origin} is left out, since its labels are all empty, ? or -1. Each client's "
                f"{SPLITS[split]} rows are held out by data.split."
            )
        else:
            parts.append((split, part))
            size += memory_of_inputs(part.x)
            require_memory(size, origin)
    if not parts:
        raise InputError(f"{origin} holds no samples")
    dataset = Dataset.of_parts(parts, columns.targets)
    if not columns.is_one_of_many:
        require_ignored(columns, dataset, origin)
    return replace(dataset, notes=(*notes, *dataset.notes))


def _is_unlabelled(part: Part, trained: list[Part]) -> bool:
    """Benchmarks publish their test sets so."""

    def marks(labels: Array) -> Array:
        return (labels == "-1") | (labels == "?") if labels.dtype.kind in "OU" else labels == -1

    if not part.y.size:
        return False
    if marks(part.y).all():
        return not any(marks(own.y).any() for own in trained)
    return bool(blank_values(part.y).all())


def require_ignored(columns: Columns, dataset: Dataset, origin: str) -> None:
    """Each client's file may lack a column in `ignore`, but a name that all of them lack is a mistake."""
    for name in columns.ignore:
        if not dataset.lists("ignore", name):
            hint = suggest(name, dataset.x.dtype.names or ())
            raise InputError(f"{origin} has no {name!r} for data.ignore. {hint}")


class Source(Component):
    has_columns: ClassVar[bool] = False
    usual_task: ClassVar[str] = "classification"
    size: ClassVar[Size | None] = None  # the default of `data.resize`

    @property
    def has_clients(self) -> bool:
        """Whether the source says which client holds each row, so that no partition is needed."""
        return False

    def has_clients_under(self, text: tuple[str, ...]) -> bool:
        """The same, if `data.text` names these columns."""
        return self.has_clients

    def as_written(self) -> Any:
        """Its settings, in a form that gives the same source when it is read again."""
        return self.to_dict()

    def accept(self, columns: Columns) -> None:
        """Refuses column settings that this source would ignore."""
        if columns.input and columns.ignore:
            raise InputError("input and ignore both say which columns are the inputs; keep one")
        if columns.text and (columns.input or columns.ignore):
            raise InputError("text names the model's only inputs, so remove input and ignore")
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
