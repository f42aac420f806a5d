"""Several sources as one federation."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from rayfl.core.errors import InputError
from rayfl.core.options import Options, one_or_many
from rayfl.core.randomness import seed_of
from rayfl.data.dataset import Array, Dataset, concatenate
from rayfl.data.sources.source import Columns, Source
from rayfl.data.subsampling import Subsample


def _source(given: Any) -> Source:
    from rayfl.data.sources import parse_source  # a circular import: SOURCES lists `Join`

    return parse_source(given)


class Member(Options):
    """A source, with the keys of the `data` section that say how to read it."""

    source: Annotated[Source, BeforeValidator(_source)]
    id: str | None = Field(None, coerce_numbers_to_str=True)
    input: Annotated[tuple[str, ...], one_or_many] = ()
    ignore: Annotated[tuple[str, ...], one_or_many] = ()
    categorical: Annotated[tuple[str, ...], one_or_many] = ()
    label: str | None = None
    group: str | None = None
    split: str | None = None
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

    @property
    def title(self) -> str:
        return self.id or Path(self.source.title).stem


def _groups(members: list[Dataset]) -> Array | None:
    """Group numbers that no two members share. In a member without groups, each row is its own group."""
    if all(member.group is None for member in members):
        return None
    own = [np.arange(len(member.y)) if member.group is None else member.group for member in members]
    return np.concatenate([groups + (place << 40) for place, groups in enumerate(own)])


class Join(Source):
    """Several sources as one. Each member is a client, unless `data.partition` deals their pooled rows."""

    members: tuple[Member, ...]
    labels: Literal["shared", "stacked"] = "shared"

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

    def load(self, columns: Columns, seed: int) -> Dataset:
        if columns.targets and self.labels == "stacked":
            raise InputError("data.source: labels: stacked keeps classes apart, but a regression has none")
        parts = {}
        for place, member in enumerate(self.members):
            own_seed = seed_of(seed, "member", place)
            whole = member.source.dataset(replace(member.columns, targets=columns.targets), own_seed)
            parts[member.title] = member.subsample.keep(
                whole, f"data.source.members.{place}.subsample", own_seed
            )
        members = list(parts.values())
        classes: tuple[str, ...] = ()
        if columns.targets:
            labels = [part.y for part in members]
        else:
            labels, classes = self._labels(parts)
        return Dataset(
            x=concatenate([(title, part.x) for title, part in parts.items()]),
            y=np.concatenate(labels),
            classes=classes,
            split=np.concatenate([part.split for part in members]),
            member=np.repeat(np.arange(len(parts)), [len(y) for y in labels]),
            members=tuple(parts),
            group=_groups(members),
            notes=tuple(dict.fromkeys(note for part in members for note in part.notes)),
        )

    def _labels(self, parts: dict[str, Dataset]) -> tuple[list[Array], tuple[str, ...]]:
        names = self._class_names(parts)
        classes = tuple(dict.fromkeys(name for own in names for name in own))
        codes = {name: code for code, name in enumerate(classes)}
        labels = [
            np.array([codes[name] for name in own])[part.y]
            for own, part in zip(names, parts.values(), strict=True)
        ]
        return labels, classes

    def _class_names(self, parts: dict[str, Dataset]) -> list[tuple[str, ...]]:
        """What each member's classes are called in the joined dataset. Equal names are one class."""
        if self.labels == "stacked":
            return [tuple(f"{title}/{name}" for name in part.classes) for title, part in parts.items()]
        for title, part in parts.items():
            others = {name for other in parts.values() if other is not part for name in other.classes}
            if others.isdisjoint(part.classes):
                raise InputError(
                    f"data.source: shared labels are matched by name, but no other member has any class of "
                    f"{title} ({', '.join(part.classes[:3])}, ...). To keep them apart, set labels: stacked"
                )
        return [part.classes for part in parts.values()]
