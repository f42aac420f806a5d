from pathlib import Path

import numpy as np
import pytest
import yaml

from rayfl import InputError
from rayfl.config.sweep_reading import experiment_of, read_sweep
from tests.tune.support import RATES, grid, plan

TWO = {"personalize": [{"name": "ft", "epochs": 3, "lr": 0.5}, {"name": "lp", "label": "head"}]}
METHODS = {"plain": {}, "mu 0.1": {"set": {"algorithm": "fedprox"}, "space": {"algorithm.mu": grid(1, 2)}}}


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def personalizers(sweep, **point):
    return {
        label: [(method.name, method.epochs) for method in experiment_of(sweep, label, point).personalize]
        for label in sweep.methods
    }


def test_without_methods_each_personalizer_is_one_and_keeps_its_options():
    assert personalizers(read_sweep(plan(TWO))) == {"ft": [("ft", 3)], "head": [("lp", 15)]}
    assert personalizers(read_sweep(plan({"personalize": "lp"}))) == {"lp": [("lp", 15)]}
    assert personalizers(read_sweep(plan())) == {"fedavg": []}


def test_without_methods_no_searched_key_is_lost():
    sweep = read_sweep(plan(TWO, space={"personalize.lr": grid(1, 2)}))
    assert [list(sweep.space_of(label)) for label in sweep.methods] == [["personalize.lr"]] * 2
    for experiment in (TWO, {"personalize": "ft"}):
        sweep = read_sweep(plan(experiment, space={"personalize": grid("ft", "lora")}))
        assert [list(sweep.space_of(label)) for label in sweep.methods] == [["personalize"]]


def test_methods_by_name_keep_the_experiments_options():
    experiment = TWO | {"algorithm": {"name": "fedprox", "mu": 3}}
    sweep = read_sweep(plan(experiment, methods=["fedavg", "fedprox", "ft", "lora"]))
    assert personalizers(sweep) == {"fedavg": [], "fedprox": [], "ft": [("ft", 3)], "lora": [("lora", 15)]}
    algorithms = [experiment_of(sweep, label, {}).algorithm for label in sweep.methods]
    assert [getattr(algorithm, "mu", None) for algorithm in algorithms] == [None, 3, 3, 3]


def test_a_method_inherits_a_lone_personalizer_but_not_several():
    assert personalizers(read_sweep(plan({"personalize": "lp"}, methods={"a": None}))) == {"a": [("lp", 15)]}
    assert personalizers(read_sweep(plan(TWO, methods={"a": {"set": None}}))) == {"a": []}


def test_a_mapping_without_a_name_changes_only_its_keys():
    changes = {"train": {"lr": 0.7}, "data": {"partition": {"alpha": 9}}, "model": {"name": "mlp"}}
    experiment = experiment_of(read_sweep(plan(methods={"a": {"set": changes}})), "a", {})
    assert (experiment.train.lr, experiment.train.batch_size) == (0.7, 16)
    assert (experiment.data.partition.alpha, experiment.data.partition.clients) == (9, 4)
    assert experiment.model.hidden != (12,)


def test_an_option_is_applied_after_its_component_in_any_order():
    sweep = read_sweep(plan(methods={"a": {"set": {"algorithm.mu": 2}, "space": {"algorithm": grid("x")}}}))
    assert experiment_of(sweep, "a", {"algorithm": "fedprox"}).algorithm.mu == 2


@pytest.mark.parametrize(
    "changes",
    [{"algorithm.mu": 0}, {"algorithm": {"mu": 0}}, {"algorithm": {"name": "fedprox", "mu": 0}}],
)
def test_setting_a_key_takes_it_out_of_the_common_space(changes):
    sweep = read_sweep(plan(space={"algorithm.mu": grid(1, 2)}, methods={"a": {"set": changes}, "b": {}}))
    assert (list(sweep.space_of("a")), list(sweep.space_of("b"))) == ([], ["algorithm.mu"])


def test_a_loss_is_minimized_unless_the_file_says_otherwise():
    assert read_sweep(plan()).mode == "max"
    assert read_sweep(plan(metric="val/loss")).mode == "min"
    assert read_sweep(plan(metric="val/loss", mode="max")).mode == "max"


def test_numpy_values_become_plain():
    sweep = read_sweep(
        plan(space={"train.lr": {"grid": np.logspace(-1, 0, 2)}, "rounds": grid(*np.arange(2))})
    )
    assert yaml.safe_load(yaml.safe_dump(sweep.to_dict()))["space"] == {
        "train.lr": grid(0.1, 1.0),
        "rounds": grid(0, 1),
    }


