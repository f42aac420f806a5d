"""What start.sh does before and after Ray, with a stand-in for node.py."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.clusters.support import CLUSTERS, confined, linux_only

pytestmark = [linux_only, pytest.mark.slow]

NODE = """
import os, pathlib, sys

print(*sys.argv[2:], os.environ["RAY_AUTH_MODE"], os.environ.get("RAY_AUTH_TOKEN_PATH"))
if "--crash" in sys.argv:
    pathlib.Path(sys.argv[1], "session_latest").mkdir()
    sys.exit(1)
"""


@pytest.fixture
def start(tmp_path):
    script, environment = shutil.copy(CLUSTERS / "start.sh", tmp_path), confined(tmp_path)
    (tmp_path / "node.py").write_text(NODE)

    def start(*arguments, **variables):
        done = subprocess.run(
            [script, *arguments], env=environment | variables, capture_output=True, text=True
        )
        return done.returncode, done.stdout + done.stderr

    return start


def test_a_head_makes_a_private_token_once_and_a_worker_needs_it(start, tmp_path):
    file = tmp_path / "home" / ".ray" / "auth_token"
    assert start("worker", "head:6379") == (
        2,
        f"Error: there is no token in {file}. Copy the head's there, or set RAY_AUTH_TOKEN.\n",
    )
    status, output = start("head", RAY_AUTH_MODE="disabled")
    token = file.read_text()
    assert (status, len(token), file.stat().st_mode & 0o777) == (0, 64, 0o600)
    assert output.endswith(f"--head --include-dashboard=false token {file}\n")
    assert token not in output
    assert start("head")[0] == 0
    assert file.read_text() == token
    assert start("worker", "head:6379", "--num-cpus=3")[1].endswith(
        f"--address=head:6379 --num-cpus=3 token {file}\n"
    )
    file.chmod(0o640)
    assert start("head") == (2, f"Error: other users have access to {file}. Run: chmod 600 {file}\n")
    assert not list(tmp_path.glob("rayfl-*"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "usage:"),
        (["worker"], "usage:"),
        (["worker", "head"], "usage:"),
        (["head", "--dashboard-host=head"], "use an SSH tunnel"),
    ],
)
def test_bad_arguments_are_refused(arguments, message, start):
    status, output = start(*arguments)
    assert status == 2
    assert message in output


def test_a_failed_node_keeps_its_logs(start):
    status, output = start("head", "--crash", RAY_AUTH_TOKEN="given")
    assert status == 1
    assert Path(re.search(r"logs are in (.+)\.", output)[1], "session_latest").exists()
