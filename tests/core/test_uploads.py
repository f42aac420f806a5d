import pytest
import torch
from torch import tensor

import rayfl
from rayfl.core.uploads import Totals, Upload
from tests.support import assert_same_bits

NAN = float("nan")


def totals_of(uploads, key, merged):
    """The uploads added one by one, or merged as the totals of separate actors."""
    totals = Totals()
    for client, upload in enumerate(uploads):
        part = Totals() if merged else totals
        part.add(client, key, upload)
        if merged:
            totals.merge(part)
    return totals


pytestmark = pytest.mark.parametrize("merged", [False, True])


def test_buffers_are_averaged_and_keep_their_type(merged):
    few = {"mean": tensor(0.0), "count": tensor(2**24 + 1), "flag": tensor([True, True, False])}
    many = {"mean": tensor(4.0), "count": tensor(2**24 + 6), "flag": tensor([True, False, True])}
    totals = totals_of([Upload("mean", few, 10), Upload("mean", many, 30)], "weights", merged)
    expected = {"mean": tensor(3.0), "count": tensor(2**24 + 5), "flag": tensor([True, False, True])}
    assert_same_bits(totals.results(few)["weights"], expected)


def test_an_entry_that_no_one_sends_keeps_the_servers_value_and_a_nan_left_out_does_no_harm(merged):
    uploads = [
        Upload("mean", {"w": tensor([1.0, 2, NAN])}, {"w": tensor([1, 1, 0])}),
        Upload("mean", {"w": tensor([5.0, NAN, NAN])}, {"w": tensor([3, 0, 0])}),
    ]
    totals, old = totals_of(uploads, "weights", merged), {"w": tensor([7.0, 7, 7]), "unsent": tensor(8.0)}
    assert totals.is_finite()
    assert_same_bits(totals.results(old)["weights"], old | {"w": tensor([4.0, 2, 7])})
    assert [upload.size_in_bytes() for upload in uploads] == [8, 4]


def test_a_weight_for_each_row_broadcasts_and_an_absent_row_is_zero(merged):
    uploads = [
        Upload("mean", {"centres": torch.full((3, 2), value)}, {"centres": tensor(counts)[:, None]})
        for value, counts in [(1.0, [1, 2, 0]), (4.0, [2, 0, 0])]
    ]
    centres = totals_of(uploads, "classes", merged).results({})["classes"]["centres"]
    assert centres.tolist() == [[3, 3], [1, 1], [0, 0]]


def test_sums_do_not_overflow_a_narrow_type(merged):
    upload = Upload("sum", {"bytes": tensor(200, dtype=torch.uint8), "votes": tensor(True)})
    assert totals_of([upload] * 3, "n", merged).results({})["n"] == {"bytes": 600, "votes": 3}


@pytest.mark.parametrize(
    "second", [Upload("sum", {"v": torch.ones(1)}), Upload("mean", {"v": torch.ones(3)})]
)
def test_clients_must_agree_on_an_uploads_shape_and_kind(merged, second):
    with pytest.raises(rayfl.RunError, match="clients disagree about 'v' in the upload 'key'"):
        totals_of([Upload("sum", {"v": torch.ones(3)}), second], "key", merged)


@pytest.mark.parametrize("kind", ["mean", "sum", "each"])
def test_one_nan_shows_in_the_totals(merged, kind):
    uploads = [Upload(kind, {"v": tensor(value)}) for value in (1.0, NAN, 2.0)]
    assert not totals_of(uploads, "key", merged).is_finite()
