"""A study that is repeated in its folder gives what a fresh one would, and trains only what has changed."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import rayfl
from rayfl.simulation.training import TrainTask
from rayfl.tune.trial_queue import TrialQueue
from tests.tune.support import grid, rows

pytestmark = pytest.mark.slow

NET = """
import pathlib, sys
from safetensors.torch import load_file
from torch import nn

sys.path.insert(0, str(pathlib.Path(__file__).parent / "lib"))
from helper import Activation


def net(classes, checkpoint):
    body = nn.Linear(3, 3)
    body.load_state_dict(load_file(checkpoint))
    return nn.Sequential(body.requires_grad_(False), Activation(), nn.Linear(3, classes))
"""
UNSEEDED = """
import numpy as np, torch
from torch import nn


def net(classes):
    body = nn.Linear(3, 3).requires_grad_(False)
    body.weight.copy_(torch.from_numpy(np.random.default_rng().random((3, 3))))
    return nn.Sequential(body, nn.Linear(3, classes))
"""
SWEEP = {
    "experiment": {
        "data": {"source": "rows.csv", "label": "y", "client": "site", "split": {"val": 0.2}},
        "model": {"name": "./a/net.py:net", "checkpoint": "v1/body.safetensors"},
        "personalize": {"name": "ft", "epochs": 1},
        "rounds": 2,
        "engine": "loop",
        "runtime": {"backend": "local", "gpus_per_actor": 0},
        "report": False,
    },
    "space": {"personalize.lr": grid(0.01, 0.1)},
    "seeds": [1],
}


def write_rows(project, sites=("north", "south"), classes=("cat", "dog")):
    x = np.random.default_rng(0).normal(size=(80, 3))
    lines = [f"{a:.3f},{b:.3f},{c:.3f},{classes[int(a > 0)]},{sites[int(b > 0)]}" for a, b, c in x]
    (project / "rows.csv").write_text("\n".join(["a,b,c,y,site", *lines]))


def write_body(project, scale, folder="v1"):
    (project / folder).mkdir(exist_ok=True)
    save_file({"weight": scale * torch.eye(3), "bias": torch.zeros(3)}, project / folder / "body.safetensors")


def write_net(project, activation, folder="a"):
    (project / folder / "lib").mkdir(parents=True, exist_ok=True)
    (project / folder / "net.py").write_text(NET)
    (project / folder / "lib/helper.py").write_text(f"from torch.nn import {activation} as Activation")


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    write_rows(folder)
    write_body(folder, 1)
    write_net(folder, "Tanh")
    (folder / "sweep.yaml").write_text(json.dumps(SWEEP))
    return folder


@pytest.fixture
def trained(monkeypatch):
    """The rounds that get trained, apart from those of the rehearsal."""
    rounds, train = set(), TrainTask.__call__
    monkeypatch.setattr("rayfl.tune.rehearsing.rehearse", lambda prepared: prepared)
    monkeypatch.setattr(TrainTask, "__call__", lambda task, *a: rounds.add(task.round) or train(task, *a))
    return rounds


def study(project, out="out", **overrides):
    return rayfl.study(project / "sweep.yaml", project / out, overrides=overrides, quiet=True)


def final_scores(result):
    return rows(result.results, "test/loss", "fingerprint")


def scores(result):
    return rows(result.trials, "val/loss", "best"), final_scores(result)


def folders(result):
    return sorted(path.relative_to(result.path) for path in result.path.glob("*/*/summary.json"))


def as_release_1(result):
    for path in result.path.glob("*/*/summary.json"):
        path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "built"}))
        (path.parent / "checkpoints/backup.json").unlink()


EDITS = {
    "backbone": (lambda project: write_body(project, -2), lambda project: write_body(project, 1)),
    "helper": (lambda project: write_net(project, "Sigmoid"), lambda project: write_net(project, "Tanh")),
}


@pytest.mark.parametrize("edited", EDITS)
def test_an_edit_gives_new_results_and_undoing_it_finds_the_old_ones(project, trained, edited):
    edit, undo = EDITS[edited]
    first = study(project)
    edit(project)
    second = study(project)
    assert scores(first) != scores(second) == scores(study(project, "fresh"))
    trained.clear()
    assert scores(study(project)) == scores(second)
    undo(project)
    assert (scores(study(project)), trained) == (scores(first), set())


def test_more_rounds_continue_the_stage_that_has_the_same_backbone(project, trained):
    study(project)
    write_body(project, -2)
    study(project)
    trained.clear()
    longer = study(project, rounds=3)
    assert trained == {3}
    assert scores(longer) == scores(study(project, "fresh", rounds=3))


@pytest.mark.parametrize("is_release_1", [False, True])
def test_renamed_clients_and_classes_get_their_new_names_without_training(project, trained, is_release_1):
    first = study(project)
    if is_release_1:
        as_release_1(first)
    write_rows(project, ("east", "west"), ("ant", "bee"))
    trained.clear()
    second = study(project)
    run = rayfl.load(second.path / rows(second.results, "folder")[0])
    assert (set(rows(run.clients, "client")), run.summary["classes"]) == ({"east", "west"}, ["ant", "bee"])
    assert (scores(second), trained) == (scores(first), set())


def test_two_networks_that_each_import_a_helper_are_scored_as_two(project):
    write_net(project, "Sigmoid", "b")
    models = {
        n: {"name": f"{project}/{n}/net.py:net", "checkpoint": f"{project}/v1/body.safetensors"} for n in "ab"
    }
    methods = {name: {"set": {"model": model}} for name, model in models.items()}
    for _ in range(2):
        both = final_scores(study(project, methods=methods, space=None))
    alone = [final_scores(study(project, n * 2, methods={n: methods[n]}, space=None))[0] for n in "ab"]
    assert both == alone
    assert both[0] != both[1]


def test_a_study_of_release_1_is_reused_and_notices_a_later_edit(project, trained):
    first = study(project)
    before = folders(first)
    as_release_1(first)
    trained.clear()
    assert (scores(study(project)), folders(first), trained) == (scores(first), before, set())
    assert all(json.loads((first.path / path).read_text())["built"] for path in before)
    write_body(project, -2)
    assert scores(study(project)) == scores(study(project, "fresh")) != scores(first)


def test_a_study_of_release_1_without_its_stages_trains_nothing(project, trained):
    first = study(project)
    as_release_1(first)
    shutil.rmtree(first.path / "stages")
    trained.clear()
    assert (scores(study(project)), trained) == (scores(first), set())


def test_a_study_of_release_1_keeps_its_runs_although_it_stored_a_relative_path(
    project, trained, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.chdir(project)
        patch.setattr("rayfl.config.paths._is_relative_path", lambda _: False)
        first = study(project)
    as_release_1(first)
    trained.clear()
    for _ in range(2):
        assert (scores(study(project)), trained) == (scores(first), set())


@pytest.mark.parametrize("is_release_1", [False, True])
def test_a_study_that_moved_with_its_data_goes_on(project, trained, is_release_1):
    write_body(project, -2, "v2")
    methods = {name: {"set": {"model.checkpoint": f"{name}/body.safetensors"}} for name in ("v1", "v2")}
    (project / "sweep.yaml").write_text(json.dumps(SWEEP | {"methods": methods, "space": {}}))
    first = study(project)
    if is_release_1:
        as_release_1(first)
    trained.clear()
    for name in ("moved", "moved again"):
        project = project.rename(project.with_name(name))
        assert (final_scores(study(project)), trained) == (final_scores(first), set())
    longer = study(project, rounds=3)
    assert trained == {3}
    assert longer.results["fingerprint"] == study(project, "fresh", rounds=3).results["fingerprint"]


DAMAGED = [
    ["summary.json"],
    ["trials.parquet", "results.parquet"],
    ["*/*/summary.json"],
    ["*/*/config.yaml", "*/*/checkpoints/config.yaml"],
    ["*/*/summary.json", "*/*/config.yaml", "*/*/checkpoints/config.yaml", "*/*/checkpoints/backup.json"],
    ["runs/*/clients.parquet"],
]


@pytest.mark.parametrize("patterns", DAMAGED, ids=" ".join)
def test_a_damaged_study_is_mended_without_training(project, trained, patterns):
    first = study(project)
    for path in (path for pattern in patterns for path in first.path.glob(pattern)):
        path.write_bytes(path.read_bytes()[:40])
    trained.clear()
    mended = study(project)
    assert (scores(mended), trained) == (scores(first), set())
    assert len(rayfl.load(mended.path / rows(mended.results, "folder")[0]).clients)


def test_a_damaged_sweep_file_is_named_and_deleting_it_helps(project, trained):
    first = study(project)
    (first.path / "sweep.yaml").write_text("")
    with pytest.raises(rayfl.InputError, match=r"sweep.yaml is damaged. Delete it"):
        study(project)
    (first.path / "sweep.yaml").unlink()
    trained.clear()
    assert (scores(study(project)), trained) == (scores(first), set())


def test_a_backbone_that_is_replaced_during_the_sweep_stops_it(project, monkeypatch):
    def end(queue, trial, end=TrialQueue.end, **outcome):
        write_body(project, -2)
        end(queue, trial, **outcome)

    monkeypatch.setattr(TrialQueue, "end", end)
    with pytest.raises(rayfl.RunError, match="its frozen tensors changed during the sweep"):
        study(project)


def test_a_model_that_differs_each_time_shares_no_stage(project):
    Path("unseeded.py").write_text(UNSEEDED)
    result = study(project, model="./unseeded.py:net")
    assert rows(result.trials, "status") == ["finished"] * 2
    assert len(set(rows(result.trials, "fingerprint"))) == 2
