"""From a sweep file, with overrides, to a checked `Sweep`; and from that to each trial's experiment."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rayfl.algorithms import ALGORITHMS
from rayfl.config.default_spaces import DEFAULT, pop_default_spaces, with_default_space
from rayfl.config.defaults import ChangedDefaults
from rayfl.config.limits import check_given
from rayfl.config.messages import explained
from rayfl.config.overrides import apply_overrides, apply_sweep_override, dotted, sweep_path
from rayfl.config.paths import anchor_paths, anchor_sweep_paths
from rayfl.config.reading import read_experiment, read_for_folder, read_settings
from rayfl.config.schema import Experiment
from rayfl.config.space import Point
from rayfl.config.sweep_schema import Sweep, SweepLike, SweepMethod
from rayfl.config.sweep_settings import with_a_method_for_each_cell
from rayfl.config.trial_experiments import trial_experiment
from rayfl.core.errors import InputError, suggest
from rayfl.core.options import as_list
from rayfl.core.tensors import is_within
from rayfl.personalize import PERSONALIZERS
from rayfl.storage.yaml_files import read_mapping

Plain = dict[str, Any]


class _Overrides(NamedTuple):
    """A sweep's overrides, by what they change."""

    sweep: Plain
    methods: Plain
    experiment: Plain
    personalizers: Plain  # an option of every method's personalizer


def read_sweep(
    given: SweepLike, overrides: Mapping[str, Any] | None = None, defaults: ChangedDefaults | None = None
) -> Sweep:
    """An override whose key is not the sweep's own goes to the experiment.

    With the `defaults` that a folder has recorded, a key that is left out means what it meant then.
    """
    check_given(overrides, "the overrides")
    if isinstance(given, Mapping):
        check_given(given, "the sweep")
        origin, base, content = "", Path.cwd(), dict(given)
    else:
        origin, base, content = f"{given}: ", Path(given).absolute().parent, read_mapping(Path(given))
    _refuse_keys_of_an_experiment(content, origin)
    changes = _sorted_overrides(overrides or {})

    written, asked = content.pop("experiment", None), changes.sweep.pop("experiment", None)
    if asked is None:
        settings = _settings(written, base, origin, defaults)
    else:
        settings = _settings(asked, Path.cwd(), "", defaults)
    settings = anchor_paths(apply_overrides(settings, changes.experiment), Path.cwd())
    content, labels = anchor_sweep_paths(content, base), _labels(content)
    if isinstance(storage := content.get("storage"), str) and "://" not in storage:
        content["storage"] = str(base / os.path.expanduser(storage))  # noqa: PTH111
    content, is_default_space, not_searched = _with_own_overrides(content, changes.sweep, origin)
    with explained(f"{origin}experiment: ", Experiment, changes.experiment):
        Experiment.model_validate(settings)

    chosen = changes.methods.pop("methods", None)
    is_written_out = isinstance(content.get("methods"), Mapping) or isinstance(chosen, Mapping)
    if "trials" in content and "space" not in content and not is_written_out:
        is_default_space = True  # methods that are only named have nothing else to try
    methods = _methods(content.get("methods"), chosen, settings, content.get("space"))
    methods, with_default = _with_method_overrides(methods, changes.methods)

    content = _without_latex_of_removed(content | {"methods": methods}, labels)
    sweep = _validated(content, settings, origin, changes.sweep)
    if defaults is not None:
        sweep = sweep.with_defaults(defaults)
    left_alone = changes.experiment | changes.personalizers | dict.fromkeys(not_searched)
    for label in methods:
        if is_default_space or label in with_default:
            with explained(f"{origin}method {label}: "):
                experiment = experiment_of(sweep, label, {})
                sweep = with_default_space(sweep, label, experiment, left_alone, is_written_out)
    sweep.check_size()
    cells = with_a_method_for_each_cell(sweep)
    for key in changes.experiment:
        if is_written_out or key != "personalize":  # else the methods were made from it
            _refuse_if_replaced(cells, key)
    return _with_personalizer_options(sweep, changes.personalizers)


def experiment_of(sweep: Sweep, label: str, point: Point) -> Experiment:
    return trial_experiment(sweep.experiment, sweep.methods[label].set | point, Path.cwd(), sweep.defaults)


def _refuse_keys_of_an_experiment(content: Plain, origin: str) -> None:
    if stray := content.keys() & Experiment.model_fields.keys() - {"format"}:
        if content.keys() & Sweep.model_fields.keys() - {"format"}:
            raise InputError(f"{origin}{min(stray)} is a key of the experiment. Put it under `experiment`.")
        raise InputError(f"{origin}this is an experiment, not a sweep. A sweep names it: `experiment: FILE`")


def _sorted_overrides(overrides: Mapping[str, Any]) -> _Overrides:
    changes = _Overrides({}, {}, {}, {})
    known = [*Sweep.model_fields, *Experiment.model_fields]
    for given, value in overrides.items():
        key = given.removeprefix("experiment.")
        first, _, rest = key.partition(".")
        if first not in known:
            raise InputError(f"cannot set {given}: unknown key {first!r}. {suggest(first, known)}")
        if first == "methods":
            changes.methods[key] = value
        elif first in Sweep.model_fields:
            changes.sweep[key] = value
        elif first == "personalize" and rest:
            changes.personalizers[key] = value
        else:
            changes.experiment[key] = value
    return changes


