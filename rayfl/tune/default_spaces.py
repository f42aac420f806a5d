"""What `space: default` searches: a method's learning rates, and the options that it declares."""

from collections.abc import Collection

from rayfl.core.errors import InputError
from rayfl.core.methods import Method
from rayfl.core.tensors import is_within
from rayfl.experiment.schema import Experiment
from rayfl.tune.schema import Sweep
from rayfl.tune.space import Range, Space

DEFAULT = "default"
# A good rate depends on the model and the optimizer, so its range lies around the experiment's own.
_RATE_FACTOR = 10


def default_space(experiment: Experiment) -> Space:
    space: Space = {}
    if experiment.rounds:
        space |= _around("train.lr", experiment.train.lr) | _declared("algorithm", experiment.algorithm)
    for method in experiment.personalize:
        if method.epochs:
            space |= _around("personalize.lr", method.lr * method.trains) | _declared("personalize", method)
    if getattr(experiment.algorithm, "warmup_rounds", None) is not None:
        space.pop("algorithm.warmup_share", None)  # two ways to say one thing
    return space


def with_default_space(sweep: Sweep, label: str, experiment: Experiment, given: Collection[str]) -> Sweep:
    """Keys that the method sets or searches already, and those `given` as overrides, stay as they are."""
    method, searched = sweep.methods[label], sweep.space_of(label)
    if sweep.trials is None:
        raise InputError("the default space is drawn at random, so say how many `trials` to run")
    added = {
        key: values
        for key, values in default_space(experiment).items()
        if not (method.sets(key) or key in given or any(is_within(key, other) for other in searched))
    }
    method = method.model_copy(update={"space": added | method.space})
    return sweep.model_copy(update={"methods": sweep.methods | {label: method}})


def _around(key: str, rate: float) -> Space:
    ends = float(f"{rate / _RATE_FACTOR:.4g}"), float(f"{rate * _RATE_FACTOR:.4g}")
    return {key: Range(loguniform=ends)} if rate else {}


def _declared(section: str, method: Method) -> Space:
    return {f"{section}.{key}": Range.model_validate(values) for key, values in method.search_space.items()}
