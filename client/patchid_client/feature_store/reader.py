"""Reads a feature store: one SQLite file in a directory that only its owner can access."""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from patchid_client.datasets.entries import ImageMetadata, Labels
from patchid_client.feature_store.schema import (
    AUGMENTATION_DTYPE,
    DATABASE_FILE,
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
from patchid_common.arrays import BoolArray, FeatureArray, IntArray
from patchid_common.config.recipe import Recipe
from patchid_common.errors import PatchIDError
from patchid_common.model.quality_checks import ImageQuality

MAX_CACHED_STORE_BYTES = 200 * 10**6
READ_BATCH_SIZE = 32
"""The number of photos that are read in one transaction."""
_SELECT_USED_BYTES = """
SELECT (page_count - freelist_count) * page_size
FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""


@dataclass(frozen=True)
class StoredPhoto:
    """A photo whose features are in the store."""

    key: str
    labels: Labels
    patch_count: int
    metadata: ImageMetadata
    has_augmentations: bool = False
    first_revision: int = 0
    """The first revision of the store that contained the photo."""


class PhotoRecord(NamedTuple):
    """A row of the store's index. The photo may have been rejected, and then has no features."""

    name: str
    key: str
    labels: Labels
    is_appended: bool = False
    """Whether the photo was appended with `--add`, rather than listed by a complete input."""

    @property
    def photo_id(self) -> str:
        return get_photo_id(self.key)


@dataclass(frozen=True)
class ViewFeatures:
    """The patch features of an original photo, or of one augmented view of it."""

    augmentation_index: int | None
    """An index into `AUGMENTATION_TYPES`, or None for the original."""
    features: FeatureArray
    """Shape [patch_count, feature_dim]."""
    card_width: float
    blur: float
    brightness: float


@dataclass(frozen=True)
class Arrays:
    """A store's content as arrays with one row per patch. Like the store, it is personal data."""

    features: FeatureArray
    """Shape [patch_count, feature_dim]."""
    attack: BoolArray
    photo: IntArray
    """The index of the patch's view. Each original and each augmented view has a distinct index."""
    cardholder: NDArray[np.str_]
    site: NDArray[np.str_]
    species: NDArray[np.str_]
    """Empty for bona fide."""
    changed: BoolArray
    """Whether the patch is from an augmented view."""


class Store:
    """A read-only feature store.

    Args:
        path: The store's directory. A leading `~` is expanded.

    Attributes:
        recipe: The preprocessing configuration that produced the features.
        photos: The photos that have features, sorted by key.
        rejected: The labels of the photos that yielded no patches. They count as cannot-assess.
        revision: A counter that each update of the index increments.
        is_cached: Whether the store is small enough to keep features in memory once they are read.

    Raises:
        PatchIDError: If the store is missing, incomplete, empty, corrupt or of an unsupported
            version.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        # `Path.expanduser` would raise RuntimeError for a name such as `~backup`.
        self.directory = directory = Path(os.path.expanduser(path))  # noqa: PTH111
        if not is_store(directory):
            raise PatchIDError(
                f"{directory.absolute()} is not a feature store. Create one with "
                "`patchid prepare`.",
                code="store-not-found",
            )
        augmented_keys: set[str] = set()
        first_revisions: dict[str, int] = {}
        self._checksums: dict[str, tuple[str, str]] = {}
        self.revision = 0
        with connect_database(directory) as database:
            database.execute("BEGIN")
            recipe = read_recipe(database, directory)
            photo_rows, rejected_rows = read_index_rows(database) if recipe else ([], [])
            # Format version 2 has no augmentations, checksums or revisions. It is not migrated.
            if recipe and read_format_version(database) > 2:
                augmented_keys = read_augmented_keys(database)
                self._checksums = read_checksums(database)
                first_revisions = dict(
                    database.execute("SELECT key, since FROM photos WHERE since")
                )
                expected_checksum, self.revision = database.execute(
                    "SELECT checksum, edition FROM about"
                ).fetchone()
                checksum = compute_index_checksum(photo_rows, rejected_rows, augmented_keys)
                if expected_checksum not in (None, checksum):
                    raise self._create_corruption_error("the photo index")
            if not photo_rows and _has_erasures(database):
                raise PatchIDError(
                    f"The store {directory} is empty, because its cardholders were erased. Add "
                    "photos with `patchid prepare`.",
                    code="store-empty",
                )
            (used_bytes,) = database.execute(_SELECT_USED_BYTES).fetchone()
        if not recipe or not photo_rows:
            raise PatchIDError(
                f"The store {directory} is incomplete. Run `patchid prepare` again to resume.",
                code="store-incomplete",
            )
        self.recipe = recipe
        self.photos = [
            _parse_photo_row(row, row["key"] in augmented_keys, first_revisions.get(row["key"], 0))
            for row in photo_rows
        ]
        self.rejected = [Labels(*row) for row in rejected_rows]
        self.is_cached = used_bytes <= MAX_CACHED_STORE_BYTES
        self._view_cache: dict[tuple[str, bool], list[ViewFeatures]] = {}

    @property
    def species(self) -> tuple[str, ...]:
        """The attack species, sorted by name."""
        return tuple(sorted({photo.labels.species for photo in self.photos} - {""}))

    @property
    def synthetic(self) -> bool:
        """Whether any photo is a synthetic specimen."""
        return any(photo.metadata.synthetic for photo in self.photos)

    def require_unchanged(self) -> None:
        """Raise `PatchIDError` if the photos or their labels have changed since this was opened."""
        if Store(self.directory).photos != self.photos:
            raise self._create_modification_error()

    def get_feature_checksum(self, photo: StoredPhoto) -> object:
        """Return a value that changes with the photo's features. Format 2 has only its key."""
        return self._checksums.get(photo.key, photo.key)

    def list_records(self) -> list[tuple[PhotoRecord, str | None]]:
        """List every photo, sorted by name, with the reason for its rejection or None."""
        with connect_database(self.directory) as database:
            reasons = dict(database.execute("SELECT key, reason FROM refusals"))
            return [(record, reasons.get(record.key)) for record in read_records(database)]

    def to_arrays(self, *, copies: bool = False) -> Arrays:
        """Load the features and the labels of all patches.

        Args:
            copies: Whether to include the augmented views in addition to the original photos.
        """
        photo_views = self.read_views(self.photos, include_augmentations=copies)
        labelled_views = [
            (photo.labels, view)
            for photo, views in zip(self.photos, photo_views, strict=True)
            for view in views
        ]
        view_labels, views = zip(*labelled_views, strict=True)
        view_indices = np.arange(len(views)).repeat([len(view.features) for view in views])

        def repeat_per_patch(view_values: Sequence[object]) -> NDArray[Any]:
            return np.array(view_values)[view_indices]

        return Arrays(
            features=np.concatenate([view.features for view in views]),
            attack=repeat_per_patch([labels.is_attack for labels in view_labels]),
            photo=view_indices,
            cardholder=repeat_per_patch([labels.cardholder for labels in view_labels]),
            site=repeat_per_patch([labels.site for labels in view_labels]),
            species=repeat_per_patch([labels.species for labels in view_labels]),
            changed=repeat_per_patch([view.augmentation_index is not None for view in views]),
        )

    def read_features(self, photos: Sequence[StoredPhoto]) -> Iterator[FeatureArray]:
        """Yield the [patch_count, feature_dim] array of each original photo."""
        return (views[0].features for views in self.read_views(photos, include_augmentations=False))

    def read_views(
        self, photos: Sequence[StoredPhoto], *, include_augmentations: bool
    ) -> Iterator[list[ViewFeatures]]:
        """Yield the views of each photo: first the original, then the requested augmentations.

        Raises:
            PatchIDError: If the features are corrupt, or were deleted after the store was opened.
        """
        if not self.is_cached:
            return self._stream_views(photos, include_augmentations)
        cache = self._view_cache
        if uncached := [
            photo for photo in photos if (photo.key, include_augmentations) not in cache
        ]:
            cache_keys = ((photo.key, include_augmentations) for photo in uncached)
            loaded_views = self._stream_views(uncached, include_augmentations)
            cache.update(zip(cache_keys, loaded_views, strict=True))
        return (cache[photo.key, include_augmentations] for photo in photos)

    def _stream_views(
        self, photos: Sequence[StoredPhoto], include_augmentations: bool
    ) -> Iterator[list[ViewFeatures]]:
        with connect_database(self.directory) as database:
            for start in range(0, len(photos), READ_BATCH_SIZE):
                batch = photos[start : start + READ_BATCH_SIZE]
                keys = [photo.key for photo in batch]
                augmented_keys = [
                    photo.key
                    for photo in batch
                    if include_augmentations and photo.has_augmentations
                ]
                # End the transaction before yielding, so that a slow consumer blocks no writer.
                with database:
                    database.execute("BEGIN")
                    originals = self._read_blobs(database, "features", "NULL", keys)
                    augmentations = self._read_blobs(database, "copies", "facts", augmented_keys)
                for photo in batch:
                    views = [self._decode_original(photo, originals[photo.key][1])]
                    if photo.key in augmentations:
                        views += self._decode_augmentations(photo, *augmentations[photo.key])
                    yield views

    def _read_blobs(
        self, database: sqlite3.Connection, table: str, column: str, keys: Sequence[str]
    ) -> dict[str, tuple[Any, bytes]]:
        """Read `column` and the `vectors` blob for each key. Blob I/O saves one memory copy."""
        # Neither memory mapping nor another cache size makes SQLite read these faster.
        rows: dict[str, tuple[Any, bytes]] = {}
        if not keys:
            return rows
        placeholders = ",".join("?" * len(keys))
        query = f"SELECT key, rowid, {column} FROM {table} WHERE key IN ({placeholders})"
        for key, row_id, value in database.execute(query, keys).fetchall():
            with database.blobopen(table, "vectors", row_id, readonly=True) as blob:
                rows[key] = value, blob.read()
        if rows.keys() != set(keys):
            raise self._create_modification_error()
        return rows

    def _decode_original(self, photo: StoredPhoto, feature_blob: bytes) -> ViewFeatures:
        value_count = photo.patch_count * self.recipe.feature_dim
        if not is_valid_feature_blob(feature_blob, value_count, self._checksums.get(photo.key)):
            raise self._create_corruption_error("the features of a photo")
        features = np.frombuffer(feature_blob, "<f4").reshape(photo.patch_count, -1)
        card_width, quality = photo.metadata.card_width, photo.metadata.quality
        return ViewFeatures(None, features, card_width, quality.blur, quality.brightness)

    def _decode_augmentations(
        self, photo: StoredPhoto, metadata_blob: bytes, feature_blob: bytes
    ) -> Iterator[ViewFeatures]:
        checksums = self._checksums.get(photo.key)
        if checksums is None or checksums[1] != compute_checksum(metadata_blob, feature_blob):
            raise self._create_corruption_error("the augmented views of a photo")
        remaining = np.frombuffer(feature_blob, "<f4").reshape(-1, self.recipe.feature_dim)
        view_records = np.frombuffer(metadata_blob, AUGMENTATION_DTYPE).tolist()
        for augmentation_index, patch_count, *measurements in view_records:
            yield ViewFeatures(augmentation_index, remaining[:patch_count], *measurements)
            remaining = remaining[patch_count:]

    def _create_modification_error(self) -> PatchIDError:
        return PatchIDError(
            f"The store {self.directory} was modified while it was being read. Retry after the "
            "update has finished.",
            code="store-changed",
        )

    def _create_corruption_error(self, component: str) -> PatchIDError:
        return PatchIDError(
            f"The store {self.directory} is corrupt: the integrity check failed for {component}. "
            "Run `patchid prepare` again to repair it from the photos, or restore a backup.",
            code="store-corrupt",
        )


def is_store(directory: Path) -> bool:
    """Check whether `directory` contains a store's database, without validating it."""
    return (directory / DATABASE_FILE).is_file()


def read_store_recipe(directory: Path) -> Recipe:
    """Read a store's recipe. Unlike `Store`, this accepts an incomplete or empty store."""
    try:
        return Store(directory).recipe
    except PatchIDError as error:
        if error.code in ("store-incomplete", "store-empty"):
            with connect_database(directory) as database:
                if recipe := read_recipe(database, directory):
                    return recipe
        raise


def is_emptied_store(directory: Path) -> bool:
    """Check whether `directory` is a store from which all features were erased."""
    if not is_store(directory):
        return False
    with connect_database(directory) as database:
        query = "SELECT 1 FROM photos JOIN features USING (key)"
        return _has_erasures(database) and not database.execute(query).fetchone()


def open_store(directory: Path) -> Store:
    """Open a store, and return the same instance on later calls until its database changes."""
    if not is_store(directory):
        return Store(directory)
    status = (directory / DATABASE_FILE).stat()
    return _open_cached_store(directory, status.st_ino, status.st_size, status.st_ctime_ns)


@lru_cache(maxsize=1)
def _open_cached_store(directory: Path, *file_signature: object) -> Store:
    return Store(directory)


clear_store_cache = _open_cached_store.cache_clear


def read_records(database: sqlite3.Connection) -> list[PhotoRecord]:
    """Read the index, sorted by name."""
    added_column = "added" if read_format_version(database) > 2 else "0"
    query = (
        f"SELECT name, key, {added_column}, species, cardholder, site, layout, split "
        "FROM photos ORDER BY name, key"
    )
    return [
        PhotoRecord(name.decode(errors="surrogateescape"), key, Labels(*labels), bool(is_appended))
        for name, key, is_appended, *labels in database.execute(query)
    ]


def _has_erasures(database: sqlite3.Connection) -> bool:
    query = "SELECT 1 FROM erasures"
    return read_format_version(database) >= 4 and bool(database.execute(query).fetchone())


def _parse_photo_row(row: sqlite3.Row, has_augmentations: bool, first_revision: int) -> StoredPhoto:
    def select_columns(record_type: Any) -> dict[str, Any]:
        names = (field.name for field in fields(record_type) if field.name != "quality")
        return {name: row[name] for name in names}

    quality = ImageQuality(**select_columns(ImageQuality))
    metadata = ImageMetadata(**select_columns(ImageMetadata), quality=quality)
    labels = Labels(**select_columns(Labels))
    return StoredPhoto(
        row["key"], labels, row["patches"], metadata, has_augmentations, first_revision
    )
