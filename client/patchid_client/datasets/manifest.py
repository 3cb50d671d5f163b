"""Reads and writes manifests: tables with one row per photo and the columns `path` and `label`."""

import csv
import os
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

from patchid_client.datasets.entries import Labels, ManifestEntry
from patchid_common.config.labels import normalize_cardholder_id, parse_species
from patchid_common.config.splits import ManifestSplit
from patchid_common.errors import PatchIDError
from patchid_common.io.columns import parse_split_name
from patchid_common.io.tables import (
    InvalidCellError,
    create_row_error,
    escape_formula,
    format_rows,
    log_table_warning,
    normalize_identifier,
    read_table,
)

_COLUMNS = ("path", "label", "attack", "cardholder", "site", "layout", "split")
_PREREQUISITES = dict.fromkeys(("attack", "cardholder", "split"), "label")


def read_manifest(path: Path, *, require_labels: bool = True) -> list[ManifestEntry]:
    """Read a manifest. Relative photo paths are resolved against its directory.

    A split that one row gives a cardholder applies to all of that cardholder's photos. If no row
    has the split `validation`, then `train` becomes `development`, which is divided later.

    Raises:
        PatchIDError: If the manifest has no rows, a row is invalid, a path is listed twice, or a
            cardholder is in two splits.
    """
    entries: list[ManifestEntry] = []
    line_by_path: dict[str, int] = {}
    split_by_cardholder: dict[str, tuple[ManifestSplit, int]] = {}
    required_count = 2 if require_labels else 1
    for line_number, cells in read_table(
        path, _COLUMNS[:required_count], _COLUMNS[required_count:], prerequisites=_PREREQUISITES
    ):
        try:
            entry = _parse_row(cells, path.parent, require_labels)
        except InvalidCellError as error:
            raise create_row_error(path, line_number, str(error), code=error.code) from None
        first_line = line_by_path.setdefault(os.path.normpath(entry.path), line_number)
        if first_line != line_number:
            problem = f"{entry.name} is already listed in row {first_line}. Remove one of the rows."
            raise create_row_error(path, line_number, problem, code="duplicate-path")
        cardholder, split = entry.labels.cardholder, entry.labels.split
        if cardholder and split:
            first_split, first_line = split_by_cardholder.setdefault(
                cardholder, (split, line_number)
            )
            if first_split != split:
                problem = (
                    f"cardholder {cardholder!r} has split={split}, but split={first_split} in row "
                    f"{first_line}, which would leak data between splits. Use one split."
                )
                raise create_row_error(path, line_number, problem, code="conflicting-splits")
        entries.append(entry)
    if not entries:
        raise PatchIDError(f"{path} lists no photos. Add one row per photo.", code="manifest-empty")

    has_validation_split = any(entry.labels.split == "validation" for entry in entries)

    def resolve_split(labels: Labels) -> Labels:
        split, _ = split_by_cardholder.get(labels.cardholder, (labels.split, 0))
        if split == "train" and not has_validation_split:
            split = "development"
        return replace(labels, split=split)

    entries = [replace(entry, labels=resolve_split(entry.labels)) for entry in entries]
    # Exporting merged cells to CSV keeps the split only in their first row.
    rows_without_split = [
        line_number
        for line_number, entry in zip(line_by_path.values(), entries, strict=True)
        if not entry.labels.split
    ]
    if 0 < len(rows_without_split) < len(entries):
        problem = f"{format_rows(rows_without_split)} have no split, so it is assigned at random."
        log_table_warning(path, problem, code="split-incomplete")
    return entries


def write_manifest(path: Path, entries: Sequence[ManifestEntry]) -> None:
    """Write a manifest that only the file's owner can read.

    Raises:
        FileExistsError: If `path` exists.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(mode=0o600, exist_ok=False)
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(_COLUMNS)
        for entry in entries:
            labels = entry.labels
            split = "train" if labels.split == "development" else labels.split
            cells = labels.species, labels.cardholder, labels.site, labels.layout, split
            label = "fake" if labels.is_attack else "real"
            writer.writerow([entry.path, label, *map(escape_formula, cells)])


def _parse_row(cells: Sequence[str], directory: Path, require_labels: bool) -> ManifestEntry:
    """Convert a row's cells, which are in the order of `_COLUMNS`, to an entry."""
    name, label, attack, cardholder_cell, *identifiers = cells
    site, layout, split_cell = map(normalize_identifier, identifiers)
    cardholder = normalize_cardholder_id(cardholder_cell)
    if not name or "\0" in name:
        raise InvalidCellError(
            "the path is empty or contains a NUL character. Correct it or remove the row.",
            code="invalid-path",
        )
    split = split_cell and parse_split_name(split_cell)
    if split_cell and not split:
        raise InvalidCellError(
            f"invalid split {split_cell!r}. Use train, validation or test.", code="invalid-split"
        )
    species = parse_species(label, attack) if require_labels or label else ""
    name = name.replace("\\", "/")
    labels = Labels(species, cardholder, site, layout, cast(ManifestSplit, split))
    photo_path = _resolve_unicode_path(directory, name)
    return ManifestEntry(name, photo_path, labels, is_labelled=bool(label))


def _resolve_unicode_path(directory: Path, name: str) -> Path:
    """Find the normalization form of `name` that exists: macOS uses NFD, spreadsheets use NFC."""
    forms = [name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)]
    return directory / next((form for form in forms if os.path.lexists(directory / form)), name)
