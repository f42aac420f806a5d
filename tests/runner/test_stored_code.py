import json
import shutil
import sys

import pytest
import torch
from typer.testing import CliRunner

import rayfl
from rayfl.cli import app
from tests.support import SMALL, assert_same_bits

FILES = {
    "models/net.py": """
from pathlib import Path
from torch import nn
from kept_layers import hidden

def build(classes):
    width = int(Path(__file__).with_name("width.txt").read_text())
    return nn.Sequential(nn.Flatten(), hidden(width), nn.Linear(width, classes))
""",
    "models/kept_layers.py": "from torch import nn\n\ndef hidden(width):\n    return nn.Linear(36, width)\n",
    "models/width.txt": "5",
    "kept_package/__init__.py": "",
    "kept_package/rates.py": "RATE = 0.1\n",
    "kept_package/tuning.py": """
import rayfl
from .rates import RATE

class Tuned(rayfl.Personalizer):
    def personalize(self, client):
        client.fit(lr=RATE)
""",
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    home = tmp_path / "project"
    for name, text in FILES.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    monkeypatch.syspath_prepend(home)
    yield home
    for name in [name for name in sys.modules if name.startswith("kept_")]:
        del sys.modules[name]


@pytest.fixture
def run(project, tmp_path):
    changes = {"model": f"{project}/models/net.py:build", "personalize": "kept_package.tuning:Tuned"}
    return rayfl.run(SMALL, tmp_path / "run", overrides=changes, quiet=True)


def export(run, out, *arguments):
    return CliRunner().invoke(app, ["export", str(run.path), "--out", str(out), *arguments])


@pytest.mark.parametrize("edited", [name for name in FILES if name.endswith(".py")])
def test_the_stored_code_gives_the_model_after_an_edit(project, run, edited):
    expected = run.model(1).state_dict()
    with (project / edited).open("a") as file:
        file.write("\nRATE = 0.2\n")
    assert_same_bits(run.model(1, stored_code=True).state_dict(), expected)
    with pytest.raises(rayfl.InputError, match=r"(?s)changed.*stored_code=True"):
        run.model(1)


def test_the_copy_runs_only_when_it_is_asked_for(project, run, tmp_path):
    expected, marker = run.model().state_dict(), tmp_path / "was run"
    stored = run.path / "code" / "models" / "net.py"
    assert stored.read_text() == FILES["models/net.py"]
    stored.write_text(f"open({str(marker)!r}, 'w')\n{FILES['models/net.py']}")
    shutil.rmtree(project)

    with pytest.raises(rayfl.InputError, match="stored_code=True"):
        run.model()
    assert export(run, tmp_path / "whole.pt2").exit_code == 2
    assert "stored weights" in export(run, tmp_path / "weights.pt").output
    assert_same_bits(torch.load(tmp_path / "weights.pt"), dict(expected))
    assert json.loads((tmp_path / "weights.pt.json").read_text())["input_shape"] == [1, 6, 6]
    assert CliRunner().invoke(app, ["report", str(run.path)]).exit_code == 0
    assert not marker.exists()
    assert export(run, tmp_path / "whole.pt2", "--stored-code").exit_code != 0  # width.txt is gone too
    assert marker.exists()


def test_a_copy_that_was_edited_is_refused(run):
    with (run.path / "code" / "models" / "kept_layers.py").open("a") as file:
        file.write("# edited\n")
    with pytest.raises(rayfl.InputError, match="trained with something else"):
        run.model(stored_code=True)


def test_the_shared_part_of_a_personal_model_exports(tmp_path):
    run = rayfl.run(SMALL, tmp_path / "run", overrides={"algorithm": "fedper"}, quiet=True)
    assert "--shared" in export(run, tmp_path / "body.pt").output
    assert (
        "lacks the private or frozen head.weight, head.bias"
        in export(run, tmp_path / "body.pt", "--shared").output
    )
    own = run.model(0).state_dict()
    assert_same_bits(torch.load(tmp_path / "body.pt"), {n: t for n, t in own.items() if n.startswith("body")})
    assert not (run.path / "code").exists()
