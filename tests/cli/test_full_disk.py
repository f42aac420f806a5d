"""Writers that bring their own way to fail: matplotlib's and PyTorch's. /dev/full is always full."""

from contextlib import contextmanager
from pathlib import Path

import pytest
from typer.testing import CliRunner

from rayfl.cli import app, exporting
from rayfl.report import figures
from rayfl.storage.files import writing
from tests.support import MLP, small

FULL = Path("/dev/full")
pytestmark = pytest.mark.skipif(not FULL.exists(), reason="needs /dev/full")


def assert_one_plain_error(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)))
    assert done.exit_code == 1
    assert done.stderr.startswith("Error: there is no room left on the disk")
    assert done.stderr.count("\n") == 1


def test_a_figure(run, monkeypatch):
    @contextmanager
    def on_a_full_disk(path):
        with writing(path.parent):
            yield FULL

    folder = run(small(MLP, rounds=1)).path
    monkeypatch.setattr(figures, "atomically", on_a_full_disk)
    assert_one_plain_error("report", folder)


@pytest.mark.parametrize("name", ["model.pt", pytest.param("model.pt2", marks=pytest.mark.slow)])
def test_an_export(run, tmp_path, monkeypatch, name):
    write = exporting._write_model

    def on_a_full_disk(restored, path):
        path.symlink_to(FULL)
        return write(restored, path)

    monkeypatch.setattr(exporting, "_write_model", on_a_full_disk)
    assert_one_plain_error("export", run(small(MLP, rounds=1)).path, "--out", tmp_path / "out" / name)
    assert not list(tmp_path.glob("out/*"))
