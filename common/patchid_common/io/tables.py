"""The reader for manifests, zones and score files: CSV and XLSX as spreadsheets export them."""

import csv
import io
import itertools
import math
import re
import unicodedata
from argparse import ArgumentTypeError
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from patchid_common.errors import PatchIDError
from patchid_common.io.columns import has_similar_values, is_similar_name
from patchid_common.io.console import logger
from patchid_common.io.workbooks import MERGED_CELL, UNCALCULATED_CELL, read_sheet

HEADER_SEARCH_LINES = 50
HEADER_SEARCH_BYTES = 2**16
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_UNSUPPORTED_SUFFIXES = (".xls", ".xlsb", ".ods", ".numbers")
TABLE_SUFFIXES = (".csv", ".tsv", *WORKBOOK_SUFFIXES, *_UNSUPPORTED_SUFFIXES)

# A column with more distinct values than this contains neither splits nor species.
_MAX_CATEGORY_COUNT = 200
_MAX_LISTED_ROWS = 5
# Exported error values are localized: #N/A is #NV in German and #N/D in Spanish.
_NOT_AVAILABLE_PATTERN = re.compile(r"#(\w/\w|NV)", re.IGNORECASE)
_ERROR_VALUE_PATTERN = re.compile(
    rf"{_NOT_AVAILABLE_PATTERN.pattern}|#[¡¿]?[^\W\d][\w/.]*[!?]|#GETTING_DATA|#{{3,}}|Err:\d{{3}}",
    re.IGNORECASE,
)
_CELL_PROBLEMS = {
    UNCALCULATED_CELL: (
        "formula-uncalculated",
        "is a formula without a stored result. Open the workbook in a spreadsheet application, "
        "recalculate it and save it.",
    ),
    MERGED_CELL: (
        "cells-merged",
        "is merged with a cell to its left. Unmerge them, and give each column its own value.",
    ),
}
_THOUSANDS_PATTERN = re.compile(r"-?[1-9]\d{0,2},\d{3}")
_FORMULA_START = re.compile(r"^(?=[=+\-@\t\r])")
_FORMULA_ESCAPE = re.compile(r"^'(?=[=+\-@\t\r])")

type _Row = tuple[int, list[str]]
"""A line number and the cells of that line."""


class InvalidCellError(ValueError):
    """An invalid cell value. `create_row_error` adds the path and the row number."""

    def __init__(self, message: str, *, code: str = "row-invalid") -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class _Table:
    """The rows above, at and below the header."""

    title_rows: Sequence[_Row]
    header: _Row
    rows: Iterable[_Row]
    hidden_rows: frozenset[int] = frozenset()


def create_row_error(
    path: Path, line_number: int, problem: str, *, code: str = "row-invalid"
) -> PatchIDError:
    """Create an error whose message starts with the path and the row number."""
    return PatchIDError(f"{path}, row {line_number}: {problem}", code=code)


def log_table_warning(path: Path, problem: str, *, code: str) -> None:
    """Log a warning about a table. The record's `code` attribute identifies it."""
    logger.warning(f"{path}: {problem}", extra={"code": code})


def format_rows(line_numbers: Sequence[int]) -> str:
    """Format the count and the first few of `line_numbers`, as in `2 row(s) (3, 7)`."""
    listed_numbers = ", ".join(map(str, line_numbers[:_MAX_LISTED_ROWS]))
    ellipsis = ", ..." if len(line_numbers) > _MAX_LISTED_ROWS else ""
    return f"{len(line_numbers)} row(s) ({listed_numbers}{ellipsis})"


