"""The steps from a photo to its features: decoding, masking, patch extraction and embedding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from patchid_client.anonymization.anonymizer import Anonymizer
from patchid_client.anonymization.segmenter import BACKBONE, LAYERS, Segmenter
from patchid_client.backbones.extractors import create_extractor
from patchid_client.backbones.vit import load_truncated_vit
from patchid_client.datasets.entries import Box, Corners, ImageMetadata, ManifestEntry
from patchid_client.datasets.inputs import PhotoOptions
from patchid_client.feature_store.reader import ViewFeatures
from patchid_client.imaging.augmentation import AugmentedView, generate_augmented_views
from patchid_client.imaging.card_crop import CardCrop, DetectionCache, compute_digest
from patchid_client.imaging.decoding import read_photo
from patchid_client.imaging.errors import UnusablePhotoError
from patchid_client.imaging.patches import (
    extract_patches,
    read_patch_directory,
    select_patch_positions,
    tile_patches,
)
from patchid_client.imaging.raster import Photo
from patchid_client.preprocessing.devices import select_device
from patchid_client.preprocessing.workers import EntryFunction, limit_thread_counts, map_in_threads
from patchid_common.arrays import FeatureArray, IntArray, PixelArray
from patchid_common.config.recipe import Recipe
from patchid_common.resources import compute_worker_count

MEMORY_PER_PHOTO_BYTES = 10**9
"""Memory reserved per worker. A 12-megapixel photo uses about 200 MB."""
MAX_HIDDEN_CARD_FRACTION = 0.01
"""The fraction of a card that its PDF page may cover or clip."""


@dataclass(frozen=True)
class PatchSet:
    """The patches of one photo, and their (top, left) `positions` in `crop`."""

    patches: PixelArray
    metadata: ImageMetadata
    crop: CardCrop
    positions: IntArray


def create_image_metadata(photo: Photo, crop: CardCrop) -> ImageMetadata:
    """Collect the measurements of a photo that the store and the quality checks use."""
    return ImageMetadata(
        pixels=photo.pixels.shape[0] * photo.pixels.shape[1],
        card_width=crop.card_width,
        jpeg_quality=photo.jpeg_quality,
        masked_share=crop.masked_fraction,
        synthetic=photo.synthetic,
        digest=compute_digest(crop.seed),
        quality=crop.quality,
    )


class Pipeline:
    """Loads the recipe's anonymization models, and converts photos to patches.

    Args:
        photo_count: The expected number of entries, which limits the number of workers.
        detection_cache: Reuses detections across pipelines that process the same photos.

    Attributes:
        device: The device that `options.device` resolved to.
        anonymizer: Masks pixels that are already decoded.
    """

    def __init__(
        self,
        recipe: Recipe,
        options: PhotoOptions,
        photo_count: int,
        detection_cache: DetectionCache | None = None,
    ) -> None:
        self._recipe = recipe
        core_count = limit_thread_counts()
        self._worker_count = _choose_worker_count(recipe, core_count, photo_count)
        self._threads_per_worker = core_count // self._worker_count
        self.device = select_device(options.device, options.weights)
        segmenter = Segmenter(load_truncated_vit(BACKBONE, LAYERS, options.weights, self.device))
        self.anonymizer = Anonymizer(
            recipe, segmenter, options.weights, self._threads_per_worker, detection_cache
        )

    def mask_photo(self, entry: ManifestEntry) -> tuple[Photo, CardCrop]:
        """Decode a photo, detect its card and mask the personal data."""
        if entry.is_patch_directory:
            raise UnusablePhotoError(
                "unreadable",
                "The path is a directory of patches, whose masking cannot be verified. "
                "Use the original photo.",
            )
        photo = read_photo(entry.source)
        return photo, self.mask_card(photo, entry.corners, entry.zones)

    def mask_card(self, photo: Photo, corners: Corners | None, zones: Sequence[Box]) -> CardCrop:
        """Detect and mask the card, and verify that it is the one that a viewer of the file sees.

        Raises:
            UnusablePhotoError: If the anonymizer rejects the photo, or its PDF page hides the card
                or shows another one.
        """
        crop = self.anonymizer.mask_photo(photo.pixels, corners, zones)
        if (hidden_fraction := _compute_hidden_fraction(photo, crop)) > MAX_HIDDEN_CARD_FRACTION:
            raise UnusablePhotoError(
                "partly-in-view",
                f"The PDF page covers or hides {hidden_fraction:.0%} of the card (limit: "
                f"{MAX_HIDDEN_CARD_FRACTION:.0%}), such as with a stamp, a watermark or another "
                "layer. Send the original photo.",
            )
        if any(map(self.anonymizer.has_card_front, photo.surroundings)):
            raise UnusablePhotoError(
                "several-cards",
                "The PDF page shows another card beside its main image. Send the original photo.",
            )
        return crop

    def create_patch_set(
        self, photo: Photo, crop: CardCrop, *, oversample: bool = False
    ) -> PatchSet:
        """Extract the patches of a masked card. See `select_patch_positions` for `oversample`."""
        positions = select_patch_positions(crop, self._recipe, oversample=oversample)
        patches = extract_patches(crop, positions, self._recipe)
        return PatchSet(patches, create_image_metadata(photo, crop), crop, positions)

    def load_patches(
        self, entry: ManifestEntry
    ) -> tuple[PixelArray, ImageMetadata, Iterator[AugmentedView]]:
        """Return an entry's patches, its metadata, and a lazy iterator of its augmented views."""
        recipe = self._recipe
        if entry.is_patch_directory:
            patches, metadata = read_patch_directory(entry.path, recipe)
            views = generate_augmented_views(tile_patches(patches), recipe, recipe.patch_size)
            return patches, metadata, views
        photo, crop = self.mask_photo(entry)
        patch_set = self.create_patch_set(photo, crop, oversample=recipe.has_augmentations)
        return patch_set.patches, patch_set.metadata, generate_augmented_views(crop, recipe)

    def map_entries[Result](
        self,
        function: EntryFunction[Result],
        entries: Sequence[ManifestEntry],
        progress_title: str | None,
    ) -> Iterator[Result | UnusablePhotoError]:
        """Apply `function` in parallel, and yield each entry's result or rejection in order."""
        return map_in_threads(
            function,
            entries,
            progress_title,
            worker_count=self._worker_count,
            threads_per_worker=self._threads_per_worker,
        )


