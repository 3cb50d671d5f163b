"""End-to-end inference: decode, anonymize, extract patch features and classify."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import numpy as np
from threadpoolctl import ThreadpoolController

from patchid_client.backbones.extractors import create_extractor
from patchid_client.datasets.entries import Box, ImageMetadata, Labels, ManifestEntry
from patchid_client.datasets.inputs import PhotoOptions
from patchid_client.datasets.zones import Zone, assign_zones, read_zones
from patchid_client.imaging.card_crop import CardCrop
from patchid_client.imaging.decoding import PhotoSource, read_pages
from patchid_client.imaging.errors import UnusablePhotoError, reject_on_memory_error
from patchid_client.imaging.pages import Page
from patchid_client.imaging.patches import TARGET_PATCH_COUNT, read_patch_directory
from patchid_client.imaging.raster import Photo
from patchid_client.inference.heatmap import draw_heatmap
from patchid_client.inference.site_defaults import read_site_zones, resolve_model_path
from patchid_client.preprocessing.pipeline import Pipeline, create_image_metadata
from patchid_common.arrays import FeatureArray, FloatArray, PixelArray
from patchid_common.model.model_file import Model
from patchid_common.model.verdict import Result, VerdictClassifier, extract_until_decided

_BLAS_CONTROLLER = ThreadpoolController().select(user_api="blas")
_BLAS_LOCK = threading.Lock()


@contextmanager
def _limit_blas_threads() -> Iterator[None]:
    """Run the head's small matrix products on one thread.

    OpenBLAS's worker threads otherwise busy-wait for about 0.1 s afterwards, which takes cores from
    the backbone. The limit is process-wide, hence the lock.
    """
    with _BLAS_LOCK, _BLAS_CONTROLLER.limit(limits=1):
        yield


class Detector:
    """Scores photos with a loaded model. Create one with `Detector.load`. It is thread-safe.

    Attributes:
        model: The trained model.
        threshold: A score at or above this value is classified as fake.
    """

    def __init__(
        self,
        classifier: VerdictClassifier,
        options: PhotoOptions = PhotoOptions(),
        photo_count: int = 1,
        *,
        site_zones: Sequence[Zone] = (),
    ) -> None:
        """Load the pipeline. `photo_count`, the batch size of `score_entries`, sizes its pool.

        `site_zones` are masked if `options.zones` is not set.
        """
        self._zones = read_zones(options.zones) if options.zones else list(site_zones)
        self.model, self.threshold = classifier.model, classifier.threshold
        self._classifier, self._options = classifier, options
        self._recipe = self.model.description.recipe
        # A photo passed to `score` has no layout label, so it gets the zones of such an entry.
        (default_entry,) = assign_zones([ManifestEntry("", Path(), Labels())], self._zones)
        self._default_zones = default_entry.zones
        self._pipeline = Pipeline(self._recipe, options, photo_count)
        self._extractor = create_extractor(self._recipe, self._pipeline.device, options.weights)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        max_bpcer: float | None = None,
        threshold: float | None = None,
        early: bool = False,
        zones: str | os.PathLike[str] | None = None,
        weights: str | os.PathLike[str] | None = None,
        device: str = "auto",
    ) -> Self:
        """Load a detector from a model file.

        Args:
            path: A model file, a run directory that contains one, or a site directory.
            max_bpcer: Select the lowest threshold that classifies at most this fraction of bona
                fide photos as fake, such as 0.01, at 95% confidence on the validation data.
            threshold: Override the model's threshold. Mutually exclusive with `max_bpcer`.
            early: Stop extracting features once the verdict is decided. This is faster, but the
                score is then estimated from a sample of the patches.
            zones: A file of additional regions to mask. Pass the one that training used. For a
                site or one of its models, the default is the zones of its store.
            weights: A directory with the pretrained weights, for offline use.
            device: A torch device, or "auto".

        Raises:
            PatchIDError: If `path` is not a valid model, an argument is out of range, or the
                validation data cannot support `max_bpcer`.
        """
        model = Model.load(resolve_model_path(path))
        options = PhotoOptions.from_options({"zones": zones, "weights": weights, "device": device})
        classifier = VerdictClassifier.from_operating_point(
            model, max_bpcer=max_bpcer, threshold=threshold, early=early
        )
        return cls(classifier, options, site_zones=[] if zones else read_site_zones(path))

    def score(self, photo: PhotoSource, *, heatmap: bool = False) -> Result:
        """Score one photo. An unreadable photo gets `cannot-assess` and raises no error.

        A file with several pages is `fake` if any page is, and `real` only if all of them are.

        Args:
            photo: A path, the bytes of an image file, or a Pillow image.
            heatmap: Draw the patch scores in `Result.heatmap`. This disables early stopping.
        """
        return self._score_photo(photo, self._default_zones, heatmap)

    def score_entries(
        self,
        entries: Sequence[ManifestEntry],
        *,
        heatmap: bool = False,
        progress_title: str | None = None,
    ) -> Iterator[Result]:
        """Score `entries` in parallel, and yield their results in order."""
        entries = assign_zones(list(entries), self._zones)
        score_entry = partial(self._score_entry, heatmap)
        for result in self._pipeline.map_entries(score_entry, entries, progress_title):
            assert isinstance(result, Result)
            yield result

    def _score_entry(self, heatmap: bool, entry: ManifestEntry) -> Result:
        return self._score_photo(entry.source, entry.zones, heatmap)

    def _score_photo(self, source: PhotoSource, zones: Sequence[Box], heatmap: bool) -> Result:
        try:
            with reject_on_memory_error():
                if isinstance(source, str | os.PathLike) and Path(source).is_dir():
                    patches, _ = read_patch_directory(Path(source), self._recipe)
                    return self._classify_patches(patches, None, self._classifier.early)[0]
                with closing(read_pages(source)) as pages:
                    return _select_decisive_result(
                        (page.label, self._score_page(page, zones, heatmap)) for page in pages
                    )
        except UnusablePhotoError as error:
            return self._classifier.reject(error.code, error.reason)

    def _score_page(self, page: Page, zones: Sequence[Box], heatmap: bool) -> Result:
        capture, corners = None, None
        try:
            photo = page.get_photo()
            crop = self._pipeline.mask_card(photo, None, zones)
            capture = create_image_metadata(photo, crop)
            corners = tuple((x, y) for x, y in crop.corners.round().astype(int).tolist())
            patch_set = self._pipeline.create_patch_set(
                photo, self._limit_card_width(crop), oversample=self.model.description.copies
            )
        except UnusablePhotoError as error:
            result = self._classifier.reject(error.code, error.reason, capture)
            return replace(result, corners=corners)
        stop_early = self._classifier.early and not heatmap
        result, patch_scores = self._classify_patches(patch_set.patches, capture, stop_early)
        if not heatmap:
            return replace(result, corners=corners)
        # A heatmap must not show personal data, even if the model's recipe masks less.
        is_anonymized = self._recipe.anonymization == "full"
        background = patch_set.crop if is_anonymized else self._anonymize_fully(photo, zones)
        image = draw_heatmap(patch_set, background, self._recipe.patch_size, patch_scores, result)
        return replace(result, corners=corners, heatmap=image)

    def _classify_patches(
        self, patches: PixelArray, capture: ImageMetadata | None, stop_early: bool
    ) -> tuple[Result, FloatArray]:
        def is_decided(features: FeatureArray) -> bool:
            with _limit_blas_threads():
                return self._classifier.can_stop_early(features, len(patches), capture)

        # A set of up to TARGET_PATCH_COUNT may be oversampled, and is then not in random order.
        if stop_early and len(patches) > TARGET_PATCH_COUNT:
            features = extract_until_decided(is_decided, self._extractor, patches)
        else:
            features = self._extractor(patches)
        with _limit_blas_threads():
            return self._classifier.classify(features, capture)

    def _limit_card_width(self, crop: CardCrop) -> CardCrop:
        """Downscale a card above the model's `max_width` to the widest training width bin."""
        metadata = self.model.description
        if metadata.card_widths and crop.card_width > (metadata.limits.max_width or np.inf):
            return crop.downscale(round(metadata.card_widths[1] / 2**0.25))
        return crop

    def _anonymize_fully(self, photo: Photo, zones: Sequence[Box]) -> CardCrop | None:
        """Mask all personal data in `photo`, or return None if the anonymizer rejects it."""
        try:
            crop = self._full_anonymization_pipeline.anonymizer.mask_photo(
                photo.pixels, None, zones
            )
        except UnusablePhotoError:
            return None
        return self._limit_card_width(crop)

    @cached_property
    def _full_anonymization_pipeline(self) -> Pipeline:
        overrides = {"anonymization": "full", "text_detector": "rapidocr"}
        return Pipeline(self._recipe.model_copy(update=overrides), self._options, 1)


def _select_decisive_result(labelled_results: Iterable[tuple[str, Result]]) -> Result:
    """Return the first fake page's result, else the first rejection, else the highest score."""
    results = []
    for label, result in labelled_results:
        if label and result.verdict != "real":
            result = replace(result, reason=f"{label}: {result.reason}")
        if result.verdict == "fake":
            return result
        results.append(result)
    rejections = (result for result in results if result.verdict != "real")
    return next(rejections, None) or max(results, key=lambda result: result.score or 0)


def create_cluster_scorer(
    classifier: VerdictClassifier, options: PhotoOptions, heatmap: bool
) -> Callable[[ManifestEntry], Result]:
    """Create the scoring function of a Ray worker.

    The zones file may not exist on the worker's host, so each entry carries its zones.
    """
    detector = Detector(classifier, options.model_copy(update={"zones": None}))
    return partial(detector._score_entry, heatmap)
