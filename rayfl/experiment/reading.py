"""From a file, a dict or an `Experiment`, with overrides, to a checked `Experiment`."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError

from rayfl.core.errors import InputError
from rayfl.core.options import Options, UnknownKeyError
from rayfl.core.tensors import is_within
from rayfl.core.user_code import is_reference
from rayfl.data.sources import SOURCES
from rayfl.data.sources.hugging_face import PREFIX
from rayfl.data.sources.python import as_source
from rayfl.experiment.overrides import apply_overrides
from rayfl.experiment.schema import Experiment
from rayfl.experiment.yaml_files import read_mapping

ExperimentLike = Experiment | Mapping[str, Any] | str | os.PathLike[str]
# Where a source may stand: a member of a join is one, or has one. Positions in lists are not keys.
_SOURCE_KEY = re.compile(r"data\.source(\.members(\.source)?)*(?P<option>\.name|\.root)?")
_SYNONYMS = {"learning_rate": "lr", "dataset": "source"}
# For text that was probably meant as something else.
_HINTS = {
    "[Nn]one": "For none, write null.",
    r"[\d.]+ ?%": "Write a fraction, as in 0.5.",
    r"0,\d+": "Write a decimal point, as in 0.5.",
    r"\w+(, ?\w+)+": "Write a list as [a, b].",
}


def read_experiment(given: ExperimentLike, overrides: Mapping[str, Any] | None = None) -> Experiment:
    if isinstance(given, Experiment) and not overrides:
        return given
    origin = "" if isinstance(given, Experiment | Mapping) else f"{given}: "
    settings = anchor_paths(apply_overrides(read_settings(given, Path.cwd()), overrides or {}), Path.cwd())
    with explained(origin, Experiment, overrides or ()):
        return Experiment.model_validate(settings)


def read_settings(given: ExperimentLike, base: Path) -> dict[str, Any]:
    """The experiment as plain data, unchecked. A dict's paths are relative to `base`, and a file's to it."""
    if isinstance(given, Experiment):
        settings = given.to_dict()
        settings["data"]["source"] = given.data.source.as_written()
        return settings
    if isinstance(given, Mapping):
        return anchor_paths(given, base)
    return anchor_paths(read_mapping(Path(given)), Path(given).absolute().parent)


def anchor_paths(node: Any, base: Path, keys: tuple[str, ...] = ()) -> Any:
    """The settings with every path made absolute, so that they mean the same from any folder."""
    if keys[-1:] == ("source",) and _SOURCE_KEY.fullmatch(".".join(map(str, keys))):
        node = as_source(node)  # so that arrays are not taken for settings
    if isinstance(node, Mapping):
        return {key: anchor_paths(value, base, (*keys, key)) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return [anchor_paths(item, base, keys) for item in node]
    if not isinstance(node, str | os.PathLike):
        return node

    def absolute(text: str) -> str:
        return os.path.normpath(base / os.path.expanduser(text))  # noqa: PTH111 (Path raises for ~unknown)

    text = os.fspath(node)
    source = _SOURCE_KEY.fullmatch(".".join(map(str, keys)))
    if source and text.startswith(PREFIX):
        home = text.removeprefix(PREFIX)
        return PREFIX + absolute(home) if home.startswith((".", "~")) else text
    if is_reference(text):
        file, _, name = text.rpartition(":")
        return f"{absolute(file)}:{name}" if file.endswith(".py") else text
    if keys[-3:] == ("data", "source", "root") or (source and source["option"] == ".root"):
        return absolute(text)
    if keys == ("model", "backbone") and (text.startswith((".", "~", "/")) or (base / text).is_dir()):
        return absolute(text)
    if source and text not in SOURCES.entries:
        looks_like_a_path = "/" in text or Path(text).suffix or (base / text).exists()
        return absolute(text) if looks_like_a_path else text
    return text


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
        for problem in error.errors():
            # A location also holds the names of the types that a union tried.
            key = ".".join(str(part) for part in problem["loc"] if not set("[-") & set(str(part)))
            stray = getattr(problem.get("ctx", {}).get("error"), "key", None)
            at_fault = key if stray is None else f"{key}.{stray}".lstrip(".")
            blamed = [name for name in overridden if is_within(at_fault, name) or is_within(name, at_fault)]
            place = "the overrides: " if blamed and at_fault else origin
            message = _message(problem, key, list(_keys(schema)))
            lines.setdefault(key, place + (f"{key}: {message}" if key else message))
        raise InputError("\n".join(lines.values())) from None


def _message(problem: Mapping[str, Any], key: str, keys: list[str]) -> str:
    kind, given = problem["type"], problem["input"]
    shown = "null" if given is None else repr(given)
    if kind == "missing":
        return "this key is required"
    if given is None and key.rpartition(".")[2].isdecimal():
        return "an item of a list cannot be null. Remove it."
    if kind == "value_error":
        error = problem["ctx"]["error"]
        message = str(error)
        if isinstance(error, UnknownKeyError) and (homes := _homes(str(error.key), keys)):
            message = f"{message.partition('. ')[0]}. Did you mean {' or '.join(homes)}?"
    elif kind == "model_type":
        inside = [path.rpartition(".")[2] for path in keys if path.rpartition(".")[0] == key]
        message = f"should be keys and values, not {shown}"
        message += f". Its keys are: {', '.join(inside)}." if inside else ""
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


def _homes(stray: str, keys: list[str]) -> list[str]:
    """Where the experiment has a key of this name, or of one that means the same."""
    name = re.sub(r"^(num|n|local)_", "", _SYNONYMS.get(stray, stray))
    homes = [key for key in keys if key.rpartition(".")[2] == name != "name"]
    return [key if "." in key else f"{key}, at the top level" for key in homes]


def references(settings: Options) -> list[str]:
    """The names of the user's own code in `settings`."""

    def walk(node: Any) -> Iterator[str]:
        if isinstance(node, dict):
            if isinstance(name := node.get("name"), str) and is_reference(name):
                yield name
            node = list(node.values())
        if isinstance(node, list):
            for item in node:
                yield from walk(item)

    return list(walk(settings.to_dict()))
