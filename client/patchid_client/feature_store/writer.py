"""Writes a feature store.

Features are keyed by a hash of the photo, and are committed photo by photo. The index of names and
labels is replaced in one final transaction. An interrupted run therefore keeps its computed
features and leaves the previous index intact, and renaming or relabelling recomputes nothing.
Until that transaction, new photos are staged under their cardholders, so that erasure finds them.
"""

import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple
from pathlib import Path

import numpy as np

from patchid_client.datasets.entries import Box, ImageMetadata
from patchid_client.datasets.zones import Zone
from patchid_client.feature_store.history import History
from patchid_client.feature_store.reader import PhotoRecord, ViewFeatures, read_records
from patchid_client.feature_store.schema import (
    AUGMENTATION_DTYPE,
    DATABASE_FILE,
    FORMAT_VERSION,
    LOCK_FILE,
    MIGRATIONS,
    MODEL_LOG_FILE,
    PER_PHOTO_TABLES,
    VERSION_2_SCHEMA,
    compute_checksum,
    compute_index_checksum,
    connect_database,
    get_photo_id,
    is_valid_feature_blob,
    read_augmented_keys,
    read_checksums,
    read_format_version,
    read_index_rows,
    read_recipe,
)
from patchid_client.feature_store.secure_deletion import check_integrity, wipe_deleted_data
from patchid_client.feature_store.zones import insert_mask, select_masks, select_zones, update_zones
from patchid_common.arrays import FeatureArray
from patchid_common.config.recipe import Recipe
from patchid_common.errors import PatchIDError
from patchid_common.io.files import acquire_exclusive_lock, create_private_directory

# The index checksum covers each indexed photo's metadata, so a write for such a photo invalidates
# it until the next `commit_index`.
_CLEAR_INDEX_CHECKSUM = (
    "UPDATE about SET checksum = NULL WHERE EXISTS (SELECT 1 FROM photos WHERE key = ?)"
)


