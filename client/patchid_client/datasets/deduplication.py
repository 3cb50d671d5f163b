"""Identifies photos by a content hash, which detects duplicates and is unaffected by renaming."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Protocol

from patchid_client.datasets.entries import Box, Corners, Labels, ManifestEntry, SkippedFile
from patchid_client.datasets.layouts import list_photos
from patchid_common.errors import PatchIDError

FILE_UNREADABLE_CODE = "file-unreadable"
_EMPTY_FILE_DIGEST = hashlib.sha256().hexdigest()


class LabelledPhoto(Protocol):
    """A manifest entry or a store record."""

    @property
    def name(self) -> str: ...

    @property
    def labels(self) -> Labels: ...


def compute_photo_keys(
    entries: Sequence[ManifestEntry],
) -> tuple[dict[str, ManifestEntry], list[SkippedFile]]:
    """Index the entries by `compute_photo_id`. See `compute_content_digests` for the skipped."""
    entries_by_digest, skipped = compute_content_digests(entries)
    entries_by_key = {
        compute_photo_id(digest, entry.corners, entry.zones): entry
        for digest, entry in entries_by_digest.items()
    }
    return entries_by_key, skipped


def compute_photo_id(content_digest: str, corners: Corners | None, zones: tuple[Box, ...]) -> str:
    """Hash all that determines a photo's features."""
    # Existing stores contain these ids, so the hashed representation must not change.
    return hashlib.sha256(repr((content_digest, corners, zones)).encode()).hexdigest()


def compute_content_digests(
    entries: Sequence[ManifestEntry],
) -> tuple[dict[str, ManifestEntry], list[SkippedFile]]:
    """Index the entries by a hash of their files, and skip unreadable, empty and duplicate ones."""
    hashed_entries: list[tuple[str, ManifestEntry]] = []
    skipped: list[SkippedFile] = []
    for entry in entries:
        try:
            digest = _compute_content_digest(entry.path)
        except OSError as error:
            reason = f"The file cannot be opened ({error.strerror}). Check its path."
            skipped.append(SkippedFile(entry.name, reason, FILE_UNREADABLE_CODE))
            continue
        if digest == _EMPTY_FILE_DIGEST:
            reason = "The file is empty. Replace or remove it."
            skipped.append(SkippedFile(entry.name, reason, "file-empty"))
        else:
            hashed_entries.append((digest, entry))
    unique_entries, duplicates = deduplicate_photos(hashed_entries)
    return unique_entries, skipped + duplicates


def deduplicate_photos[Photo: LabelledPhoto](
    hashed_photos: Iterable[tuple[str, Photo]],
) -> tuple[dict[str, Photo], list[SkippedFile]]:
    """Return the first photo of each digest, and the later ones as skipped, in input order.

    Raises:
        PatchIDError: If two photos with the same digest have different labels.
    """
    first_by_digest: dict[str, Photo] = {}
    duplicates: list[SkippedFile] = []
    for digest, photo in hashed_photos:
        first = first_by_digest.setdefault(digest, photo)
        if first.labels != photo.labels:
            raise PatchIDError(
                f"{first.name} and {photo.name} are the same photo, but differ in label, "
                "cardholder, site, layout or split. Remove the incorrect one.",
                code="conflicting-labels",
            )
        if first is not photo:
            reason = f"The photo is a duplicate of {first.name}. Remove one of the two."
            duplicates.append(SkippedFile(photo.name, reason, "duplicate-photo"))
    return first_by_digest, duplicates


def _compute_content_digest(path: Path) -> str:
    """Hash a file, or the files of a patch directory regardless of their names."""
    digests = []
    for file_path in list_photos(path)[0] if path.is_dir() else [path]:
        with file_path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    if len(digests) == 1:
        return digests[0]
    return hashlib.sha256("".join(sorted(digests)).encode()).hexdigest()
