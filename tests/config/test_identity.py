"""A later release may add keys and change defaults. Neither may touch what an earlier one stored."""

import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import Annotated

import pytest
from pydantic import Field

import rayfl
from rayfl.algorithms import FedProx
from rayfl.config import defaults
from rayfl.config.identity import canonical
from rayfl.config.reading import read_for_folder
from rayfl.config.sweep_reading import read_sweep
from rayfl.core.options import Component, Options, Registry
from rayfl.runner.preparation import prepare
from tests.support import ENVIRONMENT, MLP, small
from tests.tune.support import EXPERIMENT, plan

ROOT = Path(__file__).parents[2]
FT = {"name": "ft", "epochs": 1}


def keys(*changes):
    prepared = prepare(small(MLP, {"personalize": FT}, *changes))
    identity, (federated, personal) = prepared.identity, prepared.experiment.scored_models
    return {
        "stage": identity.stage_key(),
        "federated scores": identity.scores_key("", federated),
        "personal scores": identity.scores_key("", personal),
        "trial": identity.trial_key(),
    }


@pytest.mark.parametrize(
    ("change", "affected"),
    [
        ({"report": True}, []),
        ({"runtime.actors": 3}, []),
        ({"train.lr": 0.2}, ["stage", "trial"]),  # the scores follow the fingerprint
        ({"eval.every": 1}, ["stage", "trial"]),
        ({"eval.target": 0.5}, ["trial"]),
        ({"eval.panel": 3}, ["federated scores", "personal scores", "trial"]),
        ({"personalize.lr": 0.2}, ["personal scores", "trial"]),
        ({"engine.personal_cohort_size": 5}, ["personal scores", "trial"]),
        (
            {"eval.diagnostics": "gradient_divergence"},
            ["stage", "federated scores", "personal scores", "trial"],
        ),
    ],
)
def test_a_change_reaches_just_the_hashes_of_what_it_affects(change, affected):
    before, after = keys(), keys(change)
    assert [name for name in before if before[name] != after[name]] == affected


def test_every_key_has_its_first_default_listed():
    """A new key needs a line under `later`. A changed default needs none, even in a subclass."""
    listed = json.loads((ROOT / "rayfl/config/first_defaults.json").read_bytes())
    released, needed = listed["release 1"], set()
    for kind, key in defaults.declared_keys():
        was_inherited = any(key in released.get(base.__name__, ()) for base in kind.__mro__[1:])
        if kind.__name__ not in released or key in released[kind.__name__] or not was_inherited:
            needed.add((kind.__name__, key))
    assert {(owner, key) for part in listed.values() for owner in part for key in part[owner]} == needed


def test_the_options_of_a_users_class_always_count():
    class Mine(rayfl.FedAvg):
        report: bool = True

    assert canonical(Mine(name="mine")) == Mine(name="mine").to_dict()


def test_a_later_section_or_component_counts_only_when_it_is_on(monkeypatch):
    monkeypatch.setattr(defaults, "_is_built_in", lambda kind: True)

    class Rule(Component):
        trim: float = 0.0

    class Section(Options):
        level: int = 0

    rules = Registry("rule", Rule, {"mean": Rule, "median": Rule})

    class Later(Options):
        section: Section = Section()
        rule: Annotated[Rule, rules.validator()] = Field("mean", validate_default=True)

    assert canonical(Later()) == canonical(Later(section={"level": 0}, rule={"name": "mean"})) == {}
    assert canonical(Later(section={"level": 1})) == {"section": {"level": 1}}
    assert canonical(Later(rule="median")) == {"rule": {"name": "median"}}
    assert canonical(Later(rule={"name": "mean", "trim": 0.1})) == {"rule": {"name": "mean", "trim": 0.1}}


