"""The default that each key had when it was first released, so that a release can add keys and change them.

first_defaults.json lists the keys under the class that declares them, with each method's `search_space`. Its
part `release 1` never changes. A new key, or a new class, gets a line under `later`. A changed default gets
no line, and nor does a released class that begins to override a default which it inherited.

A folder records the defaults that differed from these when it was made, and keeps them for good.
"""

import inspect
import json
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.resources import files
from typing import Any, TypeVar

from pydantic_core import to_jsonable_python

from rayfl.core.options import Options

# Defaults by `Class.key`, for the keys whose default is not their first one.
ChangedDefaults = Mapping[str, Any]

T = TypeVar("T", bound=Options)

REQUIRED = "(required)"  # in place of a default
SEARCH_SPACE = "search_space"  # no key of a method, but a default like one
_LISTED = json.loads(files(__package__).joinpath("first_defaults.json").read_bytes())


def changed_defaults() -> dict[str, Any]:
    """What a new folder records."""
    return {
        f"{kind.__name__}.{key}": current_default(kind, key)
        for kind, key in declared_keys()
        if current_default(kind, key) != _first_default(kind, key)
    }


def with_kept_defaults(options: T, recorded: ChangedDefaults, prefix: str = "") -> tuple[T, dict[str, Any]]:
    """The settings as they were meant when `recorded` was made; and what that changed, by dotted key."""
    kind = type(options)
    changed: dict[str, Any] = {}
    kept: dict[str, Any] = {}
    for key in kind.model_fields:
        former = recorded_default(kind, key, recorded)
        if key not in options.model_fields_set and former not in (current_default(kind, key), REQUIRED):
            value, inside = former, {prefix + key: former}
        else:
            value, inside = _kept_inside(getattr(options, key), recorded, f"{prefix}{key}.")
        if inside:
            changed[key] = value
            kept |= inside
    if not changed:
        return options, {}
    given = {key: value for key, value in options if key in options.model_fields_set}
    return kind.model_validate(given | changed), kept


def _kept_inside(value: Any, recorded: ChangedDefaults, prefix: str) -> tuple[Any, dict[str, Any]]:
    if isinstance(value, Options):
        return with_kept_defaults(value, recorded, prefix)
    if not isinstance(value, tuple):
        return value, {}
    found = [_kept_inside(item, recorded, f"{prefix}{position}.") for position, item in enumerate(value)]
    return tuple(item for item, _ in found), {key: old for _, kept in found for key, old in kept.items()}


def describe_kept(kept: Mapping[str, Any], new_clients: int) -> list[str]:
    """Without new clients, the two defaults of `data.scaling` do the same."""
    return [
        f"{key} stays {json.dumps(value)}, which was its default when this folder was made."
        for key, value in kept.items()
        if key != "data.scaling" or new_clients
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
    if key == SEARCH_SPACE:
        return getattr(kind, key)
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
        yield from (
            (subclass, key) for key in (*subclass.model_fields, SEARCH_SPACE) if _declares(subclass, key)
        )
        yield from declared_keys(subclass)


def _first_default(kind: type[Options], key: str) -> Any:
    for owner in _owners(kind, key):
        for part in _LISTED.values():
            if key in part.get(owner, ()):
                return part[owner][key]
    return current_default(kind, key)


def recorded_default(kind: type[Options], key: str, recorded: ChangedDefaults) -> Any:
    """The default in a folder that has recorded these changes."""
    for owner in _owners(kind, key):
        if f"{owner}.{key}" in recorded:
            return recorded[f"{owner}.{key}"]
        if any(key in part.get(owner, ()) for part in _LISTED.values()):
            break
    return _first_default(kind, key)


@cache
def _owners(kind: type[Options], key: str) -> list[str]:
    """The built-in classes that declare the key, nearest first. Empty if a user's class declares it."""
    owners = [owner for owner in kind.__mro__ if _declares(owner, key)]
    return [owner.__name__ for owner in owners] if all(map(_is_built_in, owners)) else []


def _declares(kind: type, key: str) -> bool:
    return key in (vars(kind) if key == SEARCH_SPACE else inspect.get_annotations(kind))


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
