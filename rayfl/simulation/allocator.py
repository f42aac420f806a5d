"""Tunes the memory management of a process that belongs to rayfl."""

import ctypes
import gc
import platform
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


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
