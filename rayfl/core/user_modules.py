"""The user's own modules, as opposed to installed ones: what source each ran, and which others it uses."""

import ast
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from importlib.machinery import PathFinder
from importlib.util import cache_from_source
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import psutil


@dataclass(frozen=True)
class ModuleSource:
    path: Path
    text: bytes
    stamp: tuple[int, int] | None  # of the file when it was read; None if it may have been edited before that

    @classmethod
    def read(cls, path: Path) -> "ModuleSource":
        stamp = _stamp(path)
        return cls(path, path.read_bytes(), stamp)

    @property
    def is_current(self) -> bool:
        return self.stamp is not None and self.stamp == _stamp(self.path)


Sources = dict[str, ModuleSource]  # by module name

# With the spec that it was imported under, which `importlib.reload` replaces.
_seen: WeakKeyDictionary[ModuleType, tuple[object, ModuleSource]] = WeakKeyDictionary()


@cache
def is_own_file(file: str) -> bool:
    """Whether it is Python code that is part of neither Python, rayfl nor an installed package."""
    if not file.endswith(".py") or "site-packages" in file or "dist-packages" in file:
        return False
    installed = (Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1])
    return not any(map(Path(file).is_relative_to, installed))


def own_modules() -> dict[str, ModuleType]:
    """Those that have been imported, apart from the program's main one."""
    return {name: one for name, one in list(sys.modules.items()) if name != "__main__" and _own_file(one)}


def source_of(module: object, was_just_run: bool = False) -> ModuleSource | None:
    """None unless it is one of the user's modules."""
    if not (isinstance(module, ModuleType) and (file := _own_file(module))):
        return None
    spec = vars(module).get("__spec__")
    if module not in _seen or _seen[module][0] is not spec:
        if not Path(file).is_file():
            return None
        source = ModuleSource.read(Path(file).resolve())
        if not was_just_run and source.path.stat().st_mtime > _imported_after(file):
            source = replace(source, stamp=None)
        _seen[module] = spec, source
    return _seen[module][1]


def sources_used_by(modules: dict[str, ModuleType]) -> Sources:
    """These modules and, step by step, the user's others that they import or hold something from.

    An import inside a function counts even if it has not run yet.
    """
    found: Sources = {}
    pending: list[tuple[str, object]] = list(modules.items())
    visited: set[str] = set()
    held: list[object] = []
    for name, module in pending:  # the list grows
        if name in visited:
            continue
        visited.add(name)
        source = source_of(module)
        if module is None and (file := find_own_file(name)):
            source = ModuleSource.read(file)
        if source:
            found[name] = source
            package = name if source.path.name == "__init__.py" else name.rpartition(".")[0]
            pending += [(other, sys.modules.get(other)) for other in _imported_names(source.text, package)]
        if isinstance(module, ModuleType) and (source or name in modules):  # a notebook has no source
            pending += _modules_held(module)
            held += vars(module).values()
    return with_defining_files(found, held)


def with_defining_files(sources: Sources, values: Iterable[object]) -> Sources:
    """Adds the user's files that define these functions and classes. They need not be in `sys.modules`."""
    functions = (function for value in values for function in own_functions(value))
    files = {function.__code__.co_filename for function in functions if function.__module__ != "__main__"}
    paths = {Path(file).resolve() for file in files if Path(file).is_file()}
    paths -= {source.path for source in sources.values()}
    return {path.name: ModuleSource.read(path) for path in sorted(paths)} | sources


def own_functions(value: object) -> list[FunctionType]:
    """A function itself, or a class's methods, as far as the user wrote them."""
    members: list[Any] = [value]
    if isinstance(value, type):
        members = [member for kind in value.__mro__ for member in vars(kind).values()]
    functions = (one.__func__ if isinstance(one, staticmethod | classmethod) else one for one in members)
    functions = (one.fget if isinstance(one, property) else one for one in functions)
    return [one for one in functions if isinstance(one, FunctionType) and is_own_function(one)]


def is_own_function(function: FunctionType) -> bool:
    return function.__module__ == "__main__" or is_own_file(function.__code__.co_filename)


def find_own_file(name: str) -> Path | None:
    """The file that an import of this name would run now, if it is the user's. Nothing is imported."""
    folders, origin = sys.path, None
    for part in name.split("."):
        if not (spec := PathFinder.find_spec(part, folders)):
            return None
        folders, origin = list(spec.submodule_search_locations or ()), spec.origin
    return Path(origin).resolve() if origin and is_own_file(origin) else None


def _imported_after(file: str) -> float:
    """The latest time that is known to precede the import. Python writes bytecode as it imports an edit."""
    bytecode = Path(cache_from_source(file))
    return max(psutil.Process().create_time(), bytecode.stat().st_mtime if bytecode.exists() else 0)


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def _own_file(module: object) -> str | None:
    if not issubclass(type(module), ModuleType):
        return None
    file = object.__getattribute__(module, "__dict__").get("__file__")  # `vars` would wake a lazy module
    return file if isinstance(file, str) and is_own_file(file) else None


def _modules_held(module: ModuleType) -> Iterator[tuple[str, object]]:
    for value in list(vars(module).values()):
        if _own_file(value):
            yield value.__name__, value
        elif issubclass(type(value), type | FunctionType) and _own_file(sys.modules.get(value.__module__)):
            yield value.__module__, sys.modules[value.__module__]


@lru_cache(maxsize=1024)
def _imported_names(text: bytes, package: str) -> list[str]:
    """All that its import statements may name, with their parent packages."""
    try:
        tree = ast.parse(text)
    except SyntaxError:  # of a module that has not been imported, and may never be
        return []
    names: list[str] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start: list[str] = []
            if isinstance(node, ast.ImportFrom):
                if node.level:
                    start = package.rsplit(".", node.level - 1)[0].split(".")
                start += (node.module or "").split(".")
            for alias in node.names:
                parts = [part for part in (*start, *alias.name.split(".")) if part not in ("", "*")]
                names += [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
    return list(dict.fromkeys(names))
