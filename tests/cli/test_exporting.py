import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import rayfl
from rayfl.cli import exporting
from rayfl.cli.exporting import export
from rayfl.config.reading import read_experiment
from rayfl.engine.cohort.engine import CohortEngine
from rayfl.runner.preparation import prepare
from tests.backbones import adapting
from tests.support import MLP, RANDOM, assert_close, assert_same_bits, small

PLAIN = """
import sys, torch
sys.modules["rayfl"] = None
x, y = torch.load(sys.argv[1])
for file in sys.argv[2:]:
    logits = torch.export.load(file).module()(x)
    print((logits.argmax(1) == y).double().mean().item(), torch.nn.functional.cross_entropy(logits, y).item())
"""


def held_out(result, client):
    federation = prepare(read_experiment(result.config)).job.federation
    return federation.samples(federation.splits["test"].of(client))


def logged(result, method, client):
    [row] = [
        r
        for r in result.clients.to_pylist()
        if (r["method"], r["client"], r["split"]) == (method, client, "test")
    ]
    return [row["score"], row["loss"]]


@pytest.mark.slow
def test_plain_pytorch_gives_the_scores_that_the_run_logged(run, tmp_path):
    result = run(small(RANDOM, personalize=[{"name": "ft", "epochs": 2}, {"name": "lora", "epochs": 2}]))
    choices = {"fedavg": (None, None), "ft": ("3", "ft"), "lora": ("3", None)}
    for label, (client, method) in choices.items():
        export(result.path, tmp_path / f"{label}.pt2", client, method, {})
    torch.save(held_out(result, 3), tmp_path / "data.pt")
    arguments = [sys.executable, "-c", PLAIN, "data.pt", *(f"{label}.pt2" for label in choices)]
    lines = subprocess.run(
        arguments, cwd=tmp_path, check=True, capture_output=True, text=True
    ).stdout.splitlines()
    for label, line in zip(choices, lines, strict=True):
        assert list(map(float, line.split())) == pytest.approx(logged(result, label, "3"), rel=1e-5)
    described = json.loads((tmp_path / "lora.pt2.json").read_text())
    assert (described["method"], described["classes"], described["input_shape"]) == (
        "lora",
        list("0123"),
        [1, 6, 6],
    )


def test_a_state_dict_loads_into_the_users_own_class(run, tmp_path, recwarn):
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "def build():\n    return nn.Sequential(nn.Flatten(), nn.Linear(36, 5), nn.Linear(5, 4))\n"
    )
    result = run(small(model=f"{tmp_path}/net.py:build", algorithm="fedper", personalize="lp_ft"))
    for name in ("a.pt", "a.safetensors"):
        export(result.path, tmp_path / name, "2", None, {})
    weights = torch.load(tmp_path / "a.pt", weights_only=True)
    assert_same_bits(weights, load_file(tmp_path / "a.safetensors"))
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(36, 5), torch.nn.Linear(5, 4))
    model.load_state_dict(weights)
    x, y = held_out(result, 2)
    assert torch.nn.functional.cross_entropy(model(x), y).item() == pytest.approx(
        logged(result, "lp_ft", "2")[1]
    )
    assert not [warning for warning in recwarn if "other bits" in str(warning.message)]


def test_a_model_is_computed_again_in_the_personal_cohort_that_the_run_used(run, monkeypatch):
    cohorts, train = [], CohortEngine.train
    monkeypatch.setattr(CohortEngine, "train", lambda *given: cohorts.append(len(given[-1])) or train(*given))
    result = run(
        small(
            {"engine.name": "cohort", "engine.personal_cohort_size": 7},
            rounds=1,
            personalize={"name": "ft", "epochs": 1},
        )
    )
    assert cohorts[-1] == 7
    cohorts.clear()
    result.model(0)
    assert max(cohorts) == 7