def test_overrides_reach_the_sweep_and_the_experiment():
    given = plan(space=RATES, methods=METHODS, scheduler="asha")
    overrides = {"trials": 7, "rounds": 9, "experiment.seed": 4, "scheduler": None, "space.train.lr": None}
    sweep = read_sweep(given, overrides | {"space.train.epochs": grid(1, 2)})
    assert (sweep.trials, sweep.scheduler, list(sweep.space)) == (7, None, ["train.epochs"])
    assert (sweep.experiment["rounds"], sweep.experiment["seed"]) == (9, 4)
    assert given == plan(space=RATES, methods=METHODS, scheduler="asha")
    assert list(RATES) == ["train.lr"]


def test_overrides_change_add_remove_and_choose_methods():
    def methods(overrides):
        return read_sweep(plan(methods=METHODS), overrides).to_dict()["methods"]

    changed = methods({"methods.mu 0.1.set.train.lr": 2, "methods.mu 0.1.space.algorithm.mu": grid(5)})
    assert changed["mu 0.1"] == {
        "set": {"algorithm": "fedprox", "train.lr": 2},
        "space": {"algorithm.mu": grid(5)},
    }
    assert methods({"methods.plain.set.personalize": None})["plain"]["set"] == {"personalize": None}
    assert list(methods({"methods.new": {"set": {"rounds": 1}}, "methods.plain": None})) == ["mu 0.1", "new"]
    assert methods({"methods": "mu 0.1"}) == {"mu 0.1": METHODS["mu 0.1"]}
    assert list(methods({"methods": ["scaffold", "plain"]})) == ["scaffold", "plain"]


def test_a_personalizers_option_goes_to_the_methods_that_have_one_and_do_not_search_it():
    methods = {
        "none": {},
        "set": {"set": {"personalize": {"name": "ft", "epochs": 9}}},
        "searched": {"set": {"personalize": "lp"}, "space": {"personalize.epochs": grid(1, 2)}},
    }
    sweep = read_sweep(plan(methods=methods), {"personalize.epochs": 4})
    assert personalizers(sweep) == {"none": [], "set": [("ft", 4)], "searched": [("lp", 15)]}
    assert list(sweep.space_of("searched")) == ["personalize.epochs"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.lr": 0.1}, "every method searches it"),
        ({"trails": 3}, "Did you mean 'trials'"),
        ({"personalize.lr": 0.1}, "has no personalizer"),
        ({"methods": ["plian"]}, "Did you mean 'plain'"),
        ({"methods": [{"name": "ft"}]}, "is no method"),
        ({"methods.plian.set.rounds": 1}, "Did you mean 'plain'"),
        ({"space.train.l": None}, "Did you mean 'train.lr'"),
        ({"methods": "mu 0.1", "algorithm.weighting": "uniform"}, "whole of its section"),
        ({"seeds.x": 1}, "seeds"),
    ],
)
def test_an_override_that_would_do_nothing_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        read_sweep(plan(space=RATES, methods=METHODS), overrides)


def test_paths_are_relative_to_their_file_and_in_an_override_to_the_working_directory(tmp_path):
    (tmp_path / "sweeps/base").mkdir(parents=True)
    (tmp_path / "sweeps/base/e.yaml").write_text("data: {source: rows.csv}")
    (tmp_path / "sweeps/s.yaml").write_text(
        "experiment: base/e.yaml\n"
        "space: {model: {grid: [./a.py:Net, mlp]}}\n"
        "methods: {set: {set: {algorithm: ./b.py:Own}}, space: {space: {data.source: {grid: [c.npz]}}}}"
    )
    sweep = read_sweep(Path("sweeps/s.yaml"), {"methods.space.set.algorithm": "./d.py:Own"})
    assert sweep.experiment["data"]["source"] == f"{tmp_path}/sweeps/base/rows.csv"
    assert sweep.space["model"].grid == (f"{tmp_path}/sweeps/a.py:Net", "mlp")
    assert sweep.methods["set"].set == {"algorithm": f"{tmp_path}/sweeps/b.py:Own"}
    assert sweep.methods["space"].space["data.source"].grid == (f"{tmp_path}/sweeps/c.npz",)
    assert sweep.methods["space"].set == {"algorithm": f"{tmp_path}/d.py:Own"}


def test_a_replaced_experiment_takes_the_other_overrides_in_any_order(tmp_path):
    (tmp_path / "other.yaml").write_text("seed: 5")
    sweep = read_sweep(plan(methods={"a": {}}), {"rounds": 2, "experiment": "other.yaml"})
    assert sweep.experiment == {"seed": 5, "rounds": 2}
