"""Reads the source of a `data` section, and keeps the rows that the section asks for."""

from dataclasses import replace

import numpy as np

from rayfl.core.errors import InputError
from rayfl.core.labels import LabelKind
from rayfl.data.array_fields import lists_as_columns
from rayfl.data.cleaning import with_merged_classes, without_incomplete_rows
from rayfl.data.dataset import TRAIN, Dataset
from rayfl.data.features import records
from rayfl.data.partitions import PARTITIONS, FilePartition, Iid, SizeSkew
from rayfl.data.settings import DataSettings


def load_source(settings: DataSettings, labels: LabelKind) -> Dataset:
    columns = replace(
        settings.columns,
        targets=labels is not LabelKind.CLASS,
        has_optional_label=labels is LabelKind.NEXT_TOKENS,
    )
    if columns.further_labels and not columns.targets:
        raise InputError("data.label lists several columns, which needs task: multilabel or task: regression")
    whole = settings.source.dataset(columns, settings.seed)
    if table := lists_as_columns(whole.x):
        whole = replace(whole, x=records(table))
    if settings.classes:
        whole = with_merged_classes(whole, settings.classes)
    if whole.y.ndim > 1:
        _refuse_dealing_by_label(settings, whole)
    return replace(whole, row=np.arange(len(whole.y)))


def subsampled(whole: Dataset, settings: DataSettings, seed: int) -> Dataset:
    dataset = without_incomplete_rows(whole) if settings.missing == "drop" else whole
    dataset = settings.subsample.keep(dataset, "data.subsample", seed)
    if not (dataset.split == TRAIN).any():
        raise InputError(f"data.split: no row of {settings.source.name} is marked train")
    return dataset


def _refuse_dealing_by_label(settings: DataSettings, whole: Dataset) -> None:
    partition = settings.partition
    is_built_in = partition and partition.name in PARTITIONS.entries
    if partition and is_built_in and not isinstance(partition, Iid | SizeSkew | FilePartition):
        whole.require_classes(f"data.partition: {partition.name}")
    if settings.fractions.stratify:
        whole.require_classes("data.split.stratify")
