"""Batch scoring of files, directories and manifests, or of a feature store."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path

from patchid_client.datasets.entries import ManifestEntry, create_unlabelled_entry
from patchid_client.datasets.inputs import PhotoOptions, read_input
from patchid_client.datasets.zones import Zone, assign_zones, read_zones
from patchid_client.feature_store.reader import Store, is_store
from patchid_client.feature_store.verdicts import classify_records
from patchid_client.training.dataset import assign_splits
from patchid_common.config.splits import SPLIT_NAMES
from patchid_common.errors import PatchIDError
from patchid_common.io.console import logger
from patchid_common.model.verdict import Result, VerdictClassifier


def score_sources(
    classifier: VerdictClassifier,
    sources: Sequence[Path],
    options: PhotoOptions,
    *,
    site_zones: Sequence[Zone] = (),
    split: str | None = None,
    heatmap: bool = False,
    show_progress: bool = False,
) -> tuple[list[ManifestEntry], Iterator[Result]]:
    """Score every photo in `sources`: files, directories and manifests, or one feature store.

    Args:
        site_zones: The zones to mask if `options.zones` is not set.

    Returns:
        An entry per photo, and a lazy iterator over their results in the same order.

    Raises:
        PatchIDError: If `sources` contains no photo, or an option does not apply to its type.
    """
    if not any(map(os.path.lexists, sources)):
        raise create_not_found_error(sources)
    if store_directory := next(filter(is_store, sources), None):
        if len(sources) > 1 or heatmap or options.zones:
            raise PatchIDError(
                f"{store_directory} is a feature store, which contains no pixels. Score it without "
                "other inputs, --heatmap or --zones.",
                code="store-has-no-pixels",
            )
        return _score_store(classifier, Store(store_directory), split)
    if split:
        raise PatchIDError(
            f"--split {split} applies only to a feature store. Pass a store, or omit --split.",
            code="split-needs-store",
        )
    entries = [entry for source in sources for entry in _list_entries(source)]
    if not entries:
        raise PatchIDError(
            f"No photos found in {', '.join(map(str, sources))}. Pass photos, a directory of "
            "photos or a manifest.",
            code="no-photos",
        )
    # Imported after validation, because loading torch takes seconds.
    from patchid_client.inference.detector import Detector, create_cluster_scorer
    from patchid_client.preprocessing.cluster import map_on_cluster

    progress_title = "Scoring" if show_progress and len(entries) > 1 else None
    if options.ray:
        zones = read_zones(options.zones) if options.zones else list(site_zones)
        create_scorer = partial(create_cluster_scorer, classifier, options, heatmap)
        outcomes = map_on_cluster(
            options.ray, create_scorer, assign_zones(entries, zones), progress_title
        )
        return entries, (
            outcome
            if isinstance(outcome, Result)
            else classifier.reject(outcome.code, outcome.reason)
            for outcome in outcomes
        )
    detector = Detector(classifier, options, len(entries), site_zones=site_zones)
    return entries, detector.score_entries(entries, heatmap=heatmap, progress_title=progress_title)


def create_not_found_error(paths: Sequence[Path]) -> PatchIDError:
    return PatchIDError(
        f"{', '.join(map(str, paths))}: no such file or directory. Check the path.",
        code="file-not-found",
    )


def _list_entries(source: Path) -> list[ManifestEntry]:
    """List the photos in `source`. Missing and unsupported files are included, to get a verdict."""
    if not source.exists():
        return [create_unlabelled_entry(str(source), source)]
    entries, skipped_files = read_input(source, require_labels=False)
    if not source.is_dir():
        return entries
    entries += [create_unlabelled_entry(file.name, source / file.name) for file in skipped_files]
    entries.sort(key=lambda entry: entry.path)
    return [replace(entry, name=str(entry.path)) for entry in entries]


def _score_store(
    classifier: VerdictClassifier, store: Store, split: str | None
) -> tuple[list[ManifestEntry], Iterator[Result]]:
    """Score all photos in `store`, or those that the model's split rule assigns to `split`."""
    metadata, records = classifier.model.description, store.list_records()
    if differences := store.recipe.describe_differences(metadata.recipe):
        raise PatchIDError(
            f"The recipe of {store.directory} differs from the model's ({differences}). Score the "
            "photos instead of the store.",
            code="recipe-mismatch",
        )
    if not split:
        logger.warning(
            "Results are optimistic for any photos in the model's training set. Use --split test "
            "to exclude them."
        )
        return classify_records(classifier, store, records)
    if not metadata.origin:
        raise PatchIDError(
            f"Model {classifier.model.id} does not record its split rule. Omit --split.",
            code="unknown-split-rule",
        )
    split_indices = assign_splits([record.labels for record, _ in records], metadata.origin.split)
    records = list(compress(records, split_indices == SPLIT_NAMES.index(split)))
    if not records:
        raise PatchIDError(
            f"{store.directory} has no cardholder in the {split} split. Choose another --split.",
            code="empty-split",
        )
    return classify_records(classifier, store, records)
