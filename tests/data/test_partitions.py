import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rayfl.core.errors import InputError
from rayfl.core.randomness import generator
from rayfl.data.partitions import PARTITIONS
from rayfl.data.shares import apportion, label_counts
from tests.data.support import build, counts, labels, marks, npz, numbered, refused

DRAWN = [name for name in PARTITIONS.entries if name != "file"]
BALANCED = np.arange(6000) % 10
SCALE = st.sampled_from([1e-300, 1e-8, 0.001, 0.1, 1.0, 100.0, 1e12])
SAMPLES = st.none() | st.integers(2, 12)
OPTIONS = {
    "iid": {"samples": SAMPLES},
    "dirichlet": {"alpha": SCALE, "min_samples": st.integers(1, 8)},
    "dirichlet_mix": {"alpha": SCALE, "samples": SAMPLES},
    "classes": {"classes_per_client": st.integers(1, 4)},
    "size_skew": {"sigma": SCALE, "min_samples": st.integers(1, 8)},
    "spurious": {"correlations": st.lists(st.floats(0, 1), min_size=1, max_size=3), "samples": SAMPLES},
}


def owners(y, seed=0, **options):
    return PARTITIONS.parse(options).owners(y, [str(k) for k in range(y.max() + 1)], generator(seed))


def table(y=BALANCED, **options):
    return label_counts(owners(y, **options), y, options["clients"], y.max() + 1)


