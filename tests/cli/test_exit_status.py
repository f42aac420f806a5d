"""The command, in this process."""

import signal
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import rayfl
from rayfl.cli import app
from rayfl.storage.yaml_files import dump_yaml
from tests.support import SMALL

OWN = """
import rayfl
from torch import nn

def fault():
    return 1 / 0  # the slip

def too_narrow():
    return nn.Linear(3, 4)

def unbuildable():
    return fault()

class Unrunnable(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def forward(self, x):
        return fault()

class InTrain(rayfl.FedAvg):
    def train(self, client):
        client.fit(loss=(lambda step: fault()) if client.round == 2 else None)

class InUpdate(rayfl.FedAvg):
    def update(self, server):
        super().update(server) if server.round == 1 else fault()

class InPersonalize(rayfl.Personalizer):
    def personalize(self, client):
        fault()
"""


@pytest.fixture
def invoke(tmp_path, monkeypatch):
    """Runs the command in a folder that has experiment.yaml and own.py. It cannot start Ray."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "rayfl.distributed.backend", None)
    Path("experiment.yaml").write_text(dump_yaml(SMALL))
    Path("own.py").write_text(OWN)
    handler = signal.getsignal(signal.SIGTERM)
    yield lambda words: CliRunner().invoke(app, words.split(), catch_exceptions=False)
    signal.signal(signal.SIGTERM, handler)


@pytest.mark.slow
def test_the_demo_writes_a_new_folder_under_runs_and_ends_with_a_table(invoke):
    outcome = invoke("demo runtime.backend=local rounds=2 personalize=lp personalize.label='[/b]'")
    [folder] = Path("runs").iterdir()
    result = rayfl.load(folder)
    assert (outcome.exit_code, result.status, result.summary["rounds"]) == (0, "finished", 2)
    [row] = [line.split() for line in outcome.stdout.splitlines() if line.startswith("  [/b]")]
    assert row[1] == f"{100 * result.results['[/b]']['test']['local']:.1f}"
    assert result.fingerprint in outcome.stdout
    assert (folder / "report.html").is_file()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.yaml", "cannot read absent.yaml: No such file"),
        (".", "cannot read .: Is a directory"),
        ("own.py", "own.py, line"),
        ("experiment.yaml rounds", "'rounds' is not an override"),
        ("experiment.yaml algorithm=fedprx", "Did you mean 'fedprox'?"),
        ("experiment.yaml train.lr=-1", "train.lr: should be greater than or equal to 0"),
        ("experiment.yaml clients_per_round=8", "clients_per_round is 8, but only 7 clients"),
        ("experiment.yaml data.source=absent.npz", "there is no file or folder"),
        ("experiment.yaml data.source=damaged.npz", "damaged.npz cannot be read as NPZ"),
        ("experiment.yaml data.split.val=0 data.split.test=0", "nothing can be scored"),
        ("experiment.yaml model=lenet", "lenet needs images"),
        ("experiment.yaml model=./own.py:too_narrow", "too_narrow does not fit the data"),
        ("experiment.yaml model=./own.py:too_narow", "Did you mean 'too_narrow'?"),
        ("experiment.yaml model=./own.py:too_narrow model.width=3", "unexpected keyword argument 'width'"),
        ("experiment.yaml model=./broken.py:build", "broken.py, line 1"),
        ("experiment.yaml algorithm=./own.py:fault", "must be a subclass of rayfl.Algorithm"),
        ("experiment.yaml train.batch_size=1", "BatchNorm layers need at least 2"),
        ("experiment.yaml --out .", "holds something other than a rayfl run"),
        # Refused only once the folder is claimed. Reaching it also shows that the others come before Ray.
        ("experiment.yaml", "Ray cannot be imported"),
        ("experiment.yaml --out new/folder", "Set runtime.backend=local"),
    ],
)
def test_bad_input_exits_with_2_and_leaves_nothing_behind(arguments, message, invoke):
    Path("damaged.npz").write_bytes(b"PK\x03\x04 and no more")
    Path("broken.py").write_text("def build(:\n")
    before = set(Path().rglob("*"))
    outcome = invoke(f"run {arguments} runtime.backend=ray")
    assert outcome.exit_code == 2
    assert message in outcome.stderr
    assert "Traceback" not in outcome.output
    assert set(Path().rglob("*")) == before


@pytest.mark.parametrize(
    ("override", "rounds"),
    [
        ("model=./own.py:unbuildable", None),
        ("model=./own.py:Unrunnable", None),
        ("algorithm=./own.py:InTrain", 1),
        ("algorithm=./own.py:InUpdate", 1),
        ("personalize=./own.py:InPersonalize", None),
    ],
)
def test_an_error_in_the_users_code_shows_their_traceback_and_exits_with_1(override, rounds, invoke):
    outcome = invoke(f"run experiment.yaml {override} --out out")
    assert outcome.exit_code == 1
    for part in ('own.py", line 6, in fault', "# the slip", "ZeroDivisionError"):
        assert part in outcome.stderr
    if rounds is None:
        assert not Path("out").exists()
    else:
        result = rayfl.load("out")
        assert (result.status, result.summary["rounds"], len(result.rounds)) == ("failed", rounds, rounds)


def test_a_run_that_diverges_exits_with_1_and_says_what_to_do(invoke):
    outcome = invoke("run experiment.yaml model=mlp train.lr=1e30 --out out")
    assert (outcome.exit_code, rayfl.load("out").status) == (1, "diverged")
    assert "diverged in round 1" in outcome.stderr
    assert "Lower train.lr" in outcome.stderr
    assert "Traceback" not in outcome.output
