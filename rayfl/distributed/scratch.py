"""The folder that holds a private Ray's sockets, logs and spilled objects for as long as it runs."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from rayfl.core.errors import InputError

# A socket's path has at most 103 bytes on macOS and 107 on Linux, and Ray adds 64 to its folder's.
_SHORT_AND_PLAIN = re.compile(r"[\w/.-]{1,39}", re.ASCII)
_STANDARD_PLACES = ("/tmp", "/var/tmp", "/dev/shm")
_LEAST_FREE_BYTES = 50_000_000


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A new folder in the user's temporary directory. If its path would not do, a link to it."""
    wanted = [os.environ.get(name) for name in ("RAY_TMPDIR", "TMPDIR", "TEMP")]
    with ExitStack() as stack:
        folder = _new_folder([*filter(None, wanted), *_STANDARD_PLACES])
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        if os.name == "posix" and not _SHORT_AND_PLAIN.fullmatch(str(folder)):
            folder = _short_link(folder)
            stack.callback(folder.unlink, missing_ok=True)
        yield folder


def _new_folder(places: list[str]) -> Path:
    for place in places:
        with suppress(OSError):
            if shutil.disk_usage(place).free >= _LEAST_FREE_BYTES:
                return Path(tempfile.mkdtemp(prefix="rayfl-", dir=place)).absolute()
    raise InputError(
        f"Ray needs a temporary folder with {_LEAST_FREE_BYTES // 10**6} MB free, and none of "
        f"{', '.join(places)} can give one. Set TMPDIR to one, or set runtime.backend=local."
    )


def _short_link(folder: Path) -> Path:
    for place in _STANDARD_PLACES:
        with suppress(OSError):
            (link := Path(place, folder.name)).symlink_to(folder)
            return link
    raise InputError(
        f"Ray's sockets need a shorter and plainer path than {folder.parent}, and none of "
        f"{', '.join(_STANDARD_PLACES)} can be written to. Set RAY_TMPDIR to a path of at most 24 "
        "letters and digits, or set runtime.backend=local."
    )
