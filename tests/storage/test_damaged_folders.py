"""A run survives damage to any one of the files that describe it."""

import json
import shutil

import pytest

import rayfl
from rayfl.config.identity import settings_changes
from rayfl.config.reading import read_experiment
from rayfl.simulation.training import TrainTask
from rayfl.storage.folder import RunFolder

EXPERIMENT = {
    "data": {
        "source": {"name": "synthetic", "samples": 80, "features": 4, "classes": 2},
        "partition": {"name": "iid", "clients": 2},
    },
    "model": {"name": "mlp", "hidden": [4]},
    "rounds": 2,
    "engine": "loop",
    "runtime": {"backend": "local", "gpus_per_actor": 0},
    "report": False,
}
DAMAGES = {
    "empty": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "zeros": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "gone": lambda path: path.unlink(),
}


def run(out, **overrides):
    return rayfl.run(EXPERIMENT, out, overrides=overrides, quiet=True)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """Runs of two and of three rounds."""
    return [run(tmp_path_factory.mktemp("run"), rounds=rounds) for rounds in (2, 3)]


@pytest.fixture(scope="module")
def with_first_defaults(tmp_path_factory):
    return run(tmp_path_factory.mktemp("run"), **{"data.scaling": "all_clients"})


@pytest.fixture(params=["today", "release 1"])
def folder(request, whole, with_first_defaults, tmp_path):
    if request.param == "today":
        return RunFolder(shutil.copytree(whole[0].path, tmp_path / "run"))
    folder = RunFolder(shutil.copytree(with_first_defaults.path, tmp_path / "run"))
    folder.backup.unlink()
    summary = json.loads(folder.summary.read_text())
    folder.summary.write_text(json.dumps(summary | {"built": {}, "changed_defaults": {}}))
    return folder


@pytest.fixture
def trained_rounds(monkeypatch):
    """With the rehearsal's round 1 left out."""
    rounds, train = set(), TrainTask.__call__
    monkeypatch.setattr("rayfl.launch.rehearse", lambda prepared: prepared)
    monkeypatch.setattr(TrainTask, "__call__", lambda task, *a: rounds.add(task.round) or train(task, *a))
    return rounds


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("file", ["config.yaml", "checkpoints/config.yaml", "summary.json"])
def test_it_resumes_and_still_refuses_another_experiment(folder, whole, trained_rounds, file, damage):
    DAMAGES[damage](folder.path / file)
    with pytest.raises(rayfl.InputError, match="seed: 0 -> 1"):
        run(folder.path, seed=1)
    resumed = run(folder.path, rounds=3)
    assert (resumed.fingerprint, resumed.results) == (whole[1].fingerprint, whole[1].results)
    assert trained_rounds == {3}


def test_an_empty_config_does_not_stop_reading_or_exporting(folder, whole):
    folder.config.write_text("")
    result = rayfl.load(folder.path)
    assert result.config["model"] == whole[0].config["model"]
    assert result.model().head.weight.equal(whole[0].model().head.weight)


def test_settings_that_are_cut_at_any_line_are_not_taken_for_others(folder):
    experiment, text = read_experiment(folder.config), folder.trained_config.read_text()
    for end in range(text.count("\n")):
        folder.trained_config.write_text("".join(text.splitlines(keepends=True)[:end]))
        assert not settings_changes(folder.read_trained_config(), experiment)


def test_settings_with_the_default_report_are_whole(folder):
    folder.backup.unlink(missing_ok=True)
    folder.config.unlink()
    folder.trained_config.write_text(folder.trained_config.read_text().replace("report: false\n", ""))
    assert folder.read_config()["rounds"] == 2


def test_a_damaged_summary_says_how_to_mend_it(folder):
    folder.summary.write_text('{"format": 1, "sta')
    with pytest.raises(rayfl.InputError, match=r"summary.json cannot be read.*repeat the command"):
        rayfl.load(folder.path)


def test_changed_data_is_refused_although_the_summary_is_gone(folder, monkeypatch):
    folder.summary.unlink()
    monkeypatch.setattr("rayfl.data.federation.Federation.digest", lambda _: "other data")
    with pytest.raises(rayfl.InputError, match=r"contents have changed|nothing else there shows"):
        run(folder.path, rounds=3)


def test_with_every_copy_of_the_settings_gone_the_fix_is_named(folder):
    folder.backup.unlink(missing_ok=True)
    folder.config.write_text("")
    folder.trained_config.write_text("")
    with pytest.raises(rayfl.InputError, match=r"settings are not known. Restore one, or delete"):
        run(folder.path)
    shutil.rmtree(folder.trained_config.parent)
    assert run(folder.path).status == "finished"
