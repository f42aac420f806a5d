"""Runs and sweeps on two real Ray nodes, of which the worker cannot read the user's files."""

import os
import shutil
import subprocess
import sys
from ipaddress import ip_address
from pathlib import Path

import numpy as np
import pytest

import rayfl
from rayfl.config.reading import read_experiment
from rayfl.storage.yaml_files import dump_yaml
from tests.clusters.support import Cluster, linux_only, wait_until
from tests.support import ENVIRONMENT, command

pytestmark = [linux_only, pytest.mark.slow]

# Notes which node trains, and waits until both nodes have trained something.
ALGORITHM = """
import os, time
from pathlib import Path

from rayfl.algorithms.scaffold import Scaffold

class Traced(Scaffold):
    trace: str

    def train(self, client):
        super().train(client)
        if node := os.environ.get("TEST_NODE"):
            (Path(self.trace) / node).write_text(str(Path.home()))
            deadline = time.monotonic() + 120
            while len(os.listdir(self.trace)) < 2 and time.monotonic() < deadline:
                time.sleep(0.05)
"""
# Python runs this as each of the worker's processes starts.
GUARD = """
import os, sys
from pathlib import Path

HERE = Path(__file__).parent
PROJECT = str(HERE.with_name("project"))

def guard(event, arguments):
    if event == "open" and isinstance(arguments[0], (str, os.PathLike)):
        if os.path.abspath(arguments[0]).startswith(PROJECT + os.sep):
            with (HERE / "refused").open("a") as file:
                print(arguments[0], file=file)
            raise FileNotFoundError(arguments[0])

sys.addaudithook(guard)
(HERE / f"{os.getpid()}.guarded").touch()
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two-nodes") / "project"
    folder.mkdir()
    (folder / "traced.py").write_text(ALGORITHM)
    x = np.random.default_rng(0).normal(size=(320, 6)).astype("float32")
    np.savez(folder / "data.npz", x=x, y=x[:, :3].argmax(1))
    experiment = {
        "data": {"source": "data.npz", "partition": {"name": "iid", "clients": 8}},
        "model": {"name": "mlp", "hidden": [12], "dropout": 0.2},
        "algorithm": {"name": "./traced.py:Traced", "trace": "unused"},
        "rounds": 3,
        "engine": {"cohort_size": 2},
    }
    (folder / "experiment.yaml").write_text(dump_yaml(experiment))
    sweep = {"experiment": "experiment.yaml", "space": {"train.lr": {"grid": [0.01, 0.1]}}}
    (folder / "sweep.yaml").write_text(dump_yaml(sweep))
    return folder


@pytest.fixture(scope="module")
def guard(project):
    folder = project.with_name("guard")
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(GUARD)
    return folder


def guarded_by(guard):
    return {"PYTHONPATH": os.pathsep.join([str(guard), *filter(None, [ENVIRONMENT.get("PYTHONPATH")])])}


@pytest.fixture(scope="module")
def cluster(guard):
    with Cluster(worker_environment=guarded_by(guard)) as cluster:
        yield cluster


def finish(cluster, project, *arguments, **changes):
    environment = {key: value for key, value in (cluster.environment | changes).items() if value}
    process = command(*arguments, f"runtime.address={cluster.address}", env=environment, cwd=project)
    try:
        output, _ = process.communicate(timeout=300)
    finally:
        process.kill()
    return process.returncode, output


def on_both_nodes(cluster, project, guard, folder, *arguments):
    """Runs a command, and checks that both nodes trained and that the worker read none of the project."""
    trace = folder / "trace"
    trace.mkdir()
    status, output = finish(cluster, project, *arguments, f"algorithm.trace={trace}", "--out", folder / "out")
    assert status == 0, output
    home = cluster.environment["HOME"]  # the user's own, with their caches
    assert {file.name: file.read_text() for file in trace.iterdir()} == {"head": home, "worker-1": home}
    assert list(guard.glob("*.guarded"))
    assert not (guard / "refused").exists(), (guard / "refused").read_text()
    return folder / "out"


def test_the_guard_records_and_refuses(project, guard):
    code = "open('data.npz')"
    environment = ENVIRONMENT | guarded_by(guard)
    assert subprocess.run([sys.executable, "-c", code], env=environment, cwd=project).returncode
    assert (guard / "refused").read_text() == "data.npz\n"
    for file in (guard / "refused", *guard.glob("*.guarded")):
        file.unlink()


def test_a_run_on_two_nodes_has_the_bits_of_one_process(cluster, project, guard, run, tmp_path):
    spread = rayfl.load(on_both_nodes(cluster, project, guard, tmp_path, "run", "experiment.yaml"))
    alone = run(read_experiment(project / "experiment.yaml"))
    assert (spread.fingerprint, spread.results) == (alone.fingerprint, alone.results)


def test_both_nodes_run_a_sweeps_trials(cluster, project, guard, run, tmp_path):
    out = on_both_nodes(cluster, project, guard, tmp_path, "tune", "sweep.yaml")
    trials = rayfl.load_sweep(out).trials.to_pylist()
    assert {trial["config/train.lr"]: trial["fingerprint"] for trial in trials} == {
        lr: run(read_experiment(project / "experiment.yaml", {"train.lr": lr})).fingerprint
        for lr in (0.01, 0.1)
    }


def test_a_sweep_needs_no_shared_folder_and_keeps_tunes_records_at_a_uri(cluster, project, guard, tmp_path):
    trace, storage = tmp_path / "trace", tmp_path / "storage"
    trace.mkdir()
    options = f"algorithm.trace={trace}", f"storage={storage.as_uri()}"
    status, output = finish(cluster, project, "tune", "sweep.yaml", *options, "--out", project / "out")
    assert status == 0, output
    assert {file.name for file in trace.iterdir()} == {"head", "worker-1"}
    assert (guard / "refused").read_text() == f"{project}/out/sweep.yaml\n"  # all that the worker tried
    assert len(list(storage.glob("*/*/result.json"))) == 2
    (guard / "refused").unlink()


def test_a_node_with_other_software_is_refused(cluster, project, guard, tmp_path):
    impostor = guard / "torch-1.0.dist-info"  # only the worker has this folder on its path
    impostor.mkdir()
    (impostor / "METADATA").write_text("Name: torch\nVersion: 1.0+cpu\n")
    try:
        status, output = finish(cluster, project, "run", "experiment.yaml", "--out", tmp_path / "out")
    finally:
        shutil.rmtree(impostor)
    assert status == 2, output
    assert "has other software: torch is 1.0 there and" in output
    assert not (tmp_path / "out").exists()


def test_a_wrong_token_is_refused(cluster, project, tmp_path):
    arguments = ["run", "experiment.yaml", "--out", tmp_path / "out"]
    status, output = finish(cluster, project, *arguments, RAY_AUTH_TOKEN="wrong")
    assert status == 2, output
    assert "token" in output.partition(f"cannot join Ray at {cluster.address}")[2]
    assert "Traceback" not in output
    assert not (tmp_path / "out").exists()


def test_the_nodes_keep_to_loopback_and_show_no_token(cluster):
    for node in (cluster.head, *cluster.workers):
        processes = [process for process in node.processes() if not process.name().startswith("ray::")]
        ends = {
            end.ip
            for process in processes
            for socket in process.net_connections()
            for end in (socket.laddr, socket.raddr)
            if end
        }
        assert ends
        assert all(ip_address(end.removeprefix("::ffff:")).is_loopback for end in ends), ends
        shown = [node.log.read_text(), *(word for process in processes for word in process.cmdline())]
        assert not [text for text in shown if cluster.environment["RAY_AUTH_TOKEN"] in text]


def test_the_service_that_would_query_cloud_metadata_has_a_home_that_stops_it(cluster):
    [service] = [
        process
        for process in cluster.head.processes()
        if any(word.endswith("dashboard/dashboard.py") for word in process.cmdline())
    ]
    home = Path(service.environ()["HOME"])
    assert home != Path(cluster.environment["HOME"])
    assert (home / "ray_bootstrap_config.yaml").exists()


def test_sigterm_ends_one_node_and_nothing_else(cluster):
    """The last to use the cluster."""
    head = {process for process in cluster.head.processes() if process.name() in ("raylet", "gcs_server")}
    [worker] = cluster.workers
    assert "raylet" in [process.name() for process in worker.processes()]
    worker.process.terminate()
    assert worker.process.wait(timeout=120) == 0, worker.log.read_text()
    wait_until(lambda: not worker.processes(), seconds=30)
    assert len(head.intersection(cluster.head.processes())) == 2
    assert len(list(cluster.folder.glob("rayfl-*"))) == 1  # the head's scratch folder
