"""PFLlib's folders, lists of row numbers, redrawn clients and caps."""

import io
import json
import os
import pickle
import zipfile

import numpy as np
import pytest

import rayfl
from rayfl.config.reading import read_experiment
from rayfl.data.building import build_federation, split_as_text
from tests.support import MLP, SMALL, simulate

ROWS, CLIENTS = 360, 12  # with more than ten clients, the order of their names matters
X = np.random.default_rng(0).normal(size=(ROWS, 1, 4, 4)).astype(np.float32)
X[:, 0, 0, 0] = np.arange(ROWS)  # so that a sample shows its row
Y = np.arange(ROWS) % 3
SHUFFLED = np.random.default_rng(1).permutation(ROWS).reshape(CLIENTS, -1)
LISTS = {
    split: {str(client): rows[part].tolist() for client, rows in enumerate(SHUFFLED)}
    for split, part in (("train", slice(22)), ("test", slice(22, None)))
}


def settings_of(**data):
    return read_experiment({"data": data}).data


def rows_of(federation, split):
    rows = federation.splits[split]
    return {
        name: federation.x[rows.of(c), 0, 0, 0].astype(int).tolist()
        for c, name in enumerate(federation.names)
    }


def everyones(federation, *splits):
    return {row for split in splits for rows in rows_of(federation, split).values() for row in rows}


def fingerprint(data):
    return simulate(MLP, {"data": data, "train.lr": 1e-5}).state.fingerprint()


@pytest.fixture
def pooled(tmp_path):
    np.savez(tmp_path / "all.npz", x=X, y=Y)
    return str(tmp_path / "all.npz")


@pytest.fixture
def with_test_set(tmp_path):
    folder = tmp_path / "set"
    folder.mkdir()
    np.savez(folder / "train.npz", x=X[:300], y=Y[:300])
    np.savez(folder / "test.npz", x=X[300:], y=Y[300:])
    return str(folder)


@pytest.fixture
def listing(tmp_path):
    def listing(content, **options):
        path = tmp_path / "split.json"
        path.write_text(content if isinstance(content, str) else json.dumps(content, **options))
        return {"name": "file", "path": str(path)}

    return listing


@pytest.fixture
def pfllib(tmp_path):
    folder = tmp_path / "Toy"
    for split, lists in LISTS.items():
        (folder / split).mkdir(parents=True)
        for client, rows in lists.items():
            np.savez_compressed(folder / split / f"{client}.npz", data={"x": X[rows], "y": Y[rows]})
    (folder / "config.json").write_text(json.dumps({"num_clients": CLIENTS}))
    (folder / "rawdata").mkdir()
    (folder / "rawdata" / "labels.csv").write_text("a,b\n1,2\n")
    return folder


def test_a_pfllib_folder_and_its_lists_give_one_fingerprint(pfllib, pooled, listing):
    of_folder = fingerprint({"source": str(pfllib)})
    assert fingerprint({"source": pooled, "partition": listing(LISTS, sort_keys=True)}) == of_folder
    written = listing(split_as_text(settings_of(source=str(pfllib))))
    assert fingerprint({"source": str(pfllib), "partition": written}) == of_folder
    assert rows_of(build_federation(settings_of(source=str(pfllib))), "test") == LISTS["test"]


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


def save_pickle(path, value, protocol):
    """As `np.savez(path, data=value)`, with any protocol."""
    holder, content = np.empty((), object), io.BytesIO()
    holder[()] = value
    np.lib.format.write_array_header_1_0(content, np.lib.format.header_data_from_array_1_0(holder))
    pickle.dump(holder, content, protocol)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data.npy", content.getvalue())


@pytest.mark.parametrize("place", ["x", "beside", "in a list", "in an array", "whole"])
def test_a_file_with_anything_but_arrays_is_refused_and_not_run(pfllib, tmp_path, place):
    payload, arrays = Payload(tmp_path / "was run"), {"x": X[:4], "y": Y[:4]}
    content = {
        "x": arrays | {"x": payload},
        "beside": arrays | {"extra": payload},
        "in a list": arrays | {"y": [0, 1, payload, 2]},
        "in an array": arrays | {"y": np.array([payload] * 4, object)},
        "whole": payload,
    }[place]
    save_pickle(pfllib / "train" / "3.npz", content, 4)
    with pytest.raises(rayfl.InputError, match=r"3\.npz.*mkdir, which was not run"):
        build_federation(settings_of(source=str(pfllib)))
    assert not payload.marker.exists()


