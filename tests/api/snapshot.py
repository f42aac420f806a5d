"""Lists the public API: names with their signatures, keys and flags, one to a line.

`python -m tests.api.snapshot` adds what is new to public.txt. It never removes a line.
"""

import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path
from typing import get_args

import typer
from pydantic import BaseModel

import rayfl
from rayfl.algorithms.server_optimizers import SERVER_OPTIMIZERS
from rayfl.cli import app
from rayfl.cli.listing import REGISTRIES
from rayfl.config.space import Range
from rayfl.config.sweep_schema import Sweep, SweepMethod
from rayfl.core.schedules import SCHEDULES
from rayfl.data.sources.joined import Member

PUBLIC = Path(__file__).with_name("public.txt")


def current():
    names = [line for name in rayfl.__all__ for line in described(f"rayfl.{name}", getattr(rayfl, name))]
    return [*names, *keys(), *flags()]


def documented():
    """The words that docs/api.md sets as code."""
    page = (PUBLIC.parents[2] / "docs/api.md").read_text("utf-8")
    return {word for code in re.findall(r"`([^`\n]+)`", page) for word in re.findall(r"\w+", code)}


def described(path, value):
    """A line for the object, and for a class one for each member that the reference names."""
    yield path + signature(value)
    if inspect.isclass(value):
        for name in documented().intersection(members(value)):
            yield f"{path}.{name}{signature(getattr(value, name, None))}"


def members(kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("rayfl")]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    return sorted(name for name in names if not name.startswith(("_", "model_")))


def signature(value):
    """`name=` has a default, and what follows a `*` can only be given by keyword."""
    if not (inspect.isroutine(value) or (inspect.isclass(value) and dataclasses.is_dataclass(value))):
        return ""
    parts = []
    for name, parameter in inspect.signature(value).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(part.startswith("*") for part in parts):
            parts.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        parts.append(stars + name + ("" if parameter.default is parameter.empty else "="))
    return f"({', '.join(parts)})"


def keys():
    for title, kind in (("experiment", rayfl.Experiment), ("sweep", Sweep), ("sweep method", SweepMethod)):
        yield from (f"key {title}: {key}" for key in dotted_keys(kind))
    for title, kind in (("sweep range", Range), ("join member", Member)):
        yield from (f"key {title}: {key}" for key in dotted_keys(kind))
    for registry in (*REGISTRIES, SCHEDULES, SERVER_OPTIMIZERS):
        for name, entry in registry.entries.items():
            yield from (f"key {registry.kind} {name}: {key}" for key in dotted_keys(entry))


def dotted_keys(kind):
    for key, field in kind.model_fields.items():
        yield key
        if isinstance(field.default, BaseModel):
            yield from (f"{key}.{inner}" for inner in dotted_keys(type(field.default)))
        elif key == "data":
            yield from (f"{key}.{inner}" for inner in dotted_keys(field.annotation))
        elif key in ("privacy", "clock", "early_stopping"):  # these are off by default
            yield from (f"{key}.{inner}" for inner in dotted_keys(get_args(field.annotation)[0]))


def flags():
    group = typer.main.get_command(app)
    for name, command in {"": group, **group.commands}.items():
        title = f"command rayfl {name}".strip()
        yield title
        arguments = [one.name for one in command.params if one.param_type_name == "argument"]
        yield from (f"{title} argument {number}: {argument}" for number, argument in enumerate(arguments, 1))
        options = [one for one in command.params if one.param_type_name == "option"]
        yield from (f"{title} {flag}" for option in options for flag in option.opts)


def broken(line, known):
    """Why a program that relies on the line would no longer work, or None. `known` is `current()`."""
    if line.startswith(("key ", "command ")):
        return None if line in known else "it is gone"
    path, bracket, rest = line.partition("(")
    try:
        value = resolve(path)
    except (ImportError, AttributeError):
        return "it is gone"
    if bracket and not accepts(signature(value), bracket + rest):
        return f"it is now {signature(value) or 'not a function'}"
    return None


def resolve(path):
    value = rayfl
    for name in path.split(".")[1:]:
        if hasattr(value, name):
            value = getattr(value, name)
        elif inspect.ismodule(value):
            value = import_module(f"{value.__name__}.{name}")
        elif inspect.isclass(value) and name in members(value):
            value = None  # an attribute of its instances
        else:
            raise AttributeError(path)
    return value


def accepts(new, old):
    """Whether every call that fits the signature `old` fits `new` too."""
    if not new:
        return False
    new, old = ([part for part in text[1:-1].split(", ") if part] for text in (new, old))
    before, now = positional(old), positional(new)
    keeps_all = all(part in new or f"{part}=" in new for part in old if part != "*")
    adds_only_options = all(part in old or part.endswith("=") or part.startswith("*") for part in new)
    return keeps_all and adds_only_options and now[: len(before)] == before


def positional(parts):
    first_star = next((number for number, part in enumerate(parts) if part.startswith("*")), len(parts))
    return [part.rstrip("=") for part in parts[:first_star]]


if __name__ == "__main__":
    PUBLIC.write_text("".join(f"{line}\n" for line in sorted({*PUBLIC.read_text().splitlines(), *current()})))
