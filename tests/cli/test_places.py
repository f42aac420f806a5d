"""The command, from an awkward but ordinary place."""

import os
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import rayfl
from rayfl.cli import QUICKSTART
from rayfl.config.reading import read_experiment
from rayfl.storage.yaml_files import dump_yaml
from tests.support import ENVIRONMENT, SMALL

pytestmark = [pytest.mark.skipif(sys.platform != "linux", reason="Linux's paths"), pytest.mark.slow]

AWKWARD = "Zoë O'Neil's \"$PATH\" (2)"
# What the installed command does. Unlike `python -m`, it does not import from the working directory.
SCRIPT = "from rayfl.cli import main\nmain()\n"
HOME_CHECK = """
import os
import rayfl

class AtHome(rayfl.FedAvg):
    def train(self, client):
        assert os.environ["HOME"] == os.environ["EXPECTED_HOME"]
        super().train(client)
"""


class Place:
    """An environment, a home, a working directory and a TMPDIR, all with awkward paths."""

    def __init__(self, root):
        self.work, home, prefix = (root / AWKWARD / name for name in ("my work", "home", "my env"))
        self.temporary = root / AWKWARD / "tmp".ljust(120 - len(f"{root / AWKWARD}/"), "p")
        for folder in (self.work / "ray", home, self.temporary):
            folder.mkdir(parents=True)
        for name in ("random.py", "pydantic.py", "torch.py", "ray/__init__.py"):
            (self.work / name).write_text("raise SystemExit('not the real module')")

        # It borrows this environment's packages through links, so their paths are awkward too.
        venv.create(prefix, symlinks=True)
        [packages] = prefix.glob("lib/*/site-packages")
        borrowed = [*site.getsitepackages(), Path(rayfl.__file__).parents[1]]
        for number, folder in enumerate(reversed(borrowed)):
            (packages / f"borrowed{number}").symlink_to(folder)
            (packages / f"borrowed{number}.pth").write_text(f"borrowed{number}")
        (prefix / "bin/command").write_text(SCRIPT)
        self.command = [prefix / "bin/python", prefix / "bin/command"]
        self.environment = {
            key: value for key, value in ENVIRONMENT.items() if not key.startswith(("RAY_", "PYTHONPATH"))
        } | {
            "HOME": str(home),
            "EXPECTED_HOME": str(home),
            "TMPDIR": str(self.temporary),
            "PYTHONIOENCODING": "cp1252",
        }

    def run(self, *arguments):
        """Its output, once it has succeeded and left no folder of Ray's."""
        done = subprocess.run(
            [*self.command, *arguments],
            cwd=self.work,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="cp1252",
            timeout=900,
        )
        assert done.returncode == 0, done.stdout
        assert not list(self.temporary.glob("ray*"))
        return done.stdout


def test_the_demo_runs_on_ray(tmp_path, run):
    place, label = Place(tmp_path), "ë模\x1b[2J"
    output = place.run("demo", "rounds=2", "personalize=lp", r'personalize.label="ë模\e[2J"', "--out", "out")
    overrides = {"rounds": 2, "personalize": {"name": "lp", "label": label}, "report": False}
    assert run(read_experiment(QUICKSTART, overrides)).fingerprint in output
    assert "Ray: a driver actor" in output
    assert "ë?[2J" in output
    assert "\x1b" not in output
    assert label in rayfl.load(place.work / "out").results
    assert (place.work / "out/report.html").is_file()


def test_a_sweep_runs_on_ray_tune_and_its_trials_have_the_real_home(tmp_path):
    place = Place(tmp_path)
    (place.work / "own").mkdir()
    (place.work / "own/at_home.py").write_text(HOME_CHECK)
    experiment = SMALL | {"algorithm": "./own/at_home.py:AtHome", "rounds": 1, "runtime": {"backend": "ray"}}
    sweep = {"experiment": experiment, "space": {"train.lr": {"grid": [0.1]}}}
    (place.work / "sweep.yaml").write_text(dump_yaml(sweep))
    assert "Ray Tune" in place.run("tune", "sweep.yaml", "--out", "out")
    assert rayfl.load_sweep(place.work / "out").trials["status"].to_pylist() == ["finished"]


def test_a_run_goes_on_when_its_output_is_no_longer_read(tmp_path):
    (tmp_path / "experiment.yaml").write_text(dump_yaml(SMALL))
    reader, writer = os.pipe()
    os.close(reader)
    arguments = [
        sys.executable,
        "-m",
        "rayfl",
        "run",
        tmp_path / "experiment.yaml",
        "--out",
        tmp_path / "out",
    ]
    done = subprocess.run(arguments, env=ENVIRONMENT, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")
    assert rayfl.load(tmp_path / "out").status == "finished"