def read_table(
    path: Path,
    required: Sequence[str],
    optional: Sequence[str],
    *,
    prerequisites: Mapping[str, str] | None = None,
    unused: Sequence[str] = (),
) -> Iterator[_Row]:
    """Yield the line number and the cells of each non-empty row.

    The cells are in the order of `required`, then `optional`. A missing column gives "". The
    encoding, the delimiter and the header row are detected, and a repeated header is skipped.
    Hidden rows are included. They are logged, and so are ignored columns and sheets.

    Args:
        prerequisites: Maps an optional column to the column without which it has no effect. If
            both are missing, a column that resembles the former is not an error.
        unused: Columns that are expected and have no effect, and so are not logged.

    Raises:
        PatchIDError: If the file is malformed, a column is missing, duplicated or misnamed, or a
            cell has no usable value.
    """
    column_names = [*required, *optional]
    table = _open_table(path, required, column_names)
    header = _normalize_header(table.header[1])
    column_indices = [header.index(name) if name in header else None for name in column_names]
    irrelevant_names = {
        name for name, other in (prerequisites or {}).items() if other not in header
    }
    missing_names = [name for name in optional if name not in {*header, *irrelevant_names}]
    _validate_header(path, table.header, column_names, missing_names)
    _log_ignored_title_rows(path, table, [header.index(name) for name in required])

    # The distinct values of each ignored column, until there are too many.
    ignored_values: dict[int, set[str]] = {
        index: set()
        for index, name in enumerate(header)
        if index not in column_indices and name not in unused
    }
    tracked_columns = list(ignored_values.items())
    first_index, hidden_rows = header.index(required[0]), []
    first_header_cell = table.header[1][first_index].strip()
    present_columns = [
        (position, index) for position, index in enumerate(column_indices) if index is not None
    ]
    empty_row = [""] * len(column_names)
    for line_number, cells in table.rows:
        row = empty_row.copy()
        for position, index in present_columns:
            row[position] = cells[index].strip()
        if not (text := "".join(row)):
            continue
        if first_header_cell in row[0] and _normalize_header(cells) == header:
            continue
        if "#" in text or "Err:" in text:
            _validate_cells(path, line_number, row, column_names)
        for index, values in tracked_columns:
            values.add(cells[index])
            if len(values) > _MAX_CATEGORY_COUNT:
                tracked_columns = [column for column in tracked_columns if column[0] != index]
        if line_number in table.hidden_rows:
            hidden_rows.append(line_number)
        yield line_number, row

    _report_ignored_columns(path, table.header, ignored_values, missing_names)
    if hidden_rows:
        problem = f"read {format_rows(hidden_rows)} that are hidden. To exclude them, delete them."
        log_table_warning(path, problem, code="rows-hidden")


def has_columns(path: Path, required: Sequence[str]) -> bool:
    """Return whether `path` is a text table whose header has the `required` columns."""
    with path.open("rb") as file, suppress(PatchIDError):
        return _open_text(path, file.read(HEADER_SEARCH_BYTES), required) is not None
    return False


def _open_table(path: Path, required: Sequence[str], column_names: Sequence[str]) -> _Table:
    suffix = path.suffix.casefold()
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise PatchIDError(
            f"{path}: the format {suffix} is not supported. Save the table as .xlsx or CSV.",
            code="table-format-unsupported",
        )
    if suffix in WORKBOOK_SUFFIXES:
        table = _open_workbook(path, required, column_names)
    else:
        table = _open_text(path, path.read_bytes(), required)
    if table is None:
        raise PatchIDError(
            f"{path} has no header with the columns {', '.join(required)}. Add one as the first "
            "row, or rename the columns.",
            code="header-missing",
        )
    return table


