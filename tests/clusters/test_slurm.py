"""slurm.sbatch with stand-ins for SLURM: once with real Ray and rayfl, then with stand-ins for those too."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

import rayfl
from rayfl.config.reading import read_experiment
from rayfl.storage.yaml_files import dump_yaml
from tests.clusters.support import CLUSTERS, Tree, confined, linux_only, short_folder, wait_until
from tests.support import RANDOM, small

pytestmark = [linux_only, pytest.mark.slow]

# Waits in the middle of round 3, for as long as the file `hold` exists.
ALGORITHM = """
import time
from pathlib import Path

from rayfl.algorithms.scaffold import Scaffold

HERE = Path(__file__).parent

class Held(Scaffold):
    def train(self, client):
        super().train(client)
        while client.round == 3 and (HERE / "hold").exists():
            (HERE / "held").touch()
            time.sleep(0.01)
"""
# Each notes its call in the file `calls`.
SLURM = {
    "scontrol": """
        if [[ $1 == requeue ]]; then echo "scontrol $*" >>calls; else echo "JobId=7 $(<state) Partition=p"; fi
    """,
    "srun": """
        echo "srun $*" >>calls
        echo $$ >srun.pid
        trap 'kill $(jobs -p); wait; exit 143' TERM
        while [[ $1 == --* ]]; do [[ $1 != --ntasks=* ]] || tasks=${1#*=}; shift; done
        for ((task = 0; task < tasks; task++)); do "$@" & done
        wait
    """,
}
RAY_AND_RAYFL = {
    "start.sh": """
        trap exit TERM
        [[ $1 != "$FAILING_NODE" ]] || { echo "no room for a $1"; exit 1; }
        echo "$1 $RAY_AUTH_MODE $RAY_AUTH_TOKEN" >>tokens
        last=${!#}
        [[ $1 == worker ]] || echo -n node-1:7000 >"${last#--temp-dir=}/ray_current_cluster"
        echo "Ray runtime started."
        while :; do sleep 0.05; done
    """,
    "rayfl": """
        trap 'sleep 0.1; echo "rayfl saved" >>calls; exit 130' TERM
        echo "rayfl $RAY_AUTH_MODE $RAY_AUTH_TOKEN" >>tokens
        echo "rayfl $* at $RAY_ADDRESS" >>calls
        [[ -z $STATUS ]] || exit "$STATUS"
        touch held
        while :; do sleep 0.05; done
    """,
}
# As `scontrol show job` puts them.
RUNNING = "JobState=RUNNING EndTime=2030-01-01T12:03:00 Deadline=N/A PreemptTime=None"
CANCELLED = "JobState=COMPLETING EndTime=2030-01-01T12:00:00 Deadline=N/A PreemptTime=None"
WARNED = "JobState=RUNNING EndTime=2030-01-01T12:03:00 Deadline=N/A PreemptTime=2030-01-01T12:00:00"
PREEMPTED = "JobState=COMPLETING EndTime=2030-01-01T12:03:00 Deadline=N/A PreemptTime=2030-01-01T12:03:00"
WARNED_THEN_CANCELLED = PREEMPTED.replace("PreemptTime=2030-01-01T12:03", "PreemptTime=2030-01-01T12:01")


class Slurm:
    def __init__(self):
        self.folder, self.job = short_folder(), None
        self.environment = confined(self.folder)
        path = [self.folder, Path(sys.executable).parent, self.environment["PATH"]]
        self.environment |= {
            "PATH": os.pathsep.join(map(str, path)),
            "RAYFL_CLUSTERS": str(CLUSTERS),
            "SLURM_JOB_ID": "7",
            "SLURM_JOB_NUM_NODES": "1",
            "SLURM_CPUS_PER_TASK": "1",
            "SLURM_MEM_PER_NODE": "1000",
            "SLURMD_NODENAME": "node-1",
        }
        self.install(SLURM)

    def install(self, scripts):
        for name, text in scripts.items():
            (self.folder / name).write_text(f"#!/usr/bin/env bash{text}")
            (self.folder / name).chmod(0o755)

    def start(self, arguments=("run", "experiment.yaml", "--out", "out"), state=RUNNING, **variables):
        (self.folder / "state").write_text(state)
        (self.folder / "calls").write_text("")
        script = shutil.copy(CLUSTERS / "slurm.sbatch", self.folder / "slurm_script")  # as sbatch does
        environment = self.environment | variables
        self.job = Tree([script, *arguments], self.folder / "log", env=environment, cwd=self.folder)

    def signal_in_mid_run(self, number):
        self.job.wait_for((self.folder / "held").exists)
        self.job.process.send_signal(number)

    def finish(self):
        """The job's exit status, once it has left nothing behind."""
        wait_until(lambda: (self.job.processes(), self.job.process.poll())[1] is not None)
        wait_until(lambda: not self.job.processes(), seconds=30)
        assert not list(self.folder.glob("rayfl-*"))
        return self.job.process.returncode

    def read(self, name):
        return (self.folder / name).read_text()

    @property
    def calls(self):
        return self.read("calls").splitlines()


@pytest.fixture
def slurm():
    slurm = Slurm()
    yield slurm
    if slurm.job:
        slurm.job.kill()
    shutil.rmtree(slurm.folder)


@pytest.fixture
def dry(slurm):
    slurm.install(RAY_AND_RAYFL)
    slurm.environment |= {"RAYFL_CLUSTERS": str(slurm.folder), "SLURM_JOB_NUM_NODES": "3"}
    return slurm


def test_a_preempted_run_is_requeued_and_ends_with_the_same_bits(slurm, run):
    file, hold = slurm.folder / "experiment.yaml", slurm.folder / "hold"
    (slurm.folder / "held.py").write_text(ALGORITHM)
    runtime = {"gpus_per_actor": 0, "checkpoint_seconds": 0}
    experiment = small(RANDOM, algorithm=f"{slurm.folder}/held.py:Held", rounds=4, runtime=runtime)
    file.write_text(dump_yaml(experiment.to_dict()))
    hold.touch()
    slurm.start()
    slurm.signal_in_mid_run(signal.SIGUSR1)
    assert (slurm.finish(), slurm.calls) == (130, ["scontrol requeue 7"]), slurm.read("log")
    assert "SIGTERM received" not in slurm.read("log")  # by Ray's crash handler, which soon aborts
    saved = rayfl.load(slurm.folder / "out").rounds["seconds"].to_pylist()
    assert len(saved) == 2

    hold.unlink()
    slurm.start(SLURM_RESTART_COUNT="1")
    assert (slurm.finish(), slurm.calls) == (0, []), slurm.read("log")
    resumed = rayfl.load(slurm.folder / "out")
    assert resumed.fingerprint == run(read_experiment(file)).fingerprint
    assert resumed.rounds["seconds"].to_pylist()[:2] == saved  # not trained again


def test_every_other_node_joins_with_the_jobs_token_before_rayfl_starts(dry):
    dry.start(["tune", "my sweep.yaml", "--out=out"], STATUS="0", SLURM_GPUS_ON_NODE="2")
    assert dry.finish() == 0
    srun, command = dry.calls
    assert srun.startswith("srun --nodes=2 --ntasks=2 --exclude=node-1 --cpus-per-task=1 --export=ALL ")
    assert "/start.sh worker node-1:7000 --num-cpus=1 --num-gpus=2 " in srun
    assert command == "rayfl tune my sweep.yaml --out=out at node-1:7000"
    token = dry.read("tokens").split()[-1]
    assert dry.read("tokens").splitlines() == [
        f"{name} token {token}" for name in ("head", "worker", "worker", "rayfl")
    ]
    assert len(token) == 64
    assert token not in dry.read("calls") + dry.read("log")


@pytest.mark.parametrize(
    ("number", "state", "variables", "requeued"),
    [
        (signal.SIGUSR1, RUNNING, {}, "7"),
        (signal.SIGUSR1, RUNNING, {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "0"}, "7_0"),
        (signal.SIGUSR1, RUNNING, {"SLURM_RESTART_COUNT": "20"}, None),
        (signal.SIGUSR1, CANCELLED, {}, None),
        (signal.SIGTERM, WARNED, {}, "7"),
        (signal.SIGTERM, PREEMPTED, {}, "7"),
        (signal.SIGTERM, CANCELLED, {}, None),
        (signal.SIGTERM, WARNED_THEN_CANCELLED, {}, None),
        (signal.SIGTERM, RUNNING, {}, None),  # scancel --batch --signal=TERM
    ],
)
def test_a_signal_lets_rayfl_save_and_only_slurms_own_requeues(number, state, variables, requeued, dry):
    dry.start(state=state, **variables)
    dry.signal_in_mid_run(number)
    assert dry.finish() == 130
    assert dry.calls[2:] == ["rayfl saved", *([f"scontrol requeue {requeued}"] if requeued else [])]


@pytest.mark.parametrize(("state", "requeue"), [(WARNED, ["scontrol requeue 7"]), (RUNNING, [])])
def test_losing_the_workers_saves_the_run_and_requeues_only_in_a_preemption(state, requeue, dry):
    dry.start(state=state)
    dry.job.wait_for((dry.folder / "held").exists)
    os.kill(int(dry.read("srun.pid")), signal.SIGTERM)
    assert (dry.finish(), dry.calls[2:]) == (1, ["rayfl saved", *requeue])


@pytest.mark.parametrize("status", [1, 2])
def test_a_failed_run_is_not_requeued(status, dry):
    dry.start(STATUS=str(status))
    assert (dry.finish(), dry.calls[2:]) == (status, [])


@pytest.mark.parametrize("node", ["head", "worker"])
def test_a_node_that_cannot_start_fails_the_job_and_says_why(node, dry):
    dry.start(FAILING_NODE=node)
    assert dry.finish() == 1
    assert f"no room for a {node}" in dry.read("log")
    assert all(call.startswith("srun") for call in dry.calls)


def test_a_command_without_out_is_refused(dry):
    dry.start(["run", "experiment.yaml"])
    assert (dry.finish(), dry.calls) == (2, [])
    assert "add --out DIR" in dry.read("log")