def test_other_bits_than_the_runs_are_warned_of(run, monkeypatch):
    result = run(small(MLP, personalize={"name": "ft", "epochs": 1}))
    monkeypatch.setattr("rayfl.personalize.ft.FineTune.personalize", lambda _, client: client.fit(lr=1e-3))
    with pytest.warns(UserWarning, match="ft gave other bits than in the run"):
        result.model(0)


@pytest.mark.slow
@torch.no_grad()
def test_peft_loads_a_vision_models_adapters(run, backbones, tmp_path):
    import peft
    import transformers

    result = run(
        small(
            adapting(backbones("vit")),
            algorithm="feddpa_t",
            clients_per_round=4,
            personalize={"name": "mix", "weight": 0.4},
        )
    )
    x, y = held_out(result, 1)

    def logits(folder):
        backbone = peft.PeftModel.from_pretrained(
            transformers.AutoModel.from_pretrained(backbones("vit")), folder
        )
        features = backbone(pixel_values=x.expand(-1, 3, -1, -1)).last_hidden_state[:, 0]
        return torch.nn.functional.linear(features, **load_file(folder / "head.safetensors"))

    with torch.enable_grad():
        export(result.path, tmp_path / "fixed", "1", None, {})
        export(result.path, tmp_path / "global", None, None, {})
        lines = export(result.path, tmp_path / "dynamic", "1", "feddpa_t", {})
    for folder, label in (("fixed", "mix"), ("global", "feddpa_t.shared")):
        loss = torch.nn.functional.cross_entropy(logits(tmp_path / folder), y).item()
        assert loss == pytest.approx(logged(result, label, "1")[1], rel=1e-5)
    assert_close(logits(tmp_path / "dynamic/shared"), logits(tmp_path / "global"))
    assert "peft cannot mix" in lines[-1]


@pytest.mark.parametrize(
    ("out", "client", "method", "message"),
    [
        ("a.onnx", "1", None, "--out must end in .pt2"),
        ("taken.pt", "1", None, "taken.pt exists"),
        ("a.pt", None, None, "under fedper each client has its own model"),
        ("a.pt", "07", None, "has no client '07'"),
        ("a.pt", "1", "ft", "has no method 'ft'"),
    ],
)
def test_a_refusal_writes_nothing(out, client, method, message, run, tmp_path):
    result, home = run(small(MLP, algorithm="fedper", rounds=1)), tmp_path / "home"
    home.mkdir()
    (home / "taken.pt").write_text("mine")
    with pytest.raises(rayfl.InputError, match=message):
        export(result.path, home / out, client, method, {})
    assert {path.name: path.read_text() for path in home.iterdir()} == {"taken.pt": "mine"}


def test_changed_data_is_refused_and_moved_data_can_be_named(run, tmp_path):
    def write(name, value):
        np.savez(tmp_path / name, x=np.full((200, 2), value, "f"), y=np.arange(200) % 2)
        return {"data.source": str(tmp_path / name)}

    result = run(small(MLP, write("data.npz", 1), rounds=1))
    write("data.npz", 2)
    with pytest.raises(rayfl.InputError, match="data: its contents have changed"):
        result.model()
    (tmp_path / "moved").mkdir()
    model = result.model(overrides=write("moved/data.npz", 1))
    assert_same_bits(dict(model.state_dict()), load_file(result.path / "model.safetensors"))


def test_a_personalizer_may_have_a_label_that_ends_like_the_shared_models(run):
    result = run(
        small(personalize=[{"name": "ft", "epochs": 1, "label": label} for label in ("a", "a.shared")])
    )
    plain, odd = (result.model(0, label).head.weight for label in ("a", "a.shared"))
    assert odd.equal(plain)
    assert not odd.equal(result.model().head.weight)


@pytest.mark.parametrize(("algorithm", "is_changed"), [("fedper", False), ("fedpft", True)])
def test_a_state_dict_with_other_layers_than_the_users_class_says_so(algorithm, is_changed, run, tmp_path):
    lines = exporting.export(run(small(algorithm=algorithm, rounds=0)).path, tmp_path / "a.pt", "0", None, {})
    assert any("added or renamed layers" in line for line in lines) == is_changed
