"""From a sweep file, with overrides, to a checked `Sweep`; and from that to each trial's experiment."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rayfl.algorithms import ALGORITHMS
from rayfl.config.default_spaces import DEFAULT, take_defaults, with_default_space
from rayfl.config.defaults import ChangedDefaults
from rayfl.config.messages import explained
from rayfl.config.overrides import apply_overrides
from rayfl.config.paths import anchor_paths
from rayfl.config.reading import read_experiment, read_settings
from rayfl.config.schema import Experiment
from rayfl.config.space import Point
from rayfl.config.sweep_schema import Sweep, SweepLike, SweepMethod, dotted
from rayfl.core.errors import InputError, suggest
from rayfl.core.tensors import is_within
from rayfl.personalize import PERSONALIZERS
from rayfl.storage.yaml_files import read_mapping

Plain = dict[str, Any]


def read_sweep(
    given: SweepLike, overrides: Mapping[str, Any] | None = None, defaults: ChangedDefaults | None = None
) -> Sweep:
    """An override whose key is not the sweep's own goes to the experiment."""
    if isinstance(given, Mapping):
        origin, base, content = "", Path.cwd(), dict(given)
    else:
        origin, base, content = f"{given}: ", Path(given).absolute().parent, read_mapping(Path(given))
    if stray := content.keys() & Experiment.model_fields.keys() - {"format"}:
        if content.keys() & Sweep.model_fields.keys() - {"format"}:
            raise InputError(f"{origin}{min(stray)} is a key of the experiment. Put it under `experiment`.")
        raise InputError(f"{origin}this is an experiment, not a sweep. A sweep names it: `experiment: FILE`")
    own, of_methods, of_experiment, of_personalizers = _sorted_out(overrides or {})
    written, asked = content.pop("experiment", None), own.pop("experiment", None)
    settings = _settings(written, base, origin) if asked is None else _settings(asked, Path.cwd(), "")
    settings = anchor_paths(apply_overrides(settings, of_experiment), Path.cwd())

    content = _anchored(content, base)
    if isinstance(storage := content.get("storage"), str) and "://" not in storage:
        content["storage"] = str(base / os.path.expanduser(storage))  # noqa: PTH111
    space = own.pop("space", content.pop("space", None))
    if isinstance(space, str) and space != DEFAULT:
        raise InputError(f"{origin}space: expected ranges by key, or `{DEFAULT}`, not {space!r}")
    content["space"] = None if space == DEFAULT else space
    left_alone = of_experiment | of_personalizers
    for key, value in own.items():
        if space == DEFAULT and key.startswith("space.") and value is None:
            left_alone[key.removeprefix("space.")] = None
        else:
            _change(content, key.split(".", 1), value)
    content = {key: value for key, value in content.items() if value is not None}
    methods, chosen = content.get("methods"), of_methods.pop("methods", None)
    is_written_out = isinstance(methods, Mapping) or isinstance(chosen, Mapping)
    with explained(f"{origin}experiment: ", Experiment, of_experiment):
        Experiment.model_validate(settings)
    methods = _methods(methods, chosen, settings, content.get("space"))
    is_implied = "trials" in content and "space" not in content and not is_written_out
    by_default = take_defaults(methods)
    for key, value in of_methods.items():
        _change(methods, path := _method_path(key, methods), value)
        by_default = by_default - ({path[0]} if path[1:] in ([], ["space"]) else set()) | take_defaults(
            methods
        )

    content = _anchored(content | {"methods": methods}, Path.cwd())
    for label, method in content["methods"].items():
        with explained(f"{origin}method {label}: "):
            content["methods"][label] = SweepMethod.model_validate(method)
    with explained(origin, overridden=own):
        sweep = Sweep.model_validate(content | {"experiment": settings})
    if defaults is not None:
        sweep = sweep.with_defaults(defaults)
    for label in [label for label in methods if space == DEFAULT or is_implied or label in by_default]:
        with explained(f"{origin}method {label}: "):
            experiment = experiment_of(sweep, label, {})
            sweep = with_default_space(sweep, label, experiment, left_alone, is_written_out)
    for key in of_experiment:
        if is_written_out or key != "personalize":  # else the methods were made from it
            _refuse_if_replaced(sweep, key)
    return _with_personalizer_options(sweep, of_personalizers)


def experiment_of(sweep: Sweep, label: str, point: Point) -> Experiment:
    return trial_experiment(sweep.experiment, sweep.methods[label].set | point, Path.cwd(), sweep.defaults)


def trial_experiment(
    settings: Plain, changes: Mapping[str, Any], base: Path, defaults: ChangedDefaults | None = None
) -> Experiment:
    """A trial keeps the experiment's personalizer if there is just one, and otherwise sets its own."""
    changes = dict(sorted(dotted(changes).items(), key=lambda item: item[0].count(".")))
    if len(_listed(settings.get("personalize"))) > 1:
        settings = settings | {"personalize": None}
        if "personalize" not in changes and (keys := [k for k in changes if is_within(k, "personalize")]):
            raise InputError(
                f"{keys[0]}: the experiment has several personalizers. Set `personalize` to one."
            )
    experiment = read_experiment(anchor_paths(apply_overrides(settings, changes), base), defaults=defaults)
    if len(experiment.personalize) > 1:
        raise InputError("a trial has at most one personalizer. Make each a method of its own.")
    return experiment


