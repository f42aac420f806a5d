"""What `space: default` searches: a method's learning rates, and the options that it declares."""

from collections.abc import Collection, Mapping
from typing import Any

from rayfl.config.defaults import SEARCH_SPACE, ChangedDefaults, recorded_default
from rayfl.config.schema import Experiment
from rayfl.config.space import Range, Space
from rayfl.config.sweep_schema import Sweep
from rayfl.core.errors import InputError
from rayfl.core.methods import Method
from rayfl.core.tensors import is_within

DEFAULT = "default"
# A good rate depends on the model and the optimizer, so its range lies around the experiment's own.
_RATE_FACTOR = 10


def default_space(
    experiment: Experiment, searched: Collection[str], defaults: ChangedDefaults | None
) -> Space:
    space: Space = {}
    if experiment.rounds:
        space |= _around("train.lr", experiment.train.lr)
        space |= _declared("algorithm", experiment.algorithm, searched, defaults)
    for method in experiment.personalize:
        if method.epochs:
            if method.trains:
                space |= _around("personalize.lr", method.lr)
            space |= _declared("personalize", method, searched, defaults)
    return space


def pop_default_spaces(methods: dict[str, Any]) -> set[str]:
    """The labels of the methods that ask for the default space, which is taken out of them."""
    labels = {
        k for k, method in methods.items() if isinstance(method, Mapping) and method.get("space") == DEFAULT
    }
    methods.update({label: {**methods[label], "space": None} for label in labels})
    return labels


def with_default_space(
    sweep: Sweep, label: str, experiment: Experiment, overrides: Mapping[str, Any], is_written_out: bool
) -> Sweep:
    """Keys that are searched already, overridden, or in a `set` that the user wrote, stay as they are."""
    if sweep.trials is None:
        raise InputError("the default space is drawn at random, so say how many `trials` to run")
    method, searched = sweep.methods[label], sweep.space_of(label)
    space = default_space(experiment, searched, sweep.defaults)
    fixed = [method.model_copy(update={"set": overrides})]
    if is_written_out:
        fixed.append(method)
    added = {
        key: values
        for key, values in space.items()
        if not any(one.sets(key) for one in fixed) and not any(is_within(key, other) for other in searched)
    }
    changes = dict(method.set)
    if isinstance(options := changes.get("personalize"), Mapping):
        changes["personalize"] = {k: value for k, value in options.items() if f"personalize.{k}" not in added}
    method = method.model_copy(update={"set": changes, "space": added | method.space})
    return sweep.model_copy(update={"methods": sweep.methods | {label: method}})


def _around(key: str, rate: float) -> Space:
    ends = float(f"{rate / _RATE_FACTOR:.4g}"), float(f"{rate * _RATE_FACTOR:.4g}")
    return {key: Range(loguniform=ends)} if rate else {}


def _declared(
    section: str, method: Method, searched: Collection[str], defaults: ChangedDefaults | None
) -> Space:
    ranges = (
        method.search_space if defaults is None else recorded_default(type(method), SEARCH_SPACE, defaults)
    )
    own = [key.removeprefix(f"{section}.") for key in searched if key.startswith(f"{section}.")]
    redundant = method.redundant_options(own)
    return {f"{section}.{key}": Range.model_validate(ranges[key]) for key in ranges if key not in redundant}
