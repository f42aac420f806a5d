"""Connects to Ray: the caller's own, the one at an address, or a private one on this machine."""

import logging
import os
import secrets
import signal
import site
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
from ray._private import node, ray_constants, services
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from rayfl.core.errors import InputError
from rayfl.core.machine import usable_cpus

_CONNECT_SECONDS = 10


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Ray for the length of a block. One that the caller started is left running."""
    if ray.is_initialized():
        if address not in (None, "auto", ray.get_runtime_context().gcs_address):
            raise InputError(
                f"runtime.address is {address}, but this process is already connected to Ray at "
                f"{ray.get_runtime_context().gcs_address}. Remove the address, or call ray.shutdown() first."
            )
        yield
        return
    address = address or os.environ.get("RAY_ADDRESS")
    with private_ray() if address in (None, "", "local") else _joined(address):
        yield


@contextmanager
def _joined(address: str | None) -> Iterator[None]:
    try:
        if address and address != "auto" and "://" not in address:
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


def private_ray(**options: Any) -> AbstractContextManager[None]:
    """A Ray that listens only on loopback, asks for a token, and contacts nothing.

    Options go to `ray.init`.
    """
    return private_ray_while(lambda: None, {}, options)


@contextmanager
def private_ray_while(
    meanwhile: Callable[[], object], runtime_env: dict[str, str], options: dict[str, Any]
) -> Iterator[None]:
    """`meanwhile` runs in the seconds that Ray's processes take to come up, and must not raise.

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
    }
    tokens = AuthenticationTokenLoader.instance()  # remembers the first token that a process sees
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rayfl-")))
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        stack.enter_context(patch.dict(os.environ, settings))
        stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))  # read at import
        tokens.reset_cache()
        stack.callback(tokens.reset_cache)
        stack.callback(ray.shutdown)
        options = {"num_cpus": usable_cpus()} | options
        real_home = {"env_vars": {"HOME": str(Path.home())}}
        # One machine has no use for the dashboard's server or the autoscaler, which take seconds to start.
        unused: Any = dict.fromkeys(("start_api_server", "start_monitor"), lambda *_, **__: None)
        with (
            patch.dict(os.environ, HOME=str(home), PYTHONUSERBASE=site.getuserbase()),
            patch.multiple(node.Node, create=True, **unused),
            _after_launching(meanwhile),
            _interrupts_held(),
        ):
            _init(address="local", include_dashboard=False, runtime_env=runtime_env | real_home, **options)
        yield


def _after_launching(meanwhile: Callable[[], object]) -> AbstractContextManager[object]:
    """Run `meanwhile` once Ray has launched its processes. A thread would not do, because Ray forks."""
    if (launch := getattr(node.Node, "start_ray_processes", None)) is None:
        return nullcontext()

    def launch_and_go_on(*args: Any, **kwargs: Any) -> None:
        launch(*args, **kwargs)
        meanwhile()

    return patch.object(node.Node, "start_ray_processes", launch_and_go_on)


def _init(**options: Any) -> None:
    """`ray.init`, quietly, and leaving the caller's handling of SIGTERM in place."""
    handler = signal.getsignal(signal.SIGTERM)
    with patch("ray._private.utils.set_sigterm_handler") if callable(handler) else nullcontext():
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