def _sorted_out(overrides: Mapping[str, Any]) -> tuple[Plain, Plain, Plain, Plain]:
    """Those of the sweep itself, of its methods, of its experiment, and of every personalizer."""
    own, of_methods, of_experiment, of_personalizers = Plain(), Plain(), Plain(), Plain()
    known = [*Sweep.model_fields, *Experiment.model_fields]
    for given, value in overrides.items():
        key = given.removeprefix("experiment.")
        first, _, rest = key.partition(".")
        if first not in known:
            raise InputError(f"cannot set {given}: unknown key {first!r}. {suggest(first, known)}")
        if first in Sweep.model_fields:
            (of_methods if first == "methods" else own)[key] = value
        else:
            (of_personalizers if first == "personalize" and rest else of_experiment)[key] = value
    return own, of_methods, of_experiment, of_personalizers


def _settings(experiment: Any, base: Path, origin: str) -> Plain:
    if isinstance(experiment, str | Path):
        return read_settings(base / os.path.expanduser(experiment), base)  # noqa: PTH111
    if not isinstance(experiment, Mapping | Experiment | None):
        raise InputError(
            f"{origin}experiment: expected a file's path, or keys and values, not {experiment!r}"
        )
    return read_settings(experiment or {}, base)


def _change(node: Plain, path: list[str], value: Any) -> None:
    """`null` removes a key, except in a method's `set`, where it is a value."""
    for part in path[:-1]:
        if not isinstance(inner := node.get(part) or {}, Mapping):
            raise InputError(f"cannot set {path[-1]} in {part}, which is {inner!r}")
        node[part] = dict(inner)
        node = node[part]
    if value is not None or path[1:-1] == ["set"]:
        node[path[-1]] = value
    elif node.pop(path[-1], None) is None and len(path) > 1:
        raise InputError(f"cannot remove {path[-1]!r} from {path[-2]}. {suggest(path[-1], map(str, node))}")


def _method_path(key: str, methods: Plain) -> list[str]:
    """`methods.LABEL`, then `set` or `space`, then a key. A label and that key may both hold dots."""
    rest = key.removeprefix("methods.")
    if labels := [label for label in methods if is_within(rest, label)]:
        label = max(labels, key=len)
        return [label, *rest[len(label) :].split(".", 2)[1:]]
    if {"set", "space"} & set(rest.split(".")[1:]):
        label = rest.partition(".")[0]
        raise InputError(f"cannot set {key}: there is no method {label!r}. {suggest(label, methods)}")
    return [rest]


def _methods(written: Any, chosen: Any, settings: Plain, space: Any) -> Plain:
    """The file's methods, or those that an override chooses, each as keys and values."""
    given, searched = written if chosen is None else chosen, space if isinstance(space, Mapping) else {}
    if isinstance(given, Mapping):
        if unclear := [label for label in given if label is None or isinstance(label, bool)]:
            raise InputError(f"methods: YAML reads one label as {unclear[0]}, not as text. Put it in quotes.")
        return {str(label): method or {} for label, method in given.items()}
    experiment = read_experiment(settings)
    titles = [method.title for method in experiment.personalize]
    if given is None and (len(titles) < 2 or "personalize" in searched):
        return {titles[0] if len(titles) == 1 else experiment.algorithm.title: {}}

    # What the experiment itself names keeps its options, apart from those that are searched.
    known: Plain = {name: {"set": {"algorithm": name, "personalize": None}} for name in ALGORITHMS.entries}
    known |= {name: {"set": {"personalize": name}} for name in PERSONALIZERS.entries}
    known[experiment.algorithm.title] = {"set": {"personalize": None}}
    for title, method in zip(titles, _listed(settings.get("personalize")), strict=True):
        if isinstance(method, Mapping):
            method = {key: value for key, value in method.items() if f"personalize.{key}" not in searched}
        known[title] = {"set": {"personalize": method}}
    if isinstance(written, Mapping):
        known |= _methods(written, None, settings, space)
    names = titles if given is None else [str(name) for name in _listed(given)]
    for name in names:
        if name not in known:
            raise InputError(
                f"methods: {name!r} is no method, algorithm or personalizer. {suggest(name, known)}"
            )
    return {name: known[name] for name in names}


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]


def _refuse_if_replaced(sweep: Sweep, key: str) -> None:
    if all(
        any(is_within(key, other) for other in (*dotted(method.set), *sweep.space_of(label)))
        for label, method in sweep.methods.items()
    ):
        raise InputError(
            f"cannot set {key}: every method searches it, or sets it or the whole of its section. "
            f"Change it with methods.LABEL.set.{key}=VALUE, or end its search with space.{key}=null"
        )


def _with_personalizer_options(sweep: Sweep, options: Plain) -> Sweep:
    """Each goes to every method that has a personalizer, and does not search that option."""
    methods, inherits = dict(sweep.methods), len(_listed(sweep.experiment.get("personalize"))) == 1
    for key, value in anchor_paths(options, Path.cwd()).items():
        labels = [
            label
            for label, method in methods.items()
            if key not in (space := sweep.space_of(label))
            and ("personalize" in space or method.set.get("personalize", inherits))
        ]
        if not labels:
            raise InputError(f"cannot set {key}: every method searches it, or has no personalizer")
        for label in labels:
            methods[label] = methods[label].model_copy(update={"set": methods[label].set | {key: value}})
    return sweep.model_copy(update={"methods": methods})


def _anchored(node: Any, base: Path, keys: tuple[str, ...] = ()) -> Any:
    """Paths inside `set` and `space` made absolute, as the experiment's own are."""
    if not isinstance(node, Mapping):
        return node
    section = keys[2:] if keys[:1] == ("methods",) else keys
    if section == ("set",):
        return {key: anchor_paths(value, base, tuple(str(key).split("."))) for key, value in node.items()}
    if section[:-1] == ("space",):
        return {kind: anchor_paths(values, base, tuple(keys[-1].split("."))) for kind, values in node.items()}
    return {key: _anchored(value, base, (*keys, str(key))) for key, value in node.items()}