def _open_text(path: Path, content: bytes, required: Sequence[str]) -> _Table | None:
    """Find the delimiter and the header. Excel writes UTF-8, UTF-16 with a BOM or Windows-1252."""
    from bs4 import UnicodeDammit  # Slow to import, and most commands read no table.

    text = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    file = io.StringIO(text, newline="")
    first_lines = list(itertools.islice(file, HEADER_SEARCH_LINES))

    def parse_line(index: int, delimiter: str) -> _Row:
        line = first_lines[index][:HEADER_SEARCH_BYTES]
        return index + 1, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])

    def parse_rows(header_line: int, delimiter: str, width: int) -> Iterator[_Row]:
        lines = itertools.chain(first_lines[header_line:], file)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                line_number = header_line + reader.line_num
                if len(cells) != width:
                    if "".join(cells[width:]).strip():
                        problem = (
                            f"the row has more cells than the header's {width}. "
                            f"Quote cells that contain {delimiter!r}."
                        )
                        raise create_row_error(path, line_number, problem, code="too-many-cells")
                    cells = (cells + [""] * width)[:width]
                yield line_number, cells
        except csv.Error as error:
            raise PatchIDError(
                f"{path} is not valid CSV ({error}). Check its quoting.", code="csv-invalid"
            ) from None

    for index, delimiter in itertools.product(range(len(first_lines)), ",;\t|"):
        header_line, cells = header = parse_line(index, delimiter)
        if _count_known_columns(required, required, cells):
            title_rows = [parse_line(title_index, delimiter) for title_index in range(index)]
            return _Table(title_rows, header, parse_rows(header_line, delimiter, len(cells)))
    return None


def _open_workbook(
    path: Path, required: Sequence[str], column_names: Sequence[str]
) -> _Table | None:
    match_header = partial(_count_known_columns, required, column_names)
    if (sheet := read_sheet(path, match_header)) is None:
        return None
    rows = list(sheet.rows.items())
    first_index = index = next(i for i, (_, cells) in enumerate(rows) if match_header(cells))
    # Merged cells can make a header several rows high. Its last row has the column names.
    while index + 1 < len(rows) and match_header(rows[index + 1][1]):
        index += 1
    line_number, cells = rows[index]
    header = line_number, ["" if cell == MERGED_CELL else cell for cell in cells]
    return _Table(rows[:first_index], header, rows[index + 1 :], sheet.hidden_rows)


def _normalize_header(cells: Iterable[str]) -> list[str]:
    # A BOM remains where files were concatenated.
    return [cell.strip().lstrip("\ufeff").casefold() for cell in cells]


def _count_known_columns(
    required: Sequence[str], column_names: Sequence[str], cells: Sequence[str]
) -> int:
    """Return the number of `column_names` in `cells`, or 0 if one of `required` is missing."""
    header = set(_normalize_header(cells))
    return len(header.intersection(column_names)) if header.issuperset(required) else 0


def _validate_header(
    path: Path, header_row: _Row, column_names: Sequence[str], missing_names: Sequence[str]
) -> None:
    """Reject a header that has a known column twice, or only under a similar name."""
    line_number, cells = header_row
    header = _normalize_header(cells)
    if UNCALCULATED_CELL in cells:
        _validate_cells(path, line_number, [UNCALCULATED_CELL], ["header"])
    unknown_cells = [
        cell for cell, name in zip(cells, header, strict=True) if name and name not in column_names
    ]
    for name in column_names:
        if header.count(name) > 1:
            problem = f"the column {name} occurs more than once. Rename or remove the duplicate."
            raise create_row_error(path, line_number, problem, code="column-duplicate")
        for cell in unknown_cells:
            if name in missing_names and is_similar_name(cell, name):
                problem = (
                    f"the column {cell.strip()!r} would be ignored. Rename it to {name}, or "
                    "remove it."
                )
                raise create_row_error(path, line_number, problem, code="column-misnamed")


def _validate_cells(
    path: Path, line_number: int, row: Sequence[str], column_names: Sequence[str]
) -> None:
    """Reject spreadsheet errors, uncalculated formulas and cells that are merged across columns."""
    for name, cell in zip(column_names, row, strict=True):
        # A lookup of the species fails for bona fide rows. `parse_species` checks the label.
        is_missing_species = name == "attack" and is_not_available(cell)
        if _ERROR_VALUE_PATTERN.fullmatch(cell) and not is_missing_species:
            error_problem = f"contains the spreadsheet error {cell}. Correct it, or clear the cell."
            code, problem = _CELL_PROBLEMS.get(cell, ("cell-error", error_problem))
            raise create_row_error(path, line_number, f"the {name} cell {problem}", code=code)


