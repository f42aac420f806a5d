"""Makes the paths in settings absolute, so that they mean the same from any folder."""

import filecmp
import os
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from rayfl.core.user_code import is_reference
from rayfl.data.sources import SOURCES
from rayfl.data.sources.hugging_face import PREFIX
from rayfl.data.sources.python import as_source

# Where a source may stand: a member of a join is one, or has one. Positions in lists are not keys.
_SOURCE_KEY = re.compile(r"data\.source(\.members(\.source)?)*(?P<option>\.name|\.root)?")
_OPTION_KEY = re.compile(
    r"(model|algorithm|task|personalize|sampler|compression|data\.(source|partition|shift|augment))\..+"
)
_NEVER_PATHS = ("name", "label", "head", "backbone", "dense")


def anchor_paths(node: Any, base: Path, keys: tuple[str, ...] = ()) -> Any:
    """The settings with every path made absolute, so that they mean the same from any folder."""
    if keys[-1:] == ("source",) and _SOURCE_KEY.fullmatch(".".join(map(str, keys))):
        node = as_source(node)  # so that arrays are not taken for settings
    if keys == ("data", "partition") and isinstance(node, Mapping) and node.get("name") == "file":
        return {key: _absolute(value, base) if key == "path" else value for key, value in node.items()}
    if (
        isinstance(node, Mapping)
        and node.get("name") == "text"
        and _SOURCE_KEY.fullmatch(".".join(map(str, keys)))
    ):
        return {key: _absolute(value, base) if key == "path" else value for key, value in node.items()}
    if isinstance(node, Mapping):
        return {key: anchor_paths(value, base, (*keys, key)) for key, value in node.items()}
    if keys in (("init",), ("clock", "table"), ("data", "source", "path")):
        return _absolute(node, base)
    if isinstance(node, list | tuple):
        return [anchor_paths(item, base, keys) for item in node]
    if not isinstance(node, str | os.PathLike):
        return node

    absolute, text = partial(_absolute, base=base), os.fspath(node)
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
    # Only the file's presence shows that an option of the user's own code is a path.
    is_option = _OPTION_KEY.fullmatch(".".join(map(str, keys))) and keys[-1] not in _NEVER_PATHS
    if is_option and _is_relative_path(text) and os.path.exists(absolute(text)):  # noqa: PTH110 (never raises)
        return absolute(text)
    return text


def _absolute(path: Any, base: Path) -> Any:
    """What is no path stays as it is, for the schema to refuse."""
    if not (path and isinstance(path, str | os.PathLike)):
        return path
    return os.path.normpath(base / os.path.expanduser(path))  # noqa: PTH111 (Path raises for ~unknown)


def is_same_file(stored: str, asked: str) -> bool:
    """Whether an option names the file that it named before, which may have moved or been copied.

    Release 1 stored such a path as it was written.
    """
    if stored == asked or not (Path(asked).is_absolute() and os.path.exists(asked)):  # noqa: PTH110
        return False
    if not Path(stored).is_absolute():
        parts = [part for part in Path(stored).parts if part not in ("..", "~")]
        return bool(parts) and list(Path(asked).parts[-len(parts) :]) == parts
    if Path(stored).name != Path(asked).name:
        return False
    return not Path(stored).exists() or (Path(stored).is_file() and filecmp.cmp(stored, asked, shallow=False))


def _is_relative_path(text: str) -> bool:
    """A bare word is not taken for one, even if a folder has that name."""
    return not Path(text).is_absolute() and ("/" in text or bool(Path(text).suffix))


def anchor_sweep_paths(node: Any, base: Path, keys: tuple[str, ...] = ()) -> Any:
    """A sweep's keys, with the paths inside `set`, `settings` and `space` made absolute."""
    if not isinstance(node, Mapping):
        return node
    section = keys[2:] if keys[:1] == ("methods",) else keys
    if section == ("set",) or keys[:-1] == ("settings",):
        return {key: anchor_paths(value, base, tuple(str(key).split("."))) for key, value in node.items()}
    if section[:-1] == ("space",):
        return {kind: anchor_paths(values, base, tuple(keys[-1].split("."))) for kind, values in node.items()}
    return {key: anchor_sweep_paths(value, base, (*keys, str(key))) for key, value in node.items()}
