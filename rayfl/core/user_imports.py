"""Gives each of the user's files its own helpers, as they are now on disk.

Python keeps one module for each name, for good. But two networks of a study may each have a `helper.py`, and
a helper may be edited between two runs in a notebook.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import cache_from_source
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakSet

from rayfl.core.user_modules import (
    ModuleSource,
    Sources,
    find_own_file,
    own_modules,
    source_of,
    sources_used_by,
)

_imported_here: WeakSet[ModuleType] = WeakSet()  # as opposed to those that the user's own program imported


class ImportScope:
    """What one file, or one importable module, has imported, and from which folders."""

    def __init__(self, folder: Path | None = None) -> None:
        self.modules: dict[str, ModuleType] = {}  # itself, and those that were first imported for it
        self.sources: Sources = {}  # of all the user's modules that it uses
        self.met_wrong_module = False  # whether it extended `sys.path` too late for a name that was taken
        self._first_folders = [str(folder)] if folder else []
        self._last_folders: list[str] = []

    @property
    def is_current(self) -> bool:
        """Whether no module that rayfl could load again has been edited."""
        edited = [one for one in self.sources.values() if one.stamp and not one.is_current]
        _remove_bytecode(edited)
        return not edited

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Imports inside this block find the scope's helpers, and become part of the scope."""
        path = list(sys.path)
        sys.path[:] = [*self._first_folders, *path, *self._last_folders]
        extended = list(sys.path)
        displaced = self._remove_wrong_modules()
        for name, module in self.modules.items():
            sys.modules.setdefault(name, module)
        before = own_modules()
        try:
            yield
        finally:
            for name, module in own_modules().items():
                if before.get(name) is not module and source_of(module, was_just_run=True):
                    self.modules[name] = module
                    _imported_here.add(module)
            self.met_wrong_module = sys.path != extended and bool(_wrong_names(before))
            self._keep_added_folders(extended)
            self.sources = sources_used_by(self.modules)
            sys.path[:] = path
            sys.modules.update(displaced)

    def _remove_wrong_modules(self) -> dict[str, ModuleType]:
        """It gives those that the user's program had imported, which must be put back."""
        modules = {name: one for name, one in own_modules().items() if self.modules.get(name) is not one}
        if not (wrong := _wrong_names(modules)):
            return {}
        users = (name for name, one in modules.items() if wrong & sources_used_by({name: one}).keys())
        packages = {name.partition(".")[0] for name in (*wrong, *users)}
        names = [name for name in sys.modules if name.partition(".")[0] in packages]
        removed = {name: sys.modules.pop(name) for name in names}
        ours = {name.partition(".")[0] for name, module in removed.items() if module in _imported_here}
        return {name: module for name, module in removed.items() if name.partition(".")[0] not in ours}

    def _keep_added_folders(self, before: list[str]) -> None:
        start = next((place for place, folder in enumerate(sys.path) if folder in before), 0)
        first, last = sys.path[:start], [folder for folder in sys.path[start:] if folder not in before]
        self._first_folders[:0] = first
        self._last_folders += last
        _late_imports.add_folders([*first, *last])


def _wrong_names(modules: dict[str, ModuleType]) -> set[str]:
    """Of the modules that have been edited, or whose name now stands for another file."""
    sources = {name: source for name, module in modules.items() if (source := source_of(module))}
    edited = {name: source for name, source in sources.items() if not source.is_current}
    _remove_bytecode(list(edited.values()))
    return {*edited, *(name for name, one in sources.items() if find_own_file(name) not in (None, one.path))}


def _remove_bytecode(sources: list[ModuleSource]) -> None:
    """Python would trust it after an edit that keeps the file's size and falls in the same second."""
    for source in sources:
        with suppress(OSError):
            Path(cache_from_source(str(source.path))).unlink()


class _LateImports(MetaPathFinder, Loader):
    """The last resort of an import inside one of the user's functions, which may run on another node."""

    def __init__(self) -> None:
        self._sources: Sources = {}
        self._folders: list[str] = []

    def add_folders(self, folders: list[str]) -> None:
        self._folders = list(dict.fromkeys([*folders, *self._folders]))
        if folders:
            self._install()

    def offer(self, sources: Sources) -> None:
        for name, source in sources.items():
            if getattr(sys.modules.get(name), "__loader__", None) is self and self._sources[name] != source:
                del sys.modules[name]
        self._sources |= sources
        if sources:
            self._install()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        source = self._sources.get(name)
        is_package = any(other.startswith(f"{name}.") for other in self._sources)
        if source or is_package:
            return ModuleSpec(name, self, is_package=is_package)
        return PathFinder.find_spec(name, self._folders) if path is None else None

    def exec_module(self, module: ModuleType) -> None:
        if source := self._sources.get(module.__name__):
            module.__file__ = str(source.path)
            exec(compile(source.text, source.path, "exec"), vars(module))
            _imported_here.add(module)

    def _install(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.append(self)

    def __reduce__(self) -> str:
        return "_late_imports"  # as the loader of a module that is sent to an actor


_late_imports = _LateImports()


class Importable:
    """Makes the user's modules importable in this process, and in any other that unpickles this object."""

    def __init__(self, sources: Sources) -> None:
        self._sources = {name: source for name, source in sources.items() if name != "__main__"}
        _late_imports.offer(self._sources)

    def __reduce__(self) -> tuple[Any, ...]:
        return Importable, (self._sources,)
