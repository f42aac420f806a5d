import io
import sys

import pytest

from rayfl.cli import app
from rayfl.core.notices import Caution
from rayfl.report.table import ResultTable
from rayfl.report.terminal import Display


@pytest.fixture
def printed(monkeypatch):
    def printed(encoding, show):
        output = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
        monkeypatch.setattr(sys, "stdout", output)
        show()
        return output.buffer.getvalue().decode(encoding)

    return printed


def test_a_name_cannot_command_the_terminal(printed):
    name = "[red]a\x1b[2J\x07\u202eb"

    def show():
        display = Display(quiet=False)
        display.line("Client", name)
        display.notice(Caution(name))
        display.table(ResultTable(name, [name], [[name]]))

    text = printed("utf-8", show)
    assert not {"\x1b", "\x07", "\u202e"} & set(text)
    assert text.count("[red]a[2Jb") >= 3
    assert "CAUTION   [red]a" in text


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_a_narrow_encoding_loses_only_its_missing_characters(printed, encoding):
    table = ResultTable("Scores", ["Method", "Local"], [["模x", "84.8"]])
    text = printed(encoding, lambda: Display(quiet=False).table(table))
    assert "?x" in text
    assert "84.8" in text
    assert "fedprox" in printed(encoding, lambda: app(["list"], standalone_mode=False))


def test_a_narrow_terminal_cuts_no_number_and_no_short_word(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    headings, row = ["Method", "Local", "Balanced accuracy", "Accuracy"], ["fedavg", "100.0", "75.0", "95.0"]
    Display(False).table(ResultTable("Scores", headings, [row]))
    assert {"Balanced", "accuracy", "Accuracy", *row} <= set(capsys.readouterr().out.split())
