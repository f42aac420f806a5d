"""`rayfl list`: all that an experiment can name."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic_core import PydanticUndefined, to_jsonable_python

from rayfl.algorithms import ALGORITHMS
from rayfl.core.errors import InputError, suggest
from rayfl.core.options import Component, Registry
from rayfl.data.augmentations import AUGMENTATIONS
from rayfl.data.partitions import PARTITIONS
from rayfl.data.shifts import SHIFTS
from rayfl.data.sources import SOURCES
from rayfl.evaluation.diagnostics import DIAGNOSTICS
from rayfl.models import MODELS
from rayfl.models.tasks import TASKS
from rayfl.personalize import PERSONALIZERS
from rayfl.simulation.asynchronous import ASYNCHRONIES
from rayfl.simulation.attacks import ATTACKS
from rayfl.simulation.compression import COMPRESSORS
from rayfl.simulation.robust_rules import AGGREGATION_RULES
from rayfl.simulation.sampling_rules import SAMPLING_RULES

REGISTRIES: tuple[Registry[Any], ...] = (
    *(ALGORITHMS, PERSONALIZERS, SOURCES, PARTITIONS, SHIFTS),
    *(AUGMENTATIONS, MODELS, TASKS, DIAGNOSTICS),
    *(SAMPLING_RULES, COMPRESSORS, AGGREGATION_RULES, ATTACKS, ASYNCHRONIES),
)


def listing(wanted: str | None) -> Iterator[tuple[str, str]]:
    """Topics and their text, for one kind, one name or all. A kind's topic is its heading."""
    word = (wanted or "").lower()
    known = [name for registry in REGISTRIES for name in (f"{registry.kind}s", *registry.entries)]
    if word and word not in known and f"{word}s" not in known:
        raise InputError(f"there is no kind or name {wanted!r}. {suggest(word, known)}")
    for registry in REGISTRIES:
        is_whole = word in ("", registry.kind, f"{registry.kind}s")
        entries = {name: entry for name, entry in registry.entries.items() if is_whole or name == word}
        if not entries:
            continue
        common = _options(registry.base)
        yield f"{registry.kind.capitalize()}s", f"All take {', '.join(common)}" if common else ""
        for name, entry in entries.items():
            yield from _entry(name, entry, common)
        yield "", ""


def _entry(name: str, entry: type[Component], common: list[str]) -> Iterator[tuple[str, str]]:
    words = (entry.__doc__ or "").partition("\n\n")[0].split()
    if paper := vars(entry).get("paper"):
        words.append(f"({paper})")
    yield f"  {name}", " ".join(words)
    if own := [option for option in _options(entry) if option not in common]:
        yield "", ", ".join(own)
    if space := getattr(entry, "search_space", None):
        ranges = (f"{key} {kind} {ends}" for key in space for kind, ends in space[key].items())
        yield "", f"Searches {'; '.join(ranges)}"


def _options(component: type[Component]) -> list[str]:
    def shown(default: Any) -> str:
        plain = to_jsonable_python(default) if default is not PydanticUndefined else "?"
        return (
            plain
            if isinstance(plain, str) and plain.isprintable()
            else json.dumps(plain, separators=(",", ":"))
        )

    return [
        f"{name}={shown(field.default)}" for name, field in component.model_fields.items() if name != "name"
    ]
