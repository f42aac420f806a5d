import subprocess
import sys

import pytest

from tests.support import ENVIRONMENT

WITHOUT_RAY = """
import sys
from rayfl.cli import app

try:
    app(sys.argv[1:])
finally:
    print("Ray was imported:", "ray" in sys.modules)
"""


@pytest.mark.parametrize(
    ("mistake", "message"), [("rouns=3", "Did you mean"), ("data.partition.clients=9999", "Lower clients")]
)
def test_a_mistake_is_reported_before_ray_starts(mistake, message, tmp_path):
    arguments = [sys.executable, "-c", WITHOUT_RAY, "demo", mistake]
    done = subprocess.run(arguments, env=ENVIRONMENT, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "Ray was imported: False\n")
    assert message in done.stderr


def test_an_actor_that_starts_with_the_collector_off_turns_it_on():
    code = "from rayfl.simulation.process import *; gc.disable(); keep_freed_memory(); print(gc.isenabled())"
    assert subprocess.check_output([sys.executable, "-c", code], env=ENVIRONMENT, text=True) == "True\n"
