"""Synchronizes a feature store with a set of labelled photos."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from patchid_client.datasets.entries import ManifestEntry
from patchid_client.datasets.inputs import PhotoOptions, read_input
from patchid_client.datasets.manifest import write_manifest
from patchid_client.datasets.zones import Zone, assign_zones, read_zones
from patchid_client.feature_store.erasure import normalize_cardholder_ids
from patchid_client.feature_store.matching import UpdateMode
from patchid_client.feature_store.update import PhotoFeatures, PrepareResult, StoreUpdate
from patchid_client.feature_store.writer import StoreWriter, open_store_writer
from patchid_common.config.recipe import Recipe
from patchid_common.errors import PatchIDError
from patchid_common.io.console import logger

if TYPE_CHECKING:
    from patchid_client.imaging.card_crop import DetectionCache
    from patchid_client.imaging.errors import UnusablePhotoError

ANONYMIZER_VERSION = 2
"""Increment this when card detection or masking changes, so that all features are recomputed."""
_INVALID_INPUT_CODES = {
    "conflicting-labels",
    "conflicting-splits",
    "no-usable-photos",
    "too-many-species",
    "zones-unknown",
}
"""After these errors the computed features are deleted. After any other, the update can resume."""


def prepare_store(
    source: Path,
    store_directory: Path,
    recipe: Recipe,
    options: PhotoOptions = PhotoOptions(),
    *,
    mode: UpdateMode = "update",
    readmit: Collection[str] = (),
    detection_cache: "DetectionCache | None" = None,
    template_anchor: Path | None = None,
) -> PrepareResult:
    """Compute the features that the store lacks, and update its index to match `source`.

    Args:
        source: A manifest, or a directory of labelled photos.
        store_directory: The store to create or update.
        recipe: The recipe of the features. An existing store must have the same one.
        options: The weights directory, the compute resources and the zones. Zones extend those of
            the store in the mode `add`, and replace them otherwise.
        mode: How to treat the stored photos that `source` omits.
        readmit: The ids of erased cardholders to add again. Other erased ones are skipped.
        detection_cache: Detections to reuse between calls with different recipes.
        template_anchor: If cardholder ids are missing, a manifest template is written next to this
            path. The default is `store_directory`.

    Raises:
        PatchIDError: If the input is invalid, has no usable photo, or would erase too many photos.
    """
    entries, skipped = read_input(source)
    if not options.distinct_cardholders:
        _require_cardholders(entries, template_anchor or store_directory)
    if options.zones and recipe.anonymization == "none":
        raise PatchIDError(
            "--zones cannot be combined with --anonymization none, which disables masking. Remove "
            "one of the two options.",
            code="zones-without-anonymization",
        )
    requested_zones = read_zones(options.zones) if options.zones else None
    readmitted_ids = normalize_cardholder_ids(readmit, "--readmit").keys()

    with open_store_writer(store_directory, recipe, source.resolve()) as writer:
        previous_zones = writer.read_zones()
        is_masked = recipe.anonymization != "none"
        zones = _select_zones(previous_zones, requested_zones, mode) if is_masked else []
        update = StoreUpdate(
            writer,
            assign_zones(entries, zones or []),
            skipped,
            mode=mode,
            create_key=lambda photo_id: f"{photo_id}-{ANONYMIZER_VERSION}",
            readmitted_ids=readmitted_ids,
        )
        update.validate(source, store_directory)
        new_entries = update.list_new_entries(recipe.feature_dim)
        # Saved before the features, so that an interrupted update resumes with the same zones.
        writer.save_zones(zones)
        try:
            with writer.stage_photos(update.get_unindexed_cardholders()):
                _extract_features(new_entries, update, recipe, options, detection_cache)
                result = update.commit(source)
        except PatchIDError as error:
            if error.code in _INVALID_INPUT_CODES:
                writer.discard_uncommitted_photos()
                writer.save_zones(previous_zones)
            raise
        _check_masks(writer, store_directory)
    return result


def _select_zones(
    stored_zones: list[Zone] | None, requested_zones: list[Zone] | None, mode: UpdateMode
) -> list[Zone] | None:
    """Return the store's next zones, which are None if they remain unknown."""
    if requested_zones is None or not stored_zones:
        return stored_zones if requested_zones is None else requested_zones
    if mode == "add":
        # A batch's file may describe only its own layouts, so it cannot remove a zone.
        return stored_zones + [zone for zone in requested_zones if zone not in stored_zones]
    if removed_zones := [zone for zone in stored_zones if zone.box and zone not in requested_zones]:
        logger.warning(
            f"--zones omits {len(removed_zones)} of the store's zones, and replaces them."
        )
    return requested_zones


