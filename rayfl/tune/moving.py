"""Lets a sweep find its trials and stages after its data or code has moved.

Their folders are named by hashes of settings that hold absolute paths, and of the files' contents. So if a
hash that is taken with the former paths names a folder, that folder holds the same experiment.
"""

import dataclasses
import filecmp
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter

from rayfl.config.identity import Identity, canonical, settings_changes
from rayfl.config.paths import is_same_file
from rayfl.core.user_code import is_reference
from rayfl.storage.files import write_text
from rayfl.storage.folder import RunFolder
from rayfl.storage.sweep_folder import SweepFolder

Places = dict[str, str]  # an experiment's paths, by dotted key


class FormerPlaces:
    """Where the files were when the runs in a sweep's folder were made."""

    def __init__(self, folder: SweepFolder) -> None:
        self._folder = folder
        self._used: list[Places] = []

    def find(self, identity: Identity, name_of: Callable[[Identity], str]) -> Iterator[str]:
        """The names, within the sweep's folder, under which this identity is stored, likeliest first."""
        if (self._folder.path / (name := name_of(identity))).exists():
            yield name
        now = dict(_paths(canonical(identity.experiment)))

        def nearness(places: Places) -> int:
            return sum(_common_end(now[key], old) for key, old in places.items() if key in now)

        for places in sorted(self._known, key=nearness, reverse=True) if now else ():
            moves = {now[key]: old for key, old in places.items() if key in now and _is_alike(now[key], old)}
            if all(new == old for new, old in moves.items()):
                continue
            former = _renamed(identity, moves)
            if (self._folder.path / (name := name_of(former))).exists() and not settings_changes(
                canonical(former.experiment), identity.experiment, files_may_move=True
            ):
                if places not in self._used:
                    self._used.append(places)
                yield name

    def save(self) -> None:
        """A run that is resumed records the new paths, so the former ones must be kept elsewhere."""
        if unsaved := [places for places in self._used if places not in self._saved()]:
            write_text(self._folder.former_places, json.dumps(self._saved() + unsaved, indent=2) + "\n")

    def _saved(self) -> list[Places]:
        with suppress(OSError, ValueError):
            return TypeAdapter(list[Places]).validate_json(self._folder.former_places.read_bytes())
        return []

    @cached_property
    def _known(self) -> list[Places]:
        folders = filter(RunFolder.has_trained_config, self._folder.run_folders())
        found = self._saved() + [dict(_stored_paths(folder.read_trained_config())) for folder in folders]
        return list({repr(places): places for places in found if places}.values())


def with_paths_of(stored: dict[str, Any], asked: dict[str, Any]) -> dict[str, Any]:
    """A stored sweep, in which each file that has moved is where the sweep `asked` has it."""
    current = list(dict.fromkeys(path for _, path in _paths(asked)))
    moves = {}
    for _, old in _stored_paths(stored):
        if old not in current and (alike := [new for new in current if _is_alike(new, old)]):
            nearest = max(alike, key=lambda new: _common_end(new, old))
            if not _are_different_files(old, nearest):
                moves[old] = nearest
    return _renamed(stored, moves)


def _is_alike(path: str, former: str) -> bool:
    return Path(path).name == Path(former).name if Path(former).is_absolute() else is_same_file(former, path)


def _common_end(path: str, other: str) -> int:
    """How many names the two paths share at their ends."""
    pairs = zip(reversed(Path(path).parts), reversed(Path(other).parts), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _are_different_files(*paths: str) -> bool:
    old, new = (Path(path.rpartition(":")[0] if is_reference(path) else path) for path in paths)
    with suppress(OSError):
        return old.is_file() and new.is_file() and not filecmp.cmp(old, new, shallow=False)
    return False


def _paths(settings: Any) -> Iterator[tuple[str, str]]:
    return ((key, text) for key, text in _texts(settings) if Path(text).is_absolute())


def _stored_paths(settings: Any) -> Iterator[tuple[str, str]]:
    """Release 1 stored a path among the options of the user's code as it was written."""
    return ((key, text) for key, text in _texts(settings) if "/" in text or Path(text).suffix)


def _texts(node: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(node, dict | list):
        for name, value in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _texts(value, f"{key}.{name}".lstrip("."))
    elif isinstance(node, str):
        yield key, node


def _renamed(node: Any, moves: Mapping[str, str]) -> Any:
    """A copy in which each text that is a key of `moves` has its value there."""
    if isinstance(node, str):
        return moves.get(node, node)
    if isinstance(node, dict):
        return {_renamed(key, moves): _renamed(value, moves) for key, value in node.items()}
    if type(node) in (list, tuple):
        return type(node)(_renamed(item, moves) for item in node)
    if isinstance(node, BaseModel):
        return node.model_copy(update=_renamed(dict(node), moves))
    if isinstance(node, Identity):
        fields = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
        return dataclasses.replace(node, **_renamed(fields, moves))
    return node
