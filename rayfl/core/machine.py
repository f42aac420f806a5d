"""What this machine lets this process use. A scheduler or a container may allow less than it has."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import psutil

_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def usable_cpus() -> int:
    from joblib import cpu_count  # it heeds the affinity mask and cgroup quotas; actors never need it

    return min([cpu_count(), *_numbers("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE")])


def usable_memory() -> int:
    limits = [psutil.virtual_memory().total, *(mb * 2**20 for mb in _numbers("SLURM_MEM_PER_NODE"))]
    for file in _MEMORY_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits)


def free_disk(folder: Path) -> int:
    """`folder` need not exist yet."""
    folder = folder.absolute()
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if os.path.exists(path))).free  # noqa: PTH110


def _numbers(*variables: str) -> list[int]:
    values = (os.environ.get(name, "") for name in variables)
    return [int(value) for value in values if value.isdecimal() and int(value)]
