"""The sweep: which methods to compare, what to search for each, and how."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeInt, PositiveInt, PrivateAttr, field_validator, model_validator

from rayfl.config.defaults import ChangedDefaults, with_kept_defaults
from rayfl.config.limits import (
    LARGEST_INTEGER,
    MOST_METHODS,
    MOST_RUNS,
    MOST_SEEDS,
    MOST_SETTINGS,
    MOST_TRIALS,
    require_at_most,
)
from rayfl.config.objectives import default_mode
from rayfl.config.overrides import dotted
from rayfl.config.space import Space, grid_size, space_size
from rayfl.core.errors import InputError, suggest
from rayfl.core.options import Options, one_or_many
from rayfl.core.tensors import is_within
from rayfl.storage.sweep_folder import file_name

# Keys that a method may neither set nor search, and why. The first few hold for all settings too.
_FIXED_IN_ALL_SETTINGS = ("runtime", "report", "seed", "data.redraw")
_FIXED_KEYS = {
    "runtime": "it changes no result",
    "report": "it changes no result",
    "data.redraw": "`repartition` sets it for each of a study's seeds",
    "eval": "it changes no model",
    "task.metrics": "all trials must be scored alike",
    "seed": "all methods are tuned on the experiment's seed, and a study's seeds are `seeds`",
    "data.seed": "every trial must see one split, or it would be tuned on another's test rows",
    "data.split": "every trial must see one split, or it would be tuned on another's test rows",
}


Label = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")


class Cell(NamedTuple):
    """A method in one setting."""

    method: str
    setting: str | None = None
    lacking: tuple[str, ...] = ()  # the setting's keys that are no options of this method

    def __str__(self) -> str:
        return self.method if self.setting is None else f"{self.method} in {self.setting}"


def given_keys(changes: Mapping[str, Any]) -> set[str]:
    """The keys that these changes give a value, by themselves or as options of a component."""
    return set(_paths(dotted(changes)))


def _paths(node: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in node.items():
        yield f"{prefix}{key}"
        if isinstance(value, Mapping):
            yield from _paths(value, f"{prefix}{key}.")


def _refuse_fixed_keys(settings: Mapping[str, Any]) -> None:
    for key in settings:
        for fixed, reason in _FIXED_KEYS.items():
            if is_within(key, fixed) or key == "data":
                reason = "name its keys one by one, as in data.partition" if key == "data" else reason
                raise InputError(f"{key} cannot differ between trials: {reason}")


def _check_labels(key: str, labels: list[str]) -> None:
    names = [file_name(label).casefold() for label in labels]
    for label, name in zip(labels, names, strict=True):
        if _CONTROL_CHARACTER.search(label):
            raise InputError(f"{key}: the label {label!r} holds a control character; rename it")
        if names.count(name) > 1:
            raise InputError(f"{key}: {label!r} and another label would share a file name; rename one")


class SweepMethod(Options):
    set: dict[str, Any] = {}
    space: Space = {}

    @field_validator("set", "space", mode="before")
    @classmethod
    def _may_be_empty(cls, given: Any) -> Any:
        return {} if given is None else given

    @model_validator(mode="after")
    def _is_unambiguous(self) -> Self:
        _refuse_fixed_keys(dotted(self.set) | self.space)
        if both := [key for key in self.space if self.sets(key)]:
            raise InputError(f"{both[0]} is both set and searched; keep one")
        return self

    def sets(self, key: str) -> bool:
        return key in given_keys(self.set)


class TableOptions(Options):
    """Of a study's table.tex."""

    caption: str | None = None  # text, to stand before rayfl's own sentences
    label: str | None = Field(None, pattern=r"^[A-Za-z0-9:._-]+$")  # for LaTeX's references
    latex: dict[Label, str] = {}  # what to typeset in place of a method's, a setting's or a column's name

    @field_validator("latex")
    @classmethod
    def _would_compile(cls, given: dict[str, str]) -> dict[str, str]:
        for label, latex in given.items():
            if _CONTROL_CHARACTER.search(latex):
                raise InputError(
                    f"the LaTeX for {label!r} holds a control character. Put it in single quotes."
                )
            bare = re.sub(r"\\.", "", latex)
            if bare.count("{") != bare.count("}") or bare.count("$") % 2 or set(bare) & set("%&#\\"):
                raise InputError(
                    f"the LaTeX for {label!r} has an unmatched {{ or $, or an unescaped %, & or #"
                )
        return given


