"""Builds the federation that a `data` section describes: load, subsample, partition, split, decode, shift.

Each stage has its own random stream, and nothing about training or validation rows depends on the
labels of a source's own test rows.
"""

from dataclasses import replace

import numpy as np

from rayfl.core.errors import InputError
from rayfl.core.notices import Caution
from rayfl.core.randomness import generator
from rayfl.data import limits
from rayfl.data.client_checks import disagreement_notices
from rayfl.data.column_checks import column_notices, row_number_notices
from rayfl.data.dataset import SPLITS, TEST, TRAIN, VAL, Array, Dataset
from rayfl.data.features import encode
from rayfl.data.federation import Federation, Rows
from rayfl.data.images import decode
from rayfl.data.label_checks import check_classes, class_count_notice, class_notices, client_notices
from rayfl.data.ordering import order_ranks
from rayfl.data.partitions import Partition
from rayfl.data.parts import unique_values
from rayfl.data.settings import DataSettings, Normalization
from rayfl.data.shifts import Shift, ShiftedClient
from rayfl.data.splits import Fractions, assign_held_out_rows, hold_out


def build_federation(settings: DataSettings, targets: bool = False) -> Federation:
    """With `targets`, each label is a float32 number, and there are no classes."""
    try:
        return _build(settings, targets)
    except MemoryError:  # the limits are estimates, and a cap on the process may be lower
        raise InputError(
            f"data: {settings.source.name} does not fit in the memory that this process may use. "
            "Use a part of the data."
        ) from None


def _build(settings: DataSettings, targets: bool) -> Federation:
    whole = settings.source.dataset(replace(settings.columns, targets=targets), settings.seed)
    dataset = settings.subsample.keep(whole, "data.subsample", settings.seed)
    if not (dataset.split == TRAIN).any():
        raise InputError(f"data.split: no row of {settings.source.name} is marked train")
    notes = [*dataset.notes, *row_number_notices(whole)]
    if dataset.classes and dataset.x.dtype.kind != "T":  # the classes of instructions are only their tasks
        check_classes(whole, settings.source.name)
        notes += class_notices(dataset, settings.source.name, settings.label or "label")
    # The rows of a group stay together: the partition and the split see only each group's first row.
    groups, first_rows, group_of_row = _one_row_per_group(dataset)
    if settings.partition is None:
        # A client that has none of the chosen classes is not part of this federation.
        owner, names = _natural_owners(dataset, settings.subsample.of_classes(whole, "data.subsample"))
        notes += client_notices(names)
        notes += disagreement_notices(dataset, owner, names)
    else:
        owner, names = _partitioned_owners(groups, settings.partition, settings.seed)
        owner = owner[group_of_row]
    order = _group_order(dataset, group_of_row, settings.fractions)
    split = _splits(groups, owner[first_rows], order, settings)[group_of_row]
    notes += _unused_split_notices(dataset, split, settings.fractions)

    # The source's test rows come last, so that they do not renumber the others, and last of all those that no
    # client holds. Any other row that no client holds is dropped.
    is_central = dataset.split == TEST
    held = owner >= 0
    blocks = (held & ~is_central, held & is_central, ~held & is_central)
    kept = np.concatenate([np.flatnonzero(block) for block in blocks])
    central = np.argsort(kept)[is_central[np.sort(kept)]]
    dataset = dataset.take(kept)
    owner, split = owner[kept], split[kept]

    x = dataset.x
    encoding = None
    if x.dtype.names:
        if dataset.classes:
            notes.append(class_count_notice(dataset, split == TRAIN))
        notes += column_notices(dataset, split)
        x, encoding, table_notes = encode(x, split == TRAIN)
        notes += table_notes
    x, image_notes = decode(x, settings.resize, split == TRAIN)
    dataset = replace(dataset, x=x, notes=(*notes, *image_notes))
    if settings.shift and settings.source.is_text:
        raise InputError("data.shift changes images and labels, and does not apply to text")
    if settings.augment and dataset.x.ndim != 4:
        raise InputError(f"data.augment needs images, but a sample has shape {dataset.x.shape[1:]}")

    splits = {
        name: _rows_by_client(np.where(split == code, owner, -1), len(names))
        for code, name in enumerate(SPLITS)
    }
    if settings.shift:
        limits.require_memory(dataset.x.nbytes, "data.shift: the shifted samples", "Set data.subsample.")
    if settings.shift and len(central):
        dataset, central = _with_central_apart(dataset, central, int(held.sum()))
    for place, shift in enumerate(settings.shift):
        dataset = _shifted(dataset, splits, shift, (settings.seed, "shift", place))
    scale, offset = _scaling(dataset.x, settings.normalize)
    return Federation(
        dataset.x,
        dataset.y,
        splits,
        names,
        dataset.classes,
        scale,
        offset,
        settings.augment,
        encoding,
        dataset.notes,
        central=central,
    )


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


