"""The anonymizer: computes the mask of the pixels from which patches may be extracted."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np

from patchid_client.anonymization.card_detection import (
    MIN_FACE_FRACTION,
    DetectedCard,
    detect_card,
    require_complete_card,
    segment_annotated_card,
)
from patchid_client.anonymization.fragments import select_fragments
from patchid_client.anonymization.masks import (
    detect_dense_ink,
    detect_microprint,
    dilate_mask,
    fill_bounding_boxes,
    open_mask,
    rasterize_polygons,
    threshold_probabilities,
)
from patchid_client.anonymization.ocr import (
    EasyOCRDetector,
    RapidOCRDetector,
    TextDetections,
    TextDetector,
    TextRecognizer,
)
from patchid_client.anonymization.quality import measure_quality
from patchid_client.anonymization.segmenter import Segmenter, stretch_contrast
from patchid_client.anonymization.zones import project_zones
from patchid_client.datasets.entries import Box, Corners
from patchid_client.imaging.card_crop import CardCrop, DetectionCache, compute_seed
from patchid_client.imaging.errors import UnusablePhotoError, create_not_an_id_error
from patchid_client.imaging.geometry import (
    UNIT_SQUARE,
    compute_side_lengths,
    order_corners,
    rectify_quadrilateral,
    transform_points,
)
from patchid_common.arrays import BoolArray, FloatArray, PixelArray
from patchid_common.config.recipe import Recipe
from patchid_common.model.quality_checks import ImageQuality

# A pixel is masked if its probability exceeds these thresholds.
MARK_THRESHOLD = 0.4
FACE_THRESHOLD = 0.2
WEAK_MARK_THRESHOLD = 0.15
"""Applies within `HYSTERESIS_RADIUS_PIXELS` of a mark. It covers the tail of a signature, or the
faintest digit of a date."""
# Distances in the rectified image.
HYSTERESIS_RADIUS_PIXELS = 20
MARK_MARGIN_PIXELS = 2
FACE_MARGIN_PIXELS = 4
CARD_EDGE_MARGIN_PIXELS = 4
MIN_FRONT_TEXT_BOX_COUNT = 3


class Anonymizer:
    """Detects the card in a photo, and masks the personal data at the recipe's level.

    Args:
        recipe: Selects the cropping mode, the anonymization level and the text detector.
        segmenter: The model that segments cards, marks and faces.
        weights_directory: The directory that holds EasyOCR's weights, if any.
        thread_count: Intra-op threads of each OCR model. 0 selects ONNX Runtime's default.
        detection_cache: Shares detections between anonymizers that process the same photos.
    """

    def __init__(
        self,
        recipe: Recipe,
        segmenter: Segmenter,
        weights_directory: Path | None,
        thread_count: int,
        detection_cache: DetectionCache | None = None,
    ) -> None:
        self._level = recipe.anonymization
        self._is_whole_image = recipe.cropping == "whole-image"
        self._segmenter = segmenter
        self._thread_count = thread_count
        self._detection_cache = detection_cache
        # Without masking, text detection only checks that the photo shows a document, for which
        # the faster detector suffices.
        self._uses_easyocr = recipe.text_detector == "easyocr" and self._level != "none"
        self._text_detector: TextDetector = (
            EasyOCRDetector(weights_directory, str(segmenter.device))
            if self._uses_easyocr
            else RapidOCRDetector(thread_count)
        )

    @cached_property
    def _recognizer(self) -> TextRecognizer:
        return TextRecognizer(self._thread_count)

    def mask_photo(
        self, pixels: PixelArray, corners: Corners | None = None, zones: Sequence[Box] = ()
    ) -> CardCrop:
        """Crop the photo to its card, and compute the visibility mask.

        Args:
            pixels: The upright RGB photo.
            corners: The card's annotated corners. If None, the card is detected.
            zones: Additional boxes to mask, in fractions of the card.

        Raises:
            UnusablePhotoError: If no usable card is found, or the mask may be incomplete.
        """
        seed = compute_seed(pixels)
        cache = {} if self._detection_cache is None else self._detection_cache

        def get_or_compute[T](step_name: str, compute: Callable[[], T]) -> T:
            key = step_name, seed, corners, self._is_whole_image, self._uses_easyocr
            result: T = cache[key] if key in cache else cache.setdefault(key, compute())
            return result

        card = get_or_compute("card", lambda: self._locate_card(pixels, corners))
        if zones and not card.has_known_orientation:
            require_complete_card(card, pixels)
        card_mask = _compute_card_mask(card)
        text_boxes, line_count = get_or_compute("text", lambda: self._detect_text(pixels, card))
        quality = measure_quality(card, card_mask, line_count)
        if self._level == "none":
            if self._is_whole_image:
                return CardCrop.from_unmasked(pixels, seed, quality)
            return _create_card_crop(pixels, card, card_mask, card_mask, seed, quality)

        face_mask = _compute_face_mask(card, card_mask)
        self._require_legible_text(card, card_mask, text_boxes, bool(face_mask.any()), quality)
        text_mask = _rasterize_photo_polygons(card, text_boxes)
        mark_mask = _compute_mark_mask(card, text_mask | face_mask)
        personal_mask = text_mask | dilate_mask(mark_mask, MARK_MARGIN_PIXELS)
        search_mask = card_mask & ~personal_mask
        ink_mask = detect_dense_ink(card.rectified, search_mask)
        ink_mask |= detect_microprint(pixels, card.rectified, search_mask)
        personal_mask |= dilate_mask(ink_mask, MARK_MARGIN_PIXELS)
        if self._level == "pseudo":
            fragments = get_or_compute(
                "fragments", lambda: self._find_fragments(pixels, text_boxes)
            )
            personal_mask &= ~_rasterize_photo_polygons(card, fragments)
        # Faces and zones are applied last, so that they take precedence over fragments.
        personal_mask |= face_mask
        if zones:
            zone_polygons = project_zones(pixels, card, text_boxes, zones, self._recognizer)
            personal_mask |= _rasterize_photo_polygons(card, zone_polygons)
        return _create_card_crop(pixels, card, card_mask, card_mask & ~personal_mask, seed, quality)

    def has_card_front(self, pixels: PixelArray) -> bool:
        """Check whether an image shows at least one card with a portrait."""
        try:
            card = detect_card(pixels, self._segmenter)
        except UnusablePhotoError as error:
            return error.code == "several-cards"
        return card.compute_coverage(card.probabilities.face > 0.9) > MIN_FACE_FRACTION

    def _locate_card(self, pixels: PixelArray, corners: Corners | None) -> DetectedCard:
        known_corners = UNIT_SQUARE * pixels.shape[1::-1] if self._is_whole_image else corners
        if known_corners is None:
            return detect_card(pixels, self._segmenter)
        return segment_annotated_card(
            pixels, np.array(known_corners, dtype=np.float64), self._segmenter
        )

    def _detect_text(self, pixels: PixelArray, card: DetectedCard) -> TextDetections:
        """Detect the text on the card. The boxes are in photo coordinates."""
        rectified = card.rectified
        if self._text_detector.requires_full_resolution:
            width = round(max(compute_side_lengths(rectified.corners)))
            rectified = rectify_quadrilateral(pixels, rectified.corners, width)
        image = rectified.pixels if self._uses_easyocr else stretch_contrast(rectified.pixels)
        boxes, line_count = self._text_detector.detect_text(image)
        homography = rectified.homography_to_photo
        return TextDetections([transform_points(box, homography) for box in boxes], line_count)

    def _find_fragments(
        self, pixels: PixelArray, text_boxes: Sequence[FloatArray]
    ) -> list[FloatArray]:
        lines = [
            self._recognizer.recognize_line(pixels, box)
            for box in map(order_corners, text_boxes)
            if min(compute_side_lengths(box)) > 4
        ]
        return select_fragments(lines)

    def _require_legible_text(
        self,
        card: DetectedCard,
        card_mask: BoolArray,
        text_boxes: Sequence[FloatArray],
        has_face: bool,
        quality: ImageQuality,
    ) -> None:
        """Reject a card with too few text boxes. Every ID has text, so the detector has failed."""
        homography = card.rectified.homography_from_photo
        max_coordinates = np.subtract(card.rectified.size, 1)
        centers = (
            transform_points(box, homography).mean(axis=0).clip(0, max_coordinates).astype(int)
            for box in text_boxes
        )
        box_count = sum(card_mask[y, x] for x, y in centers)
        min_box_count = MIN_FRONT_TEXT_BOX_COUNT if has_face else 0 if self._is_whole_image else 1
        if box_count >= min_box_count:
            return
        if not quality.portrait:
            raise create_not_an_id_error()
        raise UnusablePhotoError(
            "illegible",
            f"Too little text was detected for reliable masking (regions: {box_count}, minimum: "
            f"{min_box_count}). If the image shows an ID, retake it in focus and in even light.",
        )


def _rasterize_photo_polygons(card: DetectedCard, polygons: Iterable[FloatArray]) -> BoolArray:
    """Convert polygons in photo coordinates to a mask of the rectified image."""
    homography = card.rectified.homography_from_photo
    return rasterize_polygons(
        (transform_points(polygon, homography) for polygon in polygons), card.rectified.size
    )


def _compute_card_mask(card: DetectedCard) -> BoolArray:
    """Return the card's pixels. A detected card excludes occlusions and a margin at its edge."""
    quadrilateral_mask = _rasterize_photo_polygons(card, [card.corners])
    if card.has_known_orientation:
        return quadrilateral_mask
    predicted_mask = threshold_probabilities(card.probabilities.card, card.rectified.size, 0.5)
    return ~dilate_mask(~(quadrilateral_mask & predicted_mask), CARD_EDGE_MARGIN_PIXELS)


