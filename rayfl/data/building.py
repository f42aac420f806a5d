"""Builds the federation that a `data` section describes: load, assign the rows, decode, shift."""

from dataclasses import replace

import numpy as np

from rayfl.core.errors import InputError
from rayfl.core.randomness import generator
from rayfl.data import limits
from rayfl.data.assignment import assign, load_source, subsampled
from rayfl.data.column_checks import column_notices, row_number_notices
from rayfl.data.dataset import TEST, TRAIN, Array, Dataset
from rayfl.data.features import encode
from rayfl.data.federation import JACKKNIFE_BLOCKS, Federation, Rows
from rayfl.data.images import decode
from rayfl.data.label_checks import check_classes, class_count_notice, class_notices
from rayfl.data.settings import DataSettings, Normalization
from rayfl.data.shifts import Shift, ShiftedClient
from rayfl.data.split_files import split_file_text


def build_federation(settings: DataSettings, targets: bool = False) -> Federation:
    """With `targets`, each label is a float32 number, and there are no classes."""
    try:
        return _build(settings, targets)
    except MemoryError:  # the limits are estimates, and a cap on the process may be lower
        raise InputError(
            f"data: {settings.source.name} does not fit in the memory that this process may use. "
            "Use a part of the data."
        ) from None


def split_as_text(settings: DataSettings, targets: bool = False) -> str:
    """The federation's split, in the form that the partition `file` reads."""
    whole = load_source(settings, targets)
    assignment = assign(whole, subsampled(whole, settings, settings.draw_seed), settings)
    assert assignment.dataset.row is not None
    return split_file_text(assignment.names, assignment.rows_by_split(), assignment.dataset.row)


def _build(settings: DataSettings, targets: bool) -> Federation:
    whole = load_source(settings, targets)
    dataset = subsampled(whole, settings, settings.draw_seed)
    notes = [*dataset.notes, *row_number_notices(whole)]
    if dataset.classes and dataset.x.dtype.kind != "T":  # the classes of instructions are only their tasks
        check_classes(whole, settings.source.name)
        notes += class_notices(dataset, settings.source.name, settings.label or "label")
    assignment = assign(whole, dataset, settings)
    notes += assignment.notes

    # The source's test rows come last, so that they do not renumber the others, and last of all those that no
    # client holds. Any other row that no client holds is dropped.
    is_central = assignment.dataset.split == TEST
    held = assignment.owner >= 0
    blocks = (held & ~is_central, held & is_central, ~held & is_central)
    kept = np.concatenate([np.flatnonzero(block) for block in blocks])
    central = np.argsort(kept)[is_central[np.sort(kept)]]
    assignment = assignment.take(kept)
    dataset, split = assignment.dataset, assignment.split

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

    splits = assignment.rows_by_split()
    if settings.shift:
        limits.require_memory(dataset.x.nbytes, "data.shift: the shifted samples", "Set data.subsample.")
    if settings.shift and len(central):
        dataset, central = _with_central_apart(dataset, central, int(held.sum()))
    jackknife_block = _jackknife_blocks(whole, settings.seed)[dataset.row]
    for place, shift in enumerate(settings.shift):
        dataset = _shifted(dataset, splits, shift, (settings.draw_seed, "shift", place))
    scale, offset = _scaling(dataset.x, settings.normalize)
    return Federation(
        dataset.x,
        dataset.y,
        splits,
        assignment.names,
        dataset.classes,
        scale,
        offset,
        settings.augment,
        encoding,
        dataset.notes,
        central=central,
        jackknife_block=jackknife_block,
    )


def _jackknife_blocks(whole: Dataset, seed: int) -> Array:
    """A row is in the same block under any partition, and so is the rest of its group."""
    blocks = generator(seed, "jackknife").integers(JACKKNIFE_BLOCKS, size=len(whole.y), dtype=np.uint8)
    return blocks if whole.group is None else blocks[np.unique(whole.group, return_inverse=True)[1]]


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
