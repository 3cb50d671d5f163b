"""Tests manifests in CSV and workbook form."""

import unicodedata

import pytest
from openpyxl import Workbook

from patchid_client.datasets.entries import Labels
from patchid_client.datasets.inputs import read_input
from patchid_common.errors import PatchIDError

VALID_MANIFEST = "path,label,attack,cardholder\nin/a.jpg,real,,Ann\nin/é.jpg,fake,print,Ann\n"
WORKBOOK_ROWS = [
    ["Path", "Label", "Cardholder"],
    ["é.jpg", "real", 1001],
    ["b.jpg", "fake", "001001"],
]


def parse_manifest(directory, text):
    (directory / "list.csv").write_bytes(text.encode())
    return read_input(directory / "list.csv")[0]


def write_workbook(path, *sheets):
    workbook = Workbook()
    workbook.active.append(["Notes on the batch"])
    for rows in sheets:
        sheet = workbook.create_sheet()
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + VALID_MANIFEST.replace(",", ";").replace("\n", "\r\n"),
        VALID_MANIFEST.replace(",", "\t").replace("path", "PATH").replace("Ann", "ANN ", 1),
        "Photos, branch 7\n\n" + VALID_MANIFEST.replace("\nin/é", "\n,,,\nin/é"),
        VALID_MANIFEST.replace("/", "\\"),
        VALID_MANIFEST.replace("real,", "Genuine,none").replace("fake,print", "Attack,Print"),
        unicodedata.normalize("NFD", VALID_MANIFEST),
    ],
)
def test_manifest_accepts_spreadsheet_dialects(tmp_path, text):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.jpg").touch()
    (tmp_path / "in/é.jpg").touch()
    assert [(entry.path, entry.labels) for entry in parse_manifest(tmp_path, text)] == [
        (tmp_path / "in/a.jpg", Labels("", "ann")),
        (tmp_path / "in/é.jpg", Labels("print", "ann")),
    ]


@pytest.mark.parametrize(
    ("text", "expected_code", "expected_values"),
    [
        (VALID_MANIFEST.replace("fake", "suspect"), "label-invalid", ["row 3", "'suspect'"]),
        (VALID_MANIFEST + "in/../in/a.jpg,real,,Bo\n", "duplicate-path", ["row 4", "row 2"]),
        (
            "path,label,cardholder,split\na,real,x,train\nb,fake,X,test",
            "conflicting-splits",
            ["'x'"],
        ),
        ("path,label,split\na,real,holdout", "invalid-split", ["'holdout'"]),
        ("path,label\n,real", "invalid-path", ["row 2"]),
        ("file,label\na,real", "header-missing", ["path, label"]),
        ("path,label\n", "manifest-empty", ["list.csv"]),
        ("path,label,Subset\na,real,test", "column-misnamed", ["'Subset'", "split"]),
        ("path,label,cardholder_id\na,real,1", "column-misnamed", ["cardholder_id"]),
        ("path,label,cardholder\na,real,1.23457E+11", "cardholder-id-rounded", ["row 2"]),
    ],
)
def test_invalid_manifest_error_identifies_row_and_value(
    tmp_path, text, expected_code, expected_values
):
    with pytest.raises(PatchIDError) as raised:
        parse_manifest(tmp_path, text)
    assert raised.value.code == expected_code
    assert all(value in str(raised.value) for value in expected_values)


def test_cardholder_ids_are_normalized_across_number_formats(tmp_path):
    cells = ["1001", "1001.0", "1 001", "1.001", "001001", "n/a", "NaN", "1001a", "10.01"]
    rows = "".join(f"{index};real;{cell}\n" for index, cell in enumerate(cells))
    entries = parse_manifest(tmp_path, f"path;label;cardholder\n{rows}")
    cardholders = [entry.labels.cardholder for entry in entries]
    assert cardholders == [*["1001"] * 5, "", "", "1001a", "10.01"]


def test_split_propagates_to_all_photos_of_cardholder(tmp_path):
    text = "path,label,cardholder,split\na,real,x,Test\nb,fake,x,\nc,real,y,train\n"
    splits = [entry.labels.split for entry in parse_manifest(tmp_path, text)]
    assert splits == ["test", "test", "development"]
    assert parse_manifest(tmp_path, text + "d,real,z,val\n")[2].labels.split == "train"