class StoreWriter:
    """Exclusive write access to a store. Obtain one from `open_store_writer`."""

    def __init__(self, database: sqlite3.Connection, directory: Path) -> None:
        self._database = database
        self.history = History(database, directory)

    @property
    def is_empty(self) -> bool:
        """Whether the store has no photos, no features and no erasures to remember."""
        query = "SELECT 1 FROM photos UNION ALL SELECT 1 FROM features"
        return not self._database.execute(query).fetchone() and not self.history.has_erasures

    @property
    def source(self) -> Path:
        """The input from which the store was prepared."""
        (source,) = self._database.execute("SELECT source FROM about").fetchone()
        return Path(source.decode(errors="surrogateescape"))

    def list_records(self) -> list[PhotoRecord]:
        """List the index, sorted by name."""
        return read_records(self._database)

    def read_zones(self) -> list[Zone] | None:
        """Read the store's zones, which are None if an earlier release did not record them."""
        return select_zones(self._database)

    def save_zones(self, zones: Sequence[Zone] | None) -> None:
        with self._database as database:
            update_zones(database, zones)

    def read_masks(self) -> dict[str, tuple[Box, ...]]:
        """Read the zones that each key's features were computed with, where they are known."""
        return select_masks(self._database)

    def save_masks(self, masks: Mapping[str, tuple[Box, ...]]) -> None:
        with self._database as database:
            for key, boxes in masks.items():
                insert_mask(database, key, boxes)

    def read_cardholder_keys(self, cardholders: Iterable[str]) -> dict[str, set[str]]:
        """Read the keys of each cardholder's indexed and staged photos."""
        keys_by_id = {cardholder: set[str]() for cardholder in cardholders}
        # A photo that was staged without an id has its pixel digest as the id.
        query = (
            "SELECT key, cardholder FROM photos UNION SELECT key, "
            "coalesce(nullif(cardholder, ''), digest) FROM staged LEFT JOIN features USING (key)"
        )
        for key, cardholder in self._database.execute(query):
            if cardholder in keys_by_id:
                keys_by_id[cardholder].add(key)
        return keys_by_id

    @contextmanager
    def stage_photos(self, cardholder_by_key: Mapping[str, str]) -> Iterator[None]:
        """Record whose photos are about to be added. On exit, forget those without features."""
        with self._database as database:
            query = "INSERT OR IGNORE INTO staged VALUES (?, ?)"
            database.executemany(query, cardholder_by_key.items())
        try:
            yield
        finally:
            with self._database as database:
                database.execute("DELETE FROM staged WHERE key NOT IN (SELECT key FROM features)")

    def discard_uncommitted_photos(self, *, retain_staged: bool = False) -> int:
        """Delete the data of the photos that are not in the index, and count those with features.

        Args:
            retain_staged: Delete only the photos whose cardholder is unknown.
        """
        with self._database as database:
            if not retain_staged:
                database.execute("DELETE FROM staged")
            return self._delete_unreferenced_rows()

    def read_pixel_digests(self) -> dict[str, str]:
        """Read the pixel digest of each key that has features."""
        return dict(self._database.execute("SELECT key, digest FROM features"))

    def read_rejections(self, *, permanent_only: bool = False) -> dict[str, str]:
        """Read the reason for each rejected key."""
        query = "SELECT key, reason FROM refusals WHERE lasting >= ?"
        return dict(self._database.execute(query, [permanent_only]))

    def delete_corrupt_features(self, feature_dim: int, keys: Iterable[str]) -> int:
        """Verify the features of `keys`, delete the corrupt ones, and return their count."""
        checksums, corrupt_keys = read_checksums(self._database), []
        query = (
            "SELECT key, patches, features.vectors, facts, copies.vectors "
            "FROM features LEFT JOIN copies USING (key) WHERE key = ?"
        )
        rows = (row for key in keys for row in self._database.execute(query, [key]))
        for key, patch_count, feature_blob, *augmentation_blobs in rows:
            expected = checksums.get(key)
            augmentation_checksum = compute_checksum(
                *(blob for blob in augmentation_blobs if isinstance(blob, bytes))
            )
            is_original_valid = is_valid_feature_blob(
                feature_blob, patch_count * feature_dim, expected
            )
            if not is_original_valid or augmentation_checksum != (expected[1] if expected else ""):
                corrupt_keys.append([key])
        if not corrupt_keys:
            return 0
        with self._database as database:
            self.history.close_periods({key for (key,) in corrupt_keys}, self.read_pixel_digests())
            for table in PER_PHOTO_TABLES:
                database.executemany(f"DELETE FROM {table} WHERE key = ?", corrupt_keys)
            database.executemany(_CLEAR_INDEX_CHECKSUM, corrupt_keys)
        return len(corrupt_keys)

    def add_features(
        self,
        key: str,
        features: FeatureArray,
        metadata: ImageMetadata,
        augmented_views: Sequence[ViewFeatures] = (),
    ) -> None:
        """Store one photo's [patch_count, feature_dim] features, and clear its rejection."""
        *metadata_values, quality_values = astuple(metadata)
        feature_blob = features.astype("<f4").tobytes()
        augmentation_blobs = _encode_augmentations(augmented_views)
        with self._database as database:
            database.execute("DELETE FROM refusals WHERE key = ?", [key])
            database.execute(_CLEAR_INDEX_CHECKSUM, [key])
            database.execute(
                "INSERT INTO features VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
                (key, len(features), *metadata_values, feature_blob),
            )
            database.execute(
                "INSERT INTO qualities VALUES (?, ?, ?, ?, ?, ?)", (key, *quality_values)
            )
            if augmentation_blobs:
                database.execute("INSERT INTO copies VALUES (?, ?, ?)", (key, *augmentation_blobs))
            database.execute(
                "INSERT INTO checksums VALUES (?, ?, ?)",
                (key, compute_checksum(feature_blob), compute_checksum(*augmentation_blobs)),
            )

    def add_rejection(self, key: str, reason: str, *, is_permanent: bool) -> None:
        """Record that a photo yielded no features. It is retried unless `is_permanent`."""
        with self._database as database:
            database.execute("REPLACE INTO refusals VALUES (?, ?, ?)", (key, reason, is_permanent))
            database.execute(_CLEAR_INDEX_CHECKSUM, [key])

    def commit_index(
        self,
        source: Path,
        records: Sequence[PhotoRecord],
        *,
        erased_keys_by_id: Mapping[str, Collection[str]] | None = None,
    ) -> None:
        """Atomically replace the index with `records`, and delete the data of all other photos.

        Args:
            source: The input path that the store records.
            records: The new index.
            erased_keys_by_id: The cardholders to remember as erased, with the keys of their photos.
        """
        digests = self.read_pixel_digests()
        with self._database as database:
            for cardholder, keys in (erased_keys_by_id or {}).items():
                pixel_digests = (digests[key] for key in keys if key in digests)
                self.history.add_erasure(cardholder, [*map(get_photo_id, keys), *pixel_digests])
            first_revisions = self.history.advance_revision(records, digests)
            database.execute("UPDATE about SET source = ?", [_encode_path(str(source))])
            database.execute("DELETE FROM staged")
            database.execute("DELETE FROM photos")
            database.executemany(
                "INSERT INTO photos VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                (
                    (_encode_path(name), key, *astuple(labels), *revisions, is_appended)
                    for (name, key, labels, is_appended), revisions in zip(
                        records, first_revisions, strict=True
                    )
                ),
            )
            self._delete_unreferenced_rows()
            checksum = compute_index_checksum(
                *read_index_rows(database), read_augmented_keys(database)
            )
            database.execute("UPDATE about SET checksum = ?", [checksum])

    def _delete_unreferenced_rows(self) -> int:
        """Delete the photos that are neither indexed nor staged, and count those with features."""
        condition = "key NOT IN (SELECT key FROM photos UNION SELECT key FROM staged)"
        row_counts = {
            table: self._database.execute(f"DELETE FROM {table} WHERE {condition}").rowcount
            for table in PER_PHOTO_TABLES
        }
        return row_counts["features"]


