import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayfl.core.errors import InputError
from rayfl.storage.yaml_files import dump_yaml, parse_yaml, read_mapping


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("no", False),
        ("Off", False),
        ("yes", True),
        ("on", True),
        ("n", "n"),
        ("y", "y"),
        ("~", None),
        ("010", 10),
        ("08", 8),
        ("-010", -10),
        ("-09", -9),
        ("-.5", -0.5),
        ("+.5", 0.5),
        ("0x1f", 31),
        ("0o10", "0o10"),
        ("1_000", 1000),
        ("1e3", 1000.0),
        (".5e1", 5.0),
        ("1:30.5", "1:30.5"),
        ("2024-01-02", "2024-01-02"),
    ],
)
def test_a_plain_value_has_this_type_and_survives_being_written(text, value):
    parsed = parse_yaml(text, "")
    assert (parsed, type(parsed)) == (value, type(value))
    assert parse_yaml(dump_yaml([value, text]), "") == [value, text]


def test_a_key_may_replace_a_merged_one_but_not_appear_twice():
    assert parse_yaml("[&a {x: 1, z: 2}, {<<: *a, x: 3}]", "")[1] == {"x": 3, "z": 2}
    with pytest.raises(InputError, match="line 1, column 8: not valid YAML: the key 'x' appears twice"):
        parse_yaml("{x: 1, x: 3}", "")


@pytest.mark.parametrize(
    "text",
    [
        "a:\t{b: false,\tc: [1,5]}\t# tabs\n\t\n\t# more\nd: x y\t\n",
        "a:\n\xa0\xa0b:\xa0false\xa0\n\xa0\xa0c\xa0: [1,\xa05]\nd: x y\xa0# pasted\n",
        "---\na: {b: false, c: [1, 5]}\nd: x y\n---\n",
    ],
)
def test_tabs_no_break_spaces_and_an_empty_document_change_nothing(text):
    assert parse_yaml(text, "") == {"a": {"b": False, "c": [1, 5]}, "d": "x y"}


def test_text_keeps_its_own_spaces_and_escapes():
    assert parse_yaml('[a\xa0b, "\xa0", "\\t", "Q:\\nA:"]', "") == ["a\xa0b", "\xa0", "\t", "Q:\nA:"]


def test_a_stored_file_means_what_release_1_wrote():
    assert parse_yaml("[08, -.5, a\xa0]", "", is_stored=True) == ["08", "-.5", "a\xa0"]


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False)
WORDS = st.text("018.eE+-_:xno é#\n\t\xa0\u201c,", max_size=5)


@given(st.dictionaries(WORDS, st.lists(SCALARS | WORDS, max_size=3), max_size=3))
def test_what_is_written_reads_back_equal(content):
    written = dump_yaml(content)
    assert parse_yaml(written, "") == parse_yaml(written, "", is_stored=True) == content


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_file_with_a_byte_order_mark(tmp_path, encoding):
    (tmp_path / "a.yaml").write_bytes("\N{BYTE ORDER MARK}label: µ\r\n".encode(encoding))
    assert read_mapping(tmp_path / "a.yaml") == {"label": "µ"}


def test_a_file_in_another_encoding_is_refused(tmp_path):
    (tmp_path / "a.yaml").write_bytes("label: µ".encode("cp1252"))
    with pytest.raises(InputError, match=r"a\.yaml is not YAML text in UTF-8 or UTF-16"):
        read_mapping(tmp_path / "a.yaml")


def test_reading_needs_no_slow_import(tmp_path):
    (tmp_path / "a.yaml").write_text("rounds: 1")
    program = (
        "import pathlib, sys, rayfl.core.text, rayfl.storage.yaml_files as files;"
        "files.read_mapping(pathlib.Path(sys.argv[1]));"
        "print(sorted({'torch', 'bs4'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path / "a.yaml"], text=True) == "[]\n"
