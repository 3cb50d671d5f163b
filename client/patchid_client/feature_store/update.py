"""One update of a store: which photos to compute, and which index to commit afterwards."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from patchid_client.datasets.deduplication import (
    FILE_UNREADABLE_CODE,
    compute_content_digests,
    compute_photo_id,
    deduplicate_photos,
)
from patchid_client.datasets.entries import ImageMetadata, ManifestEntry, SkippedFile
from patchid_client.datasets.inputs import create_no_usable_photos_error
from patchid_client.feature_store.matching import (
    UpdateMode,
    check_erasure_limits,
    check_unmatched_entries,
    find_omitted_records,
    match_missing_files,
    merge_batch,
)
from patchid_client.feature_store.reader import PhotoRecord, ViewFeatures
from patchid_client.feature_store.schema import get_photo_id
from patchid_client.feature_store.writer import StoreWriter
from patchid_common.arrays import FeatureArray
from patchid_common.errors import PatchIDError
from patchid_common.io.console import logger

type PhotoFeatures = tuple[FeatureArray, ImageMetadata, Sequence[ViewFeatures]]
"""The features of a photo's original patches, its metadata, and its augmented views."""


@dataclass(frozen=True)
class PrepareResult:
    """The photo counts of one update."""

    added_count: int
    refreshed_count: int
    """Stored photos whose features were recomputed."""
    unchanged_count: int
    erased_count: int
    skipped: list[SkippedFile]