@contextmanager
def open_store_writer(directory: Path, recipe: Recipe, source: Path) -> Iterator[StoreWriter]:
    """Lock and open the store in `directory`, or create it.

    On exit, all deleted data is overwritten, and a store that `is_empty` is removed.

    Args:
        directory: An existing store, an empty directory or a new path.
        recipe: The recipe of a new store. An existing store must have the same one.
        source: The input path that a new store records.

    Raises:
        PatchIDError: If `directory` contains other files, another process holds the lock, or the
            store is corrupt or has a different recipe.
    """
    database_path = directory / DATABASE_FILE
    is_new_directory = not directory.exists()
    if not is_new_directory and not database_path.exists() and not _is_unused(directory):
        raise PatchIDError(
            f"{directory} exists and is not a feature store. Choose another --out.",
            code="output-not-store",
        )
    create_private_directory(directory)
    is_empty = False
    locked_message = f"The store {directory} is locked by another command. Wait for it to finish."
    with acquire_exclusive_lock(directory / LOCK_FILE, locked_message, code="store-locked"):
        try:
            if not database_path.exists():
                database_path.touch(mode=0o600)
            with connect_database(directory) as database:
                _validate_store(database, directory, recipe)
                try:
                    _migrate_schema(database, recipe, source)
                    writer = StoreWriter(database, directory)
                    try:
                        yield writer
                    finally:
                        is_empty = writer.is_empty
                finally:
                    wipe_deleted_data(database, database_path)
        finally:
            if is_empty:
                database_path.unlink()
                (directory / LOCK_FILE).unlink()
                (directory / MODEL_LOG_FILE).unlink(missing_ok=True)
                if is_new_directory:
                    directory.rmdir()


def _is_unused(path: Path) -> bool:
    """Check that `path` is a directory with at most a store's auxiliary files."""
    return path.is_dir() and {child.name for child in path.iterdir()} <= {LOCK_FILE, MODEL_LOG_FILE}


def _validate_store(database: sqlite3.Connection, directory: Path, recipe: Recipe) -> None:
    existing_recipe = read_recipe(database, directory)
    check_integrity(database)
    if existing_recipe and (differences := existing_recipe.describe_differences(recipe)):
        raise PatchIDError(
            f"The store {directory} has a different recipe ({differences}). Repeat the options "
            "that created it, or choose another --out.",
            code="recipe-mismatch",
        )


def _migrate_schema(database: sqlite3.Connection, recipe: Recipe, source: Path) -> None:
    """Create the schema of a new store, or migrate that of an existing one."""
    version = read_format_version(database)
    if not version:
        database.executescript(VERSION_2_SCHEMA + "".join(MIGRATIONS))
        database.execute(
            "INSERT INTO about (recipe, source, zones, salt) VALUES (?, ?, '[]', randomblob(16))",
            (recipe.model_dump_json(), _encode_path(str(source))),
        )
        database.commit()
    elif version < FORMAT_VERSION:
        # FULL truncates the file after a deletion, without overwriting the released pages.
        # INCREMENTAL never does so by itself, and unlike NONE it needs no `VACUUM` to take effect.
        database.execute("PRAGMA auto_vacuum = INCREMENTAL")
        database.executescript(f"BEGIN IMMEDIATE; {''.join(MIGRATIONS[version - 2 :])} COMMIT;")


def _encode_augmentations(views: Sequence[ViewFeatures]) -> tuple[bytes, ...]:
    """Encode the `facts` and `vectors` blobs of the `copies` table, or none if `views` is empty."""
    if not views:
        return ()
    view_records = [
        (view.augmentation_index, len(view.features), view.card_width, view.blur, view.brightness)
        for view in views
    ]
    feature_blob = b"".join(view.features.astype("<f4").tobytes() for view in views)
    return np.array(view_records, AUGMENTATION_DTYPE).tobytes(), feature_blob


def _encode_path(path: str) -> bytes:
    """Encode a path as a blob, because SQLite's TEXT requires valid Unicode and paths do not."""
    return path.encode(errors="surrogateescape")
