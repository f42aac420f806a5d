"""Counts above these would take all the memory, or never end. docs/limits.md states them."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rayfl.core.options import Options
from rayfl.data.sources.objects import is_data
from rayfl.storage.settings_size import check_size, over_limit

MOST_TRIALS = 10_000  # of one method
MOST_SEEDS = 1_000
MOST_METHODS = 1_000
MOST_SETTINGS = 100
MOST_RUNS = 100_000  # a sweep's trials, and its runs on each seed
LARGEST_INTEGER = 2**63 - 1  # that NumPy, PyTorch and Parquet hold

_MOST_REPEATS = 100_000
_LIMITS = {
    "rounds": 10_000_000,
    "actors": 10_000,
    "threads": 1_024,
    **dict.fromkeys(("epochs", "inner_steps", "alternations", "vertices", "draws", "models"), _MOST_REPEATS),
    "virtual_samples": 1_000_000,
    "buffer": 1_000_000,
    "max_epochs": LARGEST_INTEGER,  # it only caps a loop that ends by itself
}


def require_at_most(count: float, limit: int, what: str, advice: str = "Lower it") -> None:
    if count > limit:
        shown = f"{count:,}" if count <= LARGEST_INTEGER else "far too many"
        raise over_limit(f"{what}: {shown} is above the limit of {limit:,}. {advice}")


def check_counts(options: Options, prefix: str = "") -> None:
    """Of the keys that rayfl declares. What a user's own option counts is not known."""
    for key, value in options:
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, Options):
                check_counts(item, f"{prefix}{key}.")
            elif isinstance(item, int) and key != "seed" and _is_built_in(type(options), key):
                usual = _MOST_REPEATS if key.endswith("_epochs") else LARGEST_INTEGER
                require_at_most(item, _LIMITS.get(key, usual), prefix + key)


def check_given(settings: Mapping[str, Any] | None, origin: str) -> None:
    """The limits of a file, for settings from Python."""
    check_size(settings, _parts_of, origin)


def _is_built_in(kind: type, key: str) -> bool:
    built_in = (base for base in kind.__mro__ if base.__module__.partition(".")[0] == "rayfl")
    return any(key in inspect.get_annotations(base) for base in built_in)


def _parts_of(node: Any) -> Iterable[Any]:
    if isinstance(node, Mapping):
        return _keys_and_settings(node)
    return node if isinstance(node, list | tuple | set | range) else ()


def _keys_and_settings(node: Mapping[Any, Any]) -> Iterator[Any]:
    for key, value in node.items():
        yield key
        if not (isinstance(key, str) and key.endswith("source") and is_data(value)):
            yield value
