import numpy as np
import pytest

from rayfl.data.dataset import SPLITS
from tests.data.support import build, marks, numbered, refused

PATIENT = np.arange(300) % 60


def places(federation):
    """The splits and the clients that each patient's rows went to."""
    found = {}
    for split in SPLITS:
        for client in range(federation.clients):
            for mark in marks(federation, split, client):
                found.setdefault(mark % 60, set()).add((split, client))
    return list(found.values())


@pytest.mark.parametrize("partition", ["iid", "dirichlet", "dirichlet_mix", "classes", "size_skew"])
def test_a_partition_deals_and_splits_whole_groups(tmp_path, partition):
    file = numbered(tmp_path / "a.npz", np.arange(300) % 7 % 3, patient=PATIENT)
    federation = build(file, group="patient", partition={"name": partition, "clients": 3})
    assert [len(own) for own in places(federation)] == [1] * 60
    assert (len(federation.y), federation.held_out) == (300, ["val", "test"])


def test_a_group_at_several_natural_clients_is_in_one_split(tmp_path):
    file = numbered(tmp_path / "a.npz", PATIENT % 2, patient=PATIENT, site=np.arange(300) % 7 % 2)
    federation = build(file, group="patient", client="site")
    assert {(len(own), len({split for split, _ in own})) for own in places(federation)} == {(2, 1)}
    assert [len(marks(federation, split)) for split in SPLITS] == [210, 30, 60]


def test_groups_of_different_members_stay_apart(tmp_path):
    file = numbered(tmp_path / "a.npz", PATIENT % 2, patient=PATIENT)
    members = [{"source": file, "id": name, "group": "patient"} for name in "ab"]
    federation = build({"name": "join", "members": members})
    assert {len(own) for own in places(federation)} == {2}
    assert federation.splits["test"].sizes().tolist() == [60, 60]


def test_groups_that_cannot_be_kept_are_refused(tmp_path):
    numbered(tmp_path / "train.npz", [0, 1, 0], patient=["007", "7", "7"])
    numbered(tmp_path / "test.npz", [0, 1], patient=["8", "7"])
    message = r"group '7' is in train \(.*train\.npz: row 1\) and in test \(.*test\.npz: row 1\)"
    refused(message, tmp_path, group="patient")
    refused("there are 2.*each group counts as one", tmp_path / "train.npz", group="patient")
