"""Sets up a process that belongs to rayfl: how it manages memory and time, and how it ends if it hangs."""

import ctypes
import faulthandler
import gc
import os
import platform
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

from rayfl.core.heartbeat import listening

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_STDERR = 2


@cache
def keep_freed_memory() -> None:
    """Stop glibc from handing each step's tensors back to the kernel, and faulting them in again.

    Also spare Python's collector from looking through all that has been imported.
    """
    gc.freeze()
    gc.enable()  # an actor may have started with it off
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # the most that it allows
        libc.mallopt(_M_TRIM_THRESHOLD, 512 * 2**20)


def release_freed_memory() -> None:
    """For a process that has built the data, and from now on only waits."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def yield_to_the_driver() -> None:
    """Or a client actor would take the driver's core as it wakes, before the others have their tasks."""
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with suppress(OSError):  # a sandbox may forbid it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@contextmanager
def watchdog(timeout: float) -> Iterator[None]:
    """End this process if no batch is drawn for `timeout` seconds, so that Ray Tune runs its trial again.

    It prints where the process stood. Its thread is native, so a hang that holds the GIL is caught too.
    """
    reset_at = -timeout

    def reset() -> None:
        nonlocal reset_at
        if time.monotonic() - reset_at > timeout / 4:
            reset_at = time.monotonic()
            faulthandler.dump_traceback_later(timeout, exit=True, file=_STDERR)

    reset()
    try:
        with listening(reset):
            yield
    finally:
        faulthandler.cancel_dump_traceback_later()
