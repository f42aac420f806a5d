"""A folder notices whatever decides its results, even if no setting and no named file has changed."""

import json

import pytest
import torch
from safetensors.torch import save_file

import rayfl
from rayfl.core.sketches import are_alike, sketch
from tests.support import contents

EXPERIMENT = {
    "data": {
        "source": {"name": "synthetic", "samples": 120, "features": 6, "classes": 3, "separation": 5},
        "partition": {"name": "iid", "clients": 2},
    },
    "rounds": 2,
    "runtime": {"backend": "local", "gpus_per_actor": 0},
    "report": False,
}
NET = """
import json, pathlib, sys
import torch
from safetensors.torch import load_file
from torch import nn

HERE = pathlib.Path(__file__).parent
sys.path.append(str(HERE / "lib"))
from far_helper import Activation


class Centre(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = torch.tensor(json.loads((HERE / "mean.json").read_text()))

    def forward(self, x):
        return x - self.mean


def warm(classes, checkpoint, freeze=True):
    body = nn.Linear(6, 6)
    body.load_state_dict(load_file(checkpoint))
    return nn.Sequential(Centre(), body.requires_grad_(not freeze), Activation(), nn.Linear(6, classes))
"""
PARTS = """
import json, pathlib
import rayfl


class Schedule(rayfl.Schedule):
    def factor(self, round, rounds):
        return 1.0


class Falling(rayfl.Schedule):
    def factor(self, round, rounds):
        return 1 - round / (rounds + 1)


def ramp(client):
    return client.round / client.rounds


class Ramped(rayfl.FedAvg):
    def train(self, client):
        client.fit(lr=0.1 * ramp(client))


class Plain(rayfl.FedAvg):
    rounds: int = 1

    def train(self, client):
        client.fit(epochs=self.rounds)

    def localize(self, client):
        assert client.rounds


class Scaled(rayfl.Personalizer):
    def prepare(self, model):
        self._factor = json.loads((pathlib.Path(__file__).parent / "factor.json").read_text())

    def personalize(self, client):
        client.load({name: self._factor * tensor for name, tensor in client.weights.items()})
"""


def save_body(folder, sign):
    save_file({"weight": sign * torch.eye(6), "bias": torch.zeros(6)}, folder / "body.safetensors")


@pytest.fixture
def project(tmp_path):
    """An experiment file, which is run from another folder."""
    folder = tmp_path / "project"
    (folder / "lib").mkdir(parents=True)
    files = {"net.py": NET, "parts.py": PARTS, "mean.json": "[0.5]", "factor.json": "1"}
    files["lib/far_helper.py"] = "from torch.nn import Tanh as Activation"
    model = {"name": "./net.py:warm", "checkpoint": "body.safetensors"}
    files["experiment.yaml"] = json.dumps(EXPERIMENT | {"model": model})
    for name, text in files.items():
        (folder / name).write_text(text)
    save_body(folder, 1)
    return folder


def run(project, out="run", **overrides):
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    return rayfl.run(project / "experiment.yaml", project / out, overrides=overrides, quiet=True)


EDITS = {
    "its frozen tensors changed": lambda project: save_body(project, -1),
    "the module far_helper changed": lambda project: (project / "lib/far_helper.py").write_text(
        "from torch.nn import ReLU as Activation"
    ),
    "its layers or their attributes": lambda project: (project / "mean.json").write_text("[0.6]"),
}


@pytest.mark.parametrize("message", EDITS)
def test_a_changed_model_is_neither_resumed_nor_exported(project, message):
    first = run(project)
    before = contents(first.path)
    EDITS[message](project)
    with pytest.raises(rayfl.InputError, match=message):
        run(project, rounds=3)
    with pytest.raises(rayfl.InputError, match=message):
        first.model()
    assert contents(first.path) == before


def test_changed_initial_weights_are_refused_and_restored_ones_resume(project):
    run(project, model__freeze=False)
    save_body(project, -1)
    with pytest.raises(rayfl.InputError, match="its initial tensors changed"):
        run(project, model__freeze=False)
    save_body(project, 1)
    resumed, fresh = (run(project, out, model__freeze=False, rounds=3) for out in ("run", "fresh"))
    assert resumed.fingerprint == fresh.fingerprint


def test_a_folder_without_a_record_resumes_and_gains_one(project):
    path = run(project).path / "summary.json"
    path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "built"}))
    config = path.parent / "checkpoints/config.yaml"  # release 1 stored an option's path as it was written
    config.write_text(config.read_text().replace(f"{project}/body", "body"))
    assert run(project, rounds=3).fingerprint == run(project, "fresh", rounds=3).fingerprint
    save_body(project, -1)
    with pytest.raises(rayfl.InputError, match="frozen"):
        run(project, rounds=3)


def test_a_moved_project_resumes(project):
    run(project)
    moved = project.rename(project.with_name("moved"))
    assert run(moved, rounds=3).summary["rounds"] == 3


def test_an_edited_schedule_is_refused(project):
    schedule = f"{project}/parts.py:Schedule"
    run(project, train__schedule=schedule)
    (project / "parts.py").write_text(PARTS.replace("return 1.0", "return 0.5"))
    with pytest.raises(rayfl.InputError, match=r"train\.schedule Schedule: its file changed"):
        run(project, train__schedule=schedule, rounds=3)


def test_a_personalizer_that_read_something_else_runs_again(project):
    scaled = f"{project}/parts.py:Scaled"
    unchanged = run(project, personalize=scaled).results
    assert unchanged["Scaled"]["test"]["local"] == unchanged["fedavg"]["test"]["local"]
    (project / "factor.json").write_text("0")
    assert run(project, personalize=scaled).results == run(project, "fresh", personalize=scaled).results


@pytest.mark.parametrize(
    ("key", "name", "reason"),
    [("algorithm", "Ramped", "ramp reads it"), ("train__schedule", "Falling", r"train\.schedule depends")],
)
def test_rounds_cannot_grow_if_the_users_code_reads_them(project, key, name, reason):
    run(project, **{key: f"{project}/parts.py:{name}"})
    with pytest.raises(rayfl.InputError, match=f"rounds: 2 -> 3 .{reason}"):
        run(project, rounds=3, **{key: f"{project}/parts.py:{name}"})


def test_rounds_grow_if_only_other_code_reads_them(project):
    plain = f"{project}/parts.py:Plain"
    run(project, algorithm=plain)
    resumed, fresh = (run(project, out, algorithm=plain, rounds=3) for out in ("run", "fresh"))
    assert resumed.fingerprint == fresh.fingerprint


def test_a_sketch_ignores_rounding_and_nothing_else():
    random = torch.Generator().manual_seed(0)
    tensors = {"large": torch.randn(300, 300, generator=random), "bias": torch.zeros(3) + 0.01}
    rounded = tensors | {"large": tensors["large"].nextafter(torch.randn(300, 300, generator=random))}
    assert are_alike(sketch(tensors), sketch(rounded))
    for change in (
        {"large": tensors["large"].T},
        {"large": tensors["large"] * 1.001},
        {"bias": torch.tensor([0.01, 0.01, 0.0101])},
        {"bias": tensors["bias"][None]},
        {"more": torch.zeros(1)},
    ):
        assert not are_alike(sketch(tensors), sketch(tensors | change))
