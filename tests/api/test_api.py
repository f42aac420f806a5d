"""A program written against a release keeps working: nothing that a release showed may go.

public.txt has the public API of every release so far. old_imports.txt has the names that release 1 defined in
the packages whose import paths it had shown to users. No line of either is ever changed or removed.
"""

import ast
from collections import Counter
from pathlib import Path

import pytest

import rayfl
from tests.api.snapshot import PUBLIC, accepts, broken, current, documented, members

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def known():
    return set(current())


@pytest.mark.parametrize("file", [PUBLIC, PUBLIC.with_name("old_imports.txt")], ids=lambda file: file.name)
def test_nothing_released_is_gone(file, known):
    found = {line: broken(line, known) for line in file.read_text().splitlines()}
    assert {line: reason for line, reason in found.items() if reason} == {}


def test_what_is_public_is_in_the_snapshot(known):
    missing = known - set(PUBLIC.read_text().splitlines())
    assert not missing, "if these are meant to be public for good, run: python -m tests.api.snapshot"


@pytest.mark.parametrize(
    "line",
    [
        "rayfl.walk",
        "rayfl.Client.walk(self)",
        "rayfl.Server.walk",
        "rayfl.core.gone.Thing",
        "rayfl.load(folder)",
        "key experiment: train.walk",
        "command rayfl run --walk",
    ],
)
def test_a_removal_would_be_noticed(line, known):
    assert broken(line, known)


@pytest.mark.parametrize(
    ("old", "new", "is_compatible"),
    [
        ("(a, b=)", "(a, b=, c=)", True),
        ("(a, *, b)", "(a, b=)", True),
        ("(a, b=)", "(a, b)", False),
        ("(a, b=)", "(a, c=, b=)", False),
        ("(a, b=)", "(a, *, b=)", False),
        ("(a)", "(a, *, b)", False),
        ("(a, **rest)", "(a)", False),
    ],
)
def test_a_signature_may_only_gain_options(old, new, is_compatible):
    assert accepts(new, old) == is_compatible


def test_the_reference_names_every_export_and_what_a_method_is_handed():
    handed = [rayfl.Client, rayfl.Step, rayfl.Server, rayfl.Model, rayfl.Setup]
    handed += [rayfl.Result, rayfl.SweepResult, rayfl.Callback]
    assert {*rayfl.__all__, *(name for kind in handed for name in members(kind))} - documented() == set()


def test_no_two_classes_share_a_name():
    trees = [ast.parse(path.read_bytes()) for path in (ROOT / "rayfl").rglob("*.py")]
    classes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    counts = Counter(node.name.lstrip("_") for node in classes)
    assert [name for name, count in counts.items() if count > 1] == []
