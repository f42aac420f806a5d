import os

import pytest

from rayfl.core import machine
from rayfl.core.machine import usable_cpus, usable_memory

MB = 2**20


@pytest.fixture(autouse=True)
def _outside_a_job(monkeypatch):
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("own", "files"),
    [
        (
            "0::/slurm/job_7/step_0",
            {
                "memory.max": "max",
                "slurm/job_7/memory.max": 300 * MB,
                "slurm/job_7/cpu.max": "50000 100000",
                "slurm/job_7/step_0/memory.max": "max",
                "slurm/job_7/step_0/cpu.max": "max 100000",
            },
        ),
        (
            "5:memory:/job\n4:cpu,cpuacct:/job",
            {
                "memory/job/memory.limit_in_bytes": 300 * MB,
                "cpu/job/cpu.cfs_quota_us": 100000,
                "cpu/job/cpu.cfs_period_us": 100000,
                "cpu/cpu.cfs_quota_us": -1,
                "cpu/cpu.cfs_period_us": 100000,
            },
        ),
        ("0::/only/the/host/has/this", {"memory.max": 300 * MB, "cpu.max": "100000 100000"}),
    ],
    ids=["version 2", "version 1", "a container"],
)
def test_the_tightest_cgroup_counts(tmp_path, monkeypatch, own, files):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path)
    assert (usable_memory(), usable_cpus()) == (300 * MB, 1)


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_MEM_PER_NODE": "300"},
        {"SLURM_MEM_PER_CPU": "100", "SLURM_CPUS_ON_NODE": "3", "SLURM_MEM_PER_NODE": "0"},
        {"SLURM_MEM_PER_GPU": "150", "SLURM_GPUS_ON_NODE": "2"},
    ],
)
def test_each_of_slurms_memory_options_counts(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert usable_memory() == 300 * MB
