"""Loads the user's own objects, named as `./file.py:object` or `package.module:object`."""

import ast
import hashlib
import importlib
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from pydantic import PydanticUserError

from rayfl.core.errors import InputError, RunError, failures_as_run_errors, suggest
from rayfl.core.user_imports import ImportScope
from rayfl.core.user_modules import Sources, source_of, sources_used_by

_REFERENCE = re.compile(r"(?P<home>.+\.py|[A-Za-z_][\w.]*):(?P<object>[A-Za-z_]\w*)")
_PREFIX = "rayfl_user_"
_loaded: dict[str, tuple[ModuleType, ImportScope]] = {}  # by the part of a reference before its colon


def is_reference(name: str) -> bool:
    return _REFERENCE.fullmatch(name) is not None


def load_object(reference: str) -> Any:
    home, _, name = reference.rpartition(":")
    module, _ = _load(home)
    if not hasattr(module, name):
        defined = [key for key, value in vars(module).items() if callable(value)]
        raise InputError(f"{home} does not define {name!r}. {suggest(name, defined)}")
    return getattr(module, name)


@contextmanager
def imports_of(reference: str) -> Iterator[None]:
    """For a call of the object, so that an import inside it finds what one at the top of its file would."""
    with _load(reference.rpartition(":")[0])[1].entered():
        yield


def sources_of(reference: str, in_use: type | None = None) -> Sources:
    """All the user's modules that the object's module uses, as they were run. A file's own has no name.

    `in_use` is the object itself. If the user's program passed it in, its module may be older than the file.
    """
    home, _, name = reference.rpartition(":")
    if in_use and getattr(sys.modules.get(home), name, None) is in_use:
        return sources_used_by({home: sys.modules[home]})
    _, scope = _load(home)
    return {"" if name.startswith(_PREFIX) else name: source for name, source in scope.sources.items()}


def source_digest(reference: str) -> str:
    """A hash of the file that defines `reference`, and of the files beside it that it imports.

    Where there is no file, as in a notebook, it is a hash of the object's own code.
    """
    home, _, name = reference.rpartition(":")
    file = home if home.endswith(".py") else getattr(sys.modules.get(home), "__file__", None)
    if not file or not Path(file).is_file():
        return hashlib.sha256(
            repr(_compiled(getattr(sys.modules.get(home), name, None), home)).encode()
        ).hexdigest()
    result = hashlib.sha256()
    files = [Path(file).resolve()]
    for path in files:  # the list grows as imports are found
        result.update(path.read_bytes())
        files += [other for other in _imported_by(path, files[0].parent) if other not in files]
    return result.hexdigest()


def _compiled(code: Any, home: str) -> Any:
    """Instructions, names and constants, but not where they were typed."""
    if isinstance(code, type):
        own = [vars(kind).values() for kind in code.__mro__ if kind.__module__ == home]
        return [
            _compiled(value, home) for values in own for value in values if isinstance(value, FunctionType)
        ]
    if isinstance(code, FunctionType):
        return _compiled(code.__code__, home)
    if isinstance(code, CodeType):
        return code.co_code, code.co_names, [_compiled(constant, home) for constant in code.co_consts]
    return sorted(map(repr, code)) if isinstance(code, frozenset) else code


def _imported_by(path: Path, root: Path) -> list[Path]:
    """The files under `root` that the import statements of `path` name."""
    if path.suffix != ".py":
        return []
    found: list[Path] = []
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, package = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for alias in node.names:
                place = path.parents[level - 1] if level else root
                for part in filter(None, f"{package}.{alias.name}".split(".")):
                    place /= part
                    found += [place / "__init__.py", place.with_suffix(".py")]
    return [file for file in dict.fromkeys(found) if file.is_file()]


def forget_files() -> None:
    """The next use of one of the user's files runs it again."""
    for home in [home for home in _loaded if home.endswith(".py")]:
        del _loaded[home]


@contextmanager
def modules_from(files: Mapping[str, Path]) -> Iterator[None]:
    """Inside this block, the modules of these names are imported from these files."""
    packages = {name.partition(".")[0] for name in files}
    roots = {file.parents[name.count(".") + (file.name == "__init__.py")] for name, file in files.items()}

    def forget() -> dict[str, ModuleType]:
        for home in [home for home in _loaded if home.partition(".")[0] in packages]:
            del _loaded[home]
        return {
            name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages
        }

    displaced, path = forget(), list(sys.path)
    sys.path[:0] = map(str, sorted(roots))
    try:
        yield
    finally:
        forget()
        sys.modules.update(displaced)
        sys.path[:] = path


def modules_to_ship() -> list[ModuleType]:
    """The user's modules that are not installed, and so cannot be imported on another node."""
    names = {name for _, scope in _loaded.values() for name in scope.modules} - {"__main__"}
    return [sys.modules[name] for name in sorted(names) if source_of(sys.modules.get(name))]


def _load(home: str) -> tuple[ModuleType, ImportScope]:
    """It is loaded again if it, or any module that it uses, has been edited."""
    if home.endswith(".py"):
        path = Path(home).resolve()
        if not path.is_file():
            raise InputError(
                f"there is no file {home}. Paths in an experiment file are relative to that file."
            )
        if str(path) not in _loaded or not _loaded[str(path)][1].is_current:
            _loaded[str(path)] = _in_scope(ImportScope(path.parent), lambda: _run_file(path))
        return _loaded[str(path)]
    if home in _loaded:
        module, scope = _loaded[home]
        file = getattr(module, "__file__", None)  # a notebook has none, and may have imported more since
        if file and file == getattr(sys.modules.get(home), "__file__", None) and scope.is_current:
            return module, scope
    _loaded[home] = _in_scope(ImportScope(), lambda: _import(home))
    return _loaded[home]


def _in_scope(scope: ImportScope, load: Callable[[], ModuleType]) -> tuple[ModuleType, ImportScope]:
    importlib.invalidate_caches()  # a helper may be a new file

    def attempt() -> ModuleType:
        scope.modules.clear()
        with scope.entered(), failures_as_run_errors():
            module = load()
            scope.modules[module.__name__] = module
        return module

    try:
        module = attempt()
    except RunError:
        if not scope.met_wrong_module:
            raise
    if scope.met_wrong_module:  # the scope now knows the folders that the code adds
        module = attempt()
    return module, scope


def _import(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name and (name + ".").startswith(error.name + "."):
            raise InputError(
                f"there is no module {name!r}. Install it, or name a file: ./{name}.py:OBJECT"
            ) from error
        raise


def _run_file(path: Path) -> ModuleType:
    source = path.read_bytes()
    name = f"{_PREFIX}{hashlib.sha256(bytes(path) + source).hexdigest()[:12]}"
    try:
        code = compile(source, path, "exec")
    except SyntaxError as error:
        raise InputError(f"{path}, line {error.lineno}: {error.msg}") from error
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    _execute(code, module)
    return module


def _execute(code: CodeType, module: ModuleType) -> None:
    try:
        exec(code, vars(module))
    except PydanticUserError as error:
        if error.code not in ("model-field-missing-annotation", "model-field-overridden"):
            raise
        raise InputError(
            f"{module.__file__}: an option needs a type annotation, as in `mu: float = 0.1`. "
            f"{error.message.partition('. ')[0]}."
        ) from error
