"""From a sweep file, with overrides, to a checked `Sweep`; and from that to each trial's experiment."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rayfl.algorithms import ALGORITHMS
from rayfl.core.errors import InputError, suggest
from rayfl.experiment.overrides import apply_overrides
from rayfl.experiment.reading import anchor_paths, explained, read_experiment, read_settings
from rayfl.experiment.schema import Experiment
from rayfl.experiment.yaml_files import read_mapping
from rayfl.personalize import PERSONALIZERS
from rayfl.tune.schema import Sweep, SweepLike
from rayfl.tune.space import Point


def read_sweep(given: SweepLike, overrides: Mapping[str, Any] | None = None) -> Sweep:
    """An override whose key is not the sweep's own goes to the experiment."""
    if isinstance(given, Mapping):
        origin, base, content = "", Path.cwd(), dict(given)
    else:
        origin, base, content = f"{given}: ", Path(given).absolute().parent, read_mapping(Path(given))
    if content.keys() & Experiment.model_fields.keys() - {"format"} and "experiment" not in content:
        raise InputError(f"{origin}this is an experiment, not a sweep. A sweep names it: `experiment: FILE`")
    content = {key: value for key, value in content.items() if value is not None}
    experiment = content.get("experiment", {})
    if not isinstance(experiment, Mapping | Experiment | str | Path):
        raise InputError(
            f"{origin}experiment: expected a file's path, or keys and values, not {experiment!r}"
        )
    settings = read_settings(base / experiment if isinstance(experiment, str | Path) else experiment, base)
    content = _anchored(content | {"experiment": {}}, base)

    later = {}  # a personalizer's options, which wait for the methods to name it
    for key, value in (overrides or {}).items():
        key = key.removeprefix("experiment.")
        first, _, rest = key.partition(".")
        if first == "experiment":
            settings = read_settings(value, Path.cwd())
        elif first == "space" and rest:
            content["space"] = {
                k: v for k, v in {**content.get("space", {}), rest: value}.items() if v is not None
            }
        elif key == "methods" and isinstance(value, list) and isinstance(content.get(key), dict):
            content[key] = {
                label: content[key][label] if label in content[key] else _by_name(label) for label in value
            }
        elif first in Sweep.model_fields:
            content = apply_overrides(content, {key: value})
        elif first == "personalize" and rest:
            later[key] = value
        else:
            settings = anchor_paths(apply_overrides(settings, {key: value}), Path.cwd())

    with explained(origin):
        methods = _methods(content.get("methods"), settings)
        sweep = Sweep.model_validate(content | {"experiment": settings, "methods": methods})
    return _with_personalizer_options(sweep, later)


def experiment_of(sweep: Sweep, label: str, point: Point) -> Experiment:
    """A method keeps the experiment's personalizer if there is just one, and otherwise sets its own."""
    settings = sweep.experiment
    if isinstance(listed := settings.get("personalize"), list) and len(listed) > 1:
        settings = settings | {"personalize": None}
    changes = sorted((sweep.methods[label].set | point).items(), key=lambda item: item[0].count("."))
    experiment = read_experiment(settings, dict(changes))
    if len(experiment.personalize) > 1:
        raise InputError("a trial has at most one personalizer. Make each a method of its own.")
    return experiment


def _methods(given: Any, settings: dict[str, Any]) -> Any:
    if isinstance(given, Mapping):
        return {label: method or {} for label, method in given.items()}
    if given is not None:
        return {name: _by_name(name) for name in (given if isinstance(given, list) else [given])}
    experiment = read_experiment(settings)
    each = {method.title: {"set": {"personalize": method.to_dict()}} for method in experiment.personalize}
    return each or {experiment.algorithm.title: {}}


def _by_name(name: Any) -> dict[str, Any]:
    if isinstance(name, str) and name in PERSONALIZERS.entries:
        return {"set": {"personalize": name}}
    if isinstance(name, str) and name in ALGORITHMS.entries:
        return {"set": {"algorithm": name, "personalize": None}}
    hint = suggest(name, [*ALGORITHMS.entries, *PERSONALIZERS.entries])
    raise InputError(f"methods: {name!r} is no algorithm or personalizer. {hint}")


def _with_personalizer_options(sweep: Sweep, options: dict[str, Any]) -> Sweep:
    if not options:
        return sweep
    content = sweep.to_dict()
    labels = [label for label in sweep.methods if experiment_of(sweep, label, {}).personalize]
    if not labels:
        raise InputError(f"cannot set {min(options)}: no method has a personalizer")
    for label in labels:
        method = content["methods"][label]
        method["set"] |= options
        method["space"] = {key: values for key, values in method["space"].items() if key not in options}
    return Sweep.model_validate(content)


def _anchored(node: Any, base: Path, keys: tuple[str, ...] = ()) -> Any:
    """Paths inside `set` and `space` made absolute, as the experiment's own are."""
    if not isinstance(node, Mapping):
        return node
    if keys[-1:] == ("set",):
        return {key: anchor_paths(value, base, tuple(str(key).split("."))) for key, value in node.items()}
    if keys[-2:-1] == ("space",):
        return {kind: anchor_paths(values, base, tuple(keys[-1].split("."))) for kind, values in node.items()}
    return {key: _anchored(value, base, (*keys, str(key))) for key, value in node.items()}
