"""Applies `dotted.key=value` changes to an experiment's plain data."""

from collections.abc import Iterable, Mapping
from typing import Any

from rayfl.core.errors import InputError, suggest
from rayfl.storage.yaml_files import parse_yaml

# Setting one of each pair replaces the other.
_RIVALS = {"clients_per_round": "participation", "participation": "clients_per_round"}


def parse_overrides(words: Iterable[str]) -> dict[str, Any]:
    overrides = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals or not all(key.split(".")):
            raise InputError(f"{word!r} is not an override. Write dotted.key=value, as in train.lr=0.1")
        if not value.strip():  # as from a shell variable that is not set
            raise InputError(f"the override {word!r} has no value. To unset the key, write {key}=null")
        overrides[key] = parse_yaml(value, f"the override {word!r}")
    return overrides


def apply_overrides(settings: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    for key, value in overrides.items():
        if key in _RIVALS and value is not None and _RIVALS[key] not in overrides:
            settings = {**settings, _RIVALS[key]: None}
        if key.startswith("personalize."):
            methods = settings.get("personalize")
            if not methods:
                raise InputError(f"cannot set {key}: the experiment has no personalizer")
            settings = {
                **settings,
                "personalize": methods if isinstance(methods, list | tuple) else [methods],
            }
        settings = _set(settings, key.split("."), value, key)
    return settings


def _set(node: Any, path: list[str], value: Any, key: str) -> Any:
    if not path:
        return value
    if isinstance(node, list | tuple):  # an empty list gets its first item
        return _set_in_list(list(node) or [None], path, value, key)
    if isinstance(node, str):
        node = {"name": node}
    if node is not None and not isinstance(node, Mapping):
        raise InputError(f"cannot set {key}: {node!r} is a plain value, with no key {path[0]!r}")
    node = node or {}
    return {**node, path[0]: _set(node.get(path[0]), path[1:], value, key)}


def _set_in_list(items: list[Any], path: list[str], value: Any, key: str) -> list[Any]:
    """The next part of the path is a position, an item's label or name, or else a key of every item."""
    names = [
        str(item.get("label") or item.get("name") if isinstance(item, Mapping) else item) for item in items
    ]
    if path[0].isdecimal() and int(path[0]) < len(items):
        position = int(path[0])
    elif path[0] in names:
        position = names.index(path[0])
    elif len(path) == 1 and not path[0].isdecimal():
        return [_set(item, path, value, key) for item in items]
    else:
        raise InputError(f"cannot set {key}: the list has no item {path[0]!r}. {suggest(path[0], names)}")
    items[position] = _set(items[position], path[1:], value, key)
    return items
