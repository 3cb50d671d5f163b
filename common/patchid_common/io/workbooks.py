"""Reads the one sheet of an XLSX workbook that contains a table, as a spreadsheet displays it.

Calamine reads the values. It reports neither hidden rows nor formulas that have no cached value,
so those are read from the sheet's XML.
"""

import io
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree
from zipfile import BadZipFile, ZipFile

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, CellError

from patchid_common.errors import PatchIDError
from patchid_common.io.console import logger

UNCALCULATED_CELL = "#UNCALCULATED!"
"""The value of a formula that has no cached result."""
MERGED_CELL = "#MERGED!"
"""The value of a cell that is merged with a non-empty cell in a column to its left."""

# Calamine allocates 32 bytes for every cell of the used range, whether or not it has a value.
_SPARSE_SHEET_CELLS = 2**20
_DIMENSION_PATTERN = re.compile(rb'dimension ref="[A-Z0-9]+:([A-Z]+[0-9]+)"')
_FORMULA_PATTERN = re.compile(rb"f(?<=[<:]f)[\s>/]")

type HeaderMatcher = Callable[[Sequence[str]], int]
"""Returns the number of known columns in a header row, or 0 for any other row."""


@dataclass(frozen=True)
class Sheet:
    """The non-empty rows of a sheet, keyed by row number. All have the same length."""

    name: str
    rows: dict[int, list[str]]
    hidden_rows: frozenset[int]


@dataclass(frozen=True)
class _SheetPart:
    name: str
    is_visible: bool
    xml: bytes

    @property
    def is_sparse(self) -> bool:
        """Whether a stray cell makes the used range far larger than the content."""
        match = _DIMENSION_PATTERN.search(self.xml, endpos=4096)
        row_number, column_index = _parse_reference(match[1].decode()) if match else (0, 0)
        return row_number * (column_index + 1) > max(_SPARSE_SHEET_CELLS, len(self.xml))


def read_sheet(path: Path, match_header: HeaderMatcher) -> Sheet | None:
    """Return the sheet that has a header row, or None. Log the other sheets that have content.

    A merged cell's value is repeated in each row that it spans, and an error cell is its text.

    Raises:
        PatchIDError: If the workbook cannot be read, or several sheets have the table.
    """
    content = path.read_bytes()
    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        parts, has_placeholder_values = _read_parts(content)

        def load_sheets(*, is_sparse: bool) -> Iterator[tuple[tuple[bool, ...], Sheet]]:
            for part in parts:
                if part.is_sparse == is_sparse:
                    values = workbook.get_sheet_by_name(part.name, load_merged_cells=True)
                    sheet = _create_sheet(values, part, has_placeholder_values)
                    if rank := _rank_sheet(sheet, part, match_header):
                        yield rank, sheet

        candidates = list(load_sheets(is_sparse=False))
        # A sparse sheet can take gigabytes, so it is loaded only if no other has the table.
        if not any(has_rows and is_visible for (has_rows, _, is_visible), _ in candidates):
            candidates += load_sheets(is_sparse=True)
    except (
        CalamineError, BadZipFile, zlib.error, ElementTree.ParseError, KeyError, ValueError
    ) as error:  # fmt: skip
        raise PatchIDError(
            f"{path} cannot be read as a workbook ({error}). Save it again as .xlsx, without a "
            "password and without stray cells far from the table.",
            code="workbook-unreadable",
        ) from None
    if not candidates:
        return None
    best_rank = max(rank for rank, _ in candidates)
    sheet, *other_sheets = (sheet for rank, sheet in candidates if rank == best_rank)
    if other_sheets:
        raise PatchIDError(
            f"The sheets {sheet.name!r} and {other_sheets[0].name!r} of {path} both have the "
            "required columns. Keep only one of them.",
            code="sheet-ambiguous",
        )
    if ignored_names := [
        repr(part.name)
        for part in parts
        if part.name != sheet.name and re.search(rb"[<:]c\s", part.xml)
    ]:
        logger.warning(
            f"{path}: read the sheet {sheet.name!r}, and ignored {', '.join(ignored_names)}.",
            extra={"code": "sheets-ignored"},
        )
    return sheet


def _rank_sheet(sheet: Sheet, part: _SheetPart, match_header: HeaderMatcher) -> tuple[bool, ...]:
    """Rank a table above an empty template, a lone column name in a legend, or a hidden copy."""
    for index, cells in enumerate(sheet.rows.values(), 1):
        if column_count := match_header(cells):
            return index < len(sheet.rows), column_count > 1, part.is_visible
    return ()


