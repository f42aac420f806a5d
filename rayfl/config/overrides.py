"""Applies `dotted.key=value` changes to the plain data of an experiment or a sweep.

A key becomes a path, and `_set` follows the path. A sweep differs only in how its keys are split: a method's
label may hold dots, and so do the keys inside `set` and `space`.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from rayfl.core.errors import InputError, suggest
from rayfl.storage.settings_size import MOST_LEVELS, TOO_DEEP, over_limit
from rayfl.storage.yaml_files import parse_yaml

# Setting one of each pair unsets the other.
_PAIRS = {"clients_per_round": "participation", "privacy.epsilon": "privacy.noise_multiplier"}
_ALTERNATIVES = _PAIRS | {second: first for first, second in _PAIRS.items()}
_REMOVE = object()  # in place of a value
_WITH_SPACED_EQUALS = re.compile(
    r"((?:methods|settings)\.(?:[^=]| = )*?)(?<! )=(.*)", re.DOTALL
)  # as in "α = 1"


def parse_overrides(words: Iterable[str]) -> dict[str, Any]:
    overrides = {}
    for word in words:
        key, equals, value = word.partition("=")
        if labelled := _WITH_SPACED_EQUALS.fullmatch(word):
            key, value = labelled.groups()
        if not equals or not all(key.split(".")):
            raise InputError(f"{word!r} is not an override. Write dotted.key=value, as in train.lr=0.1")
        if not value.strip():  # as from a shell variable that is not set
            raise InputError(f"the override {word!r} has no value. To unset the key, write {key}=null")
        overrides[key] = parse_yaml(value, f"the override {word if len(word) < 200 else key!r}")
    return overrides


def apply_overrides(settings: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A changed copy of an experiment's settings."""
    for key, value in overrides.items():
        if key in _ALTERNATIVES and value is not None and _ALTERNATIVES[key] not in overrides:
            settings = _set(settings, _ALTERNATIVES[key].split("."), None, key)
        if key.startswith("personalize."):
            methods = settings.get("personalize")
            if not methods:
                raise InputError(f"cannot set {key}: the experiment has no personalizer")
            if not isinstance(methods, list | tuple):
                settings = {**settings, "personalize": [methods]}
        settings = _set(settings, key.split("."), value, key)
    return settings


def apply_sweep_override(content: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """A changed copy of a sweep's own keys. `null` removes a key, except in a `set` or a setting."""
    is_setting = key.startswith("settings.")
    path = (
        _setting_path(key, content.get("settings") or ())
        if is_setting
        else sweep_path(key, content.get("methods") or ())
    )
    if value is not None or path[2:-1] == ["set"] or (is_setting and len(path) > 2):
        return _set(content, path, value, key)
    if len(path) == 1 or path[:-1] == ["methods"]:  # one that is absent already is no mistake
        content = _set(content, path, None, key)
    return _set(content, path, _REMOVE, key)


def sweep_path(key: str, labels: Iterable[str]) -> list[str]:
    """The parts of a sweep's key, such as `methods`, a label, `set` and `train.lr`."""
    if not key.startswith("methods."):
        return key.split(".", 1)
    rest = key.removeprefix("methods.")
    if matching := [label for label in labels if f"{rest}.".startswith(f"{label}.")]:
        label = max(matching, key=len)
        return ["methods", label, *rest[len(label) :].split(".", 2)[1:]]
    if {"set", "space"} & set(rest.split(".")[1:]):
        label = rest.partition(".")[0]
        raise InputError(f"cannot set {key}: there is no method {label!r}. {suggest(label, labels)}")
    return ["methods", rest]


def _setting_path(key: str, labels: Iterable[object]) -> list[str]:
    rest = key.removeprefix("settings.")
    # No key begins with a digit, so "α = 1.5" is a label of its own beside "α = 1".
    if matching := [label for label in map(str, labels) if re.match(rf"{re.escape(label)}\.\D", rest)]:
        label = max(matching, key=len)
        return ["settings", label, rest.removeprefix(f"{label}.")]
    return ["settings", rest]


def dotted(changes: Mapping[str, Any]) -> dict[str, Any]:
    """`train: {lr: 0.1}` as `train.lr`: a mapping with no `name` changes only the keys that it lists."""
    flat: dict[str, Any] = {}
    for key, value in changes.items():
        is_partial = isinstance(value, Mapping) and value and "name" not in value
        if is_partial and all(isinstance(inner, str) and not inner.isdigit() for inner in value):
            flat |= dotted({f"{key}.{inner}": item for inner, item in value.items()})
        else:
            flat[key] = value
    return flat


def _set(node: Any, path: list[str], value: Any, key: str) -> Any:
    if not path:
        return value
    if len(path) > MOST_LEVELS:
        raise over_limit(f"cannot set {key[:40]}...: {TOO_DEEP}")
    if isinstance(node, list | tuple):  # an empty list gets its first item
        return _set_in_list(list(node) or [None], path, value, key)
    if isinstance(node, str):
        # A bare word is a component's name, except that under `data.split` it is a column's.
        node = {"column" if key.endswith(f"data.split.{path[0]}") else "name": node}
    if node is not None and not isinstance(node, Mapping):
        raise InputError(f"cannot set {key}: {node!r} is a plain value, with no key {path[0]!r}")
    node = node or {}
    if value is _REMOVE and len(path) == 1:
        if path[0] not in node:
            raise InputError(
                f"cannot remove {key}: there is no {path[0]!r}. {suggest(path[0], map(str, node))}"
            )
        return {name: item for name, item in node.items() if name != path[0]}
    return {**node, path[0]: _set(node.get(path[0]), path[1:], value, key)}


def _set_in_list(items: list[Any], path: list[str], value: Any, key: str) -> list[Any]:
    """The next part of the path is a position, an item's label or name, or else a key of every item."""
    names = [
        str(item.get("label") or item.get("name") if isinstance(item, Mapping) else item) for item in items
    ]
    if path[0].isdecimal() and float(path[0]) < len(items):  # `int` refuses thousands of digits
        position = int(path[0])
    elif path[0] in names:
        position = names.index(path[0])
    elif len(path) == 1 and not path[0].isdecimal():
        return [_set(item, path, value, key) for item in items]
    else:
        raise InputError(f"cannot set {key}: the list has no item {path[0]!r}. {suggest(path[0], names)}")
    items[position] = _set(items[position], path[1:], value, key)
    return items
