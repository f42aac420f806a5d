"""The default that each key had when it was first released, so that a release can add keys and change them.

first_defaults.json lists the keys under the class that declares them. Its part `release 1` never changes. A
new key gets a line under `later`. A line stays as it is when the key's default changes.

A folder records the defaults that differed from these when it was made, and keeps them for good.
"""

import inspect
import json
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.resources import files
from typing import Any

from pydantic_core import to_jsonable_python

from rayfl.core.options import Options

# Defaults by `Class.key`, for the keys whose default is not their first one.
ChangedDefaults = Mapping[str, Any]

REQUIRED = "(required)"  # in place of a default
_LISTED = json.loads(files(__package__).joinpath("first_defaults.json").read_bytes())


def changed_defaults() -> dict[str, Any]:
    """What a new folder records."""
    return {
        f"{kind.__name__}.{key}": current_default(kind, key)
        for kind, key in declared_keys()
        if current_default(kind, key) != _first_default(kind, key)
    }


def kept_defaults(options: Options, recorded: ChangedDefaults, prefix: str = "") -> dict[str, Any]:
    """Overrides for the keys that the user left out, and whose default has changed since `recorded`."""
    kind, overrides = type(options), {}
    for key in kind.model_fields:
        if key not in options.model_fields_set:
            former = _recorded_default(kind, key, recorded)
            if former not in (current_default(kind, key), REQUIRED):
                overrides[prefix + key] = former
                continue
        value = getattr(options, key)
        if isinstance(value, Options):
            overrides |= kept_defaults(value, recorded, f"{prefix}{key}.")
        elif isinstance(value, tuple):
            for position, item in enumerate(value):
                if isinstance(item, Options):
                    overrides |= kept_defaults(item, recorded, f"{prefix}{key}.{position}.")
    return overrides


def describe_kept(kept: Mapping[str, Any]) -> list[str]:
    return [
        f"{key} stays {json.dumps(value)}, which was its default when this folder was made."
        for key, value in kept.items()
    ]


def is_later_and_off(options: Options, key: str) -> bool:
    """Whether the key was added after release 1, and is at the default that it was added with."""
    kind = type(options)
    owners = _owners(kind, key)
    if not owners or any(key in _LISTED["release 1"].get(owner, ()) for owner in owners):
        return False
    return _equals(getattr(options, key), _first_default(kind, key))


def current_default(kind: type[Options], key: str) -> Any:
    """As it would be written in a file."""
    field = kind.model_fields[key]
    if field.is_required():
        return REQUIRED
    default = field.get_default(call_default_factory=True)
    if isinstance(default, Options):
        return default.model_dump(mode="json", exclude_unset=True)
    return to_jsonable_python(default)


def declared_keys(kind: type[Options] = Options) -> Iterator[tuple[type[Options], str]]:
    """Each key of rayfl's own settings and components, with the class that declares it."""
    for subclass in filter(_is_built_in, kind.__subclasses__()):
        yield from ((subclass, key) for key in subclass.model_fields if _declares(subclass, key))
        yield from declared_keys(subclass)


def _first_default(kind: type[Options], key: str) -> Any:
    for owner in _owners(kind, key):
        for part in _LISTED.values():
            if key in part.get(owner, ()):
                return part[owner][key]
    return current_default(kind, key)


def _recorded_default(kind: type[Options], key: str, recorded: ChangedDefaults) -> Any:
    for owner in _owners(kind, key):
        if f"{owner}.{key}" in recorded:
            return recorded[f"{owner}.{key}"]
        if any(key in part.get(owner, ()) for part in _LISTED.values()):
            break
    return _first_default(kind, key)


@cache
def _owners(kind: type[Options], key: str) -> list[str]:
    """The built-in classes that declare the key, nearest first. None if a class of the user's does."""
    owners = [owner for owner in kind.__mro__ if _declares(owner, key)]
    return [owner.__name__ for owner in owners] if all(map(_is_built_in, owners)) else []


def _declares(kind: type, key: str) -> bool:
    return key in inspect.get_annotations(kind)


def _is_built_in(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "rayfl"


def _equals(value: Any, default: Any) -> bool:
    """`default` is as it would be written: it may name a component, and leave its options out."""
    if isinstance(value, Options):
        kind, given = type(value), {"name": default} if isinstance(default, str) else default
        return isinstance(given, dict) and all(
            _equals(getattr(value, key), given.get(key, _first_default(kind, key)))
            for key in kind.model_fields
        )
    if isinstance(value, tuple) and isinstance(default, list):
        return len(value) == len(default) and all(map(_equals, value, default))
    return to_jsonable_python(value) == default