@pytest.mark.parametrize("column", ["set", "Usage", "jeu"])
def test_manifest_rejects_split_values_in_unknown_column(tmp_path, column):
    text = f"path,label,{column}\na.jpg,real,Train\nb.jpg,fake,\nc.jpg,fake,test\n"
    with pytest.raises(PatchIDError, match=repr(column)) as raised:
        parse_manifest(tmp_path, text)
    assert raised.value.code == "column-misnamed"
    assert len(parse_manifest(tmp_path, text.replace("Train", "march"))) == 3


@pytest.mark.parametrize("value", ["Test set", "test_split", "TestData", "Testing"])
def test_split_column_accepts_qualified_names(tmp_path, value):
    (entry,) = parse_manifest(tmp_path, f"path,label,split\na,real,{value}\n")
    assert entry.labels.split == "test"


def test_partly_filled_split_column_is_logged(tmp_path, caplog):
    parse_manifest(tmp_path, "path,label,cardholder,split\na,real,1,test\nb,real,1,\nc,real,2,\n")
    (record,) = caplog.records
    assert record.code == "split-incomplete"
    assert "(4)" in record.message


def test_failed_species_lookup_is_rejected_only_for_attacks(tmp_path):
    text = "path,label,attack\na,real,#N/A\n"
    assert parse_manifest(tmp_path, text)[0].labels == Labels("")
    with pytest.raises(PatchIDError, match="row 3") as raised:
        parse_manifest(tmp_path, text + "b,fake,#N/A\n")
    assert raised.value.code == "cell-error"


@pytest.mark.parametrize("name", ["Manifest.CSV", "manifest.tsv"])
def test_manifest_in_directory_takes_precedence_over_class_layout(tmp_path, name):
    (tmp_path / "real").mkdir()
    (tmp_path / "real/a.jpg").touch()
    (tmp_path / name).write_text("path\tlabel\tsplit\nreal/a.jpg\treal\ttest\n")
    (entry,) = read_input(tmp_path)[0]
    assert entry.labels.split == "test"


def test_manifest_of_unsupported_format_is_not_ignored(tmp_path):
    (tmp_path / "manifest.ods").touch()
    with pytest.raises(PatchIDError) as raised:
        read_input(tmp_path)
    assert raised.value.code == "table-format-unsupported"


def test_workbook_yields_same_entries_as_csv(tmp_path):
    csv_path = tmp_path / "list.csv"
    csv_path.write_text("\n".join(",".join(map(str, row)) for row in WORKBOOK_ROWS))
    workbook_path = write_workbook(tmp_path / "manifest.xlsx", [["March"], [], *WORKBOOK_ROWS])
    assert read_input(workbook_path) == read_input(tmp_path) == read_input(csv_path)
    assert read_input(workbook_path, require_labels=False) == read_input(workbook_path)


@pytest.mark.parametrize(
    ("sheets", "expected_code", "expected_location"),
    [
        ([WORKBOOK_ROWS, WORKBOOK_ROWS], "sheet-ambiguous", "list.xlsx"),
        ([], "header-missing", "list.xlsx"),
        (
            [[[], *WORKBOOK_ROWS, ["c.jpg", "real", 1234567890123456789]]],
            "cardholder-id-rounded",
            "row 5",
        ),
        ([[*WORKBOOK_ROWS, ["c.jpg", True, 7]]], "label-invalid", "row 4"),
    ],
)
def test_invalid_workbook_is_rejected(tmp_path, sheets, expected_code, expected_location):
    with pytest.raises(PatchIDError, match=expected_location) as raised:
        read_input(write_workbook(tmp_path / "list.xlsx", *sheets))
    assert raised.value.code == expected_code


def test_unlabelled_manifest_accepts_columns_that_resemble_label_columns(tmp_path, caplog):
    (path := tmp_path / "batch.csv").write_text("path,customer_id,environment\na.jpg,1,test\n")
    assert [entry.name for entry in read_input(path, require_labels=False)[0]] == ["a.jpg"]
    assert [record.code for record in caplog.records] == ["columns-ignored"]
    path.write_text("path,label,customer_id\na.jpg,real,1\n")
    with pytest.raises(PatchIDError) as raised:
        read_input(path, require_labels=False)
    assert raised.value.code == "column-misnamed"
