"""The keys of `data.split`."""

import datetime

import numpy as np
import pytest

from rayfl.config.reading import read_experiment
from rayfl.data.building import build_federation
from rayfl.data.dataset import SPLITS
from tests.data.support import build, cautions, counts, csv_file, marks, numbered, parquet, refused

ONE = {"clients": 1}
DAYS = [datetime.date(2023, 11, 20) + datetime.timedelta(9 * k) for k in (7, 2, 9, 0, 4, 1, 8, 3, 6, 5)]
RANKS = [sorted(DAYS).index(day) for day in DAYS]


def held(federation, client=None):
    return [sorted(marks(federation, split, client)) for split in SPLITS]


@pytest.mark.parametrize("seed", range(5))
def test_stratify_holds_out_each_class_in_the_same_shares(tmp_path, seed):
    file = numbered(tmp_path / "a.npz", ([0] * 80 + [1] * 20) * 2, who=[0] * 100 + [1] * 100)
    federation = build(file, client="who", split={"stratify": True}, seed=seed)
    assert [counts(federation, split).tolist() for split in SPLITS] == [
        [[56, 14]] * 2,
        [[8, 2]] * 2,
        [[16, 4]] * 2,
    ]


def test_stratify_tests_a_rare_class_but_keeps_one_row_of_it_to_train_on(tmp_path):
    file = numbered(tmp_path / "a.npz", [0] * 47 + [1, 1, 2])
    federation = build(file, partition=ONE, split={"stratify": True})
    assert [counts(federation, split)[0].tolist() for split in SPLITS] == [[33, 1, 1], [5, 0, 0], [9, 1, 0]]


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y %H:%M", "%d/%m/%y", "%d %b %Y", "%Y%m%d"])
def test_order_holds_out_the_latest_rows(tmp_path, form):
    columns = {"rank": RANKS, "day": [day.strftime(form) for day in DAYS], "label": [0, 1] * 5}
    federation = build(csv_file(tmp_path / "a.csv", columns), partition=ONE, split={"order": "day"})
    assert held(federation) == [list(range(7)), [7], [8, 9]]
    assert federation.x.shape == (10, 1)


def test_order_reads_numbers_and_typed_dates_for_each_client(tmp_path):
    who, y = [0] * 10 + [1] * 10, [0, 1] * 10
    ranks = RANKS + [rank + 95 for rank in RANKS]
    days = DAYS + [day.replace(year=day.year + 4) for day in DAYS]
    for file in (
        parquet(tmp_path / "a.parquet", rank=ranks, day=days, who=who, label=y),
        csv_file(tmp_path / "a.csv", {"rank": ranks, "day": ranks, "who": who, "label": y}),
    ):
        federation = build(file, client="who", split={"order": "day"})
        assert [held(federation, client)[2] for client in (0, 1)] == [[8, 9], [103, 104]]


def test_order_holds_out_the_groups_that_end_last(tmp_path):
    file = numbered(tmp_path / "a.npz", [0, 1] * 5, day=np.arange(10), who=[0, 1, 1, 2, 2, 3, 3, 4, 4, 0])
    federation = build(file, partition=ONE, group="who", split={"order": "day", "val": 0.2})
    assert held(federation)[1:] == [[7, 8], [0, 9]]


@pytest.mark.parametrize(
    ("days", "message"),
    [
        (["01/02/2024", "02/01/2024"], "whether the day or the month comes first"),
        (["2024-01-02", "spring"], "'spring', which is not a number or a date"),
        (["2024-01-02", ""], "row 3, column 'day' has no order"),
        ([5, 5], "every row has the same 'day'"),
    ],
)
def test_an_unclear_order_is_refused(tmp_path, days, message):
    file = csv_file(tmp_path / "a.csv", {"x": [1, 2], "day": days, "label": [0, 1]})
    refused(message, file, partition=ONE, split={"order": "day"})


def test_a_share_comes_out_of_the_training_rows_of_a_split_column(tmp_path):
    file = numbered(tmp_path / "a.npz", [0, 1] * 15, part=["train"] * 20 + ["test"] * 10)
    data = {"source": file, "partition": ONE, "split": "part"}
    federation = build_federation(read_experiment({"data": data}, {"data.split.val": 0.1}).data)
    train, val, test = held(federation)
    assert (len(train), len(val), test) == (18, 2, list(range(20, 30)))
    assert build(file, partition=ONE, split={"column": "part"}).digest() == build(**data).digest()
    notices = build(file, partition=ONE, split={"column": "part", "test": 0.5}).notices()
    assert "data.split.test is not used, since 'part' marks test rows." in notices


def test_settings_without_an_effect_are_refused_or_suspect(tmp_path):
    refused("stratify and order both", "digits", split={"stratify": True, "order": "day"})
    refused("stratify needs a share", "digits", split={"stratify": True, "val": 0, "test": 0})
    refused("split.order names a column", "digits", split={"order": "day"})
    for split in SPLITS:
        numbered(tmp_path / f"{split}.npz", [0, 1], day=[1, 2])
    assert "order has no effect" in cautions(build(tmp_path, partition=ONE, split={"order": "day"}))
