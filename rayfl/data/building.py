"""Builds the federation that a `data` section describes: load, assign the rows, decode, shift."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rayfl.core.errors import InputError
from rayfl.core.labels import LabelKind
from rayfl.core.packing import Packing
from rayfl.core.randomness import generator
from rayfl.data import limits
from rayfl.data.array_fields import array_fields, pack, plain_columns
from rayfl.data.assignment import Assignment, assign, choose_new_clients
from rayfl.data.client_scaling import ClientScaling
from rayfl.data.column_checks import column_notices, row_number_notices
from rayfl.data.dataset import TEST, TRAIN, Array, Dataset
from rayfl.data.features import encode
from rayfl.data.federation import JACKKNIFE_BLOCKS, Federation, Rows
from rayfl.data.images import decode
from rayfl.data.label_checks import check_classes, class_count_notice, class_notices
from rayfl.data.loading import load_source, subsampled
from rayfl.data.settings import DataSettings, Normalization
from rayfl.data.shifts import Shift, ShiftedClient
from rayfl.data.split_files import split_file_text
from rayfl.data.tokens import Tokens


def build_federation(
    settings: DataSettings, targets: LabelKind | bool = False, new_clients: int = 0
) -> Federation:
    """`targets` may be True for numbers. A table's encoding learns nothing from the new clients."""
    if isinstance(targets, bool):
        targets = LabelKind.NUMBERS if targets else LabelKind.CLASS
    try:
        return _build(settings, targets, new_clients)
    except MemoryError:  # the limits are estimates, and a cap on the process may be lower
        raise InputError(
            f"data: {settings.source.name} does not fit in the memory that this process may use. "
            "Use a part of the data."
        ) from None


def split_as_text(settings: DataSettings, labels: LabelKind = LabelKind.CLASS) -> str:
    """The federation's split, in the form that the partition `file` reads."""
    whole = load_source(settings, labels)
    assignment = assign(whole, subsampled(whole, settings, settings.draw_seed), settings)
    assert assignment.dataset.row is not None
    return split_file_text(assignment.names, assignment.rows_by_split(), assignment.dataset.row)


def _build(settings: DataSettings, labels: LabelKind, new_clients: int) -> Federation:
    whole = load_source(settings, labels)
    dataset = subsampled(whole, settings, settings.draw_seed)
    notes = [*dataset.notes, *row_number_notices(whole)]
    if dataset.classes and not dataset.holds_instructions:  # the classes of instructions are only their tasks
        check_classes(whole, settings.source.name)
        notes += class_notices(dataset, settings.source.name, settings.columns.landmark)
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

    splits = assignment.rows_by_split()
    _refuse_unused_settings(settings, dataset)
    table = _Table(dataset.x, [])
    if dataset.x.dtype.names:
        is_new = choose_new_clients(splits["train"], new_clients, settings.seed)
        table = _encoded_table(assignment, settings, is_new)
    x, image_notes = decode(table.x, settings.resize, split == TRAIN)
    dataset = replace(dataset, x=x, notes=(*notes, *table.notes, *image_notes))
    if settings.shift and (x.dtype.kind == "T" or (table.packing and table.packing.step)):
        raise InputError("data.shift changes images and labels, and does not apply to text or sequences")
    if (settings.shift or settings.augment) and dataset.y.ndim > 2:
        key = "shift" if settings.shift else "augment"
        raise InputError(f"data.{key} would change an image and not its mask, so it does not apply here")
    if settings.augment and dataset.x.ndim != 4:
        raise InputError(f"data.augment needs images, but a sample has shape {dataset.x.shape[1:]}")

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
        table.encoding,
        dataset.notes,
        central=central,
        jackknife_block=jackknife_block,
        packing=table.packing,
        label_names=dataset.label_columns,
        text_unit=dataset.text_unit,
        client_scaling=table.client_scaling,
    )


class _Table(NamedTuple):
    x: Array
    notes: list[str]
    encoding: dict[str, Any] | None = None
    packing: Packing | None = None
    client_scaling: ClientScaling | None = None


def _encoded_table(assignment: Assignment, settings: DataSettings, is_new: Array) -> _Table:
    dataset, owner, is_trained = assignment.dataset, assignment.owner, assignment.split == TRAIN
    notes = [class_count_notice(dataset, is_trained)] if dataset.classes else []
    x, encoding, by_client = None, None, None
    if plain_columns(dataset.x):
        notes += column_notices(dataset, assignment.split)
        is_pooled = is_trained if settings.scaling == "all_clients" else is_trained & ~is_new[owner]
        whose = "each client's own" if settings.scaling == "client" else "the"
        x, encoding, table_notes = encode(dataset.x, is_pooled, whose)
        notes += table_notes
        if settings.scaling == "client":
            by_client = ClientScaling.fit(dataset.x, encoding["features"], owner, is_trained, len(is_new))
            by_client.apply(x, dataset.x, encoding["features"], owner)
    if x is not None and not array_fields(dataset.x):
        return _Table(x, notes, encoding, None, by_client)
    rows, packing = pack(dataset.x, x)
    return _Table(rows, notes, encoding, packing, by_client)


def _refuse_unused_settings(settings: DataSettings, dataset: Dataset) -> None:
    if settings.scaling == "client" and not plain_columns(dataset.x):
        raise InputError("data.scaling applies to the columns of a table, which these samples are not")
    if settings.tokens != Tokens() and (dataset.x.dtype.kind != "T" or dataset.holds_instructions):
        raise InputError(
            "data.tokens applies to data.text, plain text and LEAF's text, and this is other data"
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