def _compute_face_mask(card: DetectedCard, card_mask: BoolArray) -> BoolArray:
    """Return the bounding box of each face, so that a partly detected face is fully masked."""
    predicted_mask = threshold_probabilities(
        card.probabilities.face, card.rectified.size, FACE_THRESHOLD
    )
    return dilate_mask(fill_bounding_boxes(predicted_mask & card_mask), FACE_MARGIN_PIXELS)


def _compute_mark_mask(card: DetectedCard, box_mask: BoolArray) -> BoolArray:
    """Binarize the mark probabilities, with hysteresis around the marks outside `box_mask`."""
    strong_mask, weak_mask = (
        threshold_probabilities(card.probabilities.mark, card.rectified.size, threshold)
        for threshold in (MARK_THRESHOLD, WEAK_MARK_THRESHOLD)
    )
    # Opening removes the thin halo that surrounds every mark and every box.
    weak_regions = open_mask(weak_mask & ~strong_mask, 7)
    unboxed_marks = open_mask(strong_mask & ~dilate_mask(box_mask, 4), 15)
    neighborhood = dilate_mask(unboxed_marks, HYSTERESIS_RADIUS_PIXELS)
    return strong_mask | (dilate_mask(weak_regions, 1) & neighborhood)


def _create_card_crop(
    pixels: PixelArray,
    card: DetectedCard,
    card_mask: BoolArray,
    visible_mask: BoolArray,
    seed: int,
    quality: ImageQuality,
) -> CardCrop:
    """Crop the photo to the card, and warp `visible_mask` from the rectified image to the crop."""
    # Aligning the crop with the 8x8 JPEG block grid gives every patch the same phase in it.
    left, top = (card.corners.min(axis=0).clip(0) // 8 * 8).astype(int)
    right, bottom = np.ceil(card.corners.max(axis=0)).clip(0).astype(int)
    crop = pixels[top:bottom, left:right]
    if not crop.size or not visible_mask.any():
        if not quality.portrait:
            raise create_not_an_id_error()
        raise UnusablePhotoError(
            "too-few-patches", "No pixels of the card remain after masking. Retake the photo."
        )
    # The half-pixel shifts convert between corner-based coordinates and OpenCV's pixel centers.
    homography_to_crop = (
        _create_translation(-left - 0.5, -top - 0.5)
        @ card.rectified.homography_to_photo
        @ _create_translation(0.5, 0.5)
    )
    warped_mask = cv2.warpPerspective(
        visible_mask.view(np.uint8), homography_to_crop, crop.shape[1::-1], flags=cv2.INTER_NEAREST
    )
    return CardCrop(
        pixels=crop,
        visible=np.asarray(warped_mask).view(bool),
        origin=(int(left), int(top)),
        seed=seed,
        card_width=round(card.width),
        masked_fraction=float(1 - visible_mask.sum() / card_mask.sum()),
        quality=quality,
        is_portrait_orientation=card.is_portrait_orientation,
        corners=card.corners,
    )


def _create_translation(delta_x: float, delta_y: float) -> FloatArray:
    return np.array([[1, 0, delta_x], [0, 1, delta_y], [0, 0, 1]])