class StoreUpdate:
    """Call `validate`, `list_new_entries`, `add_features` for each of those, and then `commit`.

    Args:
        entries: The input's photos, with their zones.
        skipped: The input's other files.
        create_key: Maps a photo id to the key of its features.
        readmitted_ids: The erased cardholders whose photos are accepted.
    """

    def __init__(
        self,
        writer: StoreWriter,
        entries: Sequence[ManifestEntry],
        skipped: Sequence[SkippedFile],
        *,
        mode: UpdateMode,
        create_key: Callable[[str], str],
        readmitted_ids: Collection[str],
    ) -> None:
        self._writer, self._mode, self._skipped = writer, mode, list(skipped)
        self._readmitted_ids = readmitted_ids
        self._initial_digests, self._masks = writer.read_pixel_digests(), writer.read_masks()
        self._index = writer.list_records()
        self._records_by_digest = {
            self._initial_digests[record.key]: record
            for record in self._index
            if record.key in self._initial_digests
        }
        entries = self._skip_erased_cardholders(entries)
        entries_by_content, self._unusable_files = compute_content_digests(entries)
        unreadable_names = {
            file.name for file in self._unusable_files if file.code == FILE_UNREADABLE_CODE
        }
        self._unreadable_entries = [entry for entry in entries if entry.name in unreadable_names]
        self._requested_entries: dict[str, ManifestEntry] = {}
        """The readable entries that are not erased, by key."""
        self._new_keys: dict[str, str] = {}
        """The requested key of each indexed photo that the input lists, by its indexed key."""
        self._match_contents(entries_by_content, create_key)
        self._missing_files: dict[str, ManifestEntry] = {}
        self._valid_keys = set(self._initial_digests)
        """The keys whose features precede this update, and were not found to be corrupt."""

    def validate(self, source: Path, store_directory: Path) -> None:
        """Apply the checks that need no features, so that most invalid inputs write nothing."""
        existing, requested = self._list_existing_records(), self._requested_entries
        missing_files = match_missing_files(existing, requested, self._unreadable_entries)
        if self._mode == "add":
            # A batch's missing file must not relabel another batch's photo of the same name.
            labels = {record.key: record.labels for record in existing}
            missing_files = {
                key: entry for key, entry in missing_files.items() if entry.labels == labels[key]
            }
            batch = {key: entry for key, entry in requested.items() if entry.labels.cardholder}
            merge_batch(existing, self._create_records(batch, {}), labels)
        else:
            is_same_source = self._writer.source == source.resolve()
            omitted = find_omitted_records(
                existing, requested, missing_files, is_same_source=is_same_source
            )
            unmatched_entries = set(self._unreadable_entries) - set(missing_files.values())
            check_unmatched_entries(omitted, unmatched_entries, store_directory)
            check_erasure_limits(existing, omitted, self._mode, source, store_directory)
        self._missing_files = missing_files

    def list_new_entries(self, feature_dim: int) -> dict[str, ManifestEntry]:
        """Delete corrupt features, and list the requested photos that must be computed."""
        writer = self._writer
        # A batch can repair only the photos that it contains, so the others are not verified.
        keys = self._requested_entries if self._mode == "add" else self._initial_digests
        if corrupt_count := writer.delete_corrupt_features(feature_dim, keys):
            logger.warning(
                f"The features of {corrupt_count} photo(s) are corrupt. They will be recomputed if "
                "the photos are available."
            )
        self._valid_keys = set(writer.read_pixel_digests())
        processed_keys = self._valid_keys | writer.read_rejections(permanent_only=True).keys()
        return {
            key: entry
            for key, entry in self._requested_entries.items()
            if key not in processed_keys
        }

    def get_unindexed_cardholders(self) -> dict[str, str]:
        """Return the cardholder of each requested key that is not yet in the index."""
        keys = self._requested_entries.keys() - {record.key for record in self._index}
        return {key: self._requested_entries[key].labels.cardholder for key in keys}

    def add_rejection(self, key: str, reason: str, *, is_permanent: bool) -> None:
        self._writer.add_rejection(key, reason, is_permanent=is_permanent)

    def add_features(self, key: str, photo_features: PhotoFeatures) -> None:
        """Store the features of a requested photo, unless it shows an erased cardholder.

        Raises:
            PatchIDError: If they could replace features that were computed with unrecorded zones.
        """
        if self._admit_pixels(key, photo_features[1].digest):
            self._writer.add_features(key, *photo_features)

    def commit(self, source: Path) -> PrepareResult:
        """Replace the store's index.

        Raises:
            PatchIDError: If no photo is usable, or the labels of equal photos conflict.
        """
        writer, indexed_keys = self._writer, {record.key for record in self._index}
        digests, rejections = writer.read_pixel_digests(), writer.read_rejections()
        # The features of an interrupted update did not pass through `add_features` of this one.
        for key in (self._requested_entries.keys() & self._valid_keys) - indexed_keys:
            self._admit_pixels(key, digests[key])
        indexed_entries = self._select_indexed_entries(digests, rejections)
        if digests.keys().isdisjoint(indexed_entries):
            raise create_no_usable_photos_error(source, self._skipped)

        records = self._create_records(indexed_entries, digests)
        if self._mode == "add":
            old_records = self._replace_keys(self._index, indexed_entries)
            records = merge_batch(old_records, records, digests.keys() | rejections.keys())
        records, duplicates = _deduplicate_records(records, digests)
        stored_keys = {record.key for record in records if record.key in digests}
        new_mask_keys = (stored_keys & self._requested_entries.keys()) - self._masks.keys()
        writer.save_masks({key: self._requested_entries[key].zones for key in new_mask_keys})
        writer.commit_index(writer.source if self._mode == "add" else source.resolve(), records)

        existing = list(self._records_by_digest.values())
        retained = self._replace_keys([old for old in existing if old.key in digests], stored_keys)
        computed_keys = stored_keys - self._valid_keys
        refreshed_count = len(computed_keys & {record.key for record in retained})
        return PrepareResult(
            added_count=len(computed_keys) - refreshed_count,
            refreshed_count=refreshed_count,
            unchanged_count=len(stored_keys) - len(computed_keys),
            erased_count=sum(
                record.key not in stored_keys
                for record in self._replace_keys(existing, stored_keys)
            ),
            skipped=self._skipped + duplicates,
        )

    def _skip_erased_cardholders(self, entries: Sequence[ManifestEntry]) -> list[ManifestEntry]:
        # The hash is slow, so only the ids that are new to the index are checked.
        new_ids = {entry.labels.cardholder for entry in entries} - {"", *self._readmitted_ids}
        new_ids -= {record.labels.cardholder for record in self._index}
        erased_ids = set(filter(self._writer.history.is_erased_cardholder, new_ids))
        self._skipped += [
            _create_erasure_notice(entry, entry.labels.cardholder)
            for entry in entries
            if entry.labels.cardholder in erased_ids
        ]
        return [entry for entry in entries if entry.labels.cardholder not in erased_ids]

    def _match_contents(
        self, entries_by_content: Mapping[str, ManifestEntry], create_key: Callable[[str], str]
    ) -> None:
        """Request each entry, and find its indexed photo even if that has other zones."""
        keys_by_id = {record.photo_id: record.key for record in self._index}
        previous_masks = {(), *self._masks.values()}
        for content_digest, entry in entries_by_content.items():
            photo_id = compute_photo_id(content_digest, entry.corners, entry.zones)
            if entry.labels.cardholder and self._skip_if_erased(entry, photo_id):
                continue
            self._requested_entries[key := create_key(photo_id)] = entry
            candidate_ids = [photo_id]
            if photo_id not in keys_by_id:
                candidate_ids = [
                    compute_photo_id(content_digest, corners, zones)
                    for corners in {entry.corners, None}
                    for zones in previous_masks
                ]
            for candidate_id in keys_by_id.keys() & candidate_ids:
                self._new_keys[keys_by_id[candidate_id]] = key

    def _admit_pixels(self, key: str, digest: str) -> bool:
        """Withdraw an erased photo, or match one whose indexed key its file does not reveal."""
        entry = self._requested_entries[key]
        if self._skip_if_erased(entry, digest):
            del self._requested_entries[key]
            return False
        old_record = self._records_by_digest.get(digest)
        if not old_record or old_record.key in self._new_keys:
            return True
        old_zones = self._masks.get(old_record.key)
        # In a batch, another file with the same pixels and the same zones is a duplicate.
        if (
            self._mode == "add"
            and entry.name != old_record.name
            and entry.zones == (old_zones or ())
        ):
            return True
        if old_zones is None and self._writer.read_zones() is None:
            raise PatchIDError(
                f"Update aborted: an earlier release may have stored {entry.name} with zones that "
                "it did not record, and the new features would not be masked there. Pass that "
                "file as --zones once. If there was none, pass one with a row for any layout "
                "name, whose box is empty.",
                code="zones-unknown",
            )
        self._new_keys[old_record.key] = key
        return True

    def _skip_if_erased(self, entry: ManifestEntry, photo_identifier: str) -> bool:
        """Skip a photo that was erased under another id. One without an id has its digest as id."""
        cardholder = entry.labels.cardholder or photo_identifier
        if cardholder in self._readmitted_ids:
            return False
        if is_erased := self._writer.history.is_erased_photo(photo_identifier):
            self._skipped.append(_create_erasure_notice(entry, cardholder))
        return is_erased

    def _list_existing_records(self) -> list[PhotoRecord]:
        """List the indexed photos that have features, under the keys that the input gives them."""
        return self._replace_keys(self._records_by_digest.values(), self._requested_entries)

    def _replace_keys(
        self, records: Iterable[PhotoRecord], new_keys: Collection[str]
    ) -> list[PhotoRecord]:
        """Give each record its requested key, if that is one of `new_keys`."""
        return [
            record._replace(key=key)
            if (key := self._new_keys.get(record.key, record.key)) in new_keys
            else record
            for record in records
        ]

    def _select_indexed_entries(
        self, digests: Mapping[str, str], rejections: Mapping[str, str]
    ) -> dict[str, ManifestEntry]:
        """Key each entry by its new features or rejection, or by its old features if unreadable."""
        requested = self._requested_entries
        permanent_keys = self._writer.read_rejections(permanent_only=True).keys()
        failed_keys = (rejections.keys() - permanent_keys) & requested.keys()
        failed_refreshes = {
            old_key: requested[key] for old_key, key in self._new_keys.items() if key in failed_keys
        }
        retained_entries = {
            key: entry
            for key, entry in (failed_refreshes | self._missing_files).items()
            if key in digests
        }
        if retained_names := {entry.name for entry in retained_entries.values()}:
            logger.warning(
                f"{len(retained_names)} listed photo(s) cannot be read. Their stored features are "
                "retained."
            )
        indexed_entries = {
            key: entry for key, entry in requested.items() if entry.name not in retained_names
        } | retained_entries
        self._skipped += [file for file in self._unusable_files if file.name not in retained_names]
        self._skipped += [
            SkippedFile(entry.name, rejections[key])
            for key, entry in indexed_entries.items()
            if key in rejections
        ]
        return indexed_entries

    def _create_records(
        self, entries_by_key: Mapping[str, ManifestEntry], digests: Mapping[str, str]
    ) -> list[PhotoRecord]:
        """Create the index records. A photo without a cardholder id gets its pixel digest as id."""
        existing = self._replace_keys(self._records_by_digest.values(), entries_by_key)
        appended_ids = {record.photo_id for record in existing if record.is_appended}
        return [
            PhotoRecord(
                entry.name,
                key,
                replace(entry.labels, cardholder=entry.labels.cardholder or digests.get(key, key)),
                is_appended=self._mode == "add" or get_photo_id(key) in appended_ids,
            )
            for key, entry in entries_by_key.items()
        ]


def _create_erasure_notice(entry: ManifestEntry, cardholder: str) -> SkippedFile:
    reason = (
        "Its cardholder was erased from this store. Remove the photo from the input, or pass "
        f"--readmit {cardholder!r} to add it again."
    )
    return SkippedFile(entry.name, reason, "cardholder-erased")


def _deduplicate_records(
    records: Sequence[PhotoRecord], digests: Mapping[str, str]
) -> tuple[list[PhotoRecord], list[SkippedFile]]:
    """Drop each record that has the same pixels as an earlier one, such as a re-encoded file."""
    first_by_digest, duplicates = deduplicate_photos(
        (digests[record.key], record) for record in records if record.key in digests
    )
    unique_records = [
        record
        for record in records
        if record.key not in digests or first_by_digest[digests[record.key]] is record
    ]
    return unique_records, duplicates
