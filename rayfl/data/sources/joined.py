"""Several sources as one federation."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from rayfl.core.errors import InputError
from rayfl.core.options import Options, one_or_many
from rayfl.core.randomness import seed_of
from rayfl.data.dataset import Dataset
from rayfl.data.joining import join_datasets, shared_classes
from rayfl.data.limits import require_memory
from rayfl.data.sources.layouts import stem_of
from rayfl.data.sources.source import ColumnName, Columns, Source, require_ignored
from rayfl.data.subsampling import Subsample
from rayfl.data.unread import memory_of_inputs


def _source(given: Any) -> Source:
    from rayfl.data.sources import parse_source  # a circular import: SOURCES lists `Join`

    return parse_source(given)


class Member(Options):
    """A source, with the keys of the `data` section that say how to read it."""

    source: Annotated[Source, BeforeValidator(_source)]
    id: str | None = Field(None, coerce_numbers_to_str=True)
    input: Annotated[tuple[ColumnName, ...], one_or_many] = ()
    ignore: Annotated[tuple[ColumnName, ...], one_or_many] = ()
    categorical: Annotated[tuple[ColumnName, ...], one_or_many] = ()
    label: ColumnName | None = None
    group: ColumnName | None = None
    split: ColumnName | None = None
    subsample: Subsample = Subsample()

    @model_validator(mode="before")
    @classmethod
    def _accept_a_bare_source(cls, given: Any) -> Any:
        if isinstance(given, Member):
            return given
        if isinstance(given, Mapping) and ("source" in given or "name" not in given):
            return given
        return {"source": given}

    @model_validator(mode="after")
    def _no_setting_is_ignored(self) -> Self:
        self.source.accept(self.columns)
        return self

    @property
    def columns(self) -> Columns:
        return Columns(
            self.input,
            self.label,
            split=self.split,
            group=self.group,
            categorical=self.categorical,
            ignore=self.ignore,
        )

    def columns_under(self, outer: Columns) -> Columns:
        """Its own columns, and those of the `data` section for each key that it does not set."""
        own = self.columns
        if not self.source.has_columns:
            return replace(
                own, targets=outer.targets, has_optional_label=outer.has_optional_label, tokens=outer.tokens
            )
        chooser = own if own.input or own.ignore else outer
        return replace(
            outer,
            input=chooser.input,
            ignore=chooser.ignore,
            label=own.label or outer.label,
            split=own.split or outer.split,
            group=own.group or outer.group,
            categorical=own.categorical or outer.categorical,
            is_one_of_many=chooser is outer,
        )

    @property
    def title(self) -> str:
        return self.id or getattr(self.source, "sheet", None) or stem_of(Path(self.source.title))


class Join(Source):
    """Several sources as one. Each member is a client, unless `data.partition` deals their pooled rows."""

    has_columns = True

    members: tuple[Member, ...]
    labels: Literal["shared", "stacked"] = "shared"
    class_order: Literal["sorted", "members"] = "sorted"  # of shared labels

    @model_validator(mode="after")
    def _members_can_be_told_apart(self) -> Self:
        titles = [member.title for member in self.members]
        if len(titles) < 2:
            raise InputError("join needs at least two members")
        if twice := [title for title in titles if titles.count(title) > 1]:
            raise InputError(
                f"two members are called {twice[0]!r}. Give one an id, as in {{source: ..., id: other}}."
            )
        return self

    @property
    def has_clients(self) -> bool:
        return True

    def as_written(self) -> Any:
        members = [member.to_dict() | {"source": member.source.as_written()} for member in self.members]
        return self.to_dict() | {"members": members}

    def accept(self, columns: Columns) -> None:
        """The keys go to each member that has columns. All members need a client, attribute or order."""
        super().accept(columns)
        plain = [member for member in self.members if not member.source.has_columns]
        if len(plain) == len(self.members):
            plain[0].source.accept(columns)
        elif plain:
            needed = Columns(client=columns.client, attribute=columns.attribute, order=columns.order)
            plain[0].source.accept(needed)
        for member in self.members:
            member.source.accept(member.columns_under(columns))

    def load(self, columns: Columns, seed: int) -> Dataset:
        if columns.targets and self.labels == "stacked":
            raise InputError("data.source: labels: stacked keeps classes apart, but a regression has none")
        parts = {}
        wholes = {}  # without their inputs. A member's subsample of rows does not renumber the classes.
        size = 0
        for place, member in enumerate(self.members):
            own_seed = seed_of(seed, "member", place)
            key = f"data.source.members.{place}.subsample"
            whole = member.source.dataset(member.columns_under(columns), own_seed)
            part = member.subsample.keep(whole, key, own_seed)
            whole = member.subsample.of_classes(replace(whole, x=whole.y), key)
            if self.labels == "stacked":
                part = replace(part, classes=tuple(f"{member.title}/{name}" for name in part.classes))
            parts[member.title], wholes[member.title] = part, whole
            size += memory_of_inputs(part.x)
            require_memory(size, "data.source: the members of the join")
        notes: list[str] = []
        if self.labels == "stacked":
            classes = tuple(dict.fromkeys(name for part in parts.values() for name in part.classes))
        else:
            classes, notes = shared_classes(wholes, self.class_order == "members")
        shares_groups = bool(columns.group) and not any(member.group for member in self.members)
        dataset = join_datasets(parts, classes, bool(columns.client), shares_groups)
        if not columns.is_one_of_many:
            require_ignored(columns, dataset, "The join")
        has_class_order = dataset.has_class_order or self.labels == "stacked"
        return replace(dataset, notes=(*dataset.notes, *notes), has_class_order=has_class_order)
