"""Builds the kernels once for an installation and a kind of processor, caches them, and loads them."""

import ctypes
import hashlib
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

import llvmlite
from filelock import FileLock
from llvmlite import binding

from rayfl.core.machine import user_cache
from rayfl.core.notices import announce
from rayfl.engine import optimizer
from rayfl.engine.compiled.kernels.interpreter import ENTRY
from rayfl.engine.compiled.kernels.machine_code import Target, host_target, object_code

Run = Callable[[int, int, int, int], int]  # as interpreter.py describes it

_SIGNATURE = ctypes.CFUNCTYPE(
    ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p
)
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_PATIENCE_SECONDS = 120  # for another process's build


def host_kernels() -> Run:
    """With RAYFL_CHECK_BOUNDS=1, they are a slower build that checks every access to memory."""
    return load_kernels(_host_target(), os.environ.get("RAYFL_CHECK_BOUNDS") == "1")


_host_target = cache(host_target)


@cache
def load_kernels(target: Target, checks_bounds: bool) -> Run:
    return load_code(target, _cached_code(target, checks_bounds))


def load_code(target: Target, code: bytes) -> Run:
    binding.check_jit_execution()  # a hardened system may forbid new code
    loader = binding.create_mcjit_compiler(binding.parse_assembly(""), target.machine())
    loader.add_object_file(binding.ObjectFileRef.from_data(code))
    loader.finalize_object()
    address = loader.get_function_address(ENTRY)
    loader.detach()  # it owns the code's memory, which has to last as long as the process
    return _SIGNATURE(address)


def _cached_code(target: Target, checks_bounds: bool) -> bytes:
    path = user_cache() / "kernels" / f"{_key(target, checks_bounds)}.bin"
    if code := _read(path):
        return code
    with ExitStack() as stack:
        with suppress(OSError):  # without the lock, two processes at worst build the same bytes
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock"), timeout=_PATIENCE_SECONDS))
        if code := _read(path):
            return code
        began = time.perf_counter()
        code = object_code(target, checks_bounds)
        built = f"Compiled the kernels for {target.name} in {time.perf_counter() - began:.1f} s"
        try:
            path.write_bytes(hashlib.sha256(code).digest() + code)
        except OSError as error:
            announce(
                f"{built}. Each process has to, since {path.parent} cannot be written ({error.strerror}). "
                "Set XDG_CACHE_HOME to a folder that can."
            )
        else:
            announce(f"{built}. Later runs find them in {path.parent}.")
        return code


def _key(target: Target, checks_bounds: bool) -> str:
    """A hash of all that the code follows from."""
    key = hashlib.sha256(repr((target, checks_bounds, llvmlite.__version__)).encode())
    for source in (*sorted(Path(__file__).parent.glob("*.py")), Path(optimizer.__file__)):
        key.update(source.read_bytes())
    return key.hexdigest()[:24]


def _read(path: Path) -> bytes | None:
    """None for a file that is absent, damaged, or still being written."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return code if hashlib.sha256(code).digest() == checksum else None
