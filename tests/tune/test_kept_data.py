from rayfl.tune import kept_data
from rayfl.tune.kept_data import KeptData
from tests.support import small

SEEDS = [small({"data.redraw": seed}) for seed in range(4)]


def test_each_seeds_small_federation_is_built_once():
    kept = KeptData()
    first = [kept.of(experiment) for experiment in SEEDS]
    assert len({digest for _, digest in first}) == len(SEEDS)
    assert all(kept.of(experiment) is built for experiment, built in zip(SEEDS, first, strict=True))


def test_of_large_ones_only_the_two_last_used_are_kept(monkeypatch):
    monkeypatch.setattr(kept_data, "_MOST_BYTES", 1)
    kept = KeptData()
    first, second, _, third = (kept.of(SEEDS[index]) for index in (0, 1, 0, 2))
    assert kept.of(SEEDS[0]) is first
    assert kept.of(SEEDS[2]) is third
    assert kept.of(SEEDS[1]) is not second
