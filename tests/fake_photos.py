"""Text files that `prepare` accepts as photos, with features that can be found in a store's bytes.

A file contains `PIXELS`, or `PIXELS|ENCODING` for a re-encoded copy of the same pixels.
"""

import hashlib
import sqlite3
from contextlib import closing

import numpy as np

from patchid_client.datasets.entries import ImageMetadata
from patchid_client.datasets.inputs import PhotoOptions
from patchid_client.imaging.errors import UnusablePhotoError
from patchid_client.preprocessing.prepare import prepare_store
from stores import RECIPE

CROPPED_PREFIX = "cropped"
"""Such a photo shows a part of a card, and is rejected if it has zones."""


def get_feature_marker(pixels, zones=()):
    """Return the 16 bytes that a photo's features repeat, so that any remnant contains them."""
    seed = list(hashlib.sha256(repr((pixels, zones)).encode()).digest())
    return np.random.default_rng(seed).normal(size=4).astype("<f4").tobytes()


def embed_entries(entries, recipe, *_):
    """Replaces `prepare._embed_entries`. Rows of different sizes exercise SQLite's balancing."""
    for entry in entries:
        pixels = entry.path.read_text().partition("|")[0]
        if entry.zones and pixels.startswith(CROPPED_PREFIX):
            yield UnusablePhotoError("not-an-id", "The zones cannot be placed.")
            continue
        digest = hashlib.sha256(pixels.encode()).hexdigest()
        patch_count = 1 + int(digest, 16) % (40_000 // (4 * recipe.feature_dim))
        values = np.frombuffer(get_feature_marker(pixels, entry.zones), "<f4")
        features = np.resize(values, (patch_count, recipe.feature_dim))
        yield features, ImageMetadata(1, 1, 90, 0, True, digest), []


class FakePhotoStore:
    """Prepares `directory / "store"`. Inputs map the content of each photo to its cardholder."""

    def __init__(self, directory):
        self.directory, self.path = directory, directory / "store"

    def write_manifest(self, cardholder_by_content, name="manifest.csv"):
        rows = ["path,label,cardholder"]
        for content, cardholder in cardholder_by_content.items():
            file_name = f"{content.replace('|', '.')}.jpg"
            (self.directory / file_name).write_text(content)
            rows.append(f"{file_name},real,{cardholder}")
        (self.directory / name).write_text("\n".join(rows))
        return self.directory / name

    def write_zones(self, *boxes):
        """Write a zones file. Without `boxes`, it declares that there are none."""
        rows = ["," + ",".join(map(str, box)) for box in boxes] or ["any,,,,"]
        path = self.directory / "zones.csv"
        path.write_text("\n".join(["layout,left,top,right,bottom", *rows]))
        return path

    def prepare(self, cardholder_by_content, mode="update", *, boxes=None, readmit=()):
        name = "batch.csv" if mode == "add" else "manifest.csv"
        options = PhotoOptions(
            zones=None if boxes is None else self.write_zones(*boxes), distinct_cardholders=True
        )
        manifest_path = self.write_manifest(cardholder_by_content, name)
        return prepare_store(manifest_path, self.path, RECIPE, options, mode=mode, readmit=readmit)

    def read_bytes(self):
        return b"".join(path.read_bytes() for path in self.path.iterdir())

    def has_features(self, pixels, zones=()):
        return get_feature_marker(pixels, zones) in self.read_bytes()

    def downgrade_to_version_3(self):
        with closing(sqlite3.connect(self.path / "store.sqlite")) as database:
            database.executescript(
                "DROP TABLE masks; DROP TABLE staged; DROP TABLE erasures; DROP TABLE periods;"
                "ALTER TABLE about DROP COLUMN zones; ALTER TABLE about DROP COLUMN salt;"
                "ALTER TABLE photos RENAME COLUMN labels_since TO cardholder_since;"
                "UPDATE photos SET cardholder_since = since;"
                "PRAGMA user_version = 3; PRAGMA auto_vacuum = FULL; VACUUM"
            )
