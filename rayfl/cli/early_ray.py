"""Starts a command's private Ray while PyTorch is imported, since each takes seconds.

So the experiment is not yet checked, and nothing here may import PyTorch. Where in doubt, it starts nothing.
"""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from rayfl.config.overrides import apply_overrides
from rayfl.core.errors import InputError, failures_as_run_errors
from rayfl.core.user_code import is_reference
from rayfl.storage.yaml_files import read_mapping

# Collecting garbage takes a seventh of an actor's imports. `keep_freed_memory` turns it on again.
_RUNTIME_ENV = {"worker_process_setup_hook": "gc.disable"}


@contextmanager
def start_ray_early(file: Path, overrides: Mapping[str, Any]) -> Iterator[None]:
    with ExitStack() as stack:
        if "torch" not in sys.modules and asks_for_private_ray(file, overrides):
            with failures_as_run_errors():
                _start(stack)
        yield


def asks_for_private_ray(file: Path, overrides: Mapping[str, Any]) -> bool:
    if os.environ.get("RAY_ADDRESS") or not file.is_file():  # a pipe can be read only once
        return False
    try:
        settings = apply_overrides(read_mapping(file), overrides)
    except InputError:
        return False
    # The user's files may set variables as they load, which the actors must inherit.
    if not isinstance(runtime := settings.pop("runtime", {}), dict) or _names_code(settings):
        return False
    return (runtime.get("backend", "ray"), runtime.get("address")) == ("ray", None)


def _names_code(node: Any) -> bool:
    if isinstance(node, dict | list):
        return any(map(_names_code, node.values() if isinstance(node, dict) else node))
    return isinstance(node, str) and is_reference(node)


def _start(stack: ExitStack) -> None:
    try:
        from rayfl.distributed.connection import private_ray_while
    except ImportError:
        return  # the run itself reports it
    failures = []

    def import_the_rest() -> None:
        try:
            import_module("rayfl.launch")
        except Exception as error:
            failures.append(error)

    stack.enter_context(private_ray_while(import_the_rest, _RUNTIME_ENV, {}))
    if failures:  # only now, when Ray is whole and can be stopped
        raise failures[0]