class Sweep(Options):
    """The contents of a sweep file. docs/tuning.md describes each key."""

    format: Literal[1] = 1
    experiment: dict[str, Any] = {}  # as written, so that a method's settings can replace any part
    metric: str = "val/local"
    mode: Literal["max", "min"] = "max"
    search: Literal["random", "optuna"] = "random"
    scheduler: Literal["asha"] | None = None
    space: Space = {}
    methods: dict[Label, SweepMethod] = Field(min_length=1)
    settings: dict[Label, dict[str, Any]] = {}  # the table's columns, each with its changes to the experiment
    trials: PositiveInt | None = None
    seeds: tuple[NonNegativeInt, ...] = Field((1, 2, 3), min_length=1)  # a bare 5 could mean five of them
    repartition: bool = False  # whether each of those seeds draws its own clients
    table: TableOptions = TableOptions()
    baseline: str | None = Field(None, coerce_numbers_to_str=True)  # default: the first method
    columns: Annotated[tuple[str, ...], one_or_many] = ()
    concurrency: PositiveInt | None = None
    storage: str | None = Field(None, min_length=1)  # a path or URI for Tune's own records
    _defaults: ChangedDefaults | None = PrivateAttr(None)
    _cells: dict[str, Cell] = PrivateAttr({})

    @model_validator(mode="before")
    @classmethod
    def _mode_follows_the_metric(cls, given: Any) -> Any:
        is_minimized = isinstance(metric := given.get("metric"), str) and default_mode(metric) == "min"
        return {"mode": "min", **given} if is_minimized else given

    @field_validator("settings", mode="before")
    @classmethod
    def _a_setting_may_be_empty(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        if unclear := [label for label in given if label is None or isinstance(label, bool)]:
            raise InputError(f"YAML reads one label as {unclear[0]}, not as text. Put it in quotes.")
        return {label: {} if changes is None else changes for label, changes in given.items()}

    @field_validator("settings")
    @classmethod
    def _settings_leave_fixed_keys(cls, settings: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        for label, changes in settings.items():
            for fixed in _FIXED_IN_ALL_SETTINGS:
                if keys := [key for key in given_keys(changes) if is_within(key, fixed)]:
                    raise InputError(
                        f"{label}: {min(keys)} cannot differ between settings: {_FIXED_KEYS[fixed]}"
                    )
        return settings

    @field_validator("metric")
    @classmethod
    def _is_a_validation_metric(cls, metric: str) -> str:
        if metric.rpartition("/")[2].partition("_")[0] == "central" and not metric.startswith("val/central_"):
            raise InputError(
                f"{metric} is a score on test data, which must not choose a trial. Use val/pooled"
            )
        if not metric.startswith("val/"):
            raise InputError(
                f"trials are chosen on validation data, not {metric}. Use val/{metric.rpartition('/')[2]}"
            )
        return metric

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        _refuse_fixed_keys(self.space)
        require_at_most(len(self.methods), MOST_METHODS, "the number of methods", "Split the sweep")
        require_at_most(len(self.seeds), MOST_SEEDS, "the number of seeds", "List fewer")
        require_at_most(max(self.seeds), LARGEST_INTEGER, "seeds")
        if len(set(self.seeds)) < len(self.seeds):
            raise InputError("seeds lists one of them twice")
        if self.baseline is not None and self.baseline not in self.methods:
            raise InputError(
                f"baseline: there is no method {self.baseline!r}. {suggest(self.baseline, self.methods)}"
            )
        require_at_most(len(self.settings), MOST_SETTINGS, "the number of settings", "Split the sweep")
        _check_labels("methods", list(self.methods))
        _check_labels("settings", list(self.settings))
        named = [*self.methods, *self.settings, *self.columns]
        if unknown := [label for label in self.table.latex if label not in named]:
            hint = suggest(unknown[0], named)
            raise InputError(f"table.latex: {unknown[0]!r} is no method, setting or listed column. {hint}")
        for label in self.methods:
            drawn = [key for key, values in self.space_of(label).items() if not values.grid]
            if drawn and self.trials is None:
                raise InputError(f"trials: say how many, since {drawn[0]} is drawn at random")
        return self

    @property
    def defaults(self) -> ChangedDefaults | None:
        """Those that its folder has recorded, under which its experiments are read."""
        return self._defaults

    def with_defaults(self, recorded: ChangedDefaults) -> "Sweep":
        sweep = with_kept_defaults(self, recorded)[0].model_copy()
        sweep._defaults = recorded
        return sweep

    def with_cells(self, methods: dict[str, SweepMethod], cells: dict[str, Cell]) -> "Sweep":
        """With methods that each stand for a cell of the table."""
        sweep = self.model_copy(update={"methods": methods})
        sweep._cells = cells
        return sweep

    def cell(self, label: str) -> Cell:
        return self._cells.get(label) or Cell(label)

    def space_of(self, label: str) -> Space:
        """What a method searches. Setting a key takes it out of the common space."""
        method = self.methods[label]
        return {key: values for key, values in self.space.items() if not method.sets(key)} | method.space

    def trials_of(self, label: str) -> int:
        """No trial is repeated, so a small space has fewer than `trials`."""
        space = self.space_of(label)
        return int(min(self.trials or grid_size(space), space_size(space)))

    def check_size(self) -> None:
        """For a sweep that has its default spaces."""
        advice = "Set `trials` to fewer: they are then a sample of the space"
        for label in self.methods:
            require_at_most(self.trials_of(label), MOST_TRIALS, f"the number of trials of {label}", advice)
            points = grid_size(self.space_of(label))
            require_at_most(
                points, LARGEST_INTEGER, f"the size of {label}'s grid", "Use choice for some keys"
            )
        runs = sum(self.trials_of(label) + len(self.seeds) for label in self.methods)
        runs *= max(len(self.settings), 1)
        require_at_most(runs, MOST_RUNS, "the trials and seeds of all methods", "Split the sweep")

    def to_dict(self) -> dict[str, Any]:
        def plain(space: Space) -> dict[str, Any]:
            return {key: values.to_dict() for key, values in space.items()}

        content = super().to_dict() | {"space": plain(self.space)}
        for label, method in self.methods.items():
            content["methods"][label]["space"] = plain(method.space)
        return content


SweepLike = Mapping[str, Any] | str | os.PathLike[str]
