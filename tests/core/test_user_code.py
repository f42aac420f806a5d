import importlib
import pickle
import sys

import pytest

from rayfl.core.user_code import imports_of, load_object, sources_of
from rayfl.core.user_imports import Importable


@pytest.fixture(autouse=True)
def _forget_the_tests_modules():
    yield
    for name in list(sys.modules):
        if name.partition(".")[0] in ("helper", "parts", "common", "late", "mine"):
            del sys.modules[name]


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def value_of(file):
    reference = f"{file}:value"
    with imports_of(reference):
        return load_object(reference)()


ADDS_A_FOLDER = "import sys, pathlib\nsys.path.{}str(pathlib.Path(__file__).parent / 'lib'))\n"
# How net.py reaches its helper, and where the helper lies.
WAYS = {
    "import": ("from helper import N\ndef value(): return N", "helper.py"),
    "in a function": ("def value():\n    import helper\n    return helper.N", "helper.py"),
    "by name": ("import importlib\ndef value(): return importlib.import_module('helper').N", "helper.py"),
    "a package without __init__": (
        "from parts import helper\ndef value(): return helper.N",
        "parts/helper.py",
    ),
    "sys.path.insert": (
        ADDS_A_FOLDER.format("insert(0, ") + "from helper import N\ndef value(): return N",
        "lib/helper.py",
    ),
    "sys.path.append": (
        ADDS_A_FOLDER.format("append(") + "from helper import N\ndef value(): return N",
        "lib/helper.py",
    ),
    "through another": ("from common import N\ndef value(): return N", "helper.py"),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_file_has_its_own_helper_as_it_is_now(tmp_path, way):
    net, helper = WAYS[way]
    for folder, number in (("a", 1), ("b", 2)):
        write(
            tmp_path / folder, {"net.py": net, helper: f"N = {number}", "common.py": "from helper import N"}
        )
    path = list(sys.path)
    assert [value_of(tmp_path / folder / "net.py") for folder in "abab"] == [1, 2, 1, 2]

    write(tmp_path / "a", {helper: "N = 3"})  # of the same size, and probably within the same second
    assert [value_of(tmp_path / folder / "net.py") for folder in "ab"] == [3, 2]
    assert b"N = 3" in [source.text for source in sources_of(f"{tmp_path}/a/net.py:value").values()]
    assert sys.path == path


def test_files_share_a_helper_that_is_one_file(tmp_path):
    uses = "from helper import Layer\ndef value(): return Layer"
    write(tmp_path, {"net.py": uses, "method.py": uses, "helper.py": "class Layer: pass"})
    assert value_of(tmp_path / "net.py") is value_of(tmp_path / "method.py")
    assert "helper" in sources_of(f"{tmp_path}/method.py:value")


def test_the_programs_own_module_of_that_name_stays(tmp_path, monkeypatch):
    write(tmp_path, {"helper.py": "N = 1", "a/helper.py": "N = 2", "a/net.py": WAYS["import"][0]})
    monkeypatch.syspath_prepend(tmp_path)
    theirs = importlib.import_module("helper")
    assert value_of(tmp_path / "a/net.py") == 2
    assert sys.modules["helper"] is theirs


def test_a_module_reference_follows_an_edit_but_an_object_keeps_its_source(tmp_path, monkeypatch):
    write(tmp_path, {"mine.py": "class Method:\n    n = 1"})
    monkeypatch.syspath_prepend(tmp_path)
    old = importlib.import_module("mine").Method
    assert load_object("mine:Method").n == 1
    write(tmp_path, {"mine.py": "class Method:\n    n = 22"})
    assert sources_of("mine:Method", old)["mine"].text.endswith(b"n = 1")
    assert load_object("mine:Method").n == 22


def test_a_file_that_is_loaded_by_its_path_counts(tmp_path):
    net = (
        "import pathlib, runpy\n"
        "value = runpy.run_path(str(pathlib.Path(__file__).parent / 'other.py'))['value']"
    )
    write(tmp_path, {"net.py": net, "other.py": "def value(): return 1"})
    assert set(sources_of(f"{tmp_path}/net.py:value")) == {"", "other.py"}


def test_an_import_inside_a_function_works_where_the_file_is_not(tmp_path):
    write(
        tmp_path,
        {"net.py": "def value():\n    from late.part import N\n    return N", "late/part.py": "N = 5"},
    )
    value, sent = load_object(f"{tmp_path}/net.py:value"), Importable(sources_of(f"{tmp_path}/net.py:value"))
    (tmp_path / "late/part.py").unlink()
    pickle.loads(pickle.dumps(sent))
    assert value() == 5
