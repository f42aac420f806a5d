"""Makes a private Ray's workers as copies of one process that has imported PyTorch, Ray and rayfl already.

Each worker would take seconds for those imports. This way they are made once, and the workers share their
memory. The copied process, the server, has run nothing else.

This file is also a script, for the server and for the request that Ray starts in a worker's place. So at its
top it imports only the standard library.
"""

import gc
import json
import os
import select
import signal
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any, NoReturn

_CAN_FORK = sys.platform == "linux"  # elsewhere, the system's libraries do not survive it
_MODULES = ("rayfl.distributed.driver_actor", "rayfl.engine.compiled.engine")
_SCRIPT = (sys.executable, "-P", __file__)
_STREAMS = (0, 1, 2)
_PR_SET_PDEATHSIG = 1  # Linux then sends this process a signal when its parent ends

_early_servers: list[socket.socket] = []  # their control sockets. A server ends when its socket closes


def fork_server_now() -> None:
    """For a process that has made its imports and nothing else. The server then need not repeat them."""
    if not _CAN_FORK:
        return
    ours, theirs = socket.socketpair()
    with suppress(OSError), theirs:
        if not os.fork():
            ours.close()
            os.setsid()  # out of reach of Ctrl-C, as Ray's own processes are
            _serve(theirs)
        _early_servers.append(ours)


@contextmanager
def worker_command(folder: os.PathLike[str]) -> Iterator[list[str]]:
    """What Ray is to run in place of `python`. Only this user may be able to enter `folder`."""
    if not _CAN_FORK:
        yield [sys.executable]
        return
    address = f"{os.fspath(folder)}/workers"
    with _early_servers.pop() if _early_servers else _new_server() as control:
        with socket.socket(socket.AF_UNIX) as listener, suppress(ConnectionError):
            listener.bind(address)
            listener.listen(socket.SOMAXCONN)  # requests wait here until the imports are done
            _send(control, [listener.fileno()], sys.path)
        yield [*_SCRIPT, "request", address]


@contextmanager
def _new_server() -> Iterator[socket.socket]:
    import subprocess

    ours, theirs = socket.socketpair()
    with theirs:
        command = [*_SCRIPT, "serve", str(theirs.fileno())]
        server = subprocess.Popen(command, pass_fds=[theirs.fileno()], start_new_session=True)
    with server, ours:
        try:
            yield ours
        finally:
            server.kill()


def _send(connection: socket.socket, descriptors: Sequence[int], content: Sequence[str]) -> None:
    """With this process's environment, and its limit on open files, which Ray raises as it starts."""
    import resource

    socket.send_fds(connection, [b"."], descriptors)
    message = content, dict(os.environ), resource.getrlimit(resource.RLIMIT_NOFILE)
    connection.sendall(json.dumps(message).encode() + b"\n")


def _receive(connection: socket.socket) -> tuple[list[int], Any]:
    """It takes over the sender's environment, and ends this process if the sender has gone."""
    import resource

    descriptors = socket.recv_fds(connection, 1, len(_STREAMS))[1]
    with connection.makefile("rb") as message:
        if not (line := message.readline()):
            os._exit(0)
    content, environment, open_files = json.loads(line)
    resource.setrlimit(resource.RLIMIT_NOFILE, open_files)
    os.environ.clear()
    os.environ.update(environment)
    return descriptors, content


def _request(address: str, *arguments: str) -> None:
    """It lasts as long as its worker. If the server has gone, it becomes an ordinary worker itself."""
    with socket.socket(socket.AF_UNIX) as server, suppress(OSError):
        server.connect(address)
        _send(server, _STREAMS, arguments)
        if server.recv(1):
            server.recv(1)
            return
    os.execv(sys.executable, [sys.executable, *arguments])


def _serve(control: socket.socket) -> NoReturn:
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        _set_streams([os.open(os.devnull, os.O_RDWR) for _ in _STREAMS])
        [descriptor], sys.path = _receive(control)
        _import_modules()
        with control, socket.socket(fileno=descriptor) as listener:
            connection = _fork_for_each_request(listener, control)
    except BaseException:  # an early server must not go on with the work of the process that it is a copy of
        os._exit(1)
    _become_worker(connection)


def _import_modules() -> None:
    gc.disable()
    from threadpoolctl import threadpool_limits

    for module in _MODULES:
        import_module(module)
    gc.freeze()
    if "OMP_NUM_THREADS" not in os.environ:
        threadpool_limits(1)  # Ray sets that variable in a worker, but these libraries have read it by then


def _fork_for_each_request(listener: socket.socket, control: socket.socket) -> socket.socket:
    """It returns only in a new worker, with the connection of its request."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no worker is left as a zombie
    while control not in select.select([control, listener], [], [])[0]:
        connection, _ = listener.accept()
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return connection
        connection.close()
    os._exit(0)


def _become_worker(connection: socket.socket) -> NoReturn:
    import ctypes
    import runpy

    import numpy as np
    import torch

    os.setsid()  # Ray ends a worker together with its group of processes
    # The server ends with the command, and no worker of a killed command may go on writing to its folder.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    streams, sys.argv = _receive(connection)
    _set_streams(streams)
    np.random.seed()  # noqa: NPY002 (or all the copies would draw the same numbers)
    torch.default_generator.seed()
    connection.set_inheritable(True)  # Ray's first script goes on to execute another
    connection.sendall(b".")
    runpy.run_path(sys.argv[0], run_name="__main__")
    sys.exit()


def _set_streams(descriptors: list[int]) -> None:
    for stream, descriptor in zip(_STREAMS, descriptors, strict=True):
        if descriptor != stream:
            os.dup2(descriptor, stream)
            os.close(descriptor)


if __name__ == "__main__":
    if sys.argv[1] == "request":
        _request(*sys.argv[2:])
    else:
        _serve(socket.socket(fileno=int(sys.argv[2])))
