"""Connects to Ray: the caller's own, the one at an address, or a private one on this machine."""

import logging
import os
import secrets
import shlex
import signal
import site
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
from ray._common.utils import env_bool
from ray._private import ray_constants, services, utils
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]
from ray.job_config import JobConfig
from ray.util.client import ray as ray_client

from rayfl.core.errors import InputError, RunError
from rayfl.core.machine import usable_cpus, usable_memory
from rayfl.distributed.forked_workers import worker_command
from rayfl.distributed.quick_start import NO_REPORTS, starting_quickly
from rayfl.distributed.scratch import scratch_folder

_CONNECT_SECONDS = 10
_HOME = "USERPROFILE" if os.name == "nt" else "HOME"
_RUN_ON_A_NODE = (
    "Run rayfl on one of the cluster's nodes, with the address `auto` or HOST:PORT, "
    "or send the command there with `ray job submit`."
)


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Ray for the length of a block. One that the caller started is left running."""
    if ray_client.is_connected():
        raise InputError(f"rayfl cannot work through Ray Client (ray://). {_RUN_ON_A_NODE}")
    if ray.is_initialized():
        if address not in (None, "auto", ray.get_runtime_context().gcs_address):
            raise InputError(
                f"runtime.address is {address}, but this process is already connected to Ray at "
                f"{ray.get_runtime_context().gcs_address}. Remove the address, or call ray.shutdown() first."
            )
        yield
        return
    origin = "runtime.address" if address else "RAY_ADDRESS"
    address = address or os.environ.get("RAY_ADDRESS")
    if address and "://" in address:  # Ray Client has no streaming generators
        raise InputError(f"{origin} is {address}, but rayfl cannot work through a URL. {_RUN_ON_A_NODE}")
    with private_ray() if address in (None, "", "local") else _joined(address):
        yield


@contextmanager
def _joined(address: str | None) -> Iterator[None]:
    try:
        if address and address != "auto":
            _require_listener(address)
        _init(address=address)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise InputError(f"runtime.address: cannot join Ray at {address}: {error}") from error
    except RuntimeError as error:
        if "Version mismatch" not in str(error):
            raise
        ray.shutdown()
        raise InputError(f"{error}\nInstall the same Python and Ray on every node.") from error
    try:
        yield
    finally:
        ray.shutdown()


def _require_listener(address: str) -> None:
    """Where nothing listens, Ray itself would go on trying for many minutes."""
    host, _, port = str(services.canonicalize_bootstrap_address(address)).rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except OSError as error:
        raise ConnectionError(f"nothing answers ({error}). Is the cluster's head running there?") from error


@contextmanager
def private_ray(**options: Any) -> Iterator[None]:
    """A Ray that listens only on loopback, asks for a token, and contacts nothing.

    Options go to `ray.init`. Ray's temporary folder is removed at the end.

    By default Ray listens on the outside interface, and queries cloud metadata addresses even with
    usage statistics off, unless ~/ray_bootstrap_config.yaml exists. So its processes get a scratch
    home that holds that file, and the workers get the real home back.
    """
    settings = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "off",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this means loopback only
        # Workers started ahead lack the real home, so none of them would be used.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    }
    tokens = AuthenticationTokenLoader.instance()  # remembers the first token that a process sees
    with ExitStack() as stack:
        scratch = stack.enter_context(scratch_folder())
        (scratch / "ray_bootstrap_config.yaml").write_bytes(b"{}")
        stack.enter_context(patch.dict(os.environ, settings | NO_REPORTS))
        stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))  # read at import
        python = stack.enter_context(worker_command(scratch))
        tokens.reset_cache()
        stack.callback(tokens.reset_cache)
        stack.callback(ray.shutdown)
        defaults = {"num_cpus": usable_cpus(), "_temp_dir": str(scratch), "job_config": _SameImports()}
        options = defaults | _memory_options(options.get("object_store_memory")) | options
        # Ray expands variables in these values, so a home with a $ in its path cannot be given directly.
        workers: dict[str, Any] = {"env_vars": {_HOME: "${RAYFL_REAL_HOME}"}}
        # Collecting garbage takes a seventh of an actor's imports. `keep_freed_memory` turns it on again.
        workers["worker_process_setup_hook"] = "gc.disable"
        homes = {_HOME: str(scratch), "RAYFL_REAL_HOME": os.path.expanduser("~")}  # noqa: PTH111 (never raises)
        if os.name == "posix":
            workers["py_executable"] = shlex.join(python)  # Ray puts it in a shell line as it is
        with (
            patch.dict(os.environ, homes, PYTHONUSERBASE=site.getuserbase()),
            starting_quickly(python),
            _interrupts_held(),
            _explaining_a_timeout(scratch),
        ):
            _init(address="local", include_dashboard=False, runtime_env=workers, **options)
        yield


class _SameImports(JobConfig):
    """Workers find modules where this process does.

    Ray would search the working directory first, where a `profile.py` or a `datasets/` hides the real one.
    """

    def _serialize(self) -> Any:
        paths = [os.path.abspath(path) for path in (*sys.path, os.curdir)]  # noqa: PTH100
        self._py_driver_sys_path = paths[::-1]  # a worker puts each in front of those before it
        return super()._serialize()


def _memory_options(store: int | None) -> dict[str, int]:
    """Ray sees a container's limit, but not that of a scheduler's job."""
    if (memory := usable_memory()) >= utils.estimate_available_memory():
        return {}
    if store is None:
        store = max(
            utils.resolve_object_store_memory(memory), ray_constants.OBJECT_STORE_MINIMUM_MEMORY_BYTES
        )
    return {"object_store_memory": store, "_memory": max(memory - store, 0)}


@contextmanager
def _explaining_a_timeout(scratch: Path) -> Iterator[None]:
    """Ray's own error gives no cause, and its logs are about to be removed."""
    try:
        yield
    except Exception as error:
        if "timed out during startup" not in str(error):
            raise
        logs = b"".join(path.read_bytes() for path in scratch.glob("session_latest/logs/raylet.err"))
        first_line = logs.decode(errors="replace").partition("\n")[0]
        raise RunError(
            "Ray did not start in time, as happens on a very busy machine or a slow file system. "
            f"Try again, or set runtime.backend=local. Ray's log begins: {first_line}"
        ) from error


def _init(**options: Any) -> None:
    """`ray.init`, quietly, and leaving the caller's handling of SIGTERM in place."""
    handler = signal.getsignal(signal.SIGTERM)
    # Under `uv run`, Ray would upload the working directory and build a second environment from it.
    uses_uv = env_bool("RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)
    with (
        patch("ray._private.utils.set_sigterm_handler") if callable(handler) else nullcontext(),
        patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", uses_uv),
    ):
        ray.init(logging_level=logging.ERROR, **options)
    if callable(handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)  # Ray's native one would abort the process in mid-checkpoint


@contextmanager
def _interrupts_held() -> Iterator[None]:
    """Deliver Ctrl-C and SIGTERM after the block: a Ray that is stopped half started leaves processes."""
    caught: list[int] = []

    def deliver() -> None:
        if caught:
            signal.raise_signal(caught[0])

    with ExitStack() as stack:
        stack.callback(deliver)  # last, and even if Ray has failed
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if callable(handler := signal.getsignal(number)):
                    signal.signal(number, lambda number, _: caught.append(number))
                    stack.callback(signal.signal, number, handler)
        yield
