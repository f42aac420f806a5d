from functools import partial

import pytest

import rayfl
from tests.tune.support import Notes


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def tune():
    return partial(rayfl.sweep, quiet=True)


@pytest.fixture
def study():
    return partial(rayfl.study, quiet=True)


@pytest.fixture
def notes(tmp_path):
    return Notes(tmp_path / "notes")
