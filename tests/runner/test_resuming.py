import json
import shutil
from itertools import count

import numpy as np
import pytest

import rayfl
from rayfl.config.reading import read_experiment
from rayfl.evaluation.scoring import ScoreTask
from rayfl.simulation.training import TrainTask
from rayfl.storage.folder import RunFolder
from tests.support import MLP, RANDOM, contents, small

FT = {"name": "ft", "epochs": 1}


@pytest.fixture
def trained_rounds(monkeypatch):
    """The rounds that get trained in this process."""
    rounds, train = set(), TrainTask.__call__
    monkeypatch.setattr(TrainTask, "__call__", lambda task, *a: rounds.add(task.round) or train(task, *a))
    return rounds


def test_config_yaml_runs_again_to_the_same_bits(run):
    changes = {"algorithm": "fedadam", "train.schedule": "cosine", "train.lr": 1e-5, "participation": 0.5}
    first = run(small(RANDOM, changes, engine="auto", personalize=FT | {"optimizer": "adam", "label": "1e3"}))
    again = run(read_experiment(first.path / "config.yaml"))
    assert (again.fingerprint, again.results, again.config) == (
        first.fingerprint,
        first.results,
        first.config,
    )
    assert again.summary["fingerprints"] == first.summary["fingerprints"]
    assert first.config["engine"].items() >= {"name": "compiled", "cohort_size": 2, "threads": 1}.items()


def test_the_same_command_does_only_what_is_missing(run, trained_rounds, monkeypatch):
    first = run(small(personalize=FT))
    trained_rounds.clear()
    monkeypatch.setattr(type(small(personalize=FT).personalize[0]), "personalize", None)
    changes = {"eval.every": 2, "runtime.checkpoint_seconds": 1}
    again = run(small(changes, personalize=[FT | {"label": "renamed"}, "lp"]), out=first.path)

    assert not trained_rounds
    assert list(again.results) == ["fedavg", "renamed", "lp"]
    assert (again.fingerprint, again.results["renamed"]) == (first.fingerprint, first.results["ft"])


def test_a_changed_personalizer_is_scored_again_and_a_dropped_one_leaves_the_results(run):
    first, changed = run(small(personalize=[FT, "lp"])), small(personalize=FT | {"lr": 0.1})
    again, fresh = run(changed, out=first.path), run(changed)
    assert again.summary["fingerprints"] == fresh.summary["fingerprints"]
    assert again.summary["fingerprints"]["ft"] != first.summary["fingerprints"]["ft"]
    assert set(again.clients["method"].to_pylist()) == {"fedavg", "ft"}


def test_another_personal_cohort_size_keeps_the_rounds_and_personalizes_again(run, trained_rounds):
    first = run(small(personalize=FT))
    trained_rounds.clear()
    again = run(small({"engine.personal_cohort_size": 5}, personalize=FT), out=first.path)
    assert (trained_rounds, again.fingerprint) == (set(), first.fingerprint)
    assert len(list((again.path / "scores").iterdir())) == 3  # FedAvg's, and one for each size


def test_rounds_can_grow_from_none_and_by_editing_config_yaml(run, trained_rounds):
    folder = run(small(rounds=0)).path
    run(small(rounds=2), out=folder)
    config = folder / "config.yaml"
    config.write_text(config.read_text().replace("rounds: 2", "rounds: 3"))
    trained_rounds.clear()
    grown = run(read_experiment(config), out=folder)
    assert trained_rounds == {3}
    assert grown.fingerprint == run(small()).fingerprint


@pytest.mark.parametrize(
    ("first", "second", "difference"),
    [
        ({}, {"train.lr": 0.1}, "train.lr: 0.05 -> 0.1"),
        ({}, {"seed": 1}, "seed: 0 -> 1"),
        ({}, {"algorithm": "fedprox"}, "algorithm: fedavg -> fedprox"),
        ({}, {"train.flooding": 0.1}, "train.flooding: null -> 0.1"),
        ({}, {"engine.cohort_size": 3}, "engine.cohort_size: 2 -> 3"),
        ({}, {"rounds": 2}, "rounds: 3 -> 2 (it may only grow)"),
        ({"train.schedule": "cosine"}, {"rounds": 4}, "rounds: 3 -> 4 (train.schedule depends on it)"),
    ],
)
def test_another_change_is_refused_with_the_difference(first, second, difference, run):
    folder = run(small(first)).path
    before = contents(folder)
    with pytest.raises(rayfl.InputError, match="holds a different experiment") as refusal:
        run(small(first, second), out=folder)
    assert str(refusal.value).splitlines()[1:-1] == [f"  {difference}"]
    assert contents(folder) == before


def test_editing_config_yaml_does_not_slip_a_change_past(run):
    config = run(small()).path / "config.yaml"
    config.write_text(config.read_text().replace("lr: 0.05", "lr: 0.5"))
    with pytest.raises(rayfl.InputError, match=r"train.lr: 0.05 -> 0.5"):
        run(read_experiment(config), out=config.parent)