def _with_own_overrides(content: Plain, overrides: Plain, origin: str) -> tuple[Plain, bool, list[str]]:
    """The changed keys; whether all methods get the default space; and the keys taken out of that space."""
    space = overrides.get("space", content.get("space"))
    if isinstance(space, str) and space != DEFAULT:
        raise InputError(f"{origin}space: expected ranges by key, or `{DEFAULT}`, not {space!r}")
    is_default = space == DEFAULT
    content, not_searched = content | {"space": None if is_default else space}, []
    for key, value in overrides.items():
        if is_default and key.startswith("space.") and value is None:
            not_searched.append(key.removeprefix("space."))
        elif key != "space":
            content = apply_sweep_override(content, key, value)
    return {key: value for key, value in content.items() if value is not None}, is_default, not_searched


def _with_method_overrides(methods: Plain, overrides: Plain) -> tuple[Plain, set[str]]:
    """The changed methods, and the labels of those that ask for the default space."""
    with_default = pop_default_spaces(methods)
    for key, value in overrides.items():
        _, label, *inside = sweep_path(key, methods)
        if inside in ([], ["space"]):  # its space is replaced
            with_default.discard(label)
        methods = apply_sweep_override({"methods": methods}, key, value)["methods"]
        with_default |= pop_default_spaces(methods)
    return methods, with_default


def _labels(content: Plain) -> set[str]:
    listed = (content.get(key) for key in ("methods", "settings", "columns"))
    return {str(label) for own in listed for label in (own if isinstance(own, Mapping) else as_list(own))}


def _without_latex_of_removed(content: Plain, labels_before: set[str]) -> Plain:
    table, removed = content.get("table"), labels_before - _labels(content)
    if not (isinstance(table, Mapping) and isinstance(table.get("latex"), Mapping)):
        return content
    latex = {label: text for label, text in table["latex"].items() if str(label) not in removed}
    return content | {"table": {**table, "latex": latex}}


def _validated(content: Plain, settings: Plain, origin: str, overridden: Iterable[str]) -> Sweep:
    content = anchor_sweep_paths(content, Path.cwd())  # the paths that overrides have brought in
    for label, method in content["methods"].items():
        with explained(f"{origin}method {label}: "):
            content["methods"][label] = SweepMethod.model_validate(method)
    with explained(origin, overridden=overridden):
        return Sweep.model_validate(content | {"experiment": settings})


def _settings(experiment: Any, base: Path, origin: str, defaults: ChangedDefaults | None) -> Plain:
    if isinstance(experiment, Experiment):
        experiment, _ = read_for_folder(experiment, None, defaults)
    if isinstance(experiment, str | Path):
        return read_settings(base / os.path.expanduser(experiment), base)  # noqa: PTH111
    if not isinstance(experiment, Mapping | Experiment | None):
        raise InputError(
            f"{origin}experiment: expected a file's path, or keys and values, not {experiment!r}"
        )
    return read_settings(experiment or {}, base)


def _methods(written: Any, chosen: Any, settings: Plain, space: Any) -> Plain:
    """The file's methods, or those that an override chooses, each as keys and values."""
    given = written if chosen is None else chosen
    searched = space if isinstance(space, Mapping) else {}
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
    for title, method in zip(titles, as_list(settings.get("personalize")), strict=True):
        if isinstance(method, Mapping):
            method = {key: value for key, value in method.items() if f"personalize.{key}" not in searched}
        known[title] = {"set": {"personalize": method}}
    if isinstance(written, Mapping):
        known |= _methods(written, None, settings, space)
    names = titles if given is None else [str(name) for name in as_list(given)]
    for name in names:
        if name not in known:
            raise InputError(
                f"methods: {name!r} is no method, algorithm or personalizer. {suggest(name, known)}"
            )
    return {name: known[name] for name in names}


def _refuse_if_replaced(sweep: Sweep, key: str) -> None:
    if all(
        any(is_within(key, other) for other in (*dotted(method.set), *sweep.space_of(label)))
        for label, method in sweep.methods.items()
    ):
        if sweep.settings and all(
            any(is_within(key, k) for k in dotted(one)) for one in sweep.settings.values()
        ):
            raise InputError(f"cannot set {key}: every setting sets it, or the whole of its section")
        raise InputError(
            f"cannot set {key}: every method searches it, or sets it or the whole of its section. "
            f"Change it with methods.LABEL.set.{key}=VALUE, or end its search with space.{key}=null"
        )


def _with_personalizer_options(sweep: Sweep, options: Plain) -> Sweep:
    """Each goes to every method that has a personalizer, and does not search that option."""
    methods = dict(sweep.methods)
    inherits = len(as_list(sweep.experiment.get("personalize"))) == 1
    for key, value in anchor_paths(options, Path.cwd()).items():
        labels = [
            label
            for label, method in methods.items()
            if key not in sweep.space_of(label)
            and ("personalize" in sweep.space_of(label) or method.set.get("personalize", inherits))
        ]
        if not labels:
            raise InputError(f"cannot set {key}: every method searches it, or has no personalizer")
        for label in labels:
            methods[label] = methods[label].model_copy(update={"set": methods[label].set | {key: value}})
    return sweep.model_copy(update={"methods": methods})
