"""Kills a client actor, the worker node and the driver actor at seeded moments. `make chaos` has more."""

import random
import time
from contextlib import suppress

import psutil
import pytest

import rayfl
from rayfl.config.reading import read_experiment
from rayfl.storage.yaml_files import dump_yaml
from tests.clusters.support import Cluster, linux_only, wait_until
from tests.support import RANDOM, command, small

pytestmark = [linux_only, pytest.mark.slow]

ROUNDS, CLIENTS, RUNS = 24, 12, 7
# Each client notes how far the run has got. It waits if that is well past the moment of the next kill.
METHODS = f"""
import os
import time
from pathlib import Path

from rayfl.algorithms.scaffold import Scaffold
from rayfl.personalize.ft import FineTune

HERE = Path(__file__).parent

def reach(point):
    if "TEST_NODE" not in os.environ:  # as in the rehearsal
        return
    (HERE / f"reached-{{point}}").touch()
    while any(int(gate.suffix[1:]) <= point for gate in HERE.glob("gate.*")):
        time.sleep(0.01)

class Noted(Scaffold):
    def train(self, client):
        reach(client.round)
        super().train(client)

class Tuned(FineTune):
    def personalize(self, client):
        reach({ROUNDS} + 1 + client.index // 3)
        super().personalize(client)
"""
LAST = ROUNDS + CLIENTS // 3


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        yield cluster


def actors(cluster, kind):
    found = []
    for process in (p for node in (cluster.head, *cluster.workers) for p in node.processes()):
        with suppress(psutil.Error):
            found += [process] * "".join(process.cmdline()).startswith(f"ray::{kind}")
    return found


def kill(cluster, victim, draw):
    if victim == "node":
        cluster.kill_worker()
    else:
        wait_until(lambda: actors(cluster, victim))
        draw.choice(actors(cluster, victim)).kill()


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.chaos) for n in range(1, RUNS))])
def test_a_run_ends_with_the_undisturbed_bits(seed, cluster, run, tmp_path):
    draw, file = random.Random(seed), tmp_path / "experiment.yaml"
    (tmp_path / "methods.py").write_text(METHODS)
    runtime = {"actors": 2, "checkpoint_seconds": draw.choice([0, 0.2]), "state_memory_mb": 0.03}
    large = {}
    if seed % 3 < 2:  # sums and states of this size stay on the node that made them, and are lost with it
        large = {"model.hidden": [1000]}
        runtime |= {"checkpoint_seconds": draw.choice([0.2, 1000]), "state_memory_mb": draw.choice([1, 100])}
    experiment = small(
        RANDOM | large,
        {"data.partition.clients": CLIENTS, "eval.every": 3, "conditions.dropout": 0.1},
        algorithm=f"{tmp_path}/methods.py:Noted",
        personalize={"name": f"{tmp_path}/methods.py:Tuned", "epochs": 2},
        clients_per_round=8,
        rounds=ROUNDS,
        runtime=runtime,
    )
    file.write_text(dump_yaml(experiment.to_dict()))
    moments, victims = sorted(draw.sample(range(1, LAST + 1, 3), 3)), ["ClientActor", "node", "DriverActor"]
    draw.shuffle(victims)
    gates = [tmp_path / f"gate.{min(moment + 2, LAST)}" for moment in moments]
    for gate in gates:
        gate.touch()
    if not cluster.workers:
        cluster.start_worker()

    arguments = "run", file, f"runtime.address={cluster.address}", "--out", tmp_path / "out"
    process = command(*arguments, env=cluster.environment)
    try:
        for moment, victim, gate in zip(moments, victims, gates, strict=True):
            reached = [tmp_path / f"reached-{point}" for point in range(moment, LAST + 1)]
            wait_until(lambda marks=reached: any(m.exists() for m in marks) or process.poll() is not None)
            assert process.poll() is None, process.stdout.read()
            time.sleep(draw.uniform(0, 0.05))
            kill(cluster, victim, draw)
            if victim == "node" and seed % 2:  # in the other runs it never comes back
                cluster.start_worker()
            gate.unlink()
        output, _ = process.communicate(timeout=300)
    finally:
        process.kill()

    assert process.returncode == 0, output
    assert "The driver actor died" in output
    assert "Traceback" not in output
    ours, undisturbed = rayfl.load(tmp_path / "out"), run(read_experiment(file))
    assert (ours.fingerprint, ours.results) == (undisturbed.fingerprint, undisturbed.results)
    assert ours.summary["fingerprints"] == undisturbed.summary["fingerprints"]
    assert ours.rounds.drop_columns(["seconds", "elapsed"]) == undisturbed.rounds.drop_columns(
        ["seconds", "elapsed"]
    )
    wait_until(lambda: not actors(cluster, "ClientActor") and not actors(cluster, "DriverActor"), seconds=60)