def _read_parts(content: bytes) -> tuple[list[_SheetPart], bool]:
    """Return the worksheets, and whether the workbook was saved without being calculated."""
    with ZipFile(io.BytesIO(content)) as archive:
        workbook = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        targets = {
            relationship.attrib["Id"]: str(PurePosixPath("/xl", relationship.attrib["Target"]))
            for relationship in ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
            if relationship.attrib["Type"].endswith("/worksheet")
        }
        parts = [
            _SheetPart(
                sheet.attrib["name"],
                sheet.get("state", "visible") == "visible",
                archive.read(targets[value].removeprefix("/")),
            )
            for sheet in workbook.iterfind("{*}sheets/{*}sheet")
            for key, value in sheet.items()
            if key.endswith("}id") and value in targets
        ]
    flags = (element.get("fullCalcOnLoad") for element in workbook.iterfind("{*}calcPr"))
    return parts, any(flag in ("1", "true") for flag in flags)


def _create_sheet(values: CalamineSheet, part: _SheetPart, has_placeholder_values: bool) -> Sheet:
    hidden_rows, uncalculated_cells = _scan_xml(part.xml, has_placeholder_values)
    rows: dict[int, list[str]] = {}
    if values.start:
        left_padding = [""] * values.start[1]
        sheet_rows: Iterator[Sequence[object]] = values.iter_rows(preserve_errors=True)
        for row_number, cells in enumerate(sheet_rows, 1):
            if cells.count("") < len(cells):
                rows[row_number] = [*left_padding, *map(_format_cell, cells)]
    if uncalculated_cells:
        last_column = max(column for _, column in [values.end or (0, 0), *uncalculated_cells])
        row_numbers = sorted({*rows, *(row_number for row_number, _ in uncalculated_cells)})
        rows = {row_number: rows.get(row_number, []) for row_number in row_numbers}
        for row in rows.values():
            row += [""] * (last_column + 1 - len(row))
        for row_number, column_index in uncalculated_cells:
            rows[row_number][column_index] = UNCALCULATED_CELL
    _fill_merged_cells(rows, values.merged_cell_ranges)
    return Sheet(part.name, rows, frozenset(hidden_rows))


def _format_cell(cell: object) -> str:
    if isinstance(cell, str):
        return cell
    if isinstance(cell, float):
        # Excel stores 15 significant digits. A longer integer gets an exponent, which shows that
        # it was rounded.
        return f"{cell:.15G}" if cell.is_integer() else repr(cell)
    return cell.value if isinstance(cell, CellError) else str(cell)


def _fill_merged_cells(
    rows: dict[int, list[str]], ranges: Sequence[tuple[tuple[int, int], tuple[int, int]]]
) -> None:
    """Repeat each merged value downwards, in the rows that have a value of their own.

    The bounds in `ranges` are inclusive and zero-based.
    """
    width = max(map(len, rows.values()), default=0)
    for (top, left), (bottom, right) in ranges:
        if top + 1 not in rows or left >= width:
            continue
        value = rows[top + 1][left]
        right = min(right, width - 1)
        cells = [value, *[value and MERGED_CELL] * (right - left)]
        for row_number in range(top + 1, bottom + 2):
            if row_number in rows:
                rows[row_number][left : right + 1] = cells


def _scan_xml(xml: bytes, has_placeholder_values: bool) -> tuple[list[int], list[tuple[int, int]]]:
    """Return the hidden row numbers, and the (row number, column index) of uncalculated formulas.

    Args:
        has_placeholder_values: Whether a cached 0 counts as uncalculated. XlsxWriter writes it for
            every formula.
    """
    hidden_rows: list[int] = []
    uncalculated_cells: list[tuple[int, int]] = []
    if b"hidden" not in xml and not _FORMULA_PATTERN.search(xml):
        return hidden_rows, uncalculated_cells  # Parsing takes several times as long as calamine.
    row_number = 0
    for _, row in ElementTree.iterparse(io.BytesIO(xml)):
        if not row.tag.endswith("}row") or "spreadsheetml" not in row.tag:
            continue
        namespace = row.tag.removesuffix("row")
        row_number = int(row.get("r", row_number + 1))
        if row.get("hidden") in ("1", "true"):
            hidden_rows.append(row_number)
        for position, cell in enumerate(row):
            if cell.find(f"{namespace}f") is None:
                continue
            value = cell.findtext(f"{namespace}v")
            is_empty_string = value == "" and cell.get("t") == "str"
            if not (value or is_empty_string) or (value == "0" and has_placeholder_values):
                reference = cell.get("r")
                uncalculated_cells.append(
                    _parse_reference(reference) if reference else (row_number, position)
                )
        row.clear()
    return hidden_rows, uncalculated_cells


def _parse_reference(reference: str) -> tuple[int, int]:
    """Convert a reference such as `B3` to its row number and zero-based column index."""
    letters = reference.rstrip("0123456789")
    column_number = 0
    for letter in letters:
        column_number = column_number * 26 + ord(letter) - ord("A") + 1
    return int(reference.removeprefix(letters)), column_number - 1
