import resource
from functools import reduce

import pytest

import rayfl
from rayfl.config import limits
from rayfl.config.overrides import parse_overrides
from rayfl.config.reading import read_experiment
from rayfl.config.sweep_reading import read_sweep
from rayfl.storage import settings_size
from rayfl.tune.searches import random_points
from tests.doc_pages import read_page
from tests.support import command
from tests.tune.support import RATES, grid, plan


def chained(first, later, count):
    """A list of anchors, each of which is `later` with its * standing for the one before."""
    rest = (f"&a{n + 1} {later.replace('*', f'*a{n}')}" for n in range(count))
    return f"seed: [&a0 {first}, {', '.join(rest)}]"


FILES = {
    "aliases": (chained("[1, 1]", "[*, *, *, *, *, *, *, *]", 12), "500,000 values"),
    "merges": (chained("{x: 1}", "{<<: [*, *, *, *, *, *, *, *]}", 12), "500,000 values"),
    "long text": (chained("x" * 20_000, "[*, *, *, *, *, *, *, *]", 4), "10,000,000 characters"),
    "nested aliases": (chained("[1]", "[*]", 60), "50 levels"),
    "brackets": ("seed: " + "[" * 2000 + "]" * 2000, "50 levels"),
    "large": ("a,b\n" * 600_000, "2 MB"),
    "digits": ("seed: " + "9" * 5000, "100 digits"),
    "hexadecimal": ("seed: 0x" + "f" * 5000, "100 digits"),
}


@pytest.mark.parametrize(("text", "limit"), FILES.values(), ids=FILES)
def test_a_file_beyond_a_limit_is_refused(text, limit, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(rayfl.InputError, match=rf"a\.yaml.*{limit}.*docs/limits\.md"):
        read_experiment(tmp_path / "a.yaml")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed=" + "9" * 5000, "100 digits"),
        ("train" + ".a" * 2000 + "=1", "50 levels"),
        ("rounds=1e12", "rounds: 1,000,000,000,000 is above the limit of 10,000,000"),
        ("train.epochs=1000000000", "train.epochs: .* limit of 100,000"),
        ("algorithm={name: fedrep, head_epochs: 1e9}", "algorithm.head_epochs: .* limit of 100,000"),
        ("runtime.actors=1000000", "runtime.actors: .* limit of 10,000"),
        ("engine.threads=1000000", "engine.threads: .* limit of 1,024"),
        ("train.batch_size=" + "9" * 30, "train.batch_size: .* limit"),
    ],
    ids=lambda text: text[:20],
)
def test_an_override_beyond_a_limit_is_refused(override, message):
    with pytest.raises(rayfl.InputError, match=message) as refusal:
        read_experiment({}, parse_overrides([override]))
    assert len(str(refusal.value)) < 300


def test_settings_from_python_have_the_same_limits():
    loop = {}
    loop["hidden"] = loop
    for value in (loop, 10**5000, reduce(lambda inner, _: [inner] * 9, range(12), [1])):
        with pytest.raises(rayfl.InputError, match=r"docs/limits\.md"):
            read_experiment({"model": value})
    with pytest.raises(rayfl.InputError, match="the overrides: a whole number"):
        read_experiment({}, {"seed": 10**5000})
    with pytest.raises(rayfl.InputError, match=r"the sweep: .*500,000 values"):
        read_sweep(plan(seeds=range(10**10)))


def test_samples_from_python_and_a_hash_as_the_seed_are_within_the_limits():
    samples = {"x": [[0.0] * 1000] * 1000, "y": [0, 1] * 500}
    assert read_experiment({"data": {"source": samples}, "seed": 2**256}).seed == 2**256


def grids(count):
    return {f"model.option{number}": grid(*range(10)) for number in range(count)}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"space": grids(6)}, "trials of fedavg: 1,000,000 is above the limit of 10,000. Set `trials`"),
        ({"space": grids(10)}, "10,000,000,000 is above the limit of 10,000"),
        ({"space": grids(20), "trials": 3}, "the size of fedavg's grid"),
        ({"space": {"train.lr": {"uniform": [0, 1]}}, "trials": 10**9}, "limit of 10,000"),
        ({"space": "default", "trials": 10**9}, "limit of 10,000"),
        ({"space": {"train.lr": grid(*range(20_000))}, "trials": 3}, "the number of values"),
        ({"space": {"rounds": {"randint": [1, 10**30]}}, "trials": 3}, "an end of randint"),
        ({"seeds": list(range(2000))}, "the number of seeds: 2,000 is above the limit of 1,000"),
        ({"seeds": [2**64]}, "seeds: "),
        ({"space": grids(4), "methods": dict.fromkeys("abcdefghijk")}, "limit of 100,000"),
    ],
)
def test_a_sweep_beyond_a_limit_is_refused(keys, message):
    with pytest.raises(rayfl.InputError, match=rf"{message}.*docs/limits\.md"):
        read_sweep(plan(**keys))


def test_only_the_trials_that_would_run_count():
    assert read_sweep(plan(space=RATES, trials=10**9)).trials_of("fedavg") == 2
    sampled = read_sweep(plan(space=grids(10), trials=5))
    assert len(random_points(sampled.space, sampled.trials_of("fedavg"), 0)) == 5


def test_the_limits_are_documented():
    page = read_page("docs/limits.md")
    for module in (limits, settings_size):
        for name, limit in vars(module).items():
            assert not name.startswith("MOST_") or f"{limit:,}" in page, name


@pytest.mark.slow
def test_the_command_refuses_an_alias_bomb_under_a_memory_cap(tmp_path):
    (tmp_path / "a.yaml").write_text(FILES["aliases"][0])
    cap = (8 * 2**30,) * 2
    process = command(
        "run", "a.yaml", cwd=tmp_path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, cap)
    )
    assert "500,000 values" in process.communicate(timeout=120)[0]
    assert process.returncode == 2
