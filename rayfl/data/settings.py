"""An experiment's `data` section."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, model_validator

from rayfl.core.errors import InputError
from rayfl.core.options import Options, one_or_many
from rayfl.data.augmentations import AUGMENTATIONS, Augmentation
from rayfl.data.partitions import PARTITIONS, Partition
from rayfl.data.shifts import SHIFTS, Shift
from rayfl.data.sources import SOURCES
from rayfl.data.sources.source import Columns, Source
from rayfl.data.splits import Fractions


class Normalization(Options):
    """8-bit images become (x / 255 − mean) / std, with one value for all channels or one for each."""

    mean: Annotated[tuple[float, ...], one_or_many] = (0.5,)
    std: Annotated[tuple[PositiveFloat, ...], one_or_many] = (0.5,)


def _fractions_or_column(given: Any) -> Any:
    return given if isinstance(given, str) else Fractions.model_validate(given)


class DataSettings(Options):
    seed: NonNegativeInt = 0
    source: Annotated[Source, SOURCES.validator()] = Field("digits", validate_default=True)
    input: Annotated[tuple[str, ...], one_or_many] = ()
    label: str | None = None
    client: str | None = None
    partition: Annotated[Partition | None, PARTITIONS.validator("iid")] = None
    shift: Annotated[Shift | None, SHIFTS.validator()] = None
    split: Annotated[Fractions | str, BeforeValidator(_fractions_or_column)] = Fractions()
    augment: Annotated[tuple[Annotated[Augmentation, AUGMENTATIONS.validator()], ...], one_or_many] = ()
    normalize: Normalization = Normalization()

    @model_validator(mode="before")
    @classmethod
    def _partition_by_default(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("client") is None and given.get("partition") is None:
            return {**given, "partition": "iid"}
        return given

    @model_validator(mode="after")
    def _no_setting_is_ignored(self) -> Self:
        if self.client is not None and self.partition is not None:
            raise InputError("client and partition both say who holds each sample; keep one")
        if self.columns != Columns() and not self.source.has_columns:
            key = next(key for key, value in vars(self.columns).items() if value not in (None, ()))
            raise InputError(f"{key} names a column of a file, but the source {self.source.name} has none")
        if leaked := {self.label, self.columns.split} & set(self.input):
            raise InputError(f"input lists {leaked.pop()!r}, which is the label or the split")
        return self

    @property
    def columns(self) -> Columns:
        return Columns(
            self.input, self.label, self.client, self.split if isinstance(self.split, str) else None
        )