def _log_ignored_title_rows(path: Path, table: _Table, required_indices: Sequence[int]) -> None:
    """Log the rows above the header that could be data, as after sorting with the header."""
    if line_numbers := [
        line_number
        for line_number, cells in table.title_rows
        if len(cells) == len(table.header[1])
        and MERGED_CELL not in cells
        and all(cells[index].strip() for index in required_indices)
    ]:
        problem = f"ignored {format_rows(line_numbers)} above the header in row {table.header[0]}."
        log_table_warning(path, problem, code="rows-ignored")


def _report_ignored_columns(
    path: Path, header_row: _Row, ignored_values: dict[int, set[str]], missing_names: Sequence[str]
) -> None:
    """Reject an ignored column that has the values of a missing one, and log the others."""
    line_number, header = header_row
    descriptions = []
    for index, cells in ignored_values.items():
        values = {cell.strip() for cell in cells} - {"", MERGED_CELL}
        if not values:
            continue
        description = repr(header[index].strip()) if header[index].strip() else f"no. {index + 1}"
        descriptions.append(description)
        for name in missing_names:
            if len(cells) <= _MAX_CATEGORY_COUNT and has_similar_values(
                header[index], values, name
            ):
                problem = (
                    f"the column {description} would be ignored, but its values look like those "
                    f"of {name}. Rename it to {name}, or remove it."
                )
                raise create_row_error(path, line_number, problem, code="column-misnamed")
    if descriptions:
        problem = f"ignored the column(s) {', '.join(descriptions)}."
        log_table_warning(path, problem, code="columns-ignored")


def is_not_available(cell: str) -> bool:
    """Return whether `cell` is `#N/A`, the result of a failed lookup in a spreadsheet."""
    return _NOT_AVAILABLE_PATTERN.fullmatch(cell) is not None


def normalize_identifier(cell: str) -> str:
    """Normalize case, whitespace and Unicode form (NFKC), and undo `escape_formula`."""
    text = unicodedata.normalize("NFKC", _FORMULA_ESCAPE.sub("", cell))
    return " ".join(text.casefold().split())


def escape_formula(cell: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `cell` as a formula (CSV injection)."""
    return _FORMULA_START.sub("'", cell)


class DecimalParser:
    """Parses the numbers of one file, written with decimal points or with decimal commas.

    A file that uses both is rejected, because one of them could be a thousands separator.
    """

    def __init__(self) -> None:
        self._has_comma = self._has_point = False
        self._commas_group_thousands = True

    @property
    def may_have_thousands_commas(self) -> bool:
        """Whether some numbers had a comma, and each of those had the form of `1,234`."""
        return self._has_comma and self._commas_group_thousands

    def parse(self, cell: str) -> float:
        """Parse a finite number or a percentage, or raise `InvalidCellError`."""
        text = cell
        if not text.isascii():
            text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
        if "." in text:
            self._has_point = True
        if "," in text:
            self._has_comma = True
            if self._commas_group_thousands:
                self._commas_group_thousands = bool(_THOUSANDS_PATTERN.fullmatch(text))
            text = text.replace(",", ".")
        if self._has_comma and self._has_point:
            raise InvalidCellError(
                f"the numbers up to {cell!r} mix commas and points. Use one decimal separator and "
                "no thousands separator.",
                code="decimal-separators-mixed",
            )
        try:
            value = float(text[:-1]) / 100 if text.endswith("%") else float(text)
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise InvalidCellError(
                f"{cell!r} is not a finite number. Correct it, or remove the row.",
                code="number-invalid",
            )
        return value


def parse_fraction(text: str) -> float:
    """Parse a command-line value such as `1%` or `0.01`."""
    try:
        return DecimalParser().parse(text.replace(" ", ""))
    except ValueError:
        raise ArgumentTypeError(f"expected a fraction such as 1% or 0.01, got {text!r}") from None
