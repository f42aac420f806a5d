"""Ways to deal rows to clients. None draws again until it is lucky, so each ends in bounded time."""

from abc import abstractmethod

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from rayfl.core.errors import InputError
from rayfl.core.options import Component, Table
from rayfl.data.dataset import Array
from rayfl.data.shares import apportion, deal, label_counts, ranks


class Partition(Component):
    clients: PositiveInt = 10

    @abstractmethod
    def assign(self, labels: Array, random: np.random.Generator) -> Array:
        """The client of each row, or -1 for a row that no client holds."""

    def require(self, rows: int, each: int, option: str | None = None) -> None:
        if self.clients * each > rows:
            raise InputError(
                f"data.partition: {self.clients:,} clients with at least {each} each need "
                f"{self.clients * each:,} samples, but there are {rows:,}. "
                f"Lower clients{f' or {option}' if option else ''}."
            )


class EqualSizes(Partition):
    samples: PositiveInt | None = None  # for each client; default: an equal share of all

    def sizes(self, rows: int) -> Array:
        self.require(rows, self.samples or 1, "samples" if self.samples else None)
        total = self.clients * self.samples if self.samples else rows
        return total // self.clients + (np.arange(self.clients) < total % self.clients)


def _shuffled(sizes: Array, rows: int, random: np.random.Generator) -> Array:
    return deal(np.zeros(rows, np.int64), sizes[:, None], random)


class Iid(EqualSizes):
    """Equal random shares."""

    def assign(self, labels: Array, random: np.random.Generator) -> Array:
        return _shuffled(self.sizes(len(labels)), len(labels), random)


class SizeSkew(Partition):
    """Random shares with log-normal sizes."""

    sigma: PositiveFloat = 1.0
    min_samples: PositiveInt = 10

    def assign(self, labels: Array, random: np.random.Generator) -> Array:
        self.require(len(labels), self.min_samples, "min_samples")
        spare = len(labels) - self.clients * self.min_samples
        logs = random.normal(0, self.sigma, self.clients)
        sizes = self.min_samples + apportion(spare, np.exp(logs - logs.max()), random)
        return _shuffled(sizes, len(labels), random)


class Dirichlet(Partition):
    """Each class is spread over the clients in Dirichlet(alpha) proportions, so sizes differ too."""

    alpha: PositiveFloat = 0.5
    min_samples: PositiveInt = 10

    def assign(self, labels: Array, random: np.random.Generator) -> Array:
        self.require(len(labels), self.min_samples, "min_samples")
        available = np.bincount(labels)
        shares = random.dirichlet(np.full(self.clients, self.alpha), len(available))
        counts = np.column_stack([apportion(n, p, random) for n, p in zip(available, shares, strict=True)])
        return self._top_up(deal(labels, counts, random), labels, shares.argmax(axis=0), random)

    def _top_up(self, owner: Array, labels: Array, favourite: Array, random: np.random.Generator) -> Array:
        """Move rows from large clients to those below the minimum, as far as possible of their main class."""
        sizes = label_counts(owner, labels, self.clients, labels.max() + 1).sum(axis=1)
        lacking = np.maximum(self.min_samples - sizes, 0)
        if not lacking.any():
            return owner
        given = apportion(lacking.sum(), np.maximum(sizes - self.min_samples, 0), random)
        moved = np.flatnonzero(ranks(owner, random) < given[owner])
        takers = np.argsort(favourite, kind="stable")
        owner[moved[np.argsort(labels[moved], kind="stable")]] = np.repeat(takers, lacking[takers])
        return owner


class DirichletMix(EqualSizes):
    """Clients of equal size, each with its own Dirichlet(alpha) mix of classes.

    Clients do not overlap. When a class runs out, a client fills up from the rest of its mix.
    """

    alpha: PositiveFloat = 0.5

    def assign(self, labels: Array, random: np.random.Generator) -> Array:
        left = np.bincount(labels)
        mixes = random.dirichlet(np.full(len(left), self.alpha), self.clients)
        counts = np.zeros((self.clients, len(left)), np.int64)
        for client, size in enumerate(self.sizes(len(labels))):
            while lacking := size - counts[client].sum():  # each pass fills the client or exhausts a class
                mix = mixes[client] * (left > 0)
                taken = np.minimum(apportion(lacking, mix if mix.any() else left, random), left)
                counts[client] += taken
                left -= taken
        return deal(labels, counts[random.permutation(self.clients)], random)


class Classes(Partition):
    """Each client holds a few classes, and each class is shared equally among its holders."""

    classes_per_client: PositiveInt = 2

    def assign(self, labels: Array, random: np.random.Generator) -> Array:
        available = np.bincount(labels)
        present = np.flatnonzero(available)
        each = self.classes_per_client
        if not each <= len(present) <= each * self.clients:
            raise InputError(
                f"data.partition: with {len(present)} classes and {self.clients} clients, classes_per_client "
                f"must lie between {-(-len(present) // self.clients)} and {len(present)}, not {each}"
            )
        self.require(len(labels), each, "classes_per_client")
        holds = np.zeros((self.clients, len(available)), np.int64)
        holders = np.zeros(len(present))
        for client in range(self.clients):
            least_held = np.argsort(holders + random.random(len(present)))[:each]
            holders[least_held] += 1
            holds[client, present[least_held]] = 1
        for label, count in zip(present, holders.astype(int), strict=True):
            if available[label] < count:
                raise InputError(
                    f"data.partition: class {label} has {available[label]} samples for {count} clients. "
                    "Lower clients or classes_per_client."
                )
            holds[:, label] = apportion(available[label], holds[:, label], random)
        return deal(labels, holds, random)


PARTITIONS = Table(
    "partition",
    Partition,
    {
        "iid": Iid,
        "dirichlet": Dirichlet,
        "dirichlet_mix": DirichletMix,
        "classes": Classes,
        "size_skew": SizeSkew,
    },
)
