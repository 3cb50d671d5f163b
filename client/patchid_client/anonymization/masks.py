"""Binary mask operations, and the detectors of dark ink that are built from them.

The ink detectors use no model. They mask the marks that the segmenter and the text detector
cannot classify or resolve.
"""

from collections.abc import Iterable, Sequence

import cv2
import numpy as np

from patchid_client.imaging.geometry import (
    RectifiedImage,
    compute_side_lengths,
    rectify_quadrilateral,
)
from patchid_common.arrays import BoolArray, FloatArray, PixelArray

# Maximum intensity of a stroke, relative to its local background.
DENSE_INK_INTENSITY_RATIO = 0.5
MICROPRINT_INTENSITY_RATIO = 0.65
# Minimum fraction of stroke pixels in the sliding window.
MIN_INK_DENSITY = 0.12
MIN_MICROPRINT_DENSITY = 0.25


def threshold_probabilities(
    probabilities: np.ndarray, size: tuple[int, int], threshold: float
) -> BoolArray:
    """Resize a probability map to `size` (width, height), and binarize it."""
    return np.asarray(cv2.resize(probabilities, size) > threshold)


def rasterize_polygons(polygons: Iterable[FloatArray], size: tuple[int, int]) -> BoolArray:
    """Return the union of convex `polygons` as a mask of `size` (width, height)."""
    canvas = np.zeros(size[::-1], np.uint8)
    for polygon in polygons:
        cv2.fillConvexPoly(canvas, polygon.round().astype(np.int32), (1,))
    return canvas.view(bool)


def dilate_mask(mask: BoolArray, margin_pixels: int) -> BoolArray:
    """Expand `mask` by `margin_pixels` in every direction."""
    kernel = np.ones((2 * margin_pixels + 1,) * 2, np.uint8)
    return np.asarray(cv2.dilate(mask.view(np.uint8), kernel)).view(bool)


def open_mask(mask: BoolArray, kernel_size: int) -> BoolArray:
    """Remove the parts of `mask` that are thinner than `kernel_size` (morphological opening)."""
    kernel = np.ones((kernel_size, kernel_size), np.uint8)
    return np.asarray(cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_OPEN, kernel)).view(bool)


def find_contours(mask: np.ndarray) -> Sequence[np.ndarray]:
    """Return the external contour of each connected component of a boolean `mask`."""
    return cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]


def fill_bounding_boxes(mask: BoolArray) -> BoolArray:
    """Replace each connected component of `mask` with its bounding box."""
    box_mask = np.zeros_like(mask)
    for contour in find_contours(mask):
        left, top, width, height = cv2.boundingRect(contour)
        box_mask[top : top + height, left : left + width] = True
    return box_mask


def detect_dense_ink(rectified: RectifiedImage, search_mask: BoolArray) -> BoolArray:
    """Find clusters of dark strokes within `search_mask`, such as a fingerprint or a stamp."""
    strokes = _detect_strokes(rectified.pixels, 11, DENSE_INK_INTENSITY_RATIO) & search_mask
    return np.asarray(cv2.blur(strokes.astype(np.float32), (25, 25)) > MIN_INK_DENSITY)


def detect_microprint(
    pixels: PixelArray, rectified: RectifiedImage, search_mask: BoolArray
) -> BoolArray:
    """Find text lines within `search_mask` that the photo resolves but `rectified` does not."""
    width = round(min(0.6 * compute_side_lengths(rectified.corners)[0], 2048))
    if width <= rectified.size[0]:
        return np.zeros_like(search_mask)
    high_resolution = rectify_quadrilateral(pixels, rectified.corners, width)
    upscaled_search_mask = cv2.resize(
        search_mask.view(np.uint8), high_resolution.size, interpolation=cv2.INTER_NEAREST
    )
    strokes = _detect_strokes(high_resolution.pixels, 5, MICROPRINT_INTENSITY_RATIO)
    strokes &= upscaled_search_mask > 0
    horizontal_density, vertical_density = (
        cv2.blur(255 * strokes.view(np.uint8), window) for window in ((51, 3), (3, 51))
    )
    line_mask = np.maximum(horizontal_density, vertical_density) > 255 * MIN_MICROPRINT_DENSITY
    return np.asarray(cv2.resize(dilate_mask(line_mask, 4).view(np.uint8), rectified.size) > 0)


def _detect_strokes(image: PixelArray, kernel_size: int, intensity_ratio: float) -> BoolArray:
    """Find structures thinner than `kernel_size` that are darker than their local background."""
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    kernel = np.ones((kernel_size, kernel_size), np.uint8)
    background = cv2.morphologyEx(grey, cv2.MORPH_CLOSE, kernel)
    return np.asarray(grey < cv2.convertScaleAbs(background, alpha=intensity_ratio))
