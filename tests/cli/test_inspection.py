import os
import re
from unittest.mock import Mock

import pytest
from typer.testing import CliRunner

import rayfl
from rayfl.cli import app
from rayfl.core.machine import usable_cpus, usable_memory
from rayfl.core.tensors import size_in_bytes
from rayfl.runner.footprint import Footprint, measured_state_bytes
from rayfl.runner.preparation import prepare
from rayfl.storage.yaml_files import dump_yaml
from tests.support import MLP, simulate, small


@pytest.fixture
def inspect(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    (tmp_path / "e.yaml").write_text(dump_yaml(small(MLP).to_dict()))
    return lambda *arguments: CliRunner().invoke(app, ["inspect", "e.yaml", *arguments])


def test_it_shows_the_federation_and_the_plan_and_writes_only_the_plot(inspect, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    partition = "data.partition={name: classes, clients: 4, classes_per_client: 1}"
    shown = inspect(
        partition, "clients_per_round=4", "algorithm=fedper", "runtime.backend=ray", "--plot", "a.png"
    )
    assert shown.exit_code == 0, shown.output
    assert re.search(r"train samples +42 +42 +42 +42 +42", shown.output)
    assert "Skew      0.75" in shown.output
    assert sorted(row.index("████") for row in re.findall(r"(?m)^  \d {7}(.*)$", shown.output)) == [
        0,
        4,
        8,
        12,
    ]
    assert "1 client actor, each with 1 CPU; the run can keep 4 busy" in shown.output
    assert "208 bytes for a client, 832 bytes in all" in shown.output  # a head of 4 x 13 numbers
    assert {path.name for path in tmp_path.iterdir()} == {"e.yaml", "a.png"}


def test_a_plot_of_an_unknown_kind_is_refused(inspect):
    shown = inspect("--plot", "a.doc")
    assert (shown.exit_code, shown.output) == (
        2,
        "Error: a.doc: a plot's name must end in .png, .pdf or .svg\n",
    )


@pytest.mark.parametrize("algorithm", ["fedavg", "scaffold", "fedbn", "fedpews", "centralized"])
def test_the_estimate_of_a_state_is_its_real_size(algorithm):
    simulation = simulate(algorithm=algorithm)
    real = max(map(size_in_bytes, simulation.state.clients.values()), default=0)
    assert measured_state_bytes(simulation.job) == real


def test_a_run_too_large_for_the_disk_is_refused_with_the_estimate(run, inspect, tmp_path, monkeypatch):
    stateless = Footprint.of(prepare(small(MLP)))
    monkeypatch.setattr("rayfl.runner.footprint.free_disk", lambda _: 2 * stateless.disk)
    assert run(small(MLP)).fingerprint == simulate(MLP).state.fingerprint()  # trying a client left no trace
    with pytest.raises(rayfl.InputError, match=r"needs about 3\d\.\d kB of disk, but .* has 15\.9 kB"):
        run(small(MLP, algorithm="scaffold"), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
    shown = inspect("algorithm=scaffold")
    assert (shown.exit_code, "Disk " in shown.output, "needs about" in shown.output) == (2, True, True)


def test_a_run_too_large_for_a_jobs_memory_is_refused_with_the_estimate(run, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "100")
    assert usable_memory() == 100 * 2**20
    with pytest.raises(
        rayfl.InputError, match=r"about 350\.\d MB of memory, but this machine allows 104\.9 MB"
    ):
        run(small(MLP))


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs an affinity mask")
def test_a_private_ray_keeps_to_the_cpus_that_the_process_may_use(monkeypatch):
    asked, allowed = {}, os.sched_getaffinity(0)
    monkeypatch.setattr("rayfl.distributed.connection._init", lambda **options: asked.update(options))
    monkeypatch.setattr("ray.shutdown", lambda: None)
    monkeypatch.setattr("rayfl.distributed.connection.AuthenticationTokenLoader", Mock())
    os.sched_setaffinity(0, {min(allowed)})
    try:
        with rayfl.private_ray():
            assert asked["num_cpus"] == usable_cpus() == 1
    finally:
        os.sched_setaffinity(0, allowed)