def test_a_recorded_default_fills_only_the_keys_that_were_left_out():
    recorded = {"Training.lr": 0.7, "Personalizer.epochs": 2, "Adam.beta2": 0.5}
    given = {"algorithm": "fedadam", "personalize": ["ft", {"name": "lp", "epochs": 9}, "adapt"]}
    experiment, kept = read_for_folder(given, None, recorded)
    assert (experiment.train.lr, experiment.algorithm.server.beta2) == (0.7, 0.5)
    assert [method.epochs for method in experiment.personalize] == [2, 9, 5]  # adapt has its own default
    assert kept.pop("data.scaling") == "all_clients"  # no record of it means release 1's
    assert kept == {"train.lr": 0.7, "algorithm.server.beta2": 0.5, "personalize.0.epochs": 2}
    assert read_for_folder({"train": {"lr": 0.05}}, None, recorded)[0].train.lr == 0.05


def test_python_objects_keep_recorded_defaults_too():
    class Mine(rayfl.FedAvg):
        pass

    recorded = {"Training.lr": 0.7, "FedAvg.weighting": "uniform"}
    experiment, _ = read_for_folder({"algorithm": Mine()}, None, recorded)
    assert (type(experiment.algorithm), experiment.algorithm.weighting) == (Mine, "uniform")
    assert read_for_folder(rayfl.Experiment(), {"rounds": 3}, recorded)[0].train.lr == 0.7
    assert read_sweep({"experiment": rayfl.Experiment()}, None, recorded).experiment["train"]["lr"] == 0.7


def test_a_stored_study_keeps_its_default_space(tmp_path, monkeypatch):
    sweep = plan(methods=["fedprox"], space="default", trials=2, seeds=[1])
    before = rayfl.study(sweep, tmp_path / "old", quiet=True)
    monkeypatch.setattr(FedProx, "search_space", {"mu": {"choice": [7, 8]}})
    assert rayfl.study(sweep, tmp_path / "old", quiet=True).trials == before.trials
    new = rayfl.sweep(sweep, tmp_path / "new", quiet=True)
    assert set(new.trials["config/algorithm.mu"].to_pylist()) <= {7, 8}
    assert rayfl.sweep(sweep, tmp_path / "new", quiet=True).trials == new.trials


def test_stored_runs_and_studies_keep_their_engine_when_its_rule_changes(tmp_path, monkeypatch):
    experiment = EXPERIMENT | {"engine": "auto", "personalize": FT}
    sweep = {"experiment": experiment, "space": {"train.lr": {"grid": [0.1, 0.2]}}, "seeds": [1]}
    study = rayfl.study(sweep, tmp_path / "study", quiet=True)
    whole = rayfl.run(experiment, tmp_path / "whole", quiet=True)
    rayfl.run(experiment, tmp_path / "run", overrides={"rounds": 1}, quiet=True)

    monkeypatch.setattr("rayfl.engine.choice._LARGEST_COHORT", 1)
    assert rayfl.run(experiment, tmp_path / "new", quiet=True).config["engine"] != whole.config["engine"]
    resumed = rayfl.run(experiment, tmp_path / "run", quiet=True)
    assert (resumed.fingerprint, resumed.config) == (whole.fingerprint, whole.config)
    assert (
        "engine.cohort_size stays 2, which is what this folder was made with." in resumed.summary["notices"]
    )
    again = rayfl.study(sweep, tmp_path / "study", quiet=True)
    assert (again.trials, again.results) == (study.trials, study.results)
    with pytest.raises(rayfl.InputError, match=r"engine\.cohort_size: 2 -> 3"):
        rayfl.run(experiment, tmp_path / "run", overrides={"engine.cohort_size": 3}, quiet=True)


