import os

import pytest
import torch
from safetensors.torch import save_file

import rayfl
from rayfl.runner.preparation import prepare
from tests.support import SMALL, assert_same_bits, small


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return rayfl.run(SMALL, tmp_path_factory.mktemp("trained"), quiet=True)


def started(path, **changes):
    prepared = prepare(small({"init": path}, changes))
    return prepared.job.initial, " ".join(prepared.notices)


FORMS = {
    "plain.pt": lambda weights: weights,
    "checkpoint.pth": lambda weights: {"epoch": 3, "model_state_dict": weights},
    "parallel.pt": lambda weights: {f"module.{name}": tensor for name, tensor in weights.items()},
    "compiled.pt": lambda weights: {
        "state_dict": {f"_orig_mod.{name}": one for name, one in weights.items()}
    },
}


def test_a_folder_and_its_files_give_the_same_start(trained, tmp_path):
    weights = trained.weights()
    save_file(weights, tmp_path / "weights.safetensors")
    for name, form in FORMS.items():
        torch.save(form(weights), tmp_path / name)
    for path in (trained.path, *tmp_path.iterdir()):
        initial, notices = started(path)
        assert_same_bits(initial, weights)
        assert "afresh" not in notices


def test_no_rounds_from_a_run_give_its_scores(trained, tmp_path):
    again = rayfl.run(SMALL, tmp_path, overrides={"init": trained.path, "rounds": 0, "seed": 5}, quiet=True)
    assert (again.results, again.summary["cautions"]) == (trained.results, trained.summary["cautions"])


def test_a_head_of_another_size_starts_afresh(trained):
    initial, notices = started(trained.path, **{"data.source.classes": 3})
    fresh, weights = prepare(small({"data.source.classes": 3})).job.initial, trained.weights()
    assert_same_bits(initial, {name: (fresh if name.startswith("head") else weights)[name] for name in fresh})
    assert "the head starts afresh" in notices


def test_the_layers_that_an_algorithm_adds_are_loaded_too(trained, tmp_path):
    algorithm = {"name": "fedpft", "align_epochs": 1}
    first = rayfl.run(SMALL, tmp_path, overrides={"algorithm": algorithm}, quiet=True)
    initial, notices = started(first.path, algorithm=algorithm)
    assert first.weights().keys() - trained.weights().keys()
    assert_same_bits({name: initial[name] for name in first.weights()}, first.weights())
    assert "afresh" not in notices
    assert "no place" not in notices


def test_what_a_run_keeps_private_is_named(tmp_path):
    first = rayfl.run(SMALL, tmp_path, overrides={"algorithm": "fedbn"}, quiet=True)
    assert "only its shared weights, so these start afresh: body." in started(first.path)[1]


def test_another_split_of_the_same_source_gets_a_caution(trained, tmp_path):
    child = rayfl.run(SMALL, tmp_path, overrides={"init": trained.path, "data.seed": 1}, quiet=True)
    for path in (trained.path, trained.path / "model.safetensors", child.path):
        assert (
            "may have trained on this run's validation and test rows" in started(path, **{"data.seed": 1})[1]
        )


@pytest.mark.parametrize("algorithm", ["fedavg", "fedbn"])
def test_a_run_keeps_its_models_when_its_start_changes(tmp_path, algorithm):
    def run(out, **overrides):
        return rayfl.run(SMALL, tmp_path / out, overrides=overrides, quiet=True)

    child = run("child", init=run("parent", algorithm=algorithm).path, algorithm="fedper")
    before = child.model(1).state_dict()
    run("parent", algorithm=algorithm, rounds=SMALL["rounds"] + 1)
    assert_same_bits(child.model(1).state_dict(), before)


def test_a_run_that_shares_nothing_is_no_start(tmp_path):
    alone = rayfl.run(SMALL, tmp_path, overrides={"algorithm": "local"}, quiet=True)
    with pytest.raises(rayfl.InputError, match="has no weights"):
        started(alone.path)


def test_the_weights_are_part_of_the_runs_identity(trained, tmp_path):
    def run(path):
        return rayfl.run(SMALL, tmp_path / "run", overrides={"init": path}, quiet=True)

    (tmp_path / "moved").mkdir()
    for path in (tmp_path / "start.pt", tmp_path / "moved" / "start.pt"):
        torch.save(trained.weights(), path)
    assert run(tmp_path / "start.pt").fingerprint == run(path).fingerprint != trained.fingerprint
    torch.save({name: tensor + 1 for name, tensor in trained.weights().items()}, path)
    with pytest.raises(rayfl.InputError, match="init: its contents have changed"):
        run(path)


def test_weights_that_do_not_fit_are_refused(trained, tmp_path):
    weights, path = trained.weights(), tmp_path / "weights.pt"
    first = next(name for name in weights if name.endswith("weight"))
    cases = {
        "Only the head may differ": weights | {first: weights[first][:1]},
        "Only the head may be missing": {name: one for name, one in weights.items() if name != first},
        "is not finite": weights | {first: weights[first] * torch.nan},
        "no tensor of .* fits": {"other": torch.zeros(1)},
        "is no state dict": [torch.zeros(1)],
    }
    for message, content in cases.items():
        torch.save(content, path)
        with pytest.raises(rayfl.InputError, match=message):
            started(path)
    for missing, message in ((tmp_path / "absent", "there is no file"), (tmp_path, "not a run folder")):
        with pytest.raises(rayfl.InputError, match=f"init: .*{message}"):
            started(missing)


def test_a_file_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "was run"),)

    torch.save({"weight": Payload()}, tmp_path / "weights.pt")
    with pytest.raises(rayfl.InputError, match="something other than tensors"):
        started(tmp_path / "weights.pt")
    assert not (tmp_path / "was run").exists()
