"""Ways to assign rows to clients. No partition retries its random draws, so each ends in bounded time."""

import math
from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Sequence
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from rayfl.core.errors import InputError
from rayfl.core.options import Component, Registry, one_or_many
from rayfl.data.dataset import Array, ClassName, Dataset, find_classes
from rayfl.data.shares import Correlations, apportion, assign_rows, label_counts, random_ranks, require_table


class Partition(Component):
    clients: PositiveInt = 10

    def groups(self, dataset: Dataset) -> Array:
        """The label by which each row is assigned: its class, or for a regression its target's decile.

        `owners` gets these labels. A source's own val and test rows are assigned by them too.
        """
        return dataset.classes_or_deciles()

    @abstractmethod
    def owners(self, labels: Array, classes: Sequence[str], random: np.random.Generator) -> Array:
        """The client of each row, or -1 for a row that no client holds."""

    def require(self, rows: int, each: int, option: str | None = None) -> None:
        if self.clients * each > rows:
            options = f"clients or {option}" if option else "clients"
            raise InputError(
                f"data.partition: {self.clients:,} clients with at least {each} each need "
                f"{self.clients * each:,} samples, but there are {rows:,}. Lower {options}."
            )


class EqualSizes(Partition):
    samples: PositiveInt | None = None  # for each client; default: an equal share of all

    def sizes(self, rows: int) -> Array:
        self.require(rows, self.samples or 1, "samples" if self.samples else None)
        total = self.clients * self.samples if self.samples else rows
        sizes = np.full(self.clients, total // self.clients)
        sizes[: total % self.clients] += 1
        return sizes


def _random_owners(sizes: Array, rows: int, random: np.random.Generator) -> Array:
    return assign_rows(np.zeros(rows, np.int64), sizes[:, None], random)


class Iid(EqualSizes):
    """Equal random shares."""

    def owners(self, labels: Array, classes: Sequence[str], random: np.random.Generator) -> Array:
        return _random_owners(self.sizes(len(labels)), len(labels), random)


class SizeSkew(Partition):
    """Random shares with log-normal sizes."""

    sigma: PositiveFloat = 1.0
    min_samples: PositiveInt = 10

    def owners(self, labels: Array, classes: Sequence[str], random: np.random.Generator) -> Array:
        self.require(len(labels), self.min_samples, "min_samples")
        spare = len(labels) - self.clients * self.min_samples
        logs = random.normal(0, self.sigma, self.clients)
        sizes = self.min_samples + apportion(spare, np.exp(logs - logs.max()), random)
        return _random_owners(sizes, len(labels), random)


class Dirichlet(Partition):
    """Each class is spread over the clients in Dirichlet(alpha) proportions, so sizes differ too."""

    alpha: PositiveFloat = 0.5
    min_samples: PositiveInt = 10

    def owners(self, labels: Array, classes: Sequence[str], random: np.random.Generator) -> Array:
        self.require(len(labels), self.min_samples, "min_samples")
        available = np.bincount(labels)
        require_table(self.clients, len(available))
        shares = random.dirichlet(np.full(self.clients, self.alpha), len(available))
        counts = np.column_stack([apportion(n, p, random) for n, p in zip(available, shares, strict=True)])
        return self._top_up(assign_rows(labels, counts, random), labels, shares.argmax(axis=0), random)

    def _top_up(self, owner: Array, labels: Array, main_class: Array, random: np.random.Generator) -> Array:
        """Moves rows from large clients to clients below the minimum, preferring a receiver's main class."""
        sizes = label_counts(owner, labels, self.clients, labels.max() + 1).sum(axis=1)
        lacking = np.maximum(self.min_samples - sizes, 0)
        if not lacking.any():
            return owner
        given = apportion(lacking.sum(), np.maximum(sizes - self.min_samples, 0), random)
        moved = np.flatnonzero(random_ranks(owner, random) < given[owner])
        receivers = np.argsort(main_class, kind="stable")
        owner[moved[np.argsort(labels[moved], kind="stable")]] = np.repeat(receivers, lacking[receivers])
        return owner


class DirichletMix(EqualSizes):
    """Clients of equal size, each with its own Dirichlet(alpha) mix of classes.

    Clients do not overlap. When a class runs out, a client fills up from the rest of its mix.
    """

    alpha: PositiveFloat = 0.5

    def owners(self, labels: Array, classes: Sequence[str], random: np.random.Generator) -> Array:
        left = np.bincount(labels)
        sizes = self.sizes(len(labels))
        require_table(self.clients, len(left))
        mixes = random.dirichlet(np.full(len(left), self.alpha), self.clients)
        counts = np.zeros((self.clients, len(left)), np.int64)
        for client, size in enumerate(sizes):
            while lacking := size - counts[client].sum():  # each pass fills the client or exhausts a class
                mix = mixes[client] * (left > 0)
                taken = np.minimum(apportion(lacking, mix if mix.any() else left, random), left)
                counts[client] += taken
                left -= taken
        return assign_rows(labels, counts[random.permutation(self.clients)], random)


class Classes(Partition):
    """Each client holds a few classes, drawn or stated. Each class is shared equally among its holders."""

    classes_per_client: PositiveInt | None = None  # default: 2, unless `assign` lists each client's classes
    assign: tuple[Annotated[tuple[ClassName, ...], Field(min_length=1), one_or_many], ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _defaults_follow_assign(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        assign = given.get("assign")
        if isinstance(assign, list | tuple) and assign:
            return {"clients": len(assign), **given}
        if given.get("classes_per_client") is None:
            return {**given, "classes_per_client": 2}
        return given

    @model_validator(mode="after")
    def _no_setting_is_ignored(self) -> Self:
        if self.assign and self.classes_per_client:
            raise InputError("assign and classes_per_client both say what a client holds; keep one")
        if self.assign and len(self.assign) != self.clients:
            raise InputError(f"assign lists {len(self.assign)} clients, but clients is {self.clients}")
        return self

    def groups(self, dataset: Dataset) -> Array:
        dataset.require_classes("data.partition: classes")
        return dataset.y

    def owners(self, labels: Array, classes: Sequence[str], random: np.random.Generator) -> Array:
        available = np.bincount(labels, minlength=len(classes))
        holds = self._stated(classes) if self.assign else self._drawn(available, random)
        holders = holds.sum(axis=0)
        for label in np.flatnonzero(holders).tolist():
            if available[label] < holders[label]:
                advice = "Give it to fewer." if self.assign else "Lower clients or classes_per_client."
                raise InputError(
                    f"data.partition: class {classes[label]!r} has {available[label]} samples for "
                    f"{holders[label]} clients. {advice}"
                )
            holds[:, label] = apportion(available[label], holds[:, label], random)
        return assign_rows(labels, holds, random)

    def _stated(self, classes: Sequence[str]) -> Array:
        holds = np.zeros((self.clients, len(classes)), np.int64)
        for client, names in enumerate(self.assign):
            holds[client, find_classes(names, classes, f"data.partition.assign.{client}")] = 1
        return holds

    def _drawn(self, available: Array, random: np.random.Generator) -> Array:
        present = np.flatnonzero(available)
        each = self.classes_per_client
        assert each is not None
        if not each <= len(present) <= each * self.clients:
            raise InputError(
                f"data.partition: with {len(present)} classes and {self.clients} clients, classes_per_client "
                f"must lie between {math.ceil(len(present) / self.clients)} and {len(present)}, not {each}"
            )
        self.require(available.sum(), each, "classes_per_client")
        require_table(self.clients, len(available))
        holds = np.zeros((self.clients, len(available)), np.int64)
        holders = np.zeros(len(present))
        for client in range(self.clients):
            least_held = np.argsort(holders + random.random(len(present)))[:each]
            holders[least_held] += 1
            holds[client, present[least_held]] = 1
        return holds


class SpuriousGroups(Partition):
    """Equal clients with two balanced labels, which a real attribute matches in a share of their rows."""

    correlations: Correlations = (0.9, 0.1)  # P(attribute = label), which clients take in turn
    samples: int | None = Field(None, ge=2)  # for each client; default: as many as the rarest group allows

    def groups(self, dataset: Dataset) -> Array:
        """2 · label + attribute."""
        dataset.require_classes("data.partition: spurious")
        if dataset.attribute is None:
            raise InputError(
                "data.partition: spurious needs a source with an attribute, such as a file with "
                "data.attribute. For a made-up attribute, use data.shift: spurious"
            )
        values, attribute = np.unique(dataset.attribute, return_inverse=True)
        if (len(dataset.classes), len(values)) != (2, 2):
            raise InputError(
                f"data.partition: spurious needs 2 classes and 2 values of the attribute, but there are "
                f"{len(dataset.classes)} and {len(values)}"
            )
        return 2 * dataset.y + attribute

    def owners(self, labels: Array, classes: Sequence[str], random: np.random.Generator) -> Array:
        self.require(len(labels), self.samples or 2, "samples" if self.samples else None)
        available = np.bincount(labels, minlength=4)

        def is_too_many(size: int) -> bool:
            return bool((self._counts(size).sum(axis=0) > available).any())

        size = self.samples
        if size is None:  # the largest even size that is not too many, but at least 2
            even_sizes = range(2, len(labels) + 1, 2)
            size = 2 * max(1, bisect_left(even_sizes, True, key=is_too_many))
        if is_too_many(size):
            needed = self._counts(size).sum(axis=0)
            group = (needed - available).argmax()
            label, attribute = divmod(group, 2)
            value = "second" if attribute else "first"
            options = "clients or samples" if self.samples else "clients"
            raise InputError(
                f"data.partition: {self.clients:,} clients of {size:,} samples need {needed[group]:,} of "
                f"class {classes[label]!r} with the attribute's {value} value, "
                f"but there are {available[group]:,}. Lower {options}."
            )
        return assign_rows(labels, self._counts(size), random)

    def _counts(self, size: int) -> Array:
        """How many rows of each group each client needs. No count falls as `size` grows."""
        halves = np.array([size - size // 2, size // 2])
        agree = np.floor(np.resize(self.correlations, self.clients)[:, None] * halves + 0.5).astype(np.int64)
        return np.column_stack([agree[:, 0], halves - agree, agree[:, 1]])


class FilePartition(Partition):
    """A JSON file lists each client's row numbers."""

    clients: None = None  # type: ignore[assignment]  # the file says
    path: str

    @field_validator("clients", mode="before")
    @classmethod
    def _come_from_the_file(cls, given: Any) -> None:
        if given is not None:
            raise InputError("the file says who the clients are. Remove this key.")

    def owners(self, labels: Array, classes: Sequence[str], random: np.random.Generator) -> Array:
        raise TypeError("a file decides the splits too, so data/assignment.py reads it")


PARTITIONS = Registry(
    "partition",
    Partition,
    {
        "iid": Iid,
        "dirichlet": Dirichlet,
        "dirichlet_mix": DirichletMix,
        "classes": Classes,
        "size_skew": SizeSkew,
        "spurious": SpuriousGroups,
        "file": FilePartition,
    },
)
