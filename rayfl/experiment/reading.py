"""From a file, a dict or an `Experiment`, with overrides, to a checked `Experiment`."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rayfl.core.errors import InputError
from rayfl.core.options import Options
from rayfl.core.user_code import is_reference
from rayfl.data.sources import SOURCES
from rayfl.experiment.overrides import apply_overrides
from rayfl.experiment.schema import Experiment
from rayfl.experiment.yaml_files import read_mapping

ExperimentLike = Experiment | Mapping[str, Any] | str | os.PathLike[str]
# Where a source may stand: a member of a join is one, or has one. Positions in lists are not keys.
_SOURCE_KEY = re.compile(r"data\.source(\.members(\.source)?)*(?P<option>\.name|\.root)?")


def read_experiment(given: ExperimentLike, overrides: Mapping[str, Any] | None = None) -> Experiment:
    if isinstance(given, Experiment) and not overrides:
        return given
    origin = "" if isinstance(given, Experiment | Mapping) else f"{given}: "
    settings = anchor_paths(apply_overrides(read_settings(given, Path.cwd()), overrides or {}), Path.cwd())
    with explained(origin):
        return Experiment.model_validate(settings)


def read_settings(given: ExperimentLike, base: Path) -> dict[str, Any]:
    """The experiment as plain data, unchecked. A dict's paths are relative to `base`, and a file's to it."""
    if isinstance(given, Experiment):
        return given.to_dict()
    if isinstance(given, Mapping):
        return anchor_paths(given, base)
    return anchor_paths(read_mapping(Path(given)), Path(given).absolute().parent)


def anchor_paths(node: Any, base: Path, keys: tuple[str, ...] = ()) -> Any:
    """The settings with every path made absolute, so that they mean the same from any folder."""
    if isinstance(node, Mapping):
        return {key: anchor_paths(value, base, (*keys, key)) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return [anchor_paths(item, base, keys) for item in node]
    if not isinstance(node, str | os.PathLike):
        return node

    def absolute(text: str) -> str:
        return os.path.normpath(base / Path(text).expanduser())

    text = os.fspath(node)
    if is_reference(text):
        file, _, name = text.rpartition(":")
        return f"{absolute(file)}:{name}" if file.endswith(".py") else text
    source = _SOURCE_KEY.fullmatch(".".join(map(str, keys)))
    if keys[-3:] == ("data", "source", "root") or (source and source["option"] == ".root"):
        return absolute(text)
    if source and text not in SOURCES.entries:
        looks_like_a_path = "/" in text or Path(text).suffix or (base / text).exists()
        return absolute(text) if looks_like_a_path else text
    return text


@contextmanager
def explained(origin: str = "") -> Iterator[None]:
    """Reword pydantic's errors as one line for each key at fault."""
    try:
        yield
    except ValidationError as error:
        lines = dict.fromkeys(origin + _line(problem) for problem in error.errors())
        raise InputError("\n".join(lines)) from None


def _line(problem: Mapping[str, Any]) -> str:
    # A location also holds the names of the types that a union tried.
    key = ".".join(str(part) for part in problem["loc"] if not set("[-") & set(str(part)))
    if problem["type"] == "value_error":
        message = str(problem["ctx"]["error"])
    elif problem["type"] == "missing":
        message = "this key is required"
    elif problem["type"] == "model_type":
        message = f"should be keys and values, not {problem['input']!r}"
    else:
        wanted = (
            problem["msg"].removeprefix("Input ").replace("a valid tuple", "a list").partition(", unable")[0]
        )
        message = f"{wanted}, not {problem['input']!r}"
    return f"{key}: {message}" if key else message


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
