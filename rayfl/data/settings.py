"""An experiment's `data` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from rayfl.core.errors import InputError
from rayfl.core.options import Options, one_or_many
from rayfl.core.randomness import seed_of
from rayfl.data.augmentations import AUGMENTATIONS, Augmentation
from rayfl.data.dataset import ClassName
from rayfl.data.images import Size
from rayfl.data.partitions import PARTITIONS, FilePartition, Partition, SpuriousGroups
from rayfl.data.shifts import SHIFTS, Shift
from rayfl.data.sources import parse_source
from rayfl.data.sources.source import ColumnName, Columns, Source
from rayfl.data.splits import Fractions
from rayfl.data.subsampling import Subsample
from rayfl.data.tokens import Tokens


class Normalization(Options):
    """8-bit images become (x / 255 − mean) / std, with one value for all channels or one for each."""

    mean: Annotated[tuple[float, ...], one_or_many] = (0.5,)
    std: Annotated[tuple[PositiveFloat, ...], one_or_many] = (0.5,)


class SampleCaps(Options):
    """The most rows that a client keeps in each split."""

    train: PositiveInt | None = None
    val: PositiveInt | None = None
    test: PositiveInt | None = None

    @model_validator(mode="before")
    @classmethod
    def _a_number_is_for_training(cls, given: Any) -> Any:
        return {"train": given} if isinstance(given, int | float) else given


def _fractions_or_column(given: Any) -> Any:
    return given if isinstance(given, str) else Fractions.model_validate(given)


@BeforeValidator
def _as_list(given: Any) -> Any:
    """A single item needs no brackets. `null` items are dropped, so that a sweep can switch an item off."""
    items = given if isinstance(given, list | tuple) else [given]
    return [item for item in items if item is not None]


def _one_or_several_names(given: Any) -> Any:
    if not isinstance(given, list | tuple):
        if not (given is None or isinstance(given, str) or type(given) is int):
            raise InputError(f"expected the name of a column, or a list of names, not {given!r}")
        return None if given is None else str(given)
    names = tuple(filter(None, map(_one_or_several_names, given)))
    if (
        len(names) < len(given)
        or not all(isinstance(name, str) for name in names)
        or len(set(names)) < len(names)
    ):
        raise InputError(f"expected a list of different columns, not {given!r}")
    return names if len(names) > 1 else next(iter(names), None)


def _size(given: Any) -> Any:
    return (given, given) if isinstance(given, int) and not isinstance(given, bool) else given


class DataSettings(Options):
    seed: NonNegativeInt = 0
    source: Annotated[Source, BeforeValidator(parse_source)] = Field("digits", validate_default=True)
    input: Annotated[tuple[ColumnName, ...], one_or_many] = ()
    ignore: Annotated[tuple[ColumnName, ...], one_or_many] = ()
    categorical: Annotated[tuple[ColumnName, ...], one_or_many] = ()
    text: Annotated[tuple[ColumnName, ...], one_or_many, Field(max_length=2)] = ()
    tokens: Tokens = Tokens()
    label: Annotated[str | tuple[ColumnName, ...] | None, BeforeValidator(_one_or_several_names)] = None
    # Each class, with the source's labels that it stands for.
    classes: dict[ColumnName, Annotated[tuple[ClassName, ...], one_or_many, Field(min_length=1)]] | None = (
        Field(None, min_length=2)
    )
    missing: Literal["fill", "drop"] = "fill"
    # `all_clients` also learns from the new clients, as folders from release 1 did.
    scaling: Literal["pooled", "client", "all_clients"] = "pooled"
    client: ColumnName | None = None
    group: ColumnName | None = None
    attribute: ColumnName | None = None
    subsample: Subsample = Subsample()
    resize: Annotated[tuple[PositiveInt, PositiveInt] | None, BeforeValidator(_size)] = Field(
        None, validate_default=True
    )
    partition: Annotated[Partition | None, PARTITIONS.validator("iid")] = Field(None, validate_default=True)
    shift: Annotated[tuple[Annotated[Shift, SHIFTS.validator()], ...], _as_list] = ()
    split: Annotated[Fractions | str, BeforeValidator(_fractions_or_column)] = Fractions()
    max_samples: SampleCaps = SampleCaps()
    # Draws other clients. No row that is trained or validated on without it becomes a test row.
    redraw: NonNegativeInt | None = None
    augment: Annotated[tuple[Annotated[Augmentation, AUGMENTATIONS.validator()], ...], _as_list] = ()
    normalize: Normalization = Normalization()

    @model_validator(mode="before")
    @classmethod
    def _empty_keys_take_defaults(cls, given: Any) -> Any:
        if isinstance(given, dict):
            return {
                key: value for key, value in given.items() if value is not None or key not in cls.model_fields
            }
        return given

    @field_validator("resize")
    @classmethod
    def _default_to_the_sources_size(cls, given: Size | None, info: ValidationInfo) -> Size | None:
        if given is None and "source" in info.data:
            return info.data["source"].size
        return given

    @field_validator("partition")
    @classmethod
    def _iid_without_natural_clients(cls, given: Partition | None, info: ValidationInfo) -> Partition | None:
        source = info.data.get("source")
        has_clients = source is not None and source.has_clients_under(info.data.get("text", ()))
        natural = info.data.get("client") is not None or has_clients
        return PARTITIONS.parse("iid") if given is None and not natural else given

    @model_validator(mode="after")
    def _no_setting_is_ignored(self) -> Self:
        is_listed = isinstance(self.partition, FilePartition)  # the column is then only kept from the inputs
        if self.client is not None and self.partition is not None and not is_listed:
            raise InputError("client and partition both say who holds each sample; keep one")
        if self.attribute is not None and not isinstance(self.partition, SpuriousGroups):
            raise InputError("attribute is read only by the partition `spurious`")
        if self.redraw is not None and (reason := self.why_clients_are_fixed):
            raise InputError(f"redraw cannot draw other clients, since {reason}")
        self.source.accept(self.columns)
        return self

    @property
    def why_clients_are_fixed(self) -> str | None:
        if self.partition is None:
            return "the source says which client holds each row"
        if isinstance(self.partition, FilePartition):
            return "a file lists each client's rows"
        return None if self.fractions.order is None else "data.split.order says which rows are held out"

    @property
    def draw_seed(self) -> int:
        """Of all that `redraw` draws again: the subsample, the partition, the split and the shifts."""
        return self.seed if self.redraw is None else seed_of(self.seed, "redraw", self.redraw)

    @property
    def fractions(self) -> Fractions:
        """`split`, with a bare name of a column written out."""
        return Fractions(column=self.split) if isinstance(self.split, str) else self.split

    @property
    def usual_task(self) -> str:
        return "classification" if self.text else self.source.usual_task

    @property
    def columns(self) -> Columns:
        label, *further = self.label if isinstance(self.label, tuple) else (self.label,)
        return Columns(
            self.input,
            label,
            self.client,
            self.fractions.column,
            self.attribute,
            self.group,
            self.categorical,
            self.ignore,
            order=self.fractions.order,
            text=self.text,
            further_labels=tuple(filter(None, further)),
            tokens=self.tokens,
        )
