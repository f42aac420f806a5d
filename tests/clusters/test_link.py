"""A run over a link between two addresses: what crosses it, and what happens when it is cut."""

import sys
import time
from contextlib import contextmanager

import numpy as np
import pytest

import rayfl
from rayfl.config.reading import read_experiment
from rayfl.storage.yaml_files import dump_yaml
from tests.clusters.linked import LinkedCluster, needs_namespaces
from tests.clusters.support import Tree, linux_only, wait_until
from tests.support import small

pytestmark = [linux_only, needs_namespaces, pytest.mark.slow]

# In a round that has a gate, each client says where it is, and waits until the gate is gone.
METHODS = """
import os
import time
from pathlib import Path

from rayfl.algorithms.fedavg import FedAvg
from rayfl.algorithms.scaffold import Scaffold

HERE = Path(__file__).parent

def reach(round):
    if "TEST_NODE" in os.environ:  # which the rehearsal lacks
        (HERE / f"reached-{round}-{os.environ['TEST_NODE'].partition('-')[0]}").touch()
        time.sleep(0.02)
        while (HERE / f"gate-{round}").exists():
            time.sleep(0.01)

class Averaging(FedAvg):
    def train(self, client):
        reach(client.round)
        super().train(client)

class Stateful(Scaffold):
    def train(self, client):
        reach(client.round)
        super().train(client)
"""
MODEL_BYTES = 4 * (1000 * 300 + 300 + 300 * 4 + 4)


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private")
    x = np.random.default_rng(0).normal(size=(17_000, 1000)).astype(np.float32)  # so many that it is cached
    np.savez(folder / "data.npz", x=x, y=x[:, :4].argmax(1))
    return folder


@pytest.fixture(scope="module")
def cluster(private):
    with LinkedCluster(private, cpus=2) as cluster:
        yield cluster


@pytest.fixture
def running(cluster, private, run, tmp_path, monkeypatch):
    """A run that waits at each of its gates. At its end it must have the results of one in this process."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(private / "cache"))

    @contextmanager
    def running(algorithm, rounds, gates):
        (tmp_path / "methods.py").write_text(METHODS)
        experiment = small(
            {"data.source": str(private / "data.npz"), "data.partition": {"name": "iid", "clients": 400}},
            model={"name": "mlp", "hidden": [300]},
            algorithm=f"{tmp_path}/methods.py:{algorithm}",
            clients_per_round=16,
            rounds=rounds,
            eval={"every": 0, "clients": 10},
            engine="compiled",
            runtime={"actors": 4, "checkpoint_seconds": 1000},
        )
        (file := tmp_path / "experiment.yaml").write_text(dump_yaml(experiment.to_dict()))
        for gate in gates:
            (tmp_path / f"gate-{gate}").touch()
        arguments = "run", file, f"runtime.address={cluster.address}", "--out", tmp_path / "out"
        rayfl_command = [*cluster.prefix("head"), sys.executable, "-m", "rayfl", *arguments]
        command = Tree(rayfl_command, tmp_path / "log", env=cluster.environment)

        @contextmanager
        def at(gate):
            command.wait_for((tmp_path / f"reached-{gate}-worker").exists)
            yield command.log
            (tmp_path / f"gate-{gate}").unlink(missing_ok=True)

        try:
            yield at
            assert command.process.wait(300) == 0, command.log.read_text()
        finally:
            command.kill()
        ours, in_process = rayfl.load(tmp_path / "out"), run(read_experiment(file))
        assert (ours.fingerprint, ours.results) == (in_process.fingerprint, in_process.results)

    return running


def test_the_samples_cross_once_and_then_one_model_each_way_in_a_round(running, cluster, private):
    with running("Averaging", rounds=26, gates=(5, 25)) as at:
        with at(5):
            before = np.array(cluster.bytes_crossed())
        with at(25):
            down, up = (cluster.bytes_crossed() - before) / (20 * MODEL_BYTES)
    print(f"{before[0]:,} bytes at first; then {down:.2f} models down and {up:.2f} up in a round")
    assert 1 < before[0] / (private / "data.npz").stat().st_size < 1.5  # though two actors need them
    assert 1 <= down < 1.6
    assert 1 <= up < 1.6


def test_a_short_cut_only_delays_the_round(running, cluster, tmp_path):
    with running("Stateful", rounds=6, gates=(3,)) as at:
        with at(3):
            cluster.set_link("down")
        time.sleep(2)
        assert not list(tmp_path.glob("reached-4-*"))
        cluster.set_link("up")


def test_a_long_cut_loses_the_node_and_its_states_but_no_result(running, cluster, tmp_path):
    with running("Stateful", rounds=12, gates=(6,)) as at:
        with at(6) as log:
            cluster.set_link("down")
        wait_until(lambda: "died" in log.read_text())
        cluster.set_link("up")
    assert "states were lost with their node" in log.read_text()