@pytest.mark.parametrize(
    "value", [{1, 2}, None, {"a": 1}, [[[1]]], np.zeros(4, "f4,i4"), np.zeros(4, "M8[s]")]
)
def test_other_containers_and_types_are_refused(pfllib, value):
    save_pickle(pfllib / "train" / "3.npz", {"x": X[:4], "y": Y[:4], "more": value}, 4)
    with pytest.raises(rayfl.InputError, match=r"3\.npz"):
        build_federation(settings_of(source=str(pfllib)))


@pytest.mark.parametrize("protocol", [3, 4, 5])
@pytest.mark.parametrize(
    "form", [np.asarray, np.asfortranarray, list, lambda a: a.astype(a.dtype.newbyteorder(">"))]
)
def test_pickled_arrays_are_read_as_numpy_reads_them(pfllib, protocol, form):
    expected, rows = build_federation(settings_of(source=str(pfllib))).digest(), LISTS["train"]["3"]
    save_pickle(pfllib / "train" / "3.npz", {"x": form(X[rows]), "y": form(Y[rows])}, protocol)
    assert build_federation(settings_of(source=str(pfllib))).digest() == expected


@pytest.mark.parametrize(
    "changes",
    [{}, {"max_samples": 9}, {"redraw": 2}, {"subsample": 200}, {"split": {"val": 0, "test": 0.3}}],
    ids=str,
)
@pytest.mark.parametrize("source", ["pooled", "with_test_set"])
def test_a_written_split_gives_the_same_federation(request, listing, source, changes):
    data = {"source": request.getfixturevalue(source), "partition": {"name": "dirichlet", "clients": 11}}
    ours = build_federation(settings := settings_of(**data, **changes))
    again = build_federation(settings_of(source=data["source"], partition=listing(split_as_text(settings))))
    assert all(rows_of(ours, split) == rows_of(again, split) for split in ours.splits)
    assert (ours.digest(), ours.central_digest()) == (again.digest(), again.central_digest())


def test_a_tables_split_can_be_written_and_read(tmp_path, listing):
    rows = [f"{'zyx'[n % 3]},p{n // 6}-{n % 3},{n * 0.37},{n % 2}" for n in range(120)]
    (tmp_path / "visits.csv").write_text("\n".join(["site,patient,dose,label", *rows]))
    data = {"source": str(tmp_path / "visits.csv"), "client": "site", "group": "patient"}
    partition = listing(split_as_text(settings_of(**data)))
    ours, again = (build_federation(settings_of(**data, **more)) for more in ({}, {"partition": partition}))
    assert (ours.digest(), list(ours.names)) == (again.digest(), list(again.names))
    with pytest.raises(rayfl.InputError, match=r"row 0 in train and row 3 in test, but data\.group"):
        build_federation(settings_of(**data, partition=listing({"train": {"a": [0, 1]}, "test": {"a": [3]}})))


def test_lists_without_splits_follow_the_source(pooled, with_test_set, listing):
    lists = {"b": list(map(str, range(100, 300))), "a": list(range(100))}
    held_out = build_federation(settings_of(source=pooled, partition=listing(lists)))
    assert list(held_out.names) == ["a", "b"]
    assert [rows.sizes().tolist() for rows in held_out.splits.values()] == [[70, 140], [10, 20], [20, 40]]
    dealt = build_federation(settings_of(source=with_test_set, partition=listing(lists)))
    assert (everyones(dealt, "test"), len(dealt.central)) == (set(range(300, ROWS)), 60)


def test_splits_may_stand_inside_the_clients(pooled, listing):
    inside = {client: {split: LISTS[split][client] for split in LISTS} for client in LISTS["train"]}
    digests = [
        build_federation(settings_of(source=pooled, partition=listing(c))).digest() for c in (inside, LISTS)
    ]
    assert digests[0] == digests[1]


def test_training_on_the_sources_test_rows_ends_the_central_score(with_test_set, listing):
    federation = build_federation(settings_of(source=with_test_set, partition=listing(LISTS)))
    assert rows_of(federation, "test") == LISTS["test"]
    assert not len(federation.central)
    assert any("no central score" in note for note in federation.notes)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"a": [0, 1], "b": [1]}, "row 1 for client 'a' and for client 'b'"),
        ({"a": [0, 0]}, "row 0 twice for client 'a'"),
        ({"train": {"a": [0]}, "test": {"a": [0]}}, "numbered after the training rows"),
        ({"a": [ROWS]}, "rows are 0 to 359"),
        ({"a": [-1]}, "row -1"),
        ({"a": [1.5]}, "1.5, which is no row number"),
        ({"a": [True]}, "true, which is no row number"),
        ({"a": 3}, "no list of row numbers"),
        ({"train": [0], "test": [1]}, "no clients in them"),
        ({"train": {"a": [0]}, "dev": {"a": [1]}}, "neither 'dev' nor 'a' is a split"),
        ({"test": {"a": [0]}}, "no client a row to train on"),
        ({}, "lists no client"),
        ([[0]], "holds no mapping"),
        ('{"a": [0], "a": [1]}', "key 'a' twice"),
        ('{"a": [NaN]}', "no row number"),
        ('{"a": [0', "cannot be read as JSON"),
    ],
)
def test_bad_lists_are_refused(pooled, listing, content, message):
    with pytest.raises(rayfl.InputError, match=message):
        build_federation(settings_of(source=pooled, partition=listing(content)))


