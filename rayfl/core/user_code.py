"""Loads the user's own objects, named as `./file.py:object` or `package.module:object`."""

import ast
import hashlib
import importlib
import re
import sys
import sysconfig
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from pydantic import PydanticUserError

from rayfl.core.errors import InputError, failures_as_run_errors, suggest

_REFERENCE = re.compile(r"(?P<home>.+\.py|[A-Za-z_][\w.]*):(?P<object>[A-Za-z_]\w*)")
_PREFIX = "rayfl_user_"
_loaded: dict[str, ModuleType] = {}


def is_reference(name: str) -> bool:
    return _REFERENCE.fullmatch(name) is not None


def load_object(reference: str) -> Any:
    home, _, name = reference.rpartition(":")
    module = _load_file(Path(home)) if home.endswith(".py") else _import(home)
    if not hasattr(module, name):
        defined = [key for key, value in vars(module).items() if callable(value)]
        raise InputError(f"{home} does not define {name!r}. {suggest(name, defined)}")
    return getattr(module, name)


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
    for name in [name for name in _loaded if name.startswith(_PREFIX)]:
        del _loaded[name]


def modules_to_ship() -> list[ModuleType]:
    """The user's modules that are not installed, and so cannot be imported on another node."""
    return [module for name, module in _loaded.items() if sys.modules.get(name) is module]


def _import(name: str) -> ModuleType:
    before = set(sys.modules)
    with failures_as_run_errors():
        try:
            module = importlib.import_module(name)
        except ModuleNotFoundError as error:
            if error.name and (name + ".").startswith(error.name + "."):
                raise InputError(
                    f"there is no module {name!r}. Install it, or name a file: ./{name}.py:OBJECT"
                ) from error
            raise
    _remember({name, *sys.modules.keys() - before})
    return module


def _load_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"there is no file {path}. Paths in an experiment file are relative to that file.")
    path = path.resolve()
    source = path.read_bytes()
    # The name follows the contents, so that an edited file is loaded again.
    name = f"{_PREFIX}{hashlib.sha256(bytes(path) + source).hexdigest()[:12]}"
    if name in _loaded:
        return _loaded[name]
    try:
        code = compile(source, path, "exec")
    except SyntaxError as error:
        raise InputError(f"{path}, line {error.lineno}: {error.msg}") from error
    before = set(sys.modules)
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    sys.path.insert(0, str(path.parent))  # for the files beside it
    try:
        with failures_as_run_errors():
            _execute(code, module)
    finally:
        sys.path.remove(str(path.parent))
    _remember({name, *sys.modules.keys() - before})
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


def _remember(names: set[str]) -> None:
    installed = [Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1]]
    for name in names - {"__main__"}:
        file = vars(sys.modules[name]).get("__file__")
        if not file or not file.endswith(".py") or {"site-packages", "dist-packages"} & set(Path(file).parts):
            continue
        if Path(file).is_file() and not any(map(Path(file).is_relative_to, installed)):
            _loaded[name] = sys.modules[name]
