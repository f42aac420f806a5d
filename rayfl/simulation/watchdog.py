"""Ends a process whose own task hangs, so that Ray Tune runs its trial again."""

import faulthandler
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rayfl.core.heartbeat import listening

_STDERR = 2


@contextmanager
def watchdog(timeout: float) -> Iterator[None]:
    """It prints where the process stood. Its thread is native, so a hang that holds the GIL is caught too."""
    wound_at = -timeout

    def wind() -> None:
        nonlocal wound_at
        if time.monotonic() - wound_at > timeout / 4:
            wound_at = time.monotonic()
            faulthandler.dump_traceback_later(timeout, exit=True, file=_STDERR)

    wind()
    try:
        with listening(wind):
            yield
    finally:
        faulthandler.cancel_dump_traceback_later()
