"""A store's zones, which apply to every photo that is added to it or recomputed."""

import sqlite3
from collections.abc import Sequence
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from patchid_client.datasets.entries import Box
from patchid_client.datasets.zones import Zone, read_zones
from patchid_client.feature_store.schema import connect_database, read_format_version
from patchid_common.errors import PatchIDError

_ZONES_ADAPTER = TypeAdapter(list[tuple[str, Box | None]])
_BOXES_ADAPTER = TypeAdapter(tuple[Box, ...])


def read_store_zones(directory: Path) -> list[Zone] | None:
    """Read the zones of the store in `directory`, without modifying it. See `select_zones`."""
    with connect_database(directory) as database:
        return select_zones(database) if read_format_version(database) >= 4 else None


def require_store_zones(directory: Path, zones_path: Path) -> None:
    """Raise `PatchIDError` unless the store in `directory` has every zone in `zones_path`."""
    if not set(read_zones(zones_path)) <= set(read_store_zones(directory) or ()):
        raise PatchIDError(
            f"The store {directory} does not have the zones in {zones_path}, and features cannot "
            "be masked afterwards. First prepare its photos again with --zones.",
            code="zones-not-applied",
        )


def select_zones(database: sqlite3.Connection) -> list[Zone] | None:
    """Return the store's zones, or None if an earlier release did not record them."""
    (text,) = database.execute("SELECT zones FROM about").fetchone()
    return None if text is None else [Zone(*row) for row in _parse_json(_ZONES_ADAPTER, text)]


def update_zones(database: sqlite3.Connection, zones: Sequence[Zone] | None) -> None:
    rows = [(zone.layout, zone.box) for zone in zones or ()]
    text = None if zones is None else _ZONES_ADAPTER.dump_json(rows).decode()
    database.execute("UPDATE about SET zones = ?", [text])


def select_masks(database: sqlite3.Connection) -> dict[str, tuple[Box, ...]]:
    """Return the zones that each key's features were computed with, where they are known."""
    rows = database.execute("SELECT key, boxes FROM masks").fetchall()
    boxes_by_text = {text: _parse_json(_BOXES_ADAPTER, text) for text in {row[1] for row in rows}}
    return {key: boxes_by_text[text] for key, text in rows}


def insert_mask(database: sqlite3.Connection, key: str, boxes: tuple[Box, ...]) -> None:
    text = _BOXES_ADAPTER.dump_json(boxes).decode()
    database.execute("INSERT OR IGNORE INTO masks VALUES (?, ?)", (key, text))


def _parse_json[Value](adapter: TypeAdapter[Value], text: str) -> Value:
    try:
        return adapter.validate_json(text)
    except ValidationError:
        raise sqlite3.DatabaseError("the zones are corrupt") from None
