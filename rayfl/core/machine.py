"""What this machine lets this process use. A scheduler or a container may allow less than it has."""

import math
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

USABLE_MEMORY = "usable_memory"  # its key among the resources of a cluster's node
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def usable_cpus() -> int:
    from joblib import cpu_count  # it heeds the affinity mask; actors never need it

    limits = [cpu_count(), _number("SLURM_CPUS_PER_TASK"), _number("SLURM_CPUS_ON_NODE")]
    for folder in _cgroups("cpu"):
        quota = _read_numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2:  # microseconds in each period, and the period
            limits.append(math.ceil(quota[0] / quota[1]))
    return min(limit for limit in limits if limit > 0)


def usable_memory() -> int:
    limits = [
        psutil.virtual_memory().total,
        2**20 * _number("SLURM_MEM_PER_NODE"),
        2**20 * _number("SLURM_MEM_PER_CPU") * _number("SLURM_CPUS_ON_NODE"),
        2**20 * _number("SLURM_MEM_PER_GPU") * _number("SLURM_GPUS_ON_NODE"),
    ]
    for folder in _cgroups("memory"):
        limits += _read_numbers(folder, "memory.max", "memory.limit_in_bytes")
    if hasattr(psutil, "RLIMIT_AS"):  # ulimit -v
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return min(limit for limit in limits if limit > 0)


def free_disk(folder: Path) -> int:
    """`folder` need not exist yet."""
    folder = folder.absolute()
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if os.path.exists(path))).free  # noqa: PTH110


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rayfl"


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of its ancestors. In a container, only the last may exist."""
    with suppress(OSError):
        for line in os.fsdecode(_OWN_CGROUPS.read_bytes()).splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                root = _CGROUP_ROOT / controller if controllers else _CGROUP_ROOT  # version 1, or version 2
                own = Path(name.lstrip("/"))
                yield from (root / path for path in (own, *own.parents))


def _read_numbers(folder: Path, *names: str) -> list[int]:
    """Of those files that exist. Where there is no limit, they say `max` or -1, which are left out."""
    words: list[bytes] = []
    for name in names:
        with suppress(OSError):
            words += (folder / name).read_bytes().split()
    return [int(word) for word in words if word.isdigit()]


def _number(variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else 0
