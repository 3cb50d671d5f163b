"""The feature store's SQL schema, format versions and checksums.

The tables are:

- `about`: one row with the recipe, the zones, the input path, the index checksum, the revision
  (`edition`) and the salt of the history's hashes.
- `photos`: the index, with the name and the labels of each photo.
- `features`, `qualities`: the patch features and the metadata of each original photo.
- `copies`: the augmented views. `facts` has one `AUGMENTATION_DTYPE` record per view, and `vectors`
  the concatenated patch features.
- `refusals`: the reason for each rejected photo, and whether it is permanent (`lasting`).
- `checksums`: the checksums of each photo's blobs.
- `masks`: the zones that each photo's features were computed with.
- `staged`: the cardholder of each photo that an unfinished update has not yet added to the index.
- `periods`, `erasures`: see `history`.

Each commit of the index increments the revision. `since` is the first revision that contained the
photo, and `labels_since` the first in which it had its current cardholder id and split.

A store requires a local file system, because SQLite's locks are unreliable on a network one.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
from pydantic import ValidationError
from xxhash import xxh3_64_hexdigest

from patchid_client.feature_store.secure_deletion import enable_secure_deletion
from patchid_common.config.recipe import Recipe
from patchid_common.config.settings import format_validation_error
from patchid_common.errors import PatchIDError

FORMAT_VERSION = 4
DATABASE_FILE = "store.sqlite"
LOCK_FILE = "store.lock"
MODEL_LOG_FILE = "models.jsonl"

# The writer commits the transaction that this script begins.
VERSION_2_SCHEMA = """
PRAGMA page_size = 16384;
BEGIN;
CREATE TABLE about (recipe TEXT NOT NULL, source BLOB NOT NULL);
CREATE TABLE photos (
    name BLOB NOT NULL, key TEXT PRIMARY KEY, species TEXT NOT NULL, cardholder TEXT NOT NULL,
    site TEXT NOT NULL, layout TEXT NOT NULL, split TEXT NOT NULL
);
CREATE TABLE features (
    key TEXT PRIMARY KEY, patches INTEGER NOT NULL, pixels INTEGER NOT NULL,
    card_width INTEGER NOT NULL, jpeg_quality REAL NOT NULL, masked_share REAL NOT NULL,
    synthetic INTEGER NOT NULL, digest TEXT NOT NULL, vectors BLOB NOT NULL
);
CREATE TABLE refusals (key TEXT PRIMARY KEY, reason TEXT NOT NULL);
-- A separate table, because SQLite reads the whole vectors blob to reach a column after it.
CREATE TABLE qualities (
    key TEXT PRIMARY KEY, blur REAL NOT NULL, glare REAL NOT NULL, brightness REAL NOT NULL,
    document INTEGER NOT NULL, portrait INTEGER NOT NULL
);
"""
VERSION_3_MIGRATION = """
CREATE TABLE copies (key TEXT PRIMARY KEY, facts BLOB NOT NULL, vectors BLOB NOT NULL);
CREATE TABLE checksums (key TEXT PRIMARY KEY, features TEXT NOT NULL, copies TEXT NOT NULL);
ALTER TABLE about ADD COLUMN checksum TEXT;
ALTER TABLE refusals ADD COLUMN lasting INTEGER NOT NULL DEFAULT 0;
ALTER TABLE about ADD COLUMN edition INTEGER NOT NULL DEFAULT 0;
ALTER TABLE photos ADD COLUMN since INTEGER NOT NULL DEFAULT 0;
ALTER TABLE photos ADD COLUMN cardholder_since INTEGER NOT NULL DEFAULT 0;
ALTER TABLE photos ADD COLUMN added INTEGER NOT NULL DEFAULT 0;
PRAGMA user_version = 3;
"""
VERSION_4_MIGRATION = """
ALTER TABLE about ADD COLUMN zones TEXT;
ALTER TABLE about ADD COLUMN salt BLOB;
UPDATE about SET salt = randomblob(16);
CREATE TABLE masks (key TEXT PRIMARY KEY, boxes TEXT NOT NULL);
CREATE TABLE staged (key TEXT, cardholder TEXT, PRIMARY KEY (key, cardholder)) WITHOUT ROWID;
CREATE TABLE erasures (hash BLOB PRIMARY KEY, owner BLOB NOT NULL) WITHOUT ROWID;
CREATE TABLE periods (
    owner BLOB NOT NULL, photo BLOB, first_revision INTEGER NOT NULL,
    last_revision INTEGER NOT NULL, splits TEXT NOT NULL
);
-- Version 3 did not record relabelling, so the splits in all earlier revisions are unknown.
INSERT INTO periods
    SELECT DISTINCT cardholder, NULL, cardholder_since, edition - 1, '{}'
    FROM photos JOIN features USING (key), about WHERE cardholder_since < edition;
