"""Decides which client holds each of a source's rows, and in which split.

Each stage has its own random stream, and nothing about training or validation rows depends on the
labels of a source's own test rows.
"""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from rayfl.core.errors import InputError
from rayfl.core.notices import Caution
from rayfl.core.randomness import generator
from rayfl.data.client_checks import disagreement_notices
from rayfl.data.dataset import SPLITS, TEST, TRAIN, VAL, Array, Dataset
from rayfl.data.federation import Rows
from rayfl.data.label_checks import client_notices
from rayfl.data.loading import subsampled
from rayfl.data.ordering import order_ranks
from rayfl.data.partitions import FilePartition, Partition
from rayfl.data.parts import unique_values
from rayfl.data.settings import DataSettings
from rayfl.data.shares import random_ranks
from rayfl.data.split_files import read_split_file
from rayfl.data.splits import Fractions, assign_held_out_rows, hold_out


@dataclass(frozen=True)
class Assignment:
    dataset: Dataset  # the rows that `data.subsample` keeps
    owner: Array  # -1 for a row that no client holds
    split: Array
    names: Array  # of the clients
    notes: list[str] = field(default_factory=list)
    place: Array | None = None  # orders each client's rows, if a file has listed them

    def take(self, rows: Array) -> "Assignment":
        place = None if self.place is None else self.place[rows]
        return Assignment(self.dataset.take(rows), self.owner[rows], self.split[rows], self.names, [], place)

    def rows_by_split(self) -> dict[str, Rows]:
        splits = {}
        for code, name in enumerate(SPLITS):
            held = np.flatnonzero((self.split == code) & (self.owner >= 0))
            if self.place is not None:
                held = held[np.argsort(self.place[held])]
            numbers = held[np.argsort(self.owner[held], kind="stable")]
            splits[name] = Rows(numbers, np.searchsorted(self.owner[numbers], np.arange(len(self.names) + 1)))
        return splits


def assign(whole: Dataset, dataset: Dataset, settings: DataSettings) -> Assignment:
    """`dataset` is the part of `whole` that is subsampled with `settings.draw_seed`."""
    if isinstance(settings.partition, FilePartition):
        assignment = _listed(dataset, len(whole.y), settings.partition, settings)
    else:
        assignment = _drawn(whole, dataset, settings, settings.draw_seed)
    if settings.redraw is not None:
        first = _drawn(whole, subsampled(whole, settings, settings.seed), settings, settings.seed)
        assignment = _with_unseen_test_rows(assignment, _seen_rows(whole, first), settings)
    return _capped(assignment, settings)


def choose_new_clients(train: Rows, count: int, seed: int) -> Array:
    """Whether each client is held out of the rounds."""
    candidates = np.flatnonzero(train.sizes())
    if count >= len(candidates):
        raise InputError(f"new_clients is {count}, but only {len(candidates)} clients have data")
    is_new = np.zeros(len(train.sizes()), bool)
    is_new[generator(seed, "new clients").choice(candidates, count, replace=False)] = True
    return is_new


def _drawn(whole: Dataset, dataset: Dataset, settings: DataSettings, seed: int) -> Assignment:
    if settings.partition is None:
        # A client that has none of the chosen classes is not part of this federation.
        owner, names = _natural_owners(dataset, settings.subsample.of_classes(whole, "data.subsample"))
        notes = [*client_notices(names), *disagreement_notices(dataset, owner, names)]
    else:
        # The rows of a group stay together: the partition sees only each group's first row.
        groups, _, group_of_row = _one_row_per_group(dataset)
        owner = _partitioned_owners(groups, settings.partition, seed)[group_of_row]
        names, notes = np.array([str(client) for client in range(settings.partition.clients)]), []
    split = _splits(dataset, owner, settings, seed)
    return Assignment(dataset, owner, split, names, notes + _unused_split_notices(dataset, split, settings))


