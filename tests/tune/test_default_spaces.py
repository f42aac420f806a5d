import pytest

from rayfl import InputError
from rayfl.algorithms import ALGORITHMS
from rayfl.config.sweep_reading import experiment_of, read_sweep
from rayfl.personalize import PERSONALIZERS
from rayfl.tune.searches import random_points
from tests.support import ON_ADAPTERS
from tests.tune.support import ROOT, grid, plan, rows

LR = {"train": {"lr": 0.02}}


def keys(sweep):
    return {label: set(sweep.space_of(label)) for label in sweep.methods}


def test_every_method_has_one_whose_trials_are_all_valid_and_distinct():
    names = [*ALGORITHMS.entries, *PERSONALIZERS.entries]
    sweep = read_sweep(plan(methods=names, space="default", trials=4))
    for name in names:
        points = random_points(sweep.space_of(name), 4, 0)
        assert len({repr(experiment_of(sweep, name, point).to_dict()) for point in points}) == 4


def test_it_has_the_methods_options_and_rates_around_the_experiments():
    sweep = read_sweep(plan(LR, methods=["fedavg", "moon", "proximal_ft"], space="default", trials=2))
    assert keys(sweep) == {
        "fedavg": {"train.lr"},
        "moon": {"train.lr", "algorithm.mu"},
        "proximal_ft": {"train.lr", "personalize.lr", "personalize.mu"},
    }
    assert sweep.space_of("moon")["train.lr"].loguniform == (0.002, 0.2)
    assert read_sweep(sweep.to_dict()).to_dict() == sweep.to_dict()


def test_trials_for_methods_by_name_imply_it_unless_there_is_a_space():
    assert keys(read_sweep(plan(methods=["ditto"], trials=2))) == {"ditto": {"train.lr", "algorithm.pull"}}
    assert keys(read_sweep(plan(methods=["ditto"]))) == {"ditto": set()}
    given = plan(methods=["ditto"], trials=2, space={"train.epochs": grid(1, 2)})
    assert keys(read_sweep(given)) == {"ditto": {"train.epochs"}}
    assert keys(read_sweep(given, {"space": "default"})) == {"ditto": {"train.lr", "algorithm.pull"}}


def test_what_is_set_searched_or_overridden_is_left_alone():
    methods = {
        "set": {"set": {"algorithm": {"name": "moon", "mu": 1}}, "space": "default"},
        "warm": {"set": {"algorithm": {"name": "fedpews_fixed", "warmup_rounds": 1}}, "space": "default"},
        "none": {"set": {"algorithm": "moon"}},
    }
    sweep = read_sweep(plan(methods=methods, space={"train.lr": grid(1, 2)}, trials=2))
    assert all(sweep.space_of(label) == sweep.space for label in methods)
    by_name = plan(methods=["moon"], space="default", trials=2)
    assert keys(read_sweep(by_name, {"train.lr": 0.1})) == {"moon": {"algorithm.mu"}}
    assert read_sweep(by_name, {"space.train.lr": grid(1, 2)}).space_of("moon")["train.lr"].grid == (1, 2)


def test_overrides_reach_it_in_any_form():
    by_name = plan(methods=["moon"], space="default", trials=2)
    for overrides in ({"train": {"lr": 0.1}}, {"space.train.lr": None}):
        assert keys(read_sweep(by_name, overrides)) == {"moon": {"algorithm.mu"}}
    own = plan(methods={"m": {"set": {"algorithm": "fedpews_fixed"}, "space": "default"}}, trials=2)
    rounds = {"algorithm.warmup_rounds": grid(1, 2)}
    assert keys(read_sweep(own, {"methods.m.space.algorithm.warmup_rounds": grid(1, 2)})) == {
        "m": {"train.lr", *rounds}
    }
    assert keys(read_sweep(own, {"methods.m.space": rounds})) == {"m": set(rounds)}


def test_the_experiments_personalizers_are_searched_alike_around_their_own_rates():
    sweep = read_sweep(plan({"personalize": [{"name": "ft", "lr": 0.5, "epochs": 3}, "lp"]}, trials=2))
    assert [sweep.space_of(label)["personalize.lr"].loguniform for label in sweep.methods] == [
        (0.05, 5),
        (0.001, 0.1),
    ]
    assert experiment_of(read_sweep(sweep.to_dict()), "ft", {}).personalize[0].epochs == 3


def test_it_needs_a_number_of_trials_and_its_exact_name():
    with pytest.raises(InputError, match="how many `trials`"):
        read_sweep(plan(space="default"))
    with pytest.raises(InputError, match="ranges by key, or `default`, not 'defaults'"):
        read_sweep(plan(space="defaults", trials=2))


def test_a_study_by_name(study):
    result = study(plan(methods=["fedavg", "ditto"], trials=2, seeds=[1]))
    assert rows(result.results, "method", "status") == [("fedavg", "finished"), ("ditto", "finished")]
    assert len(set(rows(result.trials, "config/algorithm.pull")) - {None}) == 2


@pytest.mark.parametrize("setting", ["label_skew", "feature_shift"])
def test_the_leaderboard_tunes_every_algorithm_and_its_page_has_a_row_for_each(setting):
    sweep = read_sweep(ROOT / f"studies/leaderboard/{setting}.yaml")
    page = (ROOT / "docs/leaderboard.md").read_text("utf-8")
    algorithms = {experiment_of(sweep, label, {}).algorithm.name for label in sweep.methods}
    assert algorithms == ALGORITHMS.entries.keys() - set(ON_ADAPTERS)
    for label in sweep.methods:
        method, space = sweep.cell(label).method, sweep.space_of(label)
        assert "train.lr" in space or method == "FedPFT-MoCo"
        assert all(len(values.grid) >= 3 for values in space.values())
        assert page.count(f"\n| {method} |") == 2  # its scores, and its chosen settings