ALTER TABLE photos RENAME COLUMN cardholder_since TO labels_since;
PRAGMA user_version = 4;
"""
MIGRATIONS = VERSION_3_MIGRATION, VERSION_4_MIGRATION
"""Entry i migrates from format version i + 2."""
PER_PHOTO_TABLES = ("features", "qualities", "copies", "checksums", "refusals", "masks")
AUGMENTATION_DTYPE = np.dtype(
    [
        ("augmentation_index", "<i4"),
        ("patch_count", "<i4"),
        ("card_width", "<f4"),
        ("blur", "<f4"),
        ("brightness", "<f4"),
    ]
)

_BUSY_TIMEOUT_SECONDS = 60
_ZEROED_BLOCK_BYTES = 3072
_SELECT_PHOTOS = """
SELECT key, species, cardholder, site, layout, split,
       patches, pixels, card_width, jpeg_quality, masked_share, synthetic, digest,
       blur, glare, brightness, document, portrait
FROM photos JOIN features USING (key) JOIN qualities USING (key) ORDER BY key
"""
_SELECT_REJECTED_LABELS = (
    "SELECT species, cardholder, site, layout, split FROM photos JOIN refusals USING (key)"
)


@contextmanager
def connect_database(directory: Path) -> Iterator[sqlite3.Connection]:
    """Open the store's database, with deleted content overwritten by zeros.

    Raises:
        PatchIDError: If SQLite reports an error, also inside the `with` block.
    """
    try:
        with closing(
            sqlite3.connect(directory / DATABASE_FILE, timeout=_BUSY_TIMEOUT_SECONDS)
        ) as database:
            enable_secure_deletion(database)
            yield database
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        raise PatchIDError(
            f"Database error in the store {directory}: {error!s:.80}. Check the permissions and "
            "the free disk space. If the file is corrupt, restore a backup or prepare a new store.",
            code="store-unusable",
        ) from None


def get_photo_id(key: str) -> str:
    """Strip the anonymizer version from a key of the form `ID-VERSION`. Version 1 has no suffix."""
    return key.partition("-")[0]


def read_format_version(database: sqlite3.Connection) -> int:
    """Read the store's format version, which is 0 before the schema is created."""
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def read_recipe(database: sqlite3.Connection, directory: Path) -> Recipe | None:
    """Read the store's recipe, or return None if the schema has not been created.

    Raises:
        PatchIDError: If the format version is unsupported or the recipe is invalid.
    """
    version = read_format_version(database)
    if version == 0:
        return None
    if version > FORMAT_VERSION:
        raise PatchIDError(
            f"The store {directory} has format version {version}, but this release supports at "
            f"most {FORMAT_VERSION}. Upgrade PatchID.",
            code="store-version-too-new",
        )
    if version < 2:
        raise PatchIDError(
            f"The store {directory} has the unreleased format version {version}. Prepare a new "
            "store.",
            code="store-version-unsupported",
        )
    if (row := database.execute("SELECT recipe FROM about").fetchone()) is None:
        raise sqlite3.DatabaseError("the recipe is missing")
    try:
        return Recipe.model_validate_json(row[0])
    except ValidationError as error:
        raise PatchIDError(
            f"The store {directory} has an invalid recipe ({format_validation_error(error)}).",
            code="store-recipe-invalid",
        ) from None


def read_index_rows(database: sqlite3.Connection) -> tuple[list[sqlite3.Row], list[sqlite3.Row]]:
    """Read the rows of the photos that have features, and the labels of the rejected photos."""
    cursor = database.cursor()
    cursor.row_factory = sqlite3.Row
    photo_rows = cursor.execute(_SELECT_PHOTOS).fetchall()
    return photo_rows, cursor.execute(_SELECT_REJECTED_LABELS).fetchall()


def read_augmented_keys(database: sqlite3.Connection) -> set[str]:
    """Read the keys of the photos that have augmented views."""
    return {key for (key,) in database.execute("SELECT key FROM copies")}


def read_checksums(database: sqlite3.Connection) -> dict[str, tuple[str, str]]:
    """Read, by key, the checksums of the original's features and of the augmented views."""
    rows = database.execute("SELECT * FROM checksums")
    return {key: (original, augmented) for key, original, augmented in rows}


def compute_checksum(*blobs: bytes) -> str:
    """Compute a checksum that detects corruption, not tampering. It is cheap enough to verify on
    every read."""
    return " ".join(map(xxh3_64_hexdigest, blobs))


def compute_index_checksum(
    photo_rows: list[sqlite3.Row], rejected_rows: list[sqlite3.Row], augmented_keys: set[str]
) -> str:
    """Compute the checksum of the labels and the metadata that readers load."""
    index = (
        [(*row, row["key"] in augmented_keys) for row in photo_rows],
        sorted(map(tuple, rejected_rows), key=repr),
    )
    return compute_checksum(ascii(index).encode())


def is_valid_feature_blob(
    blob: object, value_count: int, checksums: tuple[str, str] | None
) -> bool:
    """Check that `blob` has `value_count` float32 values and matches its checksum.

    Format version 2 has no checksums, so only a wrong length or a zeroed disk block is detected.
    """
    if not isinstance(blob, bytes) or len(blob) != 4 * value_count:
        return False
    if checksums:
        return checksums[0] == compute_checksum(blob)
    return bytes(_ZEROED_BLOCK_BYTES) not in blob
