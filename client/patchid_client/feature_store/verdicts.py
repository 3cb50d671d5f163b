"""Classify photos from their stored features, which requires neither pixels nor torch."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from patchid_client.datasets.entries import ManifestEntry
from patchid_client.feature_store.reader import PhotoRecord, Store, StoredPhoto
from patchid_common.model.verdict import Result, VerdictClassifier


def classify_stored_photos(
    classifier: VerdictClassifier, store: Store, photos: Sequence[StoredPhoto]
) -> Iterator[Result]:
    """Yield the result of each photo in order, from the features of its original view."""
    for photo, features in zip(photos, store.read_features(photos), strict=True):
        result, _ = classifier.classify(features, photo.metadata)
        yield result


def classify_records(
    classifier: VerdictClassifier,
    store: Store,
    records: Sequence[tuple[PhotoRecord, str | None]],
) -> tuple[list[ManifestEntry], Iterator[Result]]:
    """Classify index records, including those of photos that `prepare` rejected.

    A rejected photo gets `cannot-assess` with the code `not-prepared`. A record that has neither
    features nor a rejection reason is omitted.

    Args:
        classifier: Its model must have the store's recipe.
        store: The store that the records were read from.
        records: Pairs of a record and its rejection reason, from `Store.list_records`.

    Returns:
        An entry per record, and a lazy iterator over their results in the same order.
    """
    photos_by_key = {photo.key: photo for photo in store.photos}
    records = [
        (record, rejection_reason)
        for record, rejection_reason in records
        if rejection_reason or record.key in photos_by_key
    ]
    prepared_photos = [
        photos_by_key[record.key] for record, rejection_reason in records if not rejection_reason
    ]
    results = classify_stored_photos(classifier, store, prepared_photos)
    entries = [
        ManifestEntry(record.name, Path(record.name), record.labels) for record, _ in records
    ]
    return entries, (
        classifier.reject("not-prepared", rejection_reason) if rejection_reason else next(results)
        for _, rejection_reason in records
    )