def _listed(dataset: Dataset, length: int, partition: FilePartition, settings: DataSettings) -> Assignment:
    """`length` is that of the whole source, which the file's row numbers refer to."""
    listed = read_split_file(Path(partition.path), length)
    position = np.full(length, -1)
    position[dataset.row] = np.arange(len(dataset.y))
    is_kept = position[listed.rows] >= 0
    rows = position[listed.rows[is_kept]]
    owner, marks, notes = np.full(len(dataset.y), -1), dataset.split.copy(), []
    owner[rows] = listed.owner[is_kept]
    if listed.split is not None:
        marks[rows] = listed.split[is_kept]
    if not ((marks == TRAIN) & (owner >= 0)).any():
        raise InputError(f"{partition.path} gives no client a row to train on")
    _refuse_divided_groups(dataset, rows, marks, partition.path)
    unlisted = [code for code in (VAL, TEST) if code not in listed.splits and code not in marks[rows]]
    _deal_held_out_rows(
        owner, marks, dataset.classes_or_deciles(), len(listed.names), unlisted, settings.seed
    )

    order = np.concatenate([rows, np.setdiff1d(np.arange(len(owner)), rows)])
    place = np.argsort(order)
    in_order = replace(dataset, split=marks, member=None).take(order)
    split = _splits(in_order, owner[order], settings, settings.seed, listed.splits)[place]
    if ((dataset.split == TEST) & (owner >= 0) & (split != TEST)).any():
        dataset = replace(dataset, split=np.full_like(dataset.split, TRAIN))
        notes.append(
            f"{partition.path} trains or validates on the source's test rows: there is no central score."
        )
    return Assignment(dataset, owner, split, listed.names, notes, place)


def _refuse_divided_groups(dataset: Dataset, rows: Array, marks: Array, origin: str) -> None:
    if dataset.group is None:
        return
    assert dataset.row is not None
    _, first, group = np.unique(dataset.group[rows], return_index=True, return_inverse=True)
    if (is_apart := marks[rows] != marks[rows[first[group]]]).any():
        pair = rows[first[group[is_apart.argmax()]]], rows[is_apart.argmax()]
        one, other = (f"row {dataset.row[row]} in {SPLITS[marks[row]]}" for row in pair)
        raise InputError(f"{origin} puts {one} and {other}, but data.group says that they belong together")


def _one_row_per_group(dataset: Dataset) -> tuple[Dataset, Array, Array]:
    """The first row of each group, the numbers of those rows, and the index of each row's group."""
    if dataset.group is None:
        return dataset, np.arange(len(dataset.y)), np.arange(len(dataset.y))
    _, first_rows, group_of_row = np.unique(dataset.group, return_index=True, return_inverse=True)
    return dataset.take(first_rows), first_rows, group_of_row


def _natural_owners(dataset: Dataset, whole: Dataset) -> tuple[Array, Array]:
    """Each row's client, and the clients' ids. The ids come from `whole`, so subsampling drops none."""
    if dataset.member is not None:
        return dataset.member, np.array(dataset.members)
    assert dataset.client is not None
    assert whole.client is not None
    ids, _ = unique_values(whole.client[whole.has_client()])
    order = np.argsort(ids)
    owner = np.full(len(dataset.y), -1, np.int64)
    owned = dataset.has_client()
    owner[owned] = order[np.searchsorted(ids[order], dataset.client[owned])]
    return owner, ids.astype(str)


def _partitioned_owners(dataset: Dataset, partition: Partition, seed: int) -> Array:
    pool = dataset.split == TRAIN
    groups = partition.groups(dataset)
    owner = np.full(len(groups), -1, np.int64)
    try:
        owner[pool] = partition.owners(groups[pool], dataset.classes, generator(seed, "partition"))
    except InputError as error:
        if dataset.group is None:
            raise
        raise InputError(f"{error} With data.group, each group counts as one sample.") from None
    _deal_held_out_rows(owner, dataset.split, groups, partition.clients, (VAL, TEST), seed)
    return owner


def _deal_held_out_rows(
    owner: Array, marks: Array, labels: Array, clients: int, codes: Collection[int], seed: int
) -> None:
    """Fills in the `owner` of the rows that `marks` puts in these splits."""
    pool = marks == TRAIN
    for code in codes:
        if (marked := marks == code).any():
            random = generator(seed, "mirror", code)
            owner[marked] = assign_held_out_rows(labels[marked], owner[pool], labels[pool], clients, random)


def _group_order(dataset: Dataset, group_of_row: Array, fractions: Fractions) -> Array | None:
    """For each group, a number that grows with the `split.order` of its latest row."""
    if fractions.order is None:
        return None
    assert dataset.order is not None
    latest = np.zeros(group_of_row.max() + 1, np.int64)
    np.maximum.at(latest, group_of_row, order_ranks(dataset.order, fractions.order))
    return latest


