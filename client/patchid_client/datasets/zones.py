"""Zones: fixed areas of a document layout that are masked in addition to the detected regions."""

from dataclasses import dataclass, replace
from pathlib import Path

from patchid_client.datasets.entries import Box, ManifestEntry
from patchid_common.errors import PatchIDError
from patchid_common.io.tables import (
    DecimalParser,
    InvalidCellError,
    create_row_error,
    log_table_warning,
    normalize_identifier,
    read_table,
)


@dataclass(frozen=True)
class Zone:
    """One row of a zones file."""

    layout: str
    """Empty if the zone applies to all layouts."""
    box: Box | None
    """None declares that the layout needs no zone."""


def read_zones(path: Path) -> list[Zone]:
    """Read a table with the columns `left`, `top`, `right`, `bottom` and optionally `layout`.

    Raises:
        PatchIDError: If the table has no rows, or a row is not a box inside the card.
    """
    zones, decimal_parser = [], DecimalParser()
    rows = read_table(path, ["left", "top", "right", "bottom"], ["layout"])
    for line_number, (*coordinates, layout) in rows:
        if not any(coordinates):
            zones.append(Zone(normalize_identifier(layout), None))
            continue
        try:
            left, top, right, bottom = map(decimal_parser.parse, coordinates)
        except InvalidCellError as error:
            raise create_row_error(path, line_number, str(error), code=error.code) from None
        if not (0 <= left < right <= 1 and 0 <= top < bottom <= 1):
            problem = (
                f"invalid box (left={left:g}, top={top:g}, right={right:g}, bottom={bottom:g}). "
                "Use fractions from 0 to 1, with left < right and top < bottom."
            )
            raise create_row_error(path, line_number, problem, code="invalid-zone")
        zones.append(Zone(normalize_identifier(layout), (left, top, right, bottom)))
    if not zones:
        raise PatchIDError(
            f"{path} lists no zones. Add one row per zone, or omit --zones.", code="zones-empty"
        )
    # An empty box is also what remains of merged cells after an export to CSV.
    masked_layouts = {zone.layout for zone in zones if zone.box}
    if unmasked_layouts := sorted({zone.layout for zone in zones} - masked_layouts):
        problem = f"the layout(s) {', '.join(map(repr, unmasked_layouts))} have an empty box."
        log_table_warning(path, f"{problem} No zones are defined for them.", code="layout-no-zones")
    return zones


def apply_zones(entries: list[ManifestEntry], zones_path: Path | None) -> list[ManifestEntry]:
    """Apply `assign_zones` with the zones in `zones_path`, if it is not None."""
    return entries if zones_path is None else assign_zones(entries, read_zones(zones_path))


def assign_zones(entries: list[ManifestEntry], zones: list[Zone]) -> list[ManifestEntry]:
    """Attach to each entry the zones of its layout.

    A layout that `zones` does not list may be misspelled, so it receives every zone.
    """
    known_layouts = {zone.layout for zone in zones} - {""}

    def select_boxes(layout: str) -> tuple[Box, ...]:
        return tuple(
            zone.box
            for zone in zones
            if zone.box and (layout not in known_layouts or zone.layout in ("", layout))
        )

    return [replace(entry, zones=select_boxes(entry.labels.layout)) for entry in entries]
