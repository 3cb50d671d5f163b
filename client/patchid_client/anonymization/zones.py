"""Projection of user-defined zones onto a card that may be rotated or mirrored."""

from collections.abc import Sequence

import numpy as np

from patchid_client.anonymization.card_detection import DetectedCard
from patchid_client.anonymization.ocr import TextRecognizer
from patchid_client.datasets.entries import Box
from patchid_client.imaging.geometry import (
    UNIT_SQUARE,
    compute_homography,
    compute_side_lengths,
    order_corners,
    transform_points,
)
from patchid_common.arrays import FloatArray, PixelArray

MIRRORED_CORNER_ORDER = [1, 0, 3, 2]
CORNER_TOLERANCE_FRACTION = 0.015
"""Padding of a zone, relative to the card's size, that covers the error of detected corners."""
MIRROR_TEST_LINE_COUNT = 3
MIRROR_TEST_MAX_ASPECT_RATIO = 7
"""Longer text lines are truncated before recognition."""
MIN_CONFIDENCE_MARGIN = 0.12
"""Difference in mean OCR confidence that determines whether a photo is mirrored."""


def project_zones(
    pixels: PixelArray,
    card: DetectedCard,
    text_boxes: Sequence[FloatArray],
    zones: Sequence[Box],
    recognizer: TextRecognizer,
) -> list[FloatArray]:
    """Return a quadrilateral in photo coordinates for each zone and each possible orientation.

    A detected card may be rotated by 180 degrees, and any card may be mirrored.
    """
    margin = _compute_unmirrored_margin(pixels, text_boxes, recognizer)
    corner_hypotheses = []
    if margin > -MIN_CONFIDENCE_MARGIN:
        corner_hypotheses.append(card.corners)
    if margin < MIN_CONFIDENCE_MARGIN:
        corner_hypotheses.append(card.corners[MIRRORED_CORNER_ORDER])
    shifts = [0] if card.has_known_orientation else [0, 2]
    padding = 0 if card.has_known_orientation else CORNER_TOLERANCE_FRACTION
    return [
        transform_points(
            np.where(UNIT_SQUARE, np.add(zone[2:], padding), np.subtract(zone[:2], padding)),
            compute_homography(UNIT_SQUARE, np.roll(corners, shift, axis=0)),
        )
        for zone in zones
        for corners in corner_hypotheses
        for shift in shifts
    ]


def _compute_unmirrored_margin(
    pixels: PixelArray, text_boxes: Sequence[FloatArray], recognizer: TextRecognizer
) -> float:
    """Return the mean OCR confidence on the tallest lines, minus that on their mirror images.

    Front cameras mirror their photos without recording it in the metadata.
    """
    lines = []
    for corners in map(order_corners, text_boxes):
        width, height = compute_side_lengths(corners)
        if width > 4 * height > 16:
            lines.append((corners, width, height))
    margins = []
    for corners, width, height in sorted(lines, key=lambda line: -line[2])[:MIRROR_TEST_LINE_COUNT]:
        length_fraction = min(MIRROR_TEST_MAX_ASPECT_RATIO * height / width, 1)
        truncated_corners = transform_points(
            UNIT_SQUARE * (length_fraction, 1), compute_homography(UNIT_SQUARE, corners)
        )
        original = recognizer.recognize_line(pixels, truncated_corners)
        mirrored = recognizer.recognize_line(pixels, truncated_corners[MIRRORED_CORNER_ORDER])
        margins.append(original.confidence - mirrored.confidence)
    return float(np.mean(margins)) if margins else 0.0