def _splits(
    rows: Dataset, owner: Array, settings: DataSettings, seed: int, decided: Collection[int] = ()
) -> Array:
    """Each row's split. Val and test rows are held out only where a source or a join's member has none.

    Nor are any held out for the splits that are `decided`. The rows of a group stay together.
    """
    dataset, first_rows, group_of_row = _one_row_per_group(rows)
    split, owner, fractions = dataset.split.copy(), owner[first_rows], settings.fractions
    order = _group_order(rows, group_of_row, fractions)
    strata = dataset.classes_or_deciles() if fractions.stratify else None
    members = np.zeros(len(split), np.int64) if dataset.member is None else dataset.member
    marked = set(decided)
    if fractions.column is not None and dataset.member is not None:
        marked.update(split.tolist())  # a column marks the rows of all members, as it would in one file
    random = generator(seed, "split")
    if settings.partition is None and (split == TRAIN).all():
        members = np.zeros_like(members)  # one draw for all, as in one file with a client column
    for member in np.unique(members):
        is_member = members == member
        # A partition deals the held-out rows that name no client.
        own = split[is_member & dataset.has_client()] if settings.partition is None else split[is_member]
        val = 0 if VAL in marked or (own == VAL).any() else fractions.val
        test = 0 if TEST in marked or (own == TEST).any() else fractions.test
        pool = is_member & (split == TRAIN) & (owner >= 0)
        pool_strata, pool_order = (None if values is None else values[pool] for values in (strata, order))
        split[pool] = hold_out(owner[pool], val, test, random, pool_strata, pool_order)
    return split[group_of_row]


def _unused_split_notices(dataset: Dataset, split: Array, settings: DataSettings) -> list[str]:
    """The default shares give way to a source's own sets without a word, but these were asked for."""
    fractions = settings.fractions
    notices: list[str] = []
    for code, share in ((VAL, fractions.val), (TEST, fractions.test)):
        is_marked = (dataset.has_client() & (dataset.split == code)).any()
        if fractions.column is not None and share and is_marked:
            name = SPLITS[code]
            notices.append(f"data.split.{name} is not used, since {fractions.column!r} marks {name} rows.")
    if fractions.order is not None and (split == dataset.split).all():
        notices.append(Caution("data.split.order has no effect, since the source has its own splits."))
    return notices


def _seen_rows(whole: Dataset, assignment: Assignment) -> Array:
    """For each row of the source, whether it or a row of its group is trained or validated on."""
    assert assignment.dataset.row is not None
    seen = np.zeros(len(whole.y), bool)
    seen[assignment.dataset.row[(assignment.owner >= 0) & (assignment.split != TEST)]] = True
    return seen if whole.group is None else np.isin(whole.group, whole.group[seen])


def _with_unseen_test_rows(assignment: Assignment, seen: Array, settings: DataSettings) -> Assignment:
    """Each test row that is `seen` changes places with an unseen row of its class.

    Where a class runs out of unseen rows, the rest become training rows. Rows of other classes would change
    the clients' mix of classes.
    """
    assert settings.partition
    groups, first_rows, group_of_row = _one_row_per_group(assignment.dataset)
    owner, split = assignment.owner[first_rows], assignment.split[first_rows]
    labels, is_seen = settings.partition.groups(groups), seen[groups.row]
    is_tested = (owner >= 0) & (split == TEST)
    is_spare = (groups.split == TRAIN) & ~is_tested & ~is_seen
    random = generator(settings.draw_seed, "unseen")
    for label in np.unique(labels[is_tested & is_seen]):
        wrong = random.permutation(np.flatnonzero(is_tested & is_seen & (labels == label)))
        spare = random.permutation(np.flatnonzero(is_spare & (labels == label)))[: len(wrong)]
        split[wrong[len(spare) :]] = TRAIN
        wrong = wrong[: len(spare)]
        for column in (owner, split):
            column[wrong], column[spare] = column[spare], column[wrong]
    notes = list(assignment.notes)
    if np.count_nonzero((owner >= 0) & (split == TEST)) < np.count_nonzero(is_tested):
        notes.append(
            "The redrawn clients have fewer test rows, since some classes have too few rows that the first "
            "draw did not train or validate on."
        )
    return replace(assignment, owner=owner[group_of_row], split=split[group_of_row], notes=notes)


def _capped(assignment: Assignment, settings: DataSettings) -> Assignment:
    owner = assignment.owner
    for code, name in enumerate(SPLITS):
        if (most := getattr(settings.max_samples, name)) is not None:
            rows = np.flatnonzero((assignment.split == code) & (owner >= 0))
            if assignment.place is not None:
                rows = rows[np.argsort(assignment.place[rows])]
            ranks = random_ranks(owner[rows], generator(settings.draw_seed, "cap", name))
            owner = owner.copy()
            owner[rows[ranks >= most]] = -1
    return replace(assignment, owner=owner)
