"""Remembers how relabelled and removed photos were used, and which cardholders were erased.

A cardholder's split is a hash of their id, so the index cannot tell how a model used a photo that
has since been relabelled or removed. Each such change therefore closes a `Period`.

An id is stored as text only while it is in the index, and as a salted scrypt hash afterwards. A
removed photo is stored as a keyed hash of its pixel digest. The salt is in the store, so whoever
can read the store can still test a guessed id, or a photo that they possess.
"""

import hashlib
import hmac
import json
import sqlite3
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from patchid_client.feature_store.model_log import ModelRecord, read_model_log
from patchid_client.feature_store.reader import PhotoRecord
from patchid_common.config.splits import TEST, TRAIN, VALIDATION, ManifestSplit

SCRYPT_COST = 2**11
"""Part of the store's format. A batch hashes each new id, which must stay cheaper than a photo."""
_SELECT_PERIODS = "SELECT owner, photo, first_revision, last_revision, splits FROM periods"


class Usage(IntEnum):
    """How a model used a cardholder's photos, from the most to the least severe."""

    TRAINED = 0
    UNKNOWN = 1
    VALIDATED = 2
    TESTED = 3


_USAGE_BY_SPLIT = {TRAIN: Usage.TRAINED, VALIDATION: Usage.VALIDATED, TEST: Usage.TESTED}


class Period(NamedTuple):
    """A row of `periods`: past revisions in which a photo had one cardholder id and split."""

    owner: str | bytes
    """The current id of the photo's cardholder, or its hash if it is no longer in the index."""
    photo: bytes | None
    """None for a period that precedes format version 4, which covers a whole cardholder."""
    first_revision: int
    last_revision: int
    splits: str
    """JSON that maps the `training_key` of each model logged by then to the photo's split."""


class _IndexRow(NamedTuple):
    identity: str
    """The pixel digest, or the key of a photo without features."""
    has_features: bool
    cardholder: str
    split: ManifestSplit
    since: int
    labels_since: int


