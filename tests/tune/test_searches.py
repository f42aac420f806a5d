from collections import Counter
from contextlib import suppress

import pytest

from rayfl.config.space import Range
from rayfl.tune.searches import optuna_search, random_points

RATE = {"loguniform": [0.001, 1.0]}


def space(**ranges):
    return {key: Range.model_validate(values) for key, values in ranges.items()}


def test_a_grid_is_covered_in_order_once_however_many_trials_there_are():
    two = space(a={"grid": [1, 2]}, b={"grid": ["x", None]})
    expected = [{"a": a, "b": b} for a in (1, 2) for b in ("x", None)]
    assert random_points(two, 4, 0) == random_points(two, 50, 1) == expected
    assert random_points({}, 5, 0) == [{}]


def test_few_trials_sample_a_vast_grid():
    points = random_points(space(**{key: {"grid": list(range(30))} for key in "abcdefgh"}), 20, 0)
    assert len({tuple(point.values()) for point in points}) == 20


def test_trials_are_shared_equally_over_the_grid_and_none_repeats():
    points = random_points(space(a={"grid": [1, 2, 3]}, b={"randint": [0, 4]}), 12, 0)
    assert sorted(tuple(point.values()) for point in points) == [(a, b) for a in (1, 2, 3) for b in range(4)]
    points = random_points(space(a={"grid": [1, 2, 3]}, lr=RATE), 12, 0)
    assert Counter(point["a"] for point in points) == {1: 4, 2: 4, 3: 4}


def test_methods_that_search_a_key_try_the_same_values_and_the_seed_changes_them():
    def rates(seed, **others):
        return [point["lr"] for point in random_points(space(**others, lr=RATE), 200, seed)]

    assert rates(0)[:20] == rates(0, mu={"choice": [1, 2]})[:20] != rates(1)[:20]
    assert all(0.001 <= rate <= 1 and float(f"{rate:.4g}") == rate for rate in rates(0))
    assert 45 < sum(rate < 0.01 for rate in rates(0)) < 90  # a third of the decades


def played(ranges, trials, score, seed=0):
    search, tried = optuna_search(ranges, trials, seed), []
    with suppress(StopIteration):
        wave = next(search)
        while True:
            tried += wave
            wave = search.send([score(point) for point in wave])
    return tried


def test_optuna_is_repeatable_and_closes_in_on_the_best():
    def score(point):
        return -abs(point["x"] - 0.8) if point["x"] > 0.1 else None

    line = space(x={"uniform": [0, 1]})
    tried = played(line, 30, score)
    assert tried == played(line, 30, score) != played(line, 30, score, seed=1)
    assert len({point["x"] for point in tried}) == 30
    assert sum(abs(point["x"] - 0.8) < 0.15 for point in tried[10:]) > 10  # at random, 6


@pytest.mark.filterwarnings("error")
def test_optuna_exhausts_a_small_space_without_a_repeat():
    small = space(a={"grid": [None, {"name": "x"}, [1, 2]]}, b={"randint": [0, 3]})
    tried = played(small, 20, lambda point: point["b"])
    assert len(tried) == len({repr(point) for point in tried}) == 9


@pytest.mark.parametrize(
    ("values", "edges"),
    [
        ({"grid": [3, 1, 2, None]}, {1: "lower", 2: None, 3: "upper", None: None}),
        ({"choice": ["a", "b"]}, {"a": None}),
        ({"grid": [False, True]}, {True: None}),
        ({"grid": [5]}, {5: None}),
        ({"uniform": [0, 10]}, {0.5: "lower", 5: None, 9.5: "upper"}),
        (RATE, {0.0015: "lower", 0.01: None, 0.4: None, 0.6: "upper"}),
        ({"randint": [1, 4]}, {1: "lower", 2: None, 3: "upper"}),
    ],
)
def test_edges(values, edges):
    assert {value: Range.model_validate(values).edge(value) for value in edges} == edges
