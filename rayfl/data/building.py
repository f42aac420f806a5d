"""Builds the federation that a `data` section describes: load, partition, split, shift.

Each stage has its own random stream, and nothing about training or validation rows depends on the
labels of a source's own test rows.
"""

import numpy as np

from rayfl.core.errors import InputError
from rayfl.core.randomness import generator
from rayfl.data.dataset import SPLITS, TEST, TRAIN, VAL, Array, Dataset
from rayfl.data.federation import Federation, Rows
from rayfl.data.settings import DataSettings, Normalization
from rayfl.data.splits import Fractions, hold_out, mirror


def build_federation(settings: DataSettings) -> Federation:
    dataset = settings.source.load(settings.columns, settings.seed)
    if not (dataset.split == TRAIN).any():
        raise InputError(f"data.split: no row of {settings.source.name} is marked train")
    if settings.augment and dataset.x.ndim != 4:
        raise InputError(f"data.augment needs images, but a sample has shape {dataset.x.shape[1:]}")
    owner, names = _owners(dataset, settings)
    split = _splits(dataset, owner, settings)
    splits = {name: _rows(np.where(split == code, owner, -1), len(names)) for code, name in enumerate(SPLITS)}
    _shift(dataset, splits, settings)
    scale, offset = _scaling(dataset.x, settings.normalize)
    return Federation(dataset.x, dataset.y, splits, names, dataset.classes, scale, offset, settings.augment)


def _owners(dataset: Dataset, settings: DataSettings) -> tuple[Array, Array]:
    """Each row's client (-1 for none), and the clients' ids."""
    if settings.partition is None:
        assert dataset.client is not None
        ids, owner = np.unique(dataset.client, return_inverse=True)
        return owner, ids.astype(str)

    clients, pool = settings.partition.clients, dataset.split == TRAIN
    owner = np.full(len(dataset.y), -1, np.int64)
    owner[pool] = settings.partition.assign(dataset.y[pool], generator(settings.seed, "partition"))
    for code in (VAL, TEST):
        if (marked := dataset.split == code).any():
            random = generator(settings.seed, "mirror", code)
            owner[marked] = mirror(dataset.y[marked], owner[pool], dataset.y[pool], clients, random)
    return owner, np.array([str(client) for client in range(clients)])


def _splits(dataset: Dataset, owner: Array, settings: DataSettings) -> Array:
    split = dataset.split.copy()
    if isinstance(settings.split, Fractions):
        val = 0 if (split == VAL).any() else settings.split.val
        test = 0 if (split == TEST).any() else settings.split.test
        pool = (split == TRAIN) & (owner >= 0)
        split[pool] = hold_out(owner[pool], val, test, generator(settings.seed, "split"))
    return split


def _rows(owner: Array, clients: int) -> Rows:
    held = np.flatnonzero(owner >= 0)
    numbers = held[np.argsort(owner[held], kind="stable")]
    return Rows(numbers, np.searchsorted(owner[numbers], np.arange(clients + 1)))


def _shift(dataset: Dataset, splits: dict[str, Rows], settings: DataSettings) -> None:
    if settings.shift is None:
        return
    x, y = dataset.x, dataset.y
    settings.shift.check(x, len(dataset.classes))
    for name, split in splits.items():
        for client in np.flatnonzero(split.sizes()).tolist():
            rows, random = split.of(client), generator(settings.seed, "shift", client, name)
            x[rows], y[rows] = settings.shift.apply(x[rows], y[rows], client, random)


def _scaling(x: Array, normalize: Normalization) -> tuple[Array | None, Array | None]:
    if x.dtype != np.uint8:
        if (normalize.mean, normalize.std) != (Normalization().mean, Normalization().std):
            raise InputError("data.normalize applies to 8-bit images, and these samples are used as they are")
        return None, None
    if not {len(normalize.mean), len(normalize.std)} <= {1, x.shape[1]}:
        raise InputError(f"data.normalize: give one value, or one for each of the {x.shape[1]} channels")
    mean, std = (np.array(values, np.float32)[:, None, None] for values in (normalize.mean, normalize.std))
    return 1 / (255 * std), -mean / std
