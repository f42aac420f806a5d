import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from rayfl import InputError
from rayfl.cli import app
from tests.tune.support import EXPERIMENT, RATES, grid, plan

NO_VAL = {"data": EXPERIMENT["data"] | {"split": {"val": 0}}}
NO_TEST = {"data": EXPERIMENT["data"] | {"split": {"test": 0}}}
PEWS = {"name": "fedpews", "warmup_rounds": 0}


def searching(key, experiment=None, **keys):
    return plan(experiment, space={key: grid(1, 2)}, **keys)


def method(**parts):
    return plan(methods={"a": parts})


REFUSED = {
    "chosen on validation data, not test/local. Use val/local": plan(metric="test/local"),
    "measures no 'locl'. Did you mean 'local'": plan(space=RATES, metric="val/locl"),
    "no validation data": plan(NO_VAL, space=RATES),
    "unknown key 'lrr'. Did you mean 'lr'": searching("train.lrr"),
    "unknown key 'spaces'": plan(spaces=RATES),
    "method LP-FT: unknown key 'sets'": plan(methods={"LP-FT": {"sets": {}}}),
    "experiment: unknown key 'round'": plan({"round": 1}),
    "this is an experiment, not a sweep": EXPERIMENT,
    "rounds is a key of the experiment": plan(rounds=3),
    "in one piece": plan(space={"train": {"lr": grid(1)}}),
    "Put it in quotes": plan(methods={False: {}}),
    "seeds: should be a list": plan(seeds=5),
    "cannot read .*gone.yaml": {"experiment": "gone.yaml"},
    "expected a file's path": {"experiment": 3},
    # Keys that a method ignores.
    "fedavg has no option 'mu'. It is an option of fedprox": searching("algorithm.mu"),
    "only some methods have algorithm.mu": searching("algorithm.mu", methods=["fedprox", "fedavg"]),
    "only some methods have personalize.lr": searching("personalize.lr", methods=["ft", "fedavg"]),
    "has several personalizers": searching(
        "personalize.lr", {"personalize": ["ft", "lp"]}, methods={"a": {}}
    ),
    "ignores personalize.lp_lr, since personalize.lp_epochs is 0": searching(
        "personalize.lp_lr", {"personalize": {"name": "lp_ft", "lp_epochs": 0}}
    ),
    "ignores personalize.lr, since personalize.epochs is 0": searching(
        "personalize.lr", {"personalize": {"name": "ft", "epochs": 0}}
    ),
    "ignores algorithm.diversity, since its warmup": searching("algorithm.diversity", {"algorithm": PEWS}),
    "ignores train.lr, since rounds is 0": searching("train.lr", {"rounds": 0, "personalize": "ft"}),
    "ignores algorithm.mu, since rounds is 0": searching(
        "algorithm.mu", {"rounds": 0, "algorithm": "fedprox"}
    ),
    "make the same experiment": plan(
        {"personalize": "ft"}, space={"personalize.lr": grid(1, 2), "personalize.ft.lr": grid(3)}
    ),
    "method fedprox would run fedavg, since a label sets nothing": plan(methods={"fedprox": {}}),
    "both set and searched": method(set={"train": {"lr": 1}}, space=RATES),
    # Keys that must be the same for all.
    "seed cannot differ": searching("seed"),
    "data.seed cannot differ": method(set={"data": {"seed": 1}}),
    "data.split.val cannot differ": searching("data.split.val"),
    "data cannot differ": plan(space={"data": grid({"seed": 1})}),
    "runtime.actors cannot differ": searching("runtime.actors"),
    # Values.
    "method fedavg with clients_per_round=9: clients_per_round is 9": plan(
        space={"clients_per_round": grid(1, 9)}
    ),
    "at most one personalizer": method(set={"personalize": ["ft", "lp"]}),
    "expected one of grid, choice": plan(space={"train.lr": [0.1, 0.2]}),
    "the lower end comes first": plan(space={"train.lr": {"uniform": [1, 0]}}, trials=2),
    "greater than 0": plan(space={"train.lr": {"loguniform": [0, 1]}}, trials=2),
    "1 is listed twice": plan(space={"rounds": grid(1, 1)}),
    "trials: say how many": plan(space={"train.lr": {"uniform": [0, 1]}}),
    "seeds lists one of them twice": plan(seeds=[1, 1]),
    "there is no method 'fedavq'": plan(baseline="fedavq"),
    "Did you mean 'lp_ft'": plan(methods=["lpft"]),
    "would share a file name": plan(methods={"A": {}, "a": {}}),
    "control character": plan(methods={"a\x1b[2J": {}}),
    "measures no 'test/probe'": plan(columns="test/probe"),
    "measures no 'test/local'": plan(NO_TEST, columns="test/local"),
    "runtime.backend must be ray": plan(scheduler="asha"),
    "eval.every cannot be 0": plan({"eval": {"every": 0}, "runtime": {}}, scheduler="asha"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_it_is_refused_and_leaves_no_folder(tune, study, tmp_path, message):
    for carry_out, out in ((tune, None), (study, "out")):
        with pytest.raises(InputError, match=message):
            carry_out(REFUSED[message], out)
    assert not list(tmp_path.iterdir())


def test_missing_optuna_leaves_no_folder(tune, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(InputError, match="optuna is not installed"):
        tune(plan(space=RATES, search="optuna"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "given",
    [
        plan(
            {"algorithm": "fedpews"},
            space={"algorithm.warmup_rounds": grid(0, 1), "algorithm.diversity": grid(1)},
        ),
        plan({"algorithm": PEWS | {"base": "fedprox"}}, space={"algorithm.base.mu": grid(1)}),
        plan({"rounds": 0, "personalize": "ft"}, space={"train.batch_size": grid(8)}),
        plan({"personalize": "lp_ft"}, space={"personalize.lp_epochs": grid(0)}),
    ],
)
def test_a_key_that_some_trial_reads_is_searched(tune, given):
    assert set(tune(given).trials["status"].to_pylist()) == {"finished"}


def test_a_study_with_nothing_to_search_needs_no_validation_data(study):
    assert study(plan(NO_VAL, seeds=[1])).results["status"].to_pylist() == ["finished"]


def test_a_folder_of_something_else_is_left_alone(tune, tmp_path):
    Path("out").mkdir()
    Path("out/thesis.tex").write_text("mine")
    with pytest.raises(InputError, match="not a sweep folder"):
        tune(plan(), "out")
    assert [path.name for path in Path("out").iterdir()] == ["thesis.tex"]


def test_the_command_exits_with_2_and_no_traceback(monkeypatch):
    monkeypatch.setattr("signal.signal", lambda number, handler: None)
    Path("s.yaml").write_text("space: {algorithm.mu: {grid: [0.1, 1]}}")
    result = CliRunner().invoke(app, ["tune", "s.yaml"])
    assert result.exit_code == 2
    assert result.output.startswith("Error: method fedavg with algorithm.mu=0.1: ")
    assert "Traceback" not in result.output
    assert not Path("runs").exists()