class Embedder:
    """Computes what a feature store records for a photo. Takes the arguments of `Pipeline`."""

    def __init__(
        self,
        recipe: Recipe,
        options: PhotoOptions,
        photo_count: int = 1,
        detection_cache: DetectionCache | None = None,
    ) -> None:
        self.pipeline = Pipeline(recipe, options, photo_count, detection_cache)
        self._has_augmentations = recipe.has_augmentations
        self._extract_features = create_extractor(recipe, self.pipeline.device, options.weights)

    def __call__(
        self, entry: ManifestEntry
    ) -> tuple[FeatureArray, ImageMetadata, list[ViewFeatures]]:
        """Return the original patches' features, the metadata and the augmented views' features."""
        patches, metadata, lazy_views = self.pipeline.load_patches(entry)
        views = list(lazy_views) if self._has_augmentations else []
        view_features = []
        if views:
            batch = self._extract_features(np.concatenate([view.patches for view in views]))
            view_features = [
                view.to_view_features(features, metadata)
                for view, features in zip(views, np.split(batch, len(views)), strict=True)
            ]
        return self._extract_features(patches), metadata, view_features


def _compute_hidden_fraction(photo: Photo, crop: CardCrop) -> float:
    """Return the fraction of the card's area that `photo.hidden` marks."""
    if photo.hidden is None:
        return 0.0
    grid_corners = crop.corners / photo.pixels.shape[1::-1] * photo.hidden.shape[::-1]
    card_mask = np.zeros(photo.hidden.shape, np.uint8)
    cv2.fillConvexPoly(card_mask, grid_corners.astype(np.int32), (1,))
    return float(photo.hidden[card_mask > 0].mean()) if card_mask.any() else 0.0


def _choose_worker_count(recipe: Recipe, core_count: int, photo_count: int) -> int:
    """Use one worker per core if possible: that has higher throughput than intra-op parallelism."""
    if recipe.text_detector == "easyocr" and recipe.anonymization != "none":
        return 1  # EasyOCR allocates several gigabytes per photo.
    return compute_worker_count(min(core_count, photo_count), MEMORY_PER_PHOTO_BYTES)
