"""Capture quality measurements. `patchid_common.model.quality_checks` applies the limits."""

import cv2
import numpy as np

from patchid_client.anonymization.card_detection import (
    MAX_FACE_FRACTION,
    MIN_FACE_FRACTION,
    DetectedCard,
)
from patchid_client.imaging.geometry import compute_side_lengths
from patchid_common.arrays import BoolArray
from patchid_common.model.quality_checks import ImageQuality

MIN_TEXT_LINE_COUNT = 5
MIN_ASPECT_RATIO, MAX_ASPECT_RATIO = 1.15, 2.1
MAX_EDGE_WIDTH_PIXELS = 20.0
_GRADIENT_OFFSETS = ((0, 1), (1, 0), (1, 1), (1, -1))


def measure_quality(card: DetectedCard, card_mask: BoolArray, text_line_count: int) -> ImageQuality:
    """Measure blur, glare and brightness, and whether the card is a document with a portrait.

    Args:
        card: The card to measure.
        card_mask: The pixels of `card.rectified` that belong to the card.
        text_line_count: The number of text lines that were detected with high confidence.
    """
    probabilities, pixels = card.probabilities, card.rectified.pixels
    grid_mask = cv2.resize(card_mask.view(np.uint8), probabilities.card.shape[::-1]) > 0
    if not grid_mask.any():
        return ImageQuality(document=False, portrait=False)
    short_side, long_side = sorted(compute_side_lengths(card.corners))
    face_probabilities = probabilities.face[grid_mask]
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    return ImageQuality(
        blur=_estimate_edge_width(grey, card_mask),
        glare=float((cv2.inRange(pixels, (250,) * 3, (255,) * 3)[card_mask] > 0).mean()),
        brightness=float(np.quantile(grey[card_mask][::7], 0.9) / 255),
        document=bool(
            MIN_ASPECT_RATIO < long_side / short_side < MAX_ASPECT_RATIO
            and text_line_count >= MIN_TEXT_LINE_COUNT
            and probabilities.card[grid_mask].mean() > 0.75
        ),
        portrait=bool(
            (face_probabilities > 0.9).mean() > MIN_FACE_FRACTION
            and (face_probabilities > 0.5).mean() < MAX_FACE_FRACTION
        ),
    )


def _estimate_edge_width(grey: np.ndarray, card_mask: BoolArray) -> float:
    """Estimate the edge width in pixels, independently of the contrast.

    A Gaussian blur with sigma 2 reduces the gradient of an edge of width w by sqrt(w**2 + 4) / w.
    """
    denoised = cv2.GaussianBlur(grey.astype(np.float32), (0, 0), 0.7)
    blurred = cv2.GaussianBlur(denoised, (0, 0), 2)
    # Erosion excludes the card's outline. The stride of 2 is for speed.
    eroded_mask = cv2.erode(card_mask.view(np.uint8), np.ones((25, 25), np.uint8))
    sample_mask = eroded_mask[1:-1:2, 1:-1:2] > 0
    if not sample_mask.any():
        return MAX_EDGE_WIDTH_PIXELS

    def compute_peak_gradient(image: np.ndarray, delta_y: int, delta_x: int) -> float:
        height, width = image.shape
        shifted = image[
            1 + delta_y : height - 1 + delta_y : 2, 1 + delta_x : width - 1 + delta_x : 2
        ]
        return float(np.quantile(np.abs(shifted - image[1:-1:2, 1:-1:2])[sample_mask], 0.995))

    # Subtracting a noise floor of one grey level makes a featureless image count as blurred.
    gradient_ratio = min(
        (compute_peak_gradient(denoised, *offset) - 1)
        / (compute_peak_gradient(blurred, *offset) + 1e-3)
        for offset in _GRADIENT_OFFSETS
    )
    return float(2 / np.sqrt(max(max(gradient_ratio, 0) ** 2 - 1, 0.01)))
