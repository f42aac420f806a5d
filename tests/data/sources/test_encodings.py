import json

import pytest

from rayfl.core.text import decode_text
from rayfl.data.sources.published import read_words
from tests.data.support import build, write

MARK = "\N{BYTE ORDER MARK}"
UNICODE = [
    (mark, encoding)
    for mark in ("", MARK)
    for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
]


def as_csv(names):
    return "x,client,label\n" + "".join(f"{k},{name},{k}\n" for k, name in enumerate(names))


def as_leaf(names):
    users = {name: {"x": [k], "y": [k]} for k, name in enumerate(names)}
    return json.dumps({"user_data": users}, ensure_ascii=False)


def as_lines(names):
    records = ({"instruction": "Say", "output": name, "client": name} for name in names)
    return "\n".join(json.dumps(record, ensure_ascii=False) for record in records)


FORMATS = [
    ("a.csv", as_csv, {"client": "client"}),
    ("a.json", as_leaf, {}),
    ("a.jsonl", as_lines, {}),
    ("a.json", as_lines, {}),
]


@pytest.mark.parametrize(("file", "text", "data"), FORMATS, ids=["csv", "leaf", "jsonl", "json"])
class TestEveryFormat:
    @pytest.mark.parametrize(("mark", "encoding"), UNICODE)
    @pytest.mark.parametrize("names", [["a", "b"], ["Köln €", "東京🙂"]], ids=["ascii", "other"])
    def test_unicode_is_read_without_a_notice(self, tmp_path, file, text, data, mark, encoding, names):
        federation = build(write(tmp_path / file, (mark + text(names)).encode(encoding)), **data)
        assert federation.names.tolist() == names
        assert not any("is read as" in note for note in federation.notes)

    def test_windows_1252_is_read_with_a_notice(self, tmp_path, file, text, data):
        names = ["Köln €", "São João"]
        federation = build(write(tmp_path / file, text(names).encode("cp1252")), **data)
        assert federation.names.tolist() == names
        assert federation.notes[0].startswith(f"{tmp_path / file} is read as windows-1252.")


@pytest.mark.parametrize(("mark", "encoding"), UNICODE)
@pytest.mark.parametrize("padding", range(4))
def test_instructions_are_recognized_wherever_the_start_of_the_file_is_cut(tmp_path, mark, encoding, padding):
    answer = "a" * padding + "🙂" * 2000
    text = json.dumps([{"instruction": "Say", "output": answer}], ensure_ascii=False)
    federation = build(write(tmp_path / "a.json", (mark + text).encode(encoding)))
    assert federation.x.tolist() == [["Say", "", answer]]


@pytest.mark.parametrize(("mark", "encoding"), [*UNICODE, ("", "cp1252")])
def test_the_annotations_of_published_sets(tmp_path, mark, encoding):
    file = write(tmp_path / "a.txt", f"{mark}é.jpg 1\r\nb.jpg 2\r".encode(encoding))
    assert read_words(file) == [["é.jpg", "1"], ["b.jpg", "2"]]


def test_an_empty_file_is_empty_text(caplog):
    assert decode_text(b"", "a.csv") == ("", [])
    assert not caplog.records
