import json

import pytest

import rayfl
from rayfl.config.reading import read_experiment
from rayfl.data.building import build_federation


def records(task, count, **fields):
    return [
        {"instruction": f"Say {n} é", "output": n, "task": "x", "category": task} | fields
        for n in range(count)
    ]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def build(source, **data):
    return build_federation(read_experiment({"data": {"source": str(source), **data}}).data)


def test_a_folder_with_a_file_for_each_client_and_one_for_testing(tmp_path):
    (tmp_path / "2").mkdir()
    for number, task in enumerate(("tag", "add")):
        (tmp_path / f"2/local_training_{number}.json").write_text(json.dumps(records(task, 10), indent=1))
    (tmp_path / "flan_test_3.jsonl").write_text(
        lines(records("add", 3) + records("tag", 4, input="in")), "utf-8"
    )
    federation = build(tmp_path)
    assert federation.names.tolist() == list(federation.classes) == ["add", "tag"]
    assert {split: rows.sizes().tolist() for split, rows in federation.splits.items()} == {
        "train": [9, 9],
        "val": [1, 1],
        "test": [3, 4],
    }
    assert federation.x[federation.splits["test"].of(1)[2]].tolist() == ["Say 2 é", "in", "2"]
    assert build(tmp_path, partition={"clients": 4}).clients == 4
    assert read_experiment({"data": {"source": str(tmp_path)}}).task.name == "generation"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", lambda rows: json.dumps(rows, indent=2).encode("utf-8-sig")),
        ("a.JSON", lambda rows: lines(rows).encode()),
        ("a.jsonl", lambda rows: ("\n" + lines(rows)).replace("\n", "\r\n\r\n").encode("utf-16")),
        ("a.jsonl", lambda rows: lines(rows).replace('"output"', '"Output "').encode()),
    ],
)
def test_files_as_people_save_them(name, content, tmp_path):
    rows = records("a", 9, client="007") + records("a", 9, client=7)
    (tmp_path / "clean.jsonl").write_text(lines(rows), "utf-8")
    (tmp_path / name).write_bytes(content(rows))
    federation = build(tmp_path / name)
    assert federation.digest() == build(tmp_path / "clean.jsonl").digest()
    assert sorted(federation.names) == ["007", "7"]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (
            '{"instruction": "a", "ouput": "b", "category": "c"}',
            "the record has no output. Did you mean 'ouput'",
        ),
        ('{"instruction": " ", "output": "b", "category": "c"}', "the record has no instruction"),
        ('{"instruction": "a", "output": ["b"], "category": "c"}', "output must be text, not a list"),
        ('{"instruction": "a", "output": "b"}', "the record has no category"),
        ('{"instruction": "a" "output": "b"}', "not valid JSON"),
        ("7", "a record must be an object"),
    ],
)
@pytest.mark.parametrize("as_array", [False, True])
def test_a_bad_record_is_named_by_file_and_line(bad, message, as_array, tmp_path):
    rows = [*map(json.dumps, records("a", 2)), bad, *map(json.dumps, records("b", 2))]
    file = tmp_path / ("a.json" if as_array else "a.jsonl")
    file.write_text("[\n" + ",\n".join(rows) + "]" if as_array else "\n" + "\n".join(rows))
    with pytest.raises(rayfl.InputError, match=f"^{file}, line 4: {message}"):
        build(file)


def test_a_file_of_no_known_split_is_not_passed_over(tmp_path):
    for name in ("train.jsonl", "extra.jsonl"):
        (tmp_path / name).write_text(lines(records("a", 5)), "utf-8")
    with pytest.raises(rayfl.InputError, match=r"extra\.jsonl: its name must have just one of the words"):
        build(tmp_path)


def test_choosing_tasks_leaves_out_the_other_tasks_clients():
    assert build("word_games", subsample={"classes": ["last", "count"]}).names.tolist() == ["count", "last"]


def test_word_games_are_distinct_and_rightly_answered():
    federation = build("word_games")
    assert len({tuple(row) for row in federation.x.tolist()}) == 400
    for row in federation.train.of(federation.names.tolist().index("reverse")):
        _, words, answer = federation.x[row]
        assert answer.split()[::-1] == words.split()
