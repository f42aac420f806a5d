"""The command as a process: what it touches on the network, and how it ends when it is told to, or killed."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

import psutil
import pytest

import rayfl
from rayfl.config.reading import read_experiment
from rayfl.storage.yaml_files import dump_yaml
from tests.support import ENVIRONMENT, RANDOM, command, contents, small

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="inspects other processes' sockets"),
    pytest.mark.slow,
]

# Waits in the middle of round 3, for as long as the file `hold` exists.
ALGORITHM = """
import time
from pathlib import Path

from rayfl.algorithms.scaffold import Scaffold

HERE = Path(__file__).parent

class Held(Scaffold):
    def train(self, client):
        super().train(client)
        while (client.round, client.index) == (3, 3) and (HERE / "hold").exists():
            (HERE / "held").touch()
            time.sleep(0.01)
"""
# Python runs this as each process starts.
GUARD = """
import ipaddress, os, socket, sys
from pathlib import Path

HERE = Path(__file__).parent

def mark():
    (HERE / f"{os.getpid()}.guarded").touch()

mark()
os.register_at_fork(after_in_child=mark)  # a copy keeps the hook

def is_local(host):
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host in (None, "localhost")

def guard(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = arguments[0]
    else:
        return
    if not is_local(host):
        with (HERE / "contacts").open("a") as file:
            print(event, host, sys.argv[0], file=file)
        raise PermissionError(f"{host} is beyond loopback")

sys.addaudithook(guard)
"""
WITHOUT_RAY = """
import os, signal, sys

def die_in_checkpoint(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("round-00000003.safetensors"):
        os.truncate(arguments[0], os.path.getsize(arguments[0]) // 2)
        os.kill(os.getpid(), signal.SIGKILL)

sys.modules["ray"] = None
sys.addaudithook(die_in_checkpoint)
from rayfl.cli import main
main()
"""


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Project:
    """A folder with an experiment, and a user whose environment does nothing to restrain Ray."""

    def __init__(self, folder):
        self.folder, self.out, self.file = folder, folder / "out", folder / "experiment.yaml"
        self.guard, self.home = folder / "guard", folder / "home"
        self.guard.mkdir()
        self.home.mkdir()
        (self.guard / "sitecustomize.py").write_text(GUARD)
        (folder / "held.py").write_text(ALGORITHM)
        runtime = {"actors": 1, "gpus_per_actor": 0, "checkpoint_seconds": 0}
        experiment = small(
            RANDOM, algorithm=f"{folder}/held.py:Held", rounds=5, clients_per_round=7, runtime=runtime
        )
        self.file.write_text(dump_yaml(experiment.to_dict()))
        self.environment = {
            key: value for key, value in ENVIRONMENT.items() if not key.startswith("RAY_")
        } | {
            "HOME": str(self.home),
            "PYTHONPATH": os.pathsep.join([str(self.guard), *filter(None, [ENVIRONMENT.get("PYTHONPATH")])]),
        }
        self.started = []

    def start_and_hold(self, *overrides, until=None):
        (self.folder / "hold").touch()
        process = command(
            "run", self.file, *overrides, "--out", self.out, env=self.environment, start_new_session=True
        )
        self.started = [psutil.Process(process.pid)]
        wait_until(lambda: (until or (self.folder / "held").exists)() or process.poll() is not None)
        assert process.poll() is None, process.stdout.read()
        self.started += self.started[0].children(recursive=True)
        return process

    def release(self):
        (self.folder / "hold").unlink()

    def processes(self):
        """Those that the command started, even if they have outlived their parent."""
        living = []
        for process in self.started:
            with suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    living.append(process)
        return living

    def assert_resumes(self, run):
        saved = rayfl.load(self.out).rounds.to_pylist()
        resumed, whole = run(read_experiment(self.file), out=self.out), run(read_experiment(self.file))
        assert (resumed.status, resumed.fingerprint, resumed.results) == (
            "finished",
            whole.fingerprint,
            whole.results,
        )
        assert resumed.rounds["round"].to_pylist() == [1, 2, 3, 4, 5]
        assert resumed.rounds["train_loss"] == whole.rounds["train_loss"]
        assert resumed.rounds["seconds"].to_pylist()[:2] == [
            row["seconds"] for row in saved
        ]  # not trained again
        assert not list(self.out.rglob("*.partial"))


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    yield project
    for process in project.processes():
        with suppress(psutil.NoSuchProcess):
            process.kill()


def test_the_guard_records_and_refuses(project):
    # Only the event is raised: no socket is involved.
    code = "import sys; sys.audit('socket.getaddrinfo', 'example.invalid', 80, 0, 0, 0)"
    assert subprocess.run(
        [sys.executable, "-c", code], env=project.environment, capture_output=True
    ).returncode
    assert "example.invalid" in (project.guard / "contacts").read_text()


@pytest.mark.parametrize(
    "stop",
    [lambda process: os.killpg(process.pid, signal.SIGINT), subprocess.Popen.terminate],
    ids=["ctrl-c", "sigterm"],
)
def test_the_private_ray_keeps_to_loopback_and_an_interrupt_ends_it(stop, project, run):
    process = project.start_and_hold("runtime.checkpoint_seconds=3600")  # so the interrupt has to save
    ends = set()
    for member in project.processes():
        with suppress(psutil.NoSuchProcess):
            ends |= {
                end.ip for socket in member.net_connections() for end in (socket.laddr, socket.raddr) if end
            }
            if Path(member.exe()).samefile(sys.executable):
                assert (project.guard / f"{member.pid}.guarded").exists()
    assert ends
    assert all(ip_address(end.removeprefix("::ffff:")).is_loopback for end in ends), ends

    stop(process)
    output, _ = process.communicate(timeout=300)
    assert process.returncode == 130, output
    assert f"2 rounds are saved. To resume, add --out {project.out}" in output
    assert "Traceback" not in output
    assert rayfl.load(project.out).status == "interrupted"
    wait_until(lambda: not project.processes(), seconds=30)
    assert not (project.guard / "contacts").exists(), (project.guard / "contacts").read_text()
    project.release()
    project.assert_resumes(run)


@pytest.mark.parametrize("overrides", [(), ("algorithm=fedavg",)], ids=["after the checks", "ahead"])
def test_sigterm_while_ray_is_starting(overrides, project):
    process = project.start_and_hold(*overrides, until=lambda: len(project.started[0].children()) > 1)
    process.terminate()
    output, _ = process.communicate(timeout=300)
    assert (process.returncode, output.splitlines()[-1]) == (130, "Interrupted.")
    assert not project.out.exists()
    wait_until(lambda: not project.processes(), seconds=30)


def test_the_commands_own_ray_contacts_nothing_and_gives_the_same_bits(project, run):
    process = command("run", project.file, "algorithm=fedavg", "--out", project.out, env=project.environment)
    output, _ = process.communicate(timeout=300)
    assert run(read_experiment(project.file, {"algorithm": "fedavg"})).fingerprint in output
    assert not (project.guard / "contacts").exists(), (project.guard / "contacts").read_text()


def test_after_a_kill_in_mid_round_nothing_goes_on_writing_and_the_run_resumes(project, run):
    process = project.start_and_hold()
    before = contents(project.out)
    # Two of Ray's agents, which run none of rayfl's code, take a minute to notice.
    actors = [member for member in project.processes() if "Actor" in member.cmdline()[0]]
    assert len(actors) == 2
    process.kill()
    process.wait()
    project.release()  # an actor that survived would now finish the round
    wait_until(lambda: set(actors).isdisjoint(project.processes()), seconds=60)
    assert contents(project.out) == before
    process.stdout.close()
    project.assert_resumes(run)


def test_a_run_killed_in_mid_checkpoint_resumes_and_the_local_backend_needs_no_ray(project, run):
    def run_without_ray(out, rounds):
        arguments = ["run", project.file, "runtime.backend=local", f"rounds={rounds}", "--out", out]
        return subprocess.run([sys.executable, "-c", WITHOUT_RAY, *arguments], env=ENVIRONMENT).returncode

    assert run_without_ray(project.folder / "short", rounds=2) == 0
    assert run_without_ray(project.out, rounds=5) == -signal.SIGKILL
    assert list(project.out.glob("checkpoints/*.partial"))
    project.assert_resumes(run)