def _check_masks(writer: StoreWriter, store_directory: Path) -> None:
    """Warn of features that may lack the store's zones. Record it if no photo has any zone."""
    zones, masks, digests = writer.read_zones(), writer.read_masks(), writer.read_pixel_digests()
    if zones is None:
        if digests.keys() <= masks.keys():
            writer.save_zones([])
            return
        logger.warning(
            f"An earlier release created {store_directory} without recording its zones. If it was "
            "prepared with --zones, repeat this command with that option, which the store retains."
        )
        return
    records = [record for record in writer.list_records() if record.key in digests]
    entries = [ManifestEntry(record.name, Path(), record.labels) for record in records]
    if unmasked_names := [
        entry.name
        for entry, record in zip(assign_zones(entries, zones), records, strict=True)
        if not set(entry.zones) <= set(masks.get(record.key, ()))
    ]:
        logger.warning(
            f"{len(unmasked_names)} photo(s) in {store_directory}, such as {unmasked_names[0]}, "
            "are not known to be masked with its zones. Prepare those photos again, or erase their "
            "cardholders."
        )


def _require_cardholders(entries: Sequence[ManifestEntry], template_anchor: Path) -> None:
    """If any entry has no cardholder id, write a manifest template and raise an error."""
    missing_count = sum(not entry.labels.cardholder for entry in entries)
    if not missing_count:
        return
    template_name = f"{template_anchor.resolve().name}-manifest.csv"
    template_path = template_anchor.absolute().with_name(template_name)
    if not template_path.exists():
        absolute_entries = [replace(entry, path=entry.path.absolute()) for entry in entries]
        write_manifest(template_path, absolute_entries)
    raise PatchIDError(
        f"{missing_count} of {len(entries)} photos have no cardholder id, so one card could be in "
        f"both the training and the test split. Fill in the cardholder column of {template_path} "
        "and prepare that file, or use --distinct-cardholders if every photo has a different "
        "cardholder.",
        code="missing-cardholders",
    )


def _extract_features(
    entries_by_key: Mapping[str, ManifestEntry],
    update: StoreUpdate,
    recipe: Recipe,
    options: PhotoOptions,
    detection_cache: "DetectionCache | None",
) -> None:
    """Compute and store the features of each entry, or store the reason for its rejection."""
    if not entries_by_key:
        return
    results = _embed_entries(list(entries_by_key.values()), recipe, options, detection_cache)
    for key, result in zip(entries_by_key, results, strict=True):
        if isinstance(result, PatchIDError):
            update.add_rejection(key, str(result), is_permanent=result.is_permanent)
        else:
            update.add_features(key, result)


def _embed_entries(
    entries: Sequence[ManifestEntry],
    recipe: Recipe,
    options: PhotoOptions,
    detection_cache: "DetectionCache | None",
) -> "Iterator[PhotoFeatures | UnusablePhotoError]":
    # These import torch, which takes seconds. A run without new photos does not need it.
    from patchid_client.preprocessing.cluster import map_on_cluster
    from patchid_client.preprocessing.pipeline import Embedder

    if options.ray:
        return map_on_cluster(options.ray, partial(Embedder, recipe, options), entries, "Preparing")
    embedder = Embedder(recipe, options, len(entries), detection_cache)
    return embedder.pipeline.map_entries(embedder, entries, "Preparing")
