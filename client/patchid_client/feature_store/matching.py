"""Matches an input against a store's index, and guards against accidental erasure.

Sites may delete photos after `prepare`, so erased features often cannot be recomputed.
"""

from collections import defaultdict
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from patchid_client.datasets.entries import ManifestEntry
from patchid_client.feature_store.reader import PhotoRecord
from patchid_client.feature_store.schema import get_photo_id
from patchid_common.config.labels import MAX_SPECIES
from patchid_common.config.splits import ManifestSplit
from patchid_common.errors import PatchIDError

type UpdateMode = Literal["update", "update-site", "add", "erase"]
"""How to treat the stored photos that an input omits.

`add` retains them and `erase` deletes them. `update` and `update-site` delete them only if
`check_erasure_limits` passes.
"""


def match_missing_files(
    existing: Sequence[PhotoRecord],
    requested_entries: Mapping[str, ManifestEntry],
    unreadable_entries: Sequence[ManifestEntry],
) -> dict[str, ManifestEntry]:
    """Match entries whose files cannot be opened to stored photos, and index them by stored key.

    Each batch names its photos relative to its directory, so an entry also matches a photo of the
    same cardholder whose name is a suffix of the entry's path. The longest such name is preferred.
    """
    # A photo whose content is requested under another name was renamed, and is not a candidate.
    requested_ids = set(map(get_photo_id, requested_entries))
    records_by_name, records_by_cardholder = defaultdict(list), defaultdict(list)
    for record in existing:
        if record.photo_id not in requested_ids:
            records_by_name[record.name].append(record)
            records_by_cardholder[record.labels.cardholder].append(record)
    matches: dict[str, ManifestEntry] = {}
    for entry in unreadable_entries:
        candidates = [
            record
            for record in records_by_cardholder[entry.labels.cardholder]
            if record.key not in matches and f"/{entry.name}".endswith(f"/{record.name}")
        ]
        candidates.sort(
            key=lambda record: (-len(record.name), record.labels.species != entry.labels.species)
        )
        if not candidates and len(records_by_name[entry.name]) == 1:
            candidates = records_by_name[entry.name]
        if candidates and candidates[0].key not in matches:
            matches[candidates[0].key] = entry
    return matches


def find_omitted_records(
    existing: Sequence[PhotoRecord],
    requested_entries: Mapping[str, ManifestEntry],
    missing_files: Mapping[str, ManifestEntry],
    *,
    is_same_source: bool,
) -> list[PhotoRecord]:
    """Find the stored photos that an input omits.

    Args:
        existing: The records that have features.
        requested_entries: The input's readable entries, by key.
        missing_files: The result of `match_missing_files`.
        is_same_source: Whether the store was prepared from this input path. If so, a photo whose
            name and cardholder are still listed was edited, not omitted.
    """
    requested_ids = set(map(get_photo_id, requested_entries))
    listed_names = {
        (entry.name, entry.labels.cardholder)
        for entry in requested_entries.values()
        if is_same_source
    }
    omitted = [
        record
        for record in existing
        if record.photo_id not in requested_ids
        and (record.name, record.labels.cardholder) not in listed_names
    ]
    # Missing files match by name only, and a few names can match by chance. Accept those matches
    # only with further evidence that the input describes the same data set.
    if (
        is_same_source
        or len(missing_files) > len(requested_entries)
        or len(omitted) < len(existing)
    ):
        return [record for record in omitted if record.key not in missing_files]
    return omitted


def check_unmatched_entries(
    omitted: Sequence[PhotoRecord], unmatched_entries: Collection[ManifestEntry], directory: Path
) -> None:
    """Reject an update if an unreadable, unmatched entry may refer to an omitted photo."""
    entry_by_cardholder = {entry.labels.cardholder: entry for entry in unmatched_entries}
    for record in omitted:
        if entry := entry_by_cardholder.get(record.labels.cardholder):
            raise PatchIDError(
                f"Update aborted: {entry.name} cannot be opened, and may refer to {record.name}, a "
                f"photo of the same cardholder in {directory} that would be erased. Use the stored "
                "name, or remove the row.",
                code="ambiguous-missing-file",
            )


