"""Times rounds on images of four times the memory that the run may use, against the same without a limit.

    python benchmarks/large_data.py [--repeats N]

It sets the limit with a cgroup, and so needs Linux and root. It writes 11 GB to a temporary folder. Run
nothing else on the machine meanwhile.
"""

import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from numpy.lib import format as npy
from sides import file_of
from targets import Target, run_targets

import rayfl

LIMIT = 1_300_000_000  # bytes. About half of it goes to Python and PyTorch
SHAPE, BLOCK = (3, 64, 64), 1000
IMAGES = BLOCK * -(-4 * LIMIT // (BLOCK * np.prod(SHAPE)))


def write_images(path: Path) -> None:
    random = np.random.default_rng(0)
    with zipfile.ZipFile(path, "w") as archive:
        with archive.open("y.npy", "w") as file:
            npy.write_array(file, random.integers(10, size=IMAGES))
        with archive.open("x.npy", "w", force_zip64=True) as file:
            npy.write_array_header_1_0(
                file, {"descr": "|u1", "fortran_order": False, "shape": (int(IMAGES), *SHAPE)}
            )
            for _ in range(IMAGES // BLOCK):
                file.write(random.bytes(BLOCK * np.prod(SHAPE)))


@contextmanager
def memory_cgroup() -> Iterator[Path]:
    """A new one below this process's own. A process joins it by writing to the file that this gives."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    own = {kinds: name.lstrip("/") for _, kinds, name in lines}
    kind, setting = ("memory", "memory.limit_in_bytes") if "memory" in own else ("", "memory.max")
    parent = Path("/sys/fs/cgroup", kind, own[kind])
    folder = (parent if parent.exists() else Path("/sys/fs/cgroup", kind)) / f"rayfl-{os.getpid()}"
    try:
        folder.mkdir()
    except OSError as error:
        sys.exit(f"cannot make the cgroup {folder}: {error.strerror}")
    try:
        (folder / setting).write_text(str(LIMIT))
        yield folder / "cgroup.procs"
    finally:
        folder.rmdir()


def round_seconds(folder: Path, cgroup: Path | None = None) -> float:
    with tempfile.TemporaryDirectory(dir=folder) as out:
        command = [sys.executable, "-m", "rayfl", "run", file_of("large_data"), "--out", out]
        subprocess.run(
            [*command, f"data.source={folder / 'images.npz'}"],
            env=os.environ | {"XDG_CACHE_HOME": str(folder)},
            preexec_fn=cgroup and partial(cgroup.write_text, "0"),
            stdout=subprocess.DEVNULL,
            check=True,
        )
        return float(np.diff(rayfl.load(out).rounds["elapsed"].to_numpy()[1:]).mean())


def forget_pages(folder: Path) -> None:
    """Pages that are in memory already would not count towards the limit."""
    for path in folder.rglob("*.np[yz]"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def slowdown(folder: Path, cgroup: Path) -> float:
    if not (folder / "images.npz").exists():
        write_images(folder / "images.npz")
        forget_pages(folder)
        round_seconds(folder, cgroup)  # which decodes the images, also within the limit
    forget_pages(folder)
    limited = round_seconds(folder, cgroup)
    for path in folder.rglob("samples.npy"):
        with path.open("rb") as file:
            while file.read(2**24):
                pass
    free = round_seconds(folder)
    print(f"  a round: {limited:.3f} s within the limit, and {free:.3f} s with all the images in memory")
    return limited / free


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, memory_cgroup() as procs:
        what = f"A round on {IMAGES:,} images within {LIMIT / 1e9:g} GB, over one without a limit"
        run_targets(__doc__, {"images": Target(what, partial(slowdown, Path(scratch), procs), most=1.3)})