def may_refuse(name, options, clients, least, available):
    """Whether the rows can be too few for this partition, worked out without it."""
    if clients * least > sum(available):
        return True
    if name == "classes":
        present = [count for count in available if count]
        most_holders = math.ceil(clients * least / len(present))
        return not least <= len(present) <= clients * least or min(present) < most_holders
    if name == "spurious":
        size, correlations = options["samples"] or 2, options["correlations"]
        needed = np.zeros((2, 2), int)  # by label and attribute
        for client in range(clients):
            for label, rows in enumerate([size - size // 2, size // 2]):
                agreeing = math.floor(correlations[client % len(correlations)] * rows + 0.5)
                needed[label, label] += agreeing
                needed[label, 1 - label] += rows - agreeing
        return (needed.ravel() > available).any()
    return False


@pytest.mark.parametrize("name", DRAWN)
def test_each_partition_accepts_plenty_of_rows_and_refuses_too_few(name):
    y = np.arange(4000) % 4
    assert set(owners(y, name=name, clients=10)) - {-1} == set(range(10))
    with pytest.raises(InputError, match="but there are 8"):
        owners(y[:8], name=name, clients=10)


@pytest.mark.parametrize("name", DRAWN)
@settings(max_examples=120)
@given(data=st.data(), clients=st.integers(1, 12), seed=st.integers(0, 99))
def test_each_row_has_at_most_one_owner_and_each_client_enough(name, data, clients, seed):
    sizes = st.lists(st.integers(0, 60), min_size=4, max_size=4 if name == "spurious" else 7).filter(any)
    available = data.draw(sizes)
    y = generator(seed).permutation(np.repeat(np.arange(len(available)), available))
    options = data.draw(st.fixed_dictionaries(OPTIONS[name]))
    least = options.get("samples") or options.get("min_samples") or options.get("classes_per_client") or 1
    partition, classes = PARTITIONS.parse({"name": name, "clients": clients, **options}), list("abcdefg")
    try:
        owner = partition.owners(y, classes, generator(seed))
    except InputError:
        assert may_refuse(name, options, clients, least, available)
        return
    held = np.bincount(owner[owner >= 0], minlength=clients)
    assert (owner.shape, len(held)) == (y.shape, clients)
    assert held.min() >= least
    if options.get("samples"):
        assert (held == least).all()
    elif name != "spurious":
        assert held.sum() == len(y)
    assert (owner == partition.owners(y, classes, generator(seed))).all()


@given(st.integers(0, 10**6), st.lists(st.floats(0, 1e6), min_size=1, max_size=20).filter(any))
def test_apportioned_counts_sum_up_and_are_within_one_of_exact(total, weights):
    weights = np.array(weights)
    shares = apportion(total, weights, generator(0))
    assert shares.sum() == total
    assert (abs(shares - weights / weights.sum() * total) < 1).all()


def test_a_thousand_skewed_clients_get_their_minimum():
    y = np.arange(60_000) % 10
    for least in (40, 60):
        held = table(y, name="dirichlet", clients=1000, alpha=0.1, min_samples=least)
        assert (held.sum(), held.sum(axis=1).min()) == (60_000, least)
        assert (held.max(axis=1) / held.sum(axis=1)).mean() > 0.6  # topping up has not undone the skew
    with pytest.raises(InputError, match=r"need 61,000 samples, but there are 60,000.*min_samples"):
        owners(y, name="dirichlet", clients=1000, alpha=0.1, min_samples=61)


@pytest.mark.parametrize("name", ["dirichlet", "dirichlet_mix"])
def test_a_smaller_alpha_skews_labels_more(name):
    tables = [table(name=name, clients=20, alpha=alpha) for alpha in (0.05, 1, 1000)]
    strong, some, none = ((t.max(axis=1) / t.sum(axis=1)).mean() for t in tables)
    assert strong > 0.55 > some > 0.15 > none


def test_sizes_are_equal_or_skewed_as_named():
    assert set(table(name="iid", clients=7).sum(axis=1)) == {857, 858}
    assert set(table(name="dirichlet_mix", clients=20, alpha=0.1).sum(axis=1)) == {300}
    sizes = table(name="size_skew", clients=100, sigma=1, min_samples=1).sum(axis=1)
    assert np.log(sizes).std() == pytest.approx(1, abs=0.25)


def test_drawn_classes_are_spread_evenly():
    held = table(name="classes", clients=20, classes_per_client=3)
    assert set((held > 0).sum(axis=1)) == {3}
    assert set(held[held > 0]) == {100}


def test_stated_classes_go_by_name_or_position(tmp_path):
    file = numbered(tmp_path / "a.npz", ["ant", "bee", "cat", "dog"] * 10)
    partition = {"name": "classes", "assign": [["cat", 0], "cat"]}
    federation = build(file, partition=partition, split={"val": 0, "test": 0})
    assert counts(federation, "train").tolist() == [[10, 0, 5, 0], [0, 0, 5, 0]]


def test_a_number_is_the_label_where_labels_are_numbers(tmp_path):
    file = numbered(tmp_path / "a.npz", [1, 2, 3] * 10)
    federation = build(file, partition={"name": "classes", "assign": [[1], [2]]})
    assert [set(labels(federation, "train", client)) for client in (0, 1)] == [{"1"}, {"2"}]
    refused(r"assign\.0: the 3 classes do not include 0", file, partition={"name": "classes", "assign": [0]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"assign": [[0], [1]], "clients": 3}, "assign lists 2 clients, but clients is 3"),
        ({"assign": [[0], [1]], "classes_per_client": 1}, "keep one"),
        ({"assign": [[0, 0]]}, "names the class 0 twice"),
        ({"assign": [[0], []]}, r"assign\.1"),
        ({"assign": [[0]] * 11}, "class '0' has 10 samples for 11 clients"),
        ({"clients": 2, "classes_per_client": 1}, "between 2 and 4, not 1"),
        ({"clients": 2, "classes_per_client": 5}, "between 2 and 4, not 5"),
    ],
)
def test_impossible_classes_are_refused(tmp_path, options, message):
    refused(
        message, numbered(tmp_path / "a.npz", np.arange(40) % 4), partition={"name": "classes", **options}
    )


def test_a_real_attribute_gets_each_clients_correlation_in_training_and_test(tmp_path):
    group = np.repeat([0, 1, 2, 3], [900, 300, 200, 600])
    for split in ("train", "test"):
        npz(tmp_path / f"{split}.npz", x=group, y=group // 2, tone=np.array(["dark", "light"])[group % 2])
    partition = {"name": "spurious", "clients": 4}
    federation = build(tmp_path, attribute="tone", partition=partition, split={"val": 0})
    for split in ("train", "test"):
        held = [np.bincount(np.int64(marks(federation, split, client))).tolist() for client in range(4)]
        assert held == [[90, 10, 10, 90], [10, 90, 90, 10]] * 2
    refused(
        "need 300 of class '1' with the attribute's first value, but there are 200",
        tmp_path,
        attribute="tone",
        partition=partition | {"samples": 300},
    )


def test_the_spurious_partition_needs_two_by_two_groups(tmp_path):
    file = numbered(tmp_path / "a.npz", np.arange(60) % 2, three=np.arange(60) % 3)
    refused("needs a source with an attribute", file, partition="spurious")
    refused("there are 2 and 3", file, partition="spurious", attribute="three")
    refused("read only by the partition", file, attribute="three")