# What a later release might do to the source: file, old text, new text.
NEW_KEYS = [
    ("config/schema.py", "    new_clients: NonNegativeInt = 0\n", "    extra: int = 0\n{old}"),
    ("config/schema.py", "    every: NonNegativeInt", "    extra: int = 0\n{old}"),
    ("core/training.py", "    epochs: NonNegativeInt", "    extra: float | None = None\n{old}"),
    ("core/methods.py", "    epochs: NonNegativeInt", "    extra: bool = False\n{old}"),
    ("algorithms/fedavg.py", "    weighting: ", "    extra: tuple[int, ...] = ()\n{old}"),
    ("models/tasks/base.py", "    metrics: Metrics\n", "    extra: str | None = None\n{old}"),
]
NEW_DEFAULTS = [
    ("core/training.py", "weight_decay: NonNegativeFloat = 0.0", "weight_decay: NonNegativeFloat = 0.01"),
    ("core/methods.py", "momentum: float = Field(0.9,", "momentum: float = Field(0.5,"),
    ("personalize/ft.py", "    update_statistics: bool", "    lr: float = 0.5\n{old}"),
    ("config/schema.py", "panel: int = Field(100,", "panel: int = Field(2,"),
]
IN_THE_LATER_RELEASE = """
import json, sys
import rayfl
from rayfl.evaluation.score_task import ScoreTask
from rayfl.simulation.training import TrainTask
from rayfl.storage.yaml_files import read_mapping
from pathlib import Path

tasks = []
for task in (TrainTask, ScoreTask):
    task.__call__ = lambda self, *given, call=task.__call__: tasks.append(self) or call(self, *given)

def work(start, *arguments, **overrides):
    tasks.clear()
    result = start(*arguments, overrides={"report": False} | overrides, quiet=True)
    rounds = sorted({task.round for task in tasks if isinstance(task, TrainTask)})
    return {"rounds": rounds, "tasks": len(tasks), "notices": result.summary["notices"]}

# The file as its author wrote it, without the keys that were left to their defaults.
written = read_mapping(Path("run/config.yaml"))
del written["train"]["weight_decay"], written["eval"]["panel"]
del written["personalize"][0]["momentum"], written["personalize"][0]["lr"]
found = {
    "source": rayfl.__file__,
    "study": work(rayfl.study, "study/sweep.yaml", "study"),
    "run": work(rayfl.run, written, "run"),
    "model": type(rayfl.load("run").model(0, "ft")).__name__,
    "longer": work(rayfl.run, written, "run", rounds=3),
    "new": work(rayfl.run, written, "new"),
    "new again": work(rayfl.run, written, "new"),
    "decay": [rayfl.load(name).config["train"]["weight_decay"] for name in ("run", "new")],
}
try:
    work(rayfl.run, written, "run", rounds=3, extra=1)
except rayfl.InputError as error:
    found["switched on"] = str(error)
json.dump(found, sys.stdout)
"""


@pytest.mark.slow
def test_a_release_with_new_keys_and_defaults_retrains_nothing_that_release_1_stored(tmp_path):
    source = shutil.copytree(ROOT / "rayfl", tmp_path / "rayfl")
    for file, old, new in NEW_KEYS + NEW_DEFAULTS:
        text = (source / file).read_text("utf-8")
        assert text.count(old) == 1, old
        (source / file).write_text(text.replace(old, new.format(old=old)), "utf-8")
    with tarfile.open(ROOT / "tests/formats/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    hashed = {path for pattern in ("study/*/*/scores/*", "study/stages/*") for path in tmp_path.glob(pattern)}

    done = subprocess.run(
        [sys.executable, "-c", IN_THE_LATER_RELEASE],
        cwd=tmp_path,
        env=ENVIRONMENT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert Path(found["source"]).resolve().parent == source.resolve()
    assert found["study"]["tasks"] == found["run"]["tasks"] == 0
    assert {
        path for pattern in ("study/*/*/scores/*", "study/stages/*") for path in tmp_path.glob(pattern)
    } == hashed
    notice = "train.weight_decay stays 0.0, which was its default when this folder was made."
    assert notice in found["run"]["notices"]
    assert notice in found["study"]["notices"]
    assert found["model"] == "Sequential"
    assert found["longer"]["rounds"] == [3]
    assert (found["new"]["rounds"], found["new again"]["tasks"]) == ([1, 2], 0)
    assert found["decay"] == [0.0, 0.01]
    assert "extra: null -> 1" in found["switched on"]
