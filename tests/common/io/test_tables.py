"""Tests that a table's cells, columns and rows are read, rejected or logged, but never dropped."""

import pytest

from patchid_common.errors import PatchIDError
from patchid_common.io.tables import DecimalParser, read_table

OPTIONAL_COLUMNS = ["attack", "cardholder", "document", "split", "threshold"]


@pytest.fixture
def read_text(tmp_path):
    def read_rows(text):
        (path := tmp_path / "table.csv").write_text(text, encoding="utf-8")
        return [cells for _, cells in read_table(path, ["path", "label"], OPTIONAL_COLUMNS)]

    return read_rows


@pytest.mark.parametrize(
    ("column", "expected_name"),
    [
        *((column, "attack") for column in ["PAI species", "AttackType", "Type of attack"]),
        *((column, "attack") for column in ["spoof_type", "Presentation Attack Instrument"]),
        *((column, "split") for column in ["Data split", "Split (train/test)", "train/test"]),
        *((column, "cardholder") for column in ["Card holder no.", "subjectid", "cardhodler"]),
        ("Doc ID", "document"),
        ("treshold", "threshold"),
    ],
)
def test_column_with_similar_name_is_rejected(read_text, column, expected_name):
    with pytest.raises(PatchIDError, match=expected_name) as raised:
        read_text(f"path,label,{column}\na,fake,x\n")
    assert raised.value.code == "column-misnamed"
    assert repr(column) in str(raised.value)


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("Set", ["Training set", "Test set"]),
        ("", ["train", "dev", "unused"]),
        ("Use", ["", "test"]),
        ("Category", ["bona fide", "Colour print", "hologram"]),
    ],
)
def test_column_with_splits_or_species_is_rejected(read_text, column, values):
    rows = "".join(f"{index},fake,{value}\n" for index, value in enumerate(values))
    with pytest.raises(PatchIDError) as raised:
        read_text(f"path,label,{column}\n{rows}")
    assert raised.value.code == "column-misnamed"


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("attack_score", ["1", "2"]),
        ("Document type", ["passport", "id"]),
        ("likely_attack", ["print", "screen"]),
        ("source", ["print/1.jpg", "screen/2.jpg"]),
        ("status", ["valid", "valid"]),
    ],
)
def test_unrelated_column_is_logged(read_text, caplog, column, values):
    rows = "".join(f"{index},fake,{value},\n" for index, value in enumerate(values))
    assert len(read_text(f"path,label,{column},empty\n{rows}")) == 2
    (record,) = caplog.records
    assert record.code == "columns-ignored"
    assert repr(column) in record.message
    assert "'empty'" not in record.message


@pytest.mark.parametrize("value", ["#N/A", "#REF!", "#DIV/0!", "#NV", "#¡VALOR!", "Err:502"])
def test_exported_error_value_is_rejected(read_text, value):
    assert read_text("path,label,cardholder\na,fake,#17\n")[0][3] == "#17"
    with pytest.raises(PatchIDError, match="row 2") as raised:
        read_text(f"path,label,cardholder\na,fake,{value}\n")
    assert raised.value.code == "cell-error"


def test_concatenated_files_are_read_as_one(read_text):
    rows = read_text("\ufeffpath,label\na,real\n\ufeffpath,label\nb,fake\n")
    assert [row[:2] for row in rows] == [["a", "real"], ["b", "fake"]]


def test_data_above_header_is_logged(read_text, caplog):
    read_text("Batch 7,\na,fake\npath,label\nz,real\n")
    (record,) = caplog.records
    assert record.code == "rows-ignored"
    assert "(2)" in record.message


def test_decimal_parser_accepts_fullwidth_digits():
    assert DecimalParser().parse("\uff10\uff0e\uff15") == 0.5