class History:
    """The `periods` and `erasures` tables. The caller controls the transaction."""

    def __init__(self, database: sqlite3.Connection, directory: Path) -> None:
        self._database, self._directory = database, directory
        (self._salt,) = database.execute("SELECT salt FROM about").fetchone()
        self._cardholder_hashes: dict[str, bytes] = {}

    @property
    def has_erasures(self) -> bool:
        return self._has_row("SELECT 1 FROM erasures")

    def is_erased_cardholder(self, cardholder: str) -> bool:
        return self.has_erasures and self._is_erased(self._hash_cardholder(cardholder))

    def is_erased_photo(self, identifier: str) -> bool:
        """Check whether a photo id or a pixel digest belongs to an erased cardholder."""
        return self._is_erased(self._hash_photo(identifier))

    def is_former_cardholder(self, cardholder: str) -> bool:
        """Check whether `cardholder` was erased, or was removed from the index by an update."""
        return self.is_erased_cardholder(cardholder) or bool(self._read_periods_of(cardholder))

    def has_erased_cardholder_in_revision(self, revision: int) -> bool:
        """Check whether that revision had features of a cardholder who has since been erased."""
        return self._has_row(
            "SELECT 1 FROM periods JOIN erasures ON periods.owner = hash "
            "WHERE ? BETWEEN first_revision AND last_revision",
            revision,
        )

    def find_affected_models(self, cardholders: Iterable[str]) -> list[tuple[ModelRecord, Usage]]:
        """List the logged models that used `cardholders`, who must no longer be in the index."""
        periods = [period for name in cardholders for period in self._read_periods_of(name)]
        period_splits = [(period, json.loads(period.splits)) for period in periods]
        affected: dict[tuple[str, str], tuple[ModelRecord, Usage]] = {}
        for record in read_model_log(self._directory):
            model_key = record.model, record.path
            if usages := [
                _USAGE_BY_SPLIT.get(splits.get(record.training_key), Usage.UNKNOWN)
                for period, splits in period_splits
                if record.is_within_revisions(period.first_revision, period.last_revision)
            ]:
                _, previous_usage = affected.get(model_key, (record, Usage.TESTED))
                affected[model_key] = record, min(previous_usage, *usages)
        return list(affected.values())

    def add_erasure(self, cardholder: str, photo_identifiers: Iterable[str]) -> None:
        """Remember an erased cardholder, and the photo ids and pixel digests of their photos."""
        owner = self._hash_cardholder(cardholder)
        hashes = [owner, *map(self._hash_photo, photo_identifiers)]
        hashes += [period.photo for period in self._read_periods_of(cardholder) if period.photo]
        self._database.executemany(
            "REPLACE INTO erasures VALUES (?, ?)", ((value, owner) for value in hashes)
        )

    def close_periods(self, keys: Collection[str], digests: Mapping[str, str]) -> None:
        """Record the usage of indexed photos whose features are about to be deleted."""
        rows = [row for key, row in self._read_index(digests).items() if key in keys]
        self._insert_periods(self._create_periods(rows))

    def advance_revision(
        self, records: Sequence[PhotoRecord], digests: Mapping[str, str]
    ) -> list[tuple[int, int]]:
        """Record the changes from the index to `records`, which are about to replace it.

        Photos are matched by pixel digest, so that relabelling and recomputing keep their history.

        Returns:
            The `since` and `labels_since` columns of each record.
        """
        old_rows = {row.identity: row for row in self._read_index(digests).values()}
        new_records = {digests.get(record.key, record.key): record for record in records}
        unchanged_rows = {
            identity: row
            for identity, record in new_records.items()
            if (row := old_rows.get(identity))
            and (row.cardholder, row.split) == (record.labels.cardholder, record.labels.split)
        }
        changed_rows = [row for row in old_rows.values() if row.identity not in unchanged_rows]
        self._insert_periods(self._create_periods(changed_rows))
        self._update_owners(old_rows, new_records)
        self._delete_erasures(old_rows, new_records)
        self._database.execute("UPDATE about SET edition = edition + ?", [bool(old_rows)])
        revision = self._read_revision()
        return [
            (
                old_rows[identity].since if identity in old_rows else revision,
                unchanged_rows[identity].labels_since if identity in unchanged_rows else revision,
            )
            for identity in (digests.get(record.key, record.key) for record in records)
        ]

    def _create_periods(self, rows: Iterable[_IndexRow]) -> list[Period]:
        """End the current period of each row that has features, at the current revision."""
        if not (rows := [row for row in rows if row.has_features]):
            return []
        revision = self._read_revision()
        row_splits: list[dict[str, int]] = [{} for _ in rows]
        trainings = {record.training_key: record for record in read_model_log(self._directory)}
        for training_key, record in trainings.items():
            if record.split is None or record.edition is None:
                continue
            splits = record.split.assign_splits(
                [row.cardholder for row in rows], [row.split for row in rows]
            )
            for row, splits_by_training, split in zip(rows, row_splits, splits, strict=True):
                if record.is_within_revisions(row.labels_since, revision):
                    splits_by_training[training_key] = int(split)
        photos = (self._hash_photo(row.identity) for row in rows)
        return [
            Period(row.cardholder, photo, row.labels_since, revision, json.dumps(splits))
            for row, photo, splits in zip(rows, photos, row_splits, strict=True)
        ]

    def _update_owners(
        self, old_rows: Mapping[str, _IndexRow], new_records: Mapping[str, PhotoRecord]
    ) -> None:
        """Assign the periods to the current ids, and hash each id that leaves the index."""
        if not (periods := [Period(*row) for row in self._database.execute(_SELECT_PERIODS)]):
            return
        owners = {identity: record.labels.cardholder for identity, record in new_records.items()}
        owner_by_photo: dict[bytes | None, str] = {
            self._hash_photo(identity): owner for identity, owner in owners.items()
        }
        current_ids = set(owners.values())
        corrected_ids: dict[str | bytes, set[str]] = defaultdict(set)
        for identity, row in old_rows.items():
            if owners.get(identity, row.cardholder) != row.cardholder:
                corrected_ids[row.cardholder].add(owners[identity])
        returned_ids: dict[str | bytes, str] = {}
        if any(isinstance(period.owner, bytes) for period in periods):
            new_ids = current_ids - {row.cardholder for row in old_rows.values()}
            returned_ids = {self._hash_cardholder(name): name for name in new_ids}

        updated_periods = set[Period]()
        for period in periods:
            if period.photo in owner_by_photo:
                updated_periods.add(period._replace(owner=owner_by_photo[period.photo]))
                continue
            # The photo was deleted, so it may belong to the previous id or to any corrected id.
            owner = returned_ids.get(period.owner, period.owner)
            updated_periods.update(period._replace(owner=name) for name in corrected_ids[owner])
            if isinstance(owner, bytes) or owner in current_ids:
                updated_periods.add(period._replace(owner=owner))
            elif period.photo or not corrected_ids[owner]:
                updated_periods.add(period._replace(owner=self._hash_cardholder(owner)))
        self._database.execute("DELETE FROM periods")
        self._insert_periods(updated_periods)

    def _delete_erasures(
        self, old_rows: Mapping[str, _IndexRow], new_records: Mapping[str, PhotoRecord]
    ) -> None:
        """Forget the erasure of each cardholder and photo that is in the new index."""
        if not self.has_erasures:
            return
        new_ids = {record.labels.cardholder for record in new_records.values()}
        new_ids -= {row.cardholder for row in old_rows.values()}
        self._database.executemany(
            "DELETE FROM erasures WHERE owner = ?", zip(map(self._hash_cardholder, new_ids))
        )
        identifiers = *new_records, *(record.photo_id for record in new_records.values())
        self._database.executemany(
            "DELETE FROM erasures WHERE hash = ?", zip(map(self._hash_photo, identifiers))
        )

    def _read_index(self, digests: Mapping[str, str]) -> dict[str, _IndexRow]:
        query = "SELECT key, cardholder, split, since, labels_since FROM photos"
        return {
            key: _IndexRow(digests.get(key, key), key in digests, *columns)
            for key, *columns in self._database.execute(query)
        }

    def _read_periods_of(self, cardholder: str) -> list[Period]:
        owners = cardholder, self._hash_cardholder(cardholder)
        rows = self._database.execute(f"{_SELECT_PERIODS} WHERE owner IN (?, ?)", owners)
        return [Period(*row) for row in rows]

    def _insert_periods(self, periods: Iterable[Period]) -> None:
        self._database.executemany("INSERT INTO periods VALUES (?, ?, ?, ?, ?)", periods)

    def _read_revision(self) -> int:
        return int(self._database.execute("SELECT edition FROM about").fetchone()[0])

    def _is_erased(self, hash_value: bytes) -> bool:
        return self._has_row("SELECT 1 FROM erasures WHERE hash = ?", hash_value)

    def _has_row(self, query: str, *parameters: object) -> bool:
        return bool(self._database.execute(f"SELECT EXISTS ({query})", parameters).fetchone()[0])

    def _hash_cardholder(self, cardholder: str) -> bytes:
        if cardholder not in self._cardholder_hashes:
            self._cardholder_hashes[cardholder] = hashlib.scrypt(
                cardholder.encode(errors="surrogateescape"),
                salt=self._salt,
                n=SCRYPT_COST,
                r=8,
                p=1,
                dklen=16,
            )
        return self._cardholder_hashes[cardholder]

    def _hash_photo(self, identifier: str) -> bytes:
        return hmac.digest(self._salt, identifier.encode(), "sha256")[:16]
