import datetime

import pytest
from openpyxl import Workbook

from rayfl.data import limits
from tests.data.support import (
    build,
    cautions,
    cells,
    contents,
    csv_file,
    marks,
    of_site,
    refused,
    visits,
    whole,
    write,
)

COLUMNS = visits(30, site=sorted("abc" * 10))
TABLE = cells(COLUMNS)


def workbook(path, change=None, **sheets):
    """`change` gets the last sheet."""
    book = Workbook()
    book.remove(book.active)
    for title, table in sheets.items():
        sheet = book.create_sheet(title)
        for row in table:
            sheet.append(row)
    if change:
        change(sheet)
    book.save(path)
    return path


def merge_sites(sheet):
    for first in (2, 12, 22):
        sheet.merge_cells(f"A{first}:A{first + 9}")


def hide(sheet):
    sheet.sheet_state = "hidden"


FORMS = {
    "plain": {"data": TABLE},
    "title and margin": {"data": [["Visits, 2024"], [], *([None, *row] for row in TABLE), [], [None, " "]]},
    "numbers as text": {"data": [[f" {cell}" for cell in row] for row in TABLE]},
    "decimal commas": {"data": [[str(cell).replace(".", ",") for cell in row] for row in TABLE]},
    "note at the side": {"data": [TABLE[0], [*TABLE[1], None, "checked"], *TABLE[2:]]},
    "merged cells": {"data": TABLE, "change": merge_sites},
    "legend first": {"legend": [["column", "meaning"], ["label", "outcome"]], "empty": [], "data": TABLE},
    "hidden sheet": {"data": TABLE, "old": TABLE[:5], "change": hide},
}


@pytest.fixture
def clean(tmp_path):
    return contents(build(csv_file(tmp_path / "clean.csv", COLUMNS), client="site"))


@pytest.mark.parametrize("form", FORMS)
def test_a_workbook_gives_what_the_clean_csv_file_gives(tmp_path, clean, form):
    assert contents(build(workbook(tmp_path / "a.xlsx", **FORMS[form]), client="site")) == clean


def test_sheets_are_named_and_can_be_joined(tmp_path, clean):
    file = workbook(tmp_path / "a.xlsx", **{site: cells(of_site(COLUMNS, site)) for site in "abc"})
    refused("the sheets 'a', 'b', 'c' each have a column 'label'.*sheet: 'a'", file)
    refused("has no sheet 'd'", {"name": file, "sheet": "d"})
    refused("sheet applies to workbooks", {"name": tmp_path / "clean.csv", "sheet": "a"})
    members = [{"name": file, "sheet": site} for site in "abc"]
    assert contents(build({"name": "join", "members": members})) == clean


def test_a_sheet_without_a_header(tmp_path, clean):
    file = workbook(tmp_path / "a.xlsx", data=TABLE[1:])
    refused("seems to have no header row", file)
    assert contents(build({"name": file, "header": TABLE[0]}, client="site")) == clean


def test_numbers_are_read_as_stored_and_ids_as_shown(tmp_path):
    def set_formats(sheet):
        sheet["A2"].number_format = "000"
        sheet["B2"].number_format = "0%"

    table = [["site", "x", "label"], [7, 0.125, True], [7, 1.234, False]]
    federation = build(workbook(tmp_path / "a.xlsx", set_formats, data=table), client="site")
    assert (federation.names.tolist(), federation.classes) == (["007", "7"], ("FALSE", "TRUE"))
    assert marks(federation, "train") == [0.125, 1.234]


def test_hidden_rows_are_read_with_a_caution(tmp_path):
    def hide_row(sheet):
        sheet.row_dimensions[3].hidden = True

    federation = whole(workbook(tmp_path / "a.xlsx", hide_row, data=TABLE))
    assert len(federation.y) == 30
    assert "1 hidden rows are read too" in cautions(federation)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("=1+1", "a formula whose result is not stored"),
        ("#DIV/0!", "the error #DIV/0!"),
        (datetime.date(2024, 1, 31), "'2024-01-31', a date"),
    ],
)
def test_a_cell_without_a_value_is_refused_unless_its_column_is_ignored(tmp_path, cell, message):
    file = workbook(tmp_path / "a.xlsx", data=[["x", "odd", "label"], [1, None, "u"], [2, cell, "v"]])
    refused(f"sheet 'data': row 3, column 'odd' has {message}", file)
    assert marks(whole(file, ignore="odd"), "train") == [1, 2]


def test_broken_and_huge_workbooks_are_refused(tmp_path, monkeypatch):
    refused("its sheets are empty", workbook(tmp_path / "a.xlsx", data=[]))
    file = workbook(tmp_path / "a.xlsx", data=TABLE)
    monkeypatch.setattr(limits, "SHEET_CELLS", 100)
    refused("above the limit of 100 cells", file)
    refused("is not an .xlsx workbook", write(file, file.read_bytes()[:-50]))
