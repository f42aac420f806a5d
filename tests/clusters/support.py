"""A real Ray of several nodes on this machine, each started by clusters/start.sh."""

import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support import ENVIRONMENT

CLUSTERS = Path(__file__).parents[2] / "clusters"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="the cluster scripts are for Linux")

# Port 0 is any free one.
SMALL_NODE = [
    "--num-gpus=0",
    "--object-store-memory=200000000",
    "--min-worker-port=0",
    "--max-worker-port=0",
    "--dashboard-agent-listen-port=0",
]
# A killed node is noticed in 2 s. A busy one still has Ray's 10 s for each answer.
QUICK_TO_NOTICE = {
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "400",
    "RAY_health_check_failure_threshold": "5",
}


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def short_folder():
    """Ray's sockets need shorter paths than pytest's."""
    return Path(tempfile.mkdtemp(prefix="rayfl-", dir="/tmp"))


def confined(folder):
    """An environment in which Ray keeps to loopback and to `folder`, whatever the scripts do."""
    home = folder / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {key: value for key, value in ENVIRONMENT.items() if not key.startswith("RAY_")} | {
        "HOME": str(home),
        "PYTHON": sys.executable,
        "RAY_TMPDIR": str(folder),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "off",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


def living(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


class Tree:
    """A command and all that descends from it, with their output in the file `log`."""

    def __init__(self, arguments, log, **options):
        self.log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(
                list(map(str, arguments)), stdout=file, stderr=subprocess.STDOUT, **options
            )
        self._seen = {psutil.Process(self.process.pid): None}

    def processes(self):
        """With those that an earlier call saw, even if they have outlived their parent."""
        for process in living(self._seen)[:1]:
            with suppress(psutil.NoSuchProcess):
                self._seen |= dict.fromkeys(process.children(recursive=True))
        return living(self._seen)

    def wait_for(self, condition):
        wait_until(lambda: condition() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()
        self.processes()

    def kill(self):
        # Stopped first, so that none starts another process or says goodbye.
        for action in (psutil.Process.suspend, psutil.Process.suspend, psutil.Process.kill):
            for process in self.processes():
                with suppress(psutil.NoSuchProcess):
                    action(process)
        self.process.wait()
        wait_until(lambda: not self.processes())


class Cluster:
    """A head and `workers` more nodes. Pass `environment` to the commands that join it at `address`.

    On each node, the variable TEST_NODE is `head`, `worker-1`, `worker-2`, ...
    `worker_environment` adds to the environment of the workers alone.
    """

    def __init__(self, workers=1, cpus=1, head_cpus=1, worker_environment=None):
        self.folder = short_folder()
        self.environment = confined(self.folder) | {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        self.workers = []  # the living ones
        self._nodes, self._worker_environment = [], worker_environment or {}
        try:
            options = ["head", "--port=0", "--no-monitor"]
            self.head, self.address = self._start("head", options, head_cpus, QUICK_TO_NOTICE)
            for _ in range(workers):
                self.start_worker(cpus)
        except BaseException:
            self.close()
            raise

    def prefix(self, name):
        """Of a command that runs on that node."""
        return []

    def host(self, name):
        return "127.0.0.1"

    def start_worker(self, cpus=1):
        """Returns once it has joined."""
        name = f"worker-{len(self._nodes)}"
        worker, _ = self._start(name, ["worker", self.address], cpus, self._worker_environment)
        self.workers.append(worker)
        return worker

    def kill_worker(self, index=-1):
        """As a power cut would: SIGKILL for all of its processes."""
        self.workers.pop(index).kill()

    def close(self):
        for node in reversed(self._nodes):
            node.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _start(self, name, options, cpus, environment):
        folder = self.folder / name
        folder.mkdir()
        own = f"--node-ip-address={self.host(name)}", f"--num-cpus={cpus}", f"--temp-dir={folder}"
        node = Tree(
            [*self.prefix(name), CLUSTERS / "start.sh", *options, *SMALL_NODE, *own],
            self.folder / f"{name}.log",
            env=self.environment | environment | {"TEST_NODE": name},
            cwd=folder,
        )
        self._nodes.append(node)
        address = folder / "ray_current_cluster"  # `ray start` writes it last
        node.wait_for(lambda: address.exists() and address.read_text())
        return node, address.read_text()
