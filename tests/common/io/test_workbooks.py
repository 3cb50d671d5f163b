"""Tests that a workbook is read as a spreadsheet displays it."""

from zipfile import ZipFile

import pytest
from openpyxl import Workbook

from patchid_common.errors import PatchIDError
from patchid_common.io.tables import read_table

HEADER = ["path", "cardholder", "split"]
ROWS = [["a", "1", "test"], ["b", "2", "test"]]


@pytest.fixture
def sheet():
    sheet = Workbook().active
    for row in [HEADER, *ROWS]:
        sheet.append(row)
    return sheet


@pytest.fixture
def read_rows(tmp_path, sheet):
    """Return a function that saves the workbook, applies replacements to its XML and reads it."""

    def save_and_read(replacements=()):
        sheet.parent.save(saved_path := tmp_path / "saved.xlsx")
        with ZipFile(saved_path) as source, ZipFile(path := tmp_path / "t.xlsx", "w") as target:
            for name in source.namelist():
                xml = source.read(name).decode().replace("<v></v>", "<v />")
                for old, new in replacements:
                    xml = xml.replace(old, new)
                target.writestr(name, xml)
        return [cells for _, cells in read_table(path, HEADER[:1], HEADER[1:])]

    return save_and_read


@pytest.mark.parametrize("offset", [0, 2])
def test_merged_value_applies_to_each_row(sheet, read_rows, offset):
    sheet.move_range("A1:C3", rows=offset, cols=offset)
    column = 3 + offset
    sheet.merge_cells(start_row=2 + offset, end_row=9, start_column=column, end_column=column)
    assert read_rows() == ROWS


def test_merged_title_and_two_row_header_are_skipped(sheet, read_rows, caplog):
    sheet.move_range("A1:C3", rows=2)
    sheet["A1"], sheet["A2"], sheet["B2"] = "Batch 7", "path", "Details"
    for cell_range in ("A1:C1", "A2:A3", "B2:C2"):
        sheet.merge_cells(cell_range)
    assert read_rows() == ROWS
    assert not caplog.records


def test_merge_across_columns_is_rejected(sheet, read_rows):
    sheet.merge_cells("B3:C3")
    with pytest.raises(PatchIDError, match="row 3") as raised:
        read_rows()
    assert raised.value.code == "cells-merged"


@pytest.mark.parametrize(
    ("reference", "value", "expected_code"),
    [
        ("B3", "#N/A", "cell-error"),
        ("C3", "#REF!", "cell-error"),
        ("C3", "=C2", "formula-uncalculated"),
        ("A7", "=A2", "formula-uncalculated"),
        ("D1", "=A2", "formula-uncalculated"),
    ],
)
def test_cell_without_value_is_rejected(sheet, read_rows, reference, value, expected_code):
    sheet[reference] = value
    with pytest.raises(PatchIDError, match=f"row {reference[1]}") as raised:
        read_rows()
    assert raised.value.code == expected_code


def test_cell_without_value_is_accepted_in_ignored_column(sheet, read_rows):
    sheet["D1"], sheet["D2"], sheet["D3"] = "notes", "#N/A", "=A2"
    assert read_rows() == ROWS


@pytest.mark.parametrize(
    ("cell_type", "value"), [("n", "7"), ("n", "0"), ("str", "ann"), ("str", "")]
)
def test_cached_formula_result_is_read(sheet, read_rows, cell_type, value):
    sheet["B3"] = "=B2"
    cell = ('"B3"><f>B2</f><v />', f'"B3" t="{cell_type}"><f>B2</f><v>{value}</v>')
    assert read_rows([cell, (' fullCalcOnLoad="1"', "")])[1][1] == value


def test_placeholder_zero_of_uncalculated_workbook_is_rejected(sheet, read_rows):
    sheet["B3"] = "=B2"
    with pytest.raises(PatchIDError) as raised:
        read_rows([("<v />", "<v>0</v>")])
    assert raised.value.code == "formula-uncalculated"


def test_hidden_rows_are_read_and_logged(sheet, read_rows, caplog):
    sheet.row_dimensions[3].hidden = True
    assert read_rows() == ROWS
    (record,) = caplog.records
    assert record.code == "rows-hidden"
    assert "(3)" in record.message


@pytest.mark.parametrize(
    "cells",
    [
        {"XFD1048576": "x"},
        {"A1": "Notes", "XFD1048576": "x"},
        {"A1": "Notes", "ZZ100000": "x"},
        {"A1": "path", "B1": "The photo", "A2": "split"},
        dict(zip(["A1", "B1", "C1"], HEADER, strict=True)),
    ],
)
def test_other_sheet_is_ignored_and_logged(sheet, read_rows, caplog, cells):
    other_sheet = sheet.parent.create_sheet("Notes", 0)
    for reference, value in cells.items():
        other_sheet[reference] = value
    assert read_rows() == ROWS
    assert [record.code for record in caplog.records] == ["sheets-ignored"]


def test_visible_sheet_takes_precedence_over_hidden_copy(sheet, read_rows):
    hidden_sheet = sheet.parent.copy_worksheet(sheet)
    hidden_sheet.sheet_state, hidden_sheet["C2"] = "hidden", "train"
    assert read_rows() == ROWS


def test_table_with_distant_stray_cell_is_read(sheet, read_rows):
    sheet["Z50000"] = "x"
    assert read_rows() == ROWS


@pytest.mark.parametrize("is_hidden_copy", [False, True], ids=["template", "hidden-copy"])
def test_table_with_distant_stray_cell_takes_precedence(sheet, read_rows, is_hidden_copy):
    other_sheet = sheet.parent.create_sheet("Other")
    other_sheet.append(HEADER)
    if is_hidden_copy:
        other_sheet.append(["a", "1", "train"])
        other_sheet.sheet_state = "hidden"
    sheet["Z50000"] = "x"
    assert read_rows() == ROWS
