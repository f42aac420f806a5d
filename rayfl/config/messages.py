"""Rewords pydantic's errors for someone who has written a settings file."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, get_args

from pydantic import ValidationError

from rayfl.core.errors import InputError
from rayfl.core.options import Options, UnknownKeyError
from rayfl.core.tensors import is_within

_LONGEST_SHOWN = 200  # characters of a value
_MOST_LINES = 20
_SYNONYMS = {"learning_rate": "lr", "dataset": "source"}
# For text that was probably meant as something else.
_HINTS = {
    "[Nn]one": "For none, write null.",
    r"[\d.]+ ?%": "Write a fraction, as in 0.5.",
    r"-?[1-9]\d{0,2}([, '.\xa0]\d{3})+": "Write a number as 1000, or a list as [200, 200].",
    r"-?\d+,\d+(e-?\d+)?": "Write a decimal point, as in 0.5, or a list as [1, 2].",
    r"\w+(, ?\w+)+": "Write a list as [a, b].",
}


@contextmanager
def explained(
    origin: str = "", schema: type[Options] | None = None, overridden: Iterable[str] = ()
) -> Iterator[None]:
    """Reword pydantic's errors as one line for each key at fault.

    `schema` lets a line say where a stray key belongs. A key that is `overridden` is not blamed on `origin`.
    """
    try:
        yield
    except ValidationError as error:
        lines: dict[str, str] = {}
        for problem in error.errors()[: 5 * _MOST_LINES]:
            # A location also holds the names of the types that a union tried.
            key = ".".join(str(part) for part in problem["loc"] if not set("[-") & set(str(part)))
            stray = getattr(problem.get("ctx", {}).get("error"), "key", None)
            at_fault = key if stray is None else f"{key}.{stray}".lstrip(".")
            blamed = [name for name in overridden if is_within(at_fault, name) or is_within(name, at_fault)]
            place = "the overrides: " if blamed and at_fault else origin
            message = _message(problem, key, list(_keys(schema)))
            lines.setdefault(key, place + (f"{key}: {message}" if key else message))
        raise InputError("\n".join(list(lines.values())[:_MOST_LINES])) from None


def _message(problem: Mapping[str, Any], key: str, keys: list[str]) -> str:
    kind, given = problem["type"], problem["input"]
    shown = "null" if given is None else repr(given)
    if len(shown) > _LONGEST_SHOWN:
        shown = f"{shown[:_LONGEST_SHOWN]}..."
    if kind == "missing":
        return "this key is required"
    if given is None and key.rpartition(".")[2].isdecimal():
        return "an item of a list cannot be null. Remove it."
    if kind == "value_error":
        error = problem["ctx"]["error"]
        message = str(error)
        if isinstance(error, UnknownKeyError) and (places := _places_of(str(error.key), keys)):
            message = f"{message.partition('. ')[0]}. Did you mean {' or '.join(places)}?"
    elif kind == "string_type" and isinstance(given, int | float):
        message = f"should be text, but YAML reads it as {shown}. Put it in quotes."
    elif kind == "model_type":
        inside = [path.rpartition(".")[2] for path in keys if path.rpartition(".")[0] == key]
        message = f"should be keys and values, not {shown}"
        if inside:
            message += f". Its keys are: {', '.join(inside)}."
    elif kind in ("too_short", "too_long"):
        message = f"should have {problem['msg'].partition(' have ')[2].partition(' after ')[0]}, not {shown}"
    else:
        wanted = re.sub(r"^Input |, (unable|got) .*", "", problem["msg"])
        message = f"{wanted.replace('a valid tuple', 'a list in brackets')}, not {shown}"
    for pattern, hint in _HINTS.items():
        if isinstance(given, str) and re.fullmatch(pattern, given):
            return f"{message.rstrip('.')}{'' if message.endswith('?') else '.'} {hint}"
    return message


def _keys(annotation: Any, prefix: str = "") -> Iterator[str]:
    """The dotted keys that a setting of this type has, whichever components are chosen."""
    if isinstance(annotation, type) and issubclass(annotation, Options):
        for name, field in annotation.model_fields.items():
            yield prefix + name
            yield from _keys(field.annotation, f"{prefix}{name}.")
    for member in get_args(annotation):
        yield from _keys(member, prefix)


def _places_of(stray: str, keys: list[str]) -> list[str]:
    """Where the experiment has a key of this name, or of one that means the same."""
    name = re.sub(r"^(num|n|local)_", "", _SYNONYMS.get(stray, stray))
    places = [key for key in keys if key.rpartition(".")[2] == name != "name"]
    return [key if "." in key else f"{key}, at the top level" for key in places]
