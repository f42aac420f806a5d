import subprocess
import sys

CODE = """
import time
from rayfl.core.heartbeat import beat
from rayfl.simulation.process import watchdog

with watchdog(1):
    for _ in range(30):
        time.sleep(0.05)
        beat()
    print("slow, but alive", flush=True)
    time.sleep(300)
"""


def test_it_ends_a_process_that_hangs_and_not_one_that_is_slow():
    ended = subprocess.run([sys.executable, "-c", CODE], capture_output=True, text=True, timeout=200)
    assert (ended.returncode, ended.stdout) == (1, "slow, but alive\n")
    assert "line 11" in ended.stderr