def check_erasure_limits(
    existing: Sequence[PhotoRecord],
    omitted: Sequence[PhotoRecord],
    mode: UpdateMode,
    source: Path,
    directory: Path,
) -> None:
    """Reject an update whose input is probably a new batch that was passed without `--add`.

    Raises:
        PatchIDError: If the input omits all photos, any photo of a store with appended batches, or
            more than half of a site's photos. The mode `erase` disables these limits.
    """
    if not omitted or mode == "erase":
        return
    if len(omitted) == len(existing):
        code, limit = "update-erases-all", "at least one must remain"
    elif any(record.is_appended for record in existing):
        code, limit = "update-erases-batches", "limit: 0 for a store with appended batches"
    elif mode == "update-site" and len(omitted) > len(existing) / 2:
        code, limit = "update-erases-majority", "limit: 50%"
    else:
        return
    raise PatchIDError(
        f"Update aborted: {source} omits {len(omitted)} of the {len(existing)} photos in "
        f"{directory} ({limit}). Use --add to append, or --erase to delete them.",
        code=code,
    )


def merge_batch(
    existing: Sequence[PhotoRecord], batch: Sequence[PhotoRecord], stored_keys: Container[str]
) -> list[PhotoRecord]:
    """Append `batch` to the index, under the constraints that apply within a single manifest.

    A photo that is in both takes its name from `batch`. An existing record is dropped if its key is
    not in `stored_keys`, the keys that have features or a rejection.

    Raises:
        PatchIDError: If `batch` changes a photo's cardholder or species or a cardholder's split, or
            if the result has more than `MAX_SPECIES` species.
    """
    batch_by_id = {record.photo_id: record for record in batch}
    for old_record in existing:
        new_record = batch_by_id.get(old_record.photo_id, old_record)
        old_labels, new_labels = old_record.labels, new_record.labels
        if (old_labels.cardholder, old_labels.species) != (
            new_labels.cardholder,
            new_labels.species,
        ):
            raise PatchIDError(
                f"{new_record.name} is already stored as {old_record.name}, with a different "
                "cardholder or label. Remove it from the batch, or relabel it with a manifest of "
                "all photos.",
                code="conflicting-labels",
            )
    records = [
        record
        for record in existing
        if record.key in stored_keys and record.photo_id not in batch_by_id
    ]
    records += batch
    species_count = len({record.labels.species for record in records} - {""})
    if species_count > MAX_SPECIES:
        raise PatchIDError(
            f"With this batch, the store would have {species_count} attack species (limit: "
            f"{MAX_SPECIES}). Group the photos by attack type.",
            code="too-many-species",
        )
    return _propagate_splits(records, existing)


def _propagate_splits(
    records: Sequence[PhotoRecord], existing: Sequence[PhotoRecord]
) -> list[PhotoRecord]:
    """Apply the split that any batch gives a cardholder to all of that cardholder's photos."""
    splits: dict[str, ManifestSplit] = {}
    for labels in (record.labels for record in (*existing, *records) if record.labels.split):
        first_split = splits.setdefault(labels.cardholder, labels.split)
        # A manifest without validation rows stores "train" as "development", so the two agree.
        if first_split != labels.split and {first_split, labels.split} != {"train", "development"}:
            raise PatchIDError(
                f"Cardholder {labels.cardholder!r} has split={first_split} in the store and "
                f"split={labels.split} in this batch, which would leak data between splits. Use "
                "one split.",
                code="conflicting-splits",
            )
    return [
        record._replace(
            labels=replace(record.labels, split=splits.get(record.labels.cardholder, ""))
        )
        for record in records
    ]
