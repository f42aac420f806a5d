"""The copy of the user's code in a run folder's code/. Nothing runs it unless the user asks."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

from rayfl.config.build_record import own_components, own_sources
from rayfl.config.schema import Experiment
from rayfl.core.errors import InputError, reading
from rayfl.core.user_code import is_reference, modules_from, sources_of
from rayfl.core.user_modules import Sources
from rayfl.data.sources.python import FunctionSource
from rayfl.data.sources.source import Source
from rayfl.simulation.job import Job
from rayfl.storage.files import FORMAT, atomically, write_text
from rayfl.storage.folder import RunFolder

_INDEX = "index.json"


@dataclass(frozen=True)
class OwnCode:
    """The user's files that an experiment runs."""

    texts: dict[Path, bytes] = field(default_factory=dict)
    homes: dict[str, Path] = field(default_factory=dict)  # by the part of a reference before its colon
    modules: dict[str, Path] = field(default_factory=dict)  # those of the references that name a module

    @classmethod
    def of(cls, experiment: Experiment, job: Job) -> "OwnCode":
        code = cls()
        for component in own_components(experiment):
            if isinstance(component, FunctionSource) or not isinstance(component, Source):
                code._add(component.name.rpartition(":")[0], sources_of(component.name, type(component)))
        for _, _, sources in own_sources(experiment, job):
            code.texts.update({source.path: source.text for source in sources.values()})
        return code

    def _add(self, home: str, sources: Sources) -> None:
        self.texts.update({source.path: source.text for source in sources.values()})
        if home.endswith(".py"):
            self.homes[home] = Path(home).resolve()
        else:
            self.modules.update({name: source.path for name, source in sources.items()})


def store_code(code: OwnCode, folder: RunFolder) -> None:
    """The files keep their places relative to each other."""
    if not code.texts:
        return
    levels = zip(*(path.parent.parts[1:] for path in code.texts), strict=False)  # below the root or the drive
    depth = 1 + len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    names = {path: Path(*path.parts[depth:]).as_posix() for path in code.texts}
    for path, text in code.texts.items():
        with atomically(folder.code / names[path]) as scratch:
            scratch.write_bytes(text)
    index = {
        "format": FORMAT,
        "files": {name: str(path) for path, name in names.items()},
        "homes": {home: names[path] for home, path in code.homes.items() if path in names},
        "modules": {module: names[path] for module, path in code.modules.items()},
    }
    write_text(folder.code / _INDEX, json.dumps(index, indent=2) + "\n")


def has_stored_code(folder: RunFolder) -> bool:
    return (folder.code / _INDEX).exists()


@contextmanager
def using_stored_code(folder: RunFolder, settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """It gives `settings` with references to the stored files, which hold until the block ends."""
    if not has_stored_code(folder):
        raise InputError(
            f"{folder.path} has no copy of any code. Either it ran only built-in code, or it is of release 1 "
            "and gets a copy when it is resumed."
        )
    with tempfile.TemporaryDirectory(prefix="rayfl-code-") as scratch:
        root = Path(scratch).resolve() / "code"
        with reading(folder.code, "a run's code"):
            index = json.loads((folder.code / _INDEX).read_bytes())
            shutil.copytree(folder.code, root, ignore=shutil.ignore_patterns(_INDEX))
            for place, former in {(Path(n).parent, Path(path).parent) for n, path in index["files"].items()}:
                _link_data_files(former, root, place)
            homes = {home: str(root / name) for home, name in index["homes"].items()}
            modules = {module: root / name for module, name in index["modules"].items()}
        if "__main__" in modules:
            script = folder.code / index["modules"]["__main__"]
            raise InputError(
                f"the run's code is part of the script that started it, which must not run again. Take the "
                f"definitions from {script}, and call model() in the program that has them."
            )
        with modules_from(modules):
            yield _with_homes(settings, homes)


def _link_data_files(former: Path, root: Path, place: Path) -> None:
    """The code may open a file that lay beside it, such as pretrained weights."""
    if not (root / place).resolve().is_relative_to(root):
        return
    for path in former.glob("*"):
        if path.suffix != ".py" and path.name != "__pycache__":
            with suppress(OSError):  # the copy has that name, or the system has no links
                (root / place / path.name).symlink_to(path)


def _with_homes(node: Any, homes: dict[str, str]) -> Any:
    if isinstance(node, dict):
        return {key: _with_homes(value, homes) for key, value in node.items()}
    if isinstance(node, list):
        return [_with_homes(item, homes) for item in node]
    if isinstance(node, str) and is_reference(node):
        home, _, name = node.rpartition(":")
        return f"{homes.get(home, home)}:{name}"
    return node