def test_a_run_resumes_after_its_split_file_has_moved_but_not_after_it_has_changed(pooled, listing, tmp_path):
    def run(partition):
        data = {"source": pooled, "partition": partition}
        return rayfl.run(
            SMALL | MLP | {"data": data}, tmp_path / "run", overrides={"train.lr": 1e-5}, quiet=True
        )

    first, moved = run(listing(LISTS)), tmp_path / "elsewhere" / "split.json"
    moved.parent.mkdir()
    (tmp_path / "split.json").rename(moved)
    assert run({"name": "file", "path": moved}).fingerprint == first.fingerprint
    with pytest.raises(rayfl.InputError, match="data: its contents have changed"):
        run(listing(LISTS | {"val": {}}))


PARTITIONS = [
    {"name": "iid", "clients": 5},
    {"name": "iid", "clients": 5, "samples": 30},
    {"name": "dirichlet", "clients": 5, "alpha": 0.3},
    {"name": "classes", "clients": 6, "classes_per_client": 1},
]


@pytest.mark.parametrize("more", [{}, {"subsample": 0.7}, {"split": {"stratify": True}}], ids=str)
@pytest.mark.parametrize("partition", PARTITIONS, ids=str)
@pytest.mark.parametrize("source", ["pooled", "with_test_set"])
def test_redrawn_clients_never_test_on_a_row_that_the_first_draw_learnt_from(
    request, source, partition, more
):
    data = {"source": request.getfixturevalue(source), "partition": partition, **more}
    first = build_federation(settings_of(**data))
    draws = [build_federation(settings_of(**data, redraw=number)) for number in range(3)]
    assert len({federation.digest() for federation in (first, *draws)}) == 4
    for federation in draws:
        tested = everyones(federation, "test")
        assert not tested & (everyones(first, "train", "val") | everyones(federation, "train", "val"))
        assert len(tested) > 0.75 * len(everyones(first, "test"))
        if len(tested) < 0.9 * len(everyones(first, "test")):
            assert any("fewer test rows" in text for text in federation.notices())
        if partition["name"] == "classes":
            assert all(len({row % 3 for row in rows}) <= 1 for rows in rows_of(federation, "test").values())


def test_redrawn_clients_keep_groups_whole_and_unseen(tmp_path):
    np.savez(tmp_path / "all.npz", x=X, y=Y, patient=np.arange(ROWS) // 4)
    data = {
        "source": str(tmp_path / "all.npz"),
        "group": "patient",
        "subsample": 0.6,
        "partition": PARTITIONS[0],
    }
    first, again = (build_federation(settings_of(**data, redraw=number)) for number in (None, 1))
    learnt = everyones(first, "train", "val") | everyones(again, "train", "val")
    assert everyones(again, "test")
    assert not {row // 4 for row in everyones(again, "test")} & {row // 4 for row in learnt}


def test_clients_that_are_given_cannot_be_redrawn(pfllib):
    with pytest.raises(rayfl.InputError, match="source says which client"):
        settings_of(source=str(pfllib), redraw=1)


def test_a_cap_drops_only_the_rows_above_it(with_test_set):
    data = {"source": with_test_set, "partition": {"name": "size_skew", "clients": 6}}
    whole, capped = (build_federation(settings_of(**data, max_samples=most)) for most in (None, 30))
    assert whole.train.sizes().min() < 30 < whole.train.sizes().max()
    assert capped.train.sizes().tolist() == whole.train.sizes().clip(max=30).tolist()
    assert all(
        set(rows) <= set(rows_of(whole, "train")[name]) for name, rows in rows_of(capped, "train").items()
    )
    assert rows_of(capped, "test") == rows_of(whole, "test")
    few = build_federation(settings_of(**data, max_samples={"test": 2}))
    assert (few.splits["test"].sizes().max(), len(few.central)) == (2, 60)
