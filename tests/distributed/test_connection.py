import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import rayfl
from rayfl.distributed.connection import connected
from tests.support import ENVIRONMENT


@pytest.mark.slow
@pytest.mark.parametrize("address", ["127.0.0.1:{port}", "127.0.0.1"])
def test_an_address_with_no_ray_is_refused(address, shared_ray, monkeypatch):
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("ray.init", None)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # and does not listen
        address = address.format(port=ours.getsockname()[1])
        with pytest.raises(rayfl.InputError, match=f"cannot join Ray at {address}: "), connected(address):
            pytest.fail("it joined")


PROBE = """
import json, os, resource, signal, sys
import psutil, ray
from rayfl.distributed import forked_workers
from rayfl.distributed.connection import private_ray

class Probe:
    def look(self):
        was_imported = "rayfl.engine.compiled.engine" in sys.modules
        import numpy
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return was_imported, numpy.random.random(), os.path.expanduser("~"), os.getppid(), files

resource.setrlimit(resource.RLIMIT_NOFILE, (512, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
if "early" in sys.argv:
    forked_workers.fork_server_now()
with private_ray(num_cpus=4):
    start = ray.remote(Probe).remote
    seen = [ray.get(start().look.remote()) for _ in range(2)]
    os.kill(seen[0][3], signal.SIGKILL)
    seen.append(ray.get(start().look.remote()))
    processes = psutil.Process().children(recursive=True)
left = [one for one in psutil.wait_procs(processes, 10)[1] if one.status() != "zombie"]
print(json.dumps([seen, len(left)]))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only there are workers forked")
@pytest.mark.parametrize("server", ["early", "new"])
def test_workers_are_forked_with_their_imports_and_start_as_usual_once_the_server_has_gone(server):
    printed = subprocess.check_output([sys.executable, "-c", PROBE, server], env=ENVIRONMENT, text=True)
    seen, left = json.loads(printed.splitlines()[-1])
    imported, numbers, homes, _, open_files = zip(*seen, strict=True)
    assert imported == (True, True, False)
    assert len(set(numbers)) == 3
    assert set(homes) == {str(Path.home())}
    assert min(open_files) > 512  # Ray raises the limit
    assert left == 0


@pytest.mark.slow
def test_nothing_that_is_imported_before_a_fork_wakes_cuda():
    """Or no worker could use a GPU."""
    script = """
import torch
torch.cuda.is_available = torch.cuda.device_count = torch.cuda._lazy_init = None
import rayfl.launch
from rayfl.distributed import forked_workers
forked_workers._import_modules()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
