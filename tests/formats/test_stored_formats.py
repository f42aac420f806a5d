"""What a release stored must open in every later one.

Each archive holds a small run and a small study, as that format's first release wrote them. They are never
made again: a change that fails here needs a migration.
"""

import tarfile
from pathlib import Path
from unittest.mock import patch

import pytest

import rayfl
from rayfl.simulation.training import TrainTask
from rayfl.storage.files import FORMAT
from tests.support import SMALL, small


@pytest.fixture(params=range(1, FORMAT + 1))
def stored(request, tmp_path):
    with tarfile.open(Path(__file__).with_name(f"format-{request.param}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.fixture
def trained_rounds(monkeypatch):
    rounds, train = set(), TrainTask.__call__
    monkeypatch.setattr(
        TrainTask, "__call__", lambda task, *given: rounds.add(task.round) or train(task, *given)
    )
    return rounds


def test_a_run_opens_gives_its_models_and_goes_on(stored, trained_rounds):
    result = rayfl.load(stored / "run")
    assert list(result.results) == ["ditto", "ditto.shared", "ft"]
    assert result.rounds["round"].to_pylist() == [1, 2]
    assert not result.model(0, "ditto").head.weight.equal(result.model().head.weight)

    longer = rayfl.run(
        stored / "run/config.yaml", stored / "run", overrides={"rounds": 3, "report": False}, quiet=True
    )
    assert (longer.status, trained_rounds) == ("finished", {3})
    assert longer.rounds["train_loss"].to_pylist()[:2] == result.rounds["train_loss"].to_pylist()


def test_a_study_opens_and_has_nothing_left_to_train(stored, trained_rounds):
    result = rayfl.load_sweep(stored / "study")
    before = result.results["fingerprint"].to_pylist()
    assert (result.trials.num_rows, len(before)) == (2, 1)
    again = rayfl.study(
        stored / "study/sweep.yaml", stored / "study", overrides={"report": False}, quiet=True
    )
    assert (again.results["fingerprint"].to_pylist(), trained_rounds) == (before, set())


def test_a_folder_keeps_the_cohort_engine_where_auto_would_now_compile(tmp_path, trained_rounds):
    def study(labels):
        methods = {label: {"set": {"personalize": {"name": label, "epochs": 1}}} for label in labels}
        sweep = {"experiment": SMALL | {"engine": "auto"}, "methods": methods, "seeds": [0]}
        return rayfl.study(sweep, tmp_path / "study", quiet=True)

    with patch("rayfl.engine.choice._not_compiled_reason", return_value="it is not built yet"):
        rayfl.run(small(rounds=2), tmp_path / "run", quiet=True)
        whole = rayfl.run(small(), tmp_path / "whole", quiet=True)
        study(labels=["ft"])
    resumed = rayfl.run(small(), tmp_path / "run", quiet=True)
    assert (resumed.summary["engine"], resumed.fingerprint) == ("cohort", whole.fingerprint)
    assert rayfl.run(small(), tmp_path / "new", quiet=True).summary["engine"] == "compiled"

    trained_rounds.clear()
    assert study(labels=["ft", "lp"]).results.num_rows == 2
    assert trained_rounds <= {1}  # the rehearsal's
