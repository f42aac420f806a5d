import json

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest

import rayfl
from rayfl.core.packing import IGNORED
from tests.inputs.support import SMALL_LSTM, TEXT, prepared, reviews

NATURAL = {"partition": None}
PLAY = "".join(
    f"{name}:\n{line}\n\n" for name, line in [("ANNA", "To be: or not."), ("Old Bo", "Ay, sir.")] * 9
)


def decoded(federation, rows):
    words = federation.encoding["tokens"]["vocabulary"]
    return [[words[int(k)] for k in row[1 : 1 + int(row[0])]] for row in federation.x[rows]]


def text_of(federation, client):
    rows = np.concatenate([split.of(client) for split in federation.splits.values()])
    return "".join("".join(tokens) for tokens in decoded(federation, np.sort(rows)))


def test_every_format_of_a_table_gives_the_same_tokens(tmp_path):
    table = reviews()
    pyarrow.csv.write_csv(table, tmp_path / "a.csv")
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, table.to_pylist())))
    (tmp_path / "a.json").write_text(json.dumps(table.to_pylist()))
    arrays = {"review": table["review"].to_pylist(), "y": np.array(table["label"].to_pylist())}
    expected = prepared(table, "linear", **TEXT).job.federation
    assert decoded(expected, [0]) == [table["review"][0].as_py().split()]
    for source in (*map(str, tmp_path.iterdir()), arrays):
        assert prepared(source, "linear", **TEXT).job.federation.digest() == expected.digest(), source


def test_the_vocabulary_has_no_word_of_a_test_row_or_a_new_client():
    table = pyarrow.table({"review": [f"word{n} all" for n in range(60)], "label": [0, 1] * 30})
    found = prepared(table, "linear", new_clients=1, **TEXT)
    federation = found.job.federation
    known = {row for row in range(60) if decoded(federation, [row])[0][0] != "<unknown>"}
    old = np.setdiff1d(np.arange(3), np.flatnonzero(found.job.sampler.is_new))
    assert known == set(federation.train.of_clients(old).numbers)


def test_a_play_has_a_client_for_each_speaker(tmp_path):
    (tmp_path / "play.txt").write_text(PLAY)
    source = {"name": "text", "path": str(tmp_path / "play.txt"), "by": "speaker"}
    data = NATURAL | {"tokens": {"length": 10}, "split": {"order": "position"}}
    federation = prepared(source, SMALL_LSTM, data=data).job.federation
    assert federation.names.tolist() == ["ANNA", "Old Bo"]
    assert text_of(federation, 0) == "\n".join(["To be: or not."] * 9)
    assert federation.train.of(0).max() < federation.splits["test"].of(0).min()
    assert federation.y[0].tolist() == [*federation.x[0, 2:], IGNORED]


def test_a_folder_has_a_client_for_each_file(tmp_path):
    texts = {"north": "abc " * 40 + "ab", "south": "cab " * 30 + "ca", "tiny": "abc"}
    for name, text in texts.items():
        (tmp_path / f"{name}.txt").write_text(text)
    source = {"name": "text", "path": str(tmp_path), "min_characters": 50}
    found = prepared(source, SMALL_LSTM, data=NATURAL | {"tokens": {"length": 10}})
    assert [text_of(found.job.federation, k) for k in range(2)] == [texts["north"], texts["south"]]
    assert "1 of 3 files have fewer than 50 characters, and are left out." in found.notices


def test_a_text_without_speakers_is_refused(tmp_path):
    (tmp_path / "novel.txt").write_text("It was a dark night.\n" * 30)
    with pytest.raises(rayfl.InputError, match="names no speakers"):
        prepared({"name": "text", "path": str(tmp_path), "by": "speaker"}, "lstm", data=NATURAL)


def leaf_file(path, x, y):
    users = {name: {"x": x, "y": y} for name in ("u1", "u2")}
    path.write_text(json.dumps({"users": list(users), "num_samples": [len(y)] * 2, "user_data": users}))
    return str(path)


def test_leafs_plays_predict_the_last_character_or_all(tmp_path):
    line = "to be or not to be " * 3
    source = leaf_file(tmp_path / "a.json", [line[k : k + 8] for k in range(40)], list(line[8:48]))
    last = prepared(source, SMALL_LSTM, data=NATURAL).job.federation
    assert (decoded(last, [0]), last.classes[last.y[0]]) == ([list("to be or")], "U+0020")
    every = prepared(source, SMALL_LSTM, task="next_token", data=NATURAL).job.federation
    assert decoded(every, [1]) == [list("o be or n")]


def test_leafs_tweets_are_words(tmp_path):
    x = [[str(n), "Mon Apr 06", "NO_QUERY", "someone", "So tired!"] for n in range(20)]
    federation = prepared(
        leaf_file(tmp_path / "a.json", x, [0, 1] * 10), "linear", data=NATURAL
    ).job.federation
    assert (decoded(federation, [0]), federation.classes) == ([["so", "tired", "!"]], ("0", "1"))


@pytest.mark.parametrize("saved", [PLAY.replace("\n", " \r\n"), PLAY.replace("or ", "or\N{NO-BREAK SPACE}")])
def test_a_play_as_an_editor_saves_it_is_the_same(saved, tmp_path):
    digests = []
    for text, encoding in ((PLAY, "utf-8"), (saved, "utf-16")):
        (tmp_path / "play.txt").write_bytes(text.encode(encoding))
        source = {"name": "text", "path": str(tmp_path / "play.txt"), "by": "speaker"}
        digests.append(
            prepared(source, "linear", data=NATURAL | {"tokens": {"length": 10}}).job.federation.digest()
        )
    assert digests[0] == digests[1]


def test_json_records_name_a_client_however_its_accents_are_written(tmp_path):
    shops = ["Z\u00fcrich", " Zu\u0308rich", "Bern"] * 32
    records = reviews().append_column("shop", [shops]).to_pylist()
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    data = NATURAL | {"text": "review", "client": "shop"}
    assert prepared(str(tmp_path / "a.jsonl"), "linear", data=data).job.federation.clients == 2