def _partitioned_owners(dataset: Dataset, partition: Partition, seed: int) -> tuple[Array, Array]:
    """Each row's client (-1 for none), and the clients' ids."""
    clients = partition.clients
    pool = dataset.split == TRAIN
    groups = partition.groups(dataset)
    owner = np.full(len(groups), -1, np.int64)
    try:
        owner[pool] = partition.owners(groups[pool], dataset.classes, generator(seed, "partition"))
    except InputError as error:
        if dataset.group is None:
            raise
        raise InputError(f"{error} With data.group, each group counts as one sample.") from None
    for code in (VAL, TEST):
        marked = dataset.split == code
        if marked.any():
            random = generator(seed, "mirror", code)
            owner[marked] = assign_held_out_rows(groups[marked], owner[pool], groups[pool], clients, random)
    return owner, np.array([str(client) for client in range(clients)])


def _group_order(dataset: Dataset, group_of_row: Array, fractions: Fractions) -> Array | None:
    """For each group, a number that grows with the `split.order` of its latest row."""
    if fractions.order is None:
        return None
    assert dataset.order is not None
    latest = np.zeros(group_of_row.max() + 1, np.int64)
    np.maximum.at(latest, group_of_row, order_ranks(dataset.order, fractions.order))
    return latest


def _splits(dataset: Dataset, owner: Array, order: Array | None, settings: DataSettings) -> Array:
    """Each row's split. Val and test rows are held out only where a source or a join's member has none."""
    split = dataset.split.copy()
    fractions = settings.fractions
    strata = dataset.classes_or_deciles() if fractions.stratify else None
    members = np.zeros(len(split), np.int64) if dataset.member is None else dataset.member
    # A column marks the rows of all members, as it would in one file.
    marked = set(split.tolist()) if fractions.column is not None and dataset.member is not None else set()
    random = generator(settings.seed, "split")
    if settings.partition is None and (split == TRAIN).all():
        members = np.zeros_like(members)  # one draw for all, as in one file with a client column
    for member in np.unique(members):
        rows = members == member
        # A partition deals the held-out rows that name no client.
        own = split[rows & dataset.has_client()] if settings.partition is None else split[rows]
        val = 0 if VAL in marked or (own == VAL).any() else fractions.val
        test = 0 if TEST in marked or (own == TEST).any() else fractions.test
        pool = rows & (split == TRAIN) & (owner >= 0)
        pool_strata, pool_order = (None if values is None else values[pool] for values in (strata, order))
        split[pool] = hold_out(owner[pool], val, test, random, pool_strata, pool_order)
    return split


def _unused_split_notices(dataset: Dataset, split: Array, fractions: Fractions) -> list[str]:
    """The default shares give way to a source's own sets without a word, but these were asked for."""
    notices: list[str] = []
    for code, share in ((VAL, fractions.val), (TEST, fractions.test)):
        is_marked = (dataset.has_client() & (dataset.split == code)).any()
        if fractions.column is not None and share and is_marked:
            name = SPLITS[code]
            notices.append(f"data.split.{name} is not used, since {fractions.column!r} marks {name} rows.")
    if fractions.order is not None and (split == dataset.split).all():
        notices.append(Caution("data.split.order has no effect, since the source has its own splits."))
    return notices


def _rows_by_client(owner: Array, clients: int) -> Rows:
    held = np.flatnonzero(owner >= 0)
    numbers = held[np.argsort(owner[held], kind="stable")]
    return Rows(numbers, np.searchsorted(owner[numbers], np.arange(clients + 1)))


def _with_central_apart(dataset: Dataset, central: Array, held: int) -> tuple[Dataset, Array]:
    """The clients' `held` rows, followed by copies of the central rows, which no shift will change."""
    return dataset.take(np.concatenate([np.arange(held), central])), held + np.arange(len(central))


def _shifted(dataset: Dataset, splits: dict[str, Rows], shift: Shift, key: tuple[int | str, ...]) -> Dataset:
    """Central rows follow `prepare`, which may change shapes and classes, but have no effect on it."""
    held = sum(len(rows.numbers) for rows in splits.values())
    own = shift.prepare(dataset.take(slice(held)))
    dataset = shift.prepare(dataset) if held < len(dataset.y) else own
    x = np.ascontiguousarray(np.concatenate([own.x, dataset.x[held:]]))
    y = np.concatenate([own.y, dataset.y[held:]])
    for name, split in splits.items():
        for client in np.flatnonzero(split.sizes()).tolist():
            shifted_client = ShiftedClient(
                client, len(dataset.classes), generator(*key, client), generator(*key, client, name)
            )
            rows = split.of(client)
            x[rows], y[rows] = shift.apply(x[rows], y[rows], shifted_client)
    return replace(dataset, x=x, y=y)


def _scaling(x: Array, normalize: Normalization) -> tuple[Array | None, Array | None]:
    if x.dtype != np.uint8:
        if (normalize.mean, normalize.std) != (Normalization().mean, Normalization().std):
            raise InputError("data.normalize applies to 8-bit images, which these samples are not")
        return None, None
    if not {len(normalize.mean), len(normalize.std)} <= {1, x.shape[1]}:
        raise InputError(f"data.normalize: give one value, or one for each of the {x.shape[1]} channels")
    mean, std = (np.array(values, np.float32)[:, None, None] for values in (normalize.mean, normalize.std))
    return 1 / (255 * std), -mean / std