@pytest.mark.parametrize("changed", ["data.npz", "net.py", "resumed_sizes.py"])
def test_changed_data_or_code_is_refused(changed, run, tmp_path):
    def write(version):
        if version == 1 or changed == "data.npz":
            np.savez(tmp_path / "data.npz", x=np.full((200, 2), version, "f"), y=np.arange(200) % 2)
        if version == 1 or changed == "net.py":
            (tmp_path / "net.py").write_text(
                "from torch import nn\nfrom resumed_sizes import INPUTS\n"
                f"def build(): return nn.Linear(INPUTS, 2)  # {version}\n"
            )
        if version == 1 or changed == "resumed_sizes.py":
            (tmp_path / "resumed_sizes.py").write_text(f"INPUTS = 2  # {version}\n")
        return small({"data.source": str(tmp_path / "data.npz"), "model": f"{tmp_path}/net.py:build"})

    folder = run(write(1)).path
    (tmp_path / "moved").mkdir()
    for file in ("data.npz", "net.py", "resumed_sizes.py"):
        shutil.copy(tmp_path / file, tmp_path / "moved")
    moved = small(
        {"data.source": str(tmp_path / "moved/data.npz"), "model": f"{tmp_path}/moved/net.py:build"}
    )
    assert run(moved, out=folder).status == "finished"
    with pytest.raises(
        rayfl.InputError, match=f"{'data' if 'data' in changed else 'net.py:build'}: its cont"
    ):
        run(write(2), out=folder)


@pytest.mark.parametrize(
    "files",
    [
        {"thesis.tex": "x"},
        {"config.yaml": "rounds: 3"},
        {"summary.json": '{"loss": 1}'},
        {"summary.json": "{"},
    ],
)
def test_a_folder_that_holds_something_else_is_untouched(files, run, tmp_path):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    before = contents(tmp_path)
    for out in (tmp_path, tmp_path / name, tmp_path / name / "below"):
        with pytest.raises(rayfl.InputError, match=str(tmp_path)):
            run(small(MLP), out=out)
    assert contents(tmp_path) == before


def test_a_folder_from_a_newer_rayfl_is_refused(run):
    summary = run(small()).path / "summary.json"
    summary.write_text(json.dumps(json.loads(summary.read_text()) | {"format": 99}))
    with pytest.raises(rayfl.InputError, match=r"has format 99.*upgrade rayfl"):
        run(small(), out=summary.parent)


def test_a_folder_has_one_writer(run, tmp_path):
    with RunFolder(tmp_path).locked(), pytest.raises(rayfl.InputError, match="another process is writing"):
        run(small(), out=tmp_path)
    assert run(small(), out=tmp_path).status == "finished"


def flip_last_byte(content):
    return content[:-1] + bytes([content[-1] ^ 1])


@pytest.mark.slow
@pytest.mark.parametrize("damage", [lambda content: b"", lambda content: content[:-9], flip_last_byte])
def test_damaged_checkpoints_and_scores_are_made_again(damage, run, trained_rounds):
    experiment = small({"runtime.checkpoint_seconds": 0}, algorithm="scaffold", personalize=FT)
    first = run(experiment)
    newest, older = RunFolder(first.path).checkpoints.paths()
    for path in (newest, *(first.path / "scores").iterdir()):
        path.write_bytes(damage(path.read_bytes()))
    trained_rounds.clear()

    again = run(experiment, out=first.path)
    assert trained_rounds == {3}
    assert (again.fingerprint, again.results) == (first.fingerprint, first.results)

    for path in (newest, older):
        path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(rayfl.InputError, match=r"00003.safetensors is damaged.*To train from the start"):
        run(experiment, out=first.path)


@pytest.mark.parametrize("task", [TrainTask, ScoreTask])
def test_an_interrupt_saves_every_finished_round_and_loses_no_evaluation(task, run, tmp_path, monkeypatch):
    experiment, calls, call = (
        small({"eval.every": 1, "runtime.checkpoint_seconds": 3600}),
        count(),
        task.__call__,
    )

    def interrupted(*arguments):
        if next(calls) == 1:
            raise KeyboardInterrupt
        return call(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(task, "__call__", interrupted)
        with pytest.raises(KeyboardInterrupt):
            run(experiment, out=tmp_path / "out")
    assert rayfl.load(tmp_path / "out").summary["rounds"] == (1 if task is TrainTask else 2)
    resumed, whole = run(experiment, out=tmp_path / "out"), run(experiment)
    assert (resumed.fingerprint, resumed.rounds["val/loss"]) == (whole.fingerprint, whole.rounds["val/loss"])


def test_whoever_can_read_the_summary_can_read_the_model(run):
    folder = run(small(rounds=1)).path
    assert (folder / "model.safetensors").stat().st_mode == (folder / "summary.json").stat().st_mode
