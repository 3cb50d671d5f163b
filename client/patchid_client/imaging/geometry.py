"""Quadrilaterals, homographies and perspective rectification.

A quadrilateral is an array of shape (4, 2) that holds the (x, y) coordinates of its corners.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from patchid_common.arrays import FloatArray, PixelArray

RECTIFIED_WIDTH_PIXELS = 704
"""Width of the rectified card image on which the detectors and the quality checks run."""
UNIT_SQUARE = np.array([[0, 0], [1, 0], [1, 1], [0, 1]], dtype=np.float64)


@dataclass(frozen=True)
class RectifiedImage:
    """A quadrilateral of a photo, warped to a rectangle.

    The pixels are resampled, so they are input to detectors only and never become patches.

    Attributes:
        pixels: The warped image.
        corners: The source quadrilateral, in photo coordinates.
    """

    pixels: PixelArray
    corners: FloatArray

    @property
    def size(self) -> tuple[int, int]:
        """Width and height in pixels."""
        return self.pixels.shape[1], self.pixels.shape[0]

    @property
    def homography_to_photo(self) -> FloatArray:
        return compute_homography(UNIT_SQUARE * self.size, self.corners)

    @property
    def homography_from_photo(self) -> FloatArray:
        return compute_homography(self.corners, UNIT_SQUARE * self.size)


def rectify_quadrilateral(pixels: PixelArray, corners: FloatArray, width: int) -> RectifiedImage:
    """Warp a quadrilateral to a rectangle of `width` pixels with the same aspect ratio."""
    source_width, source_height = compute_side_lengths(corners)
    size = width, max(round(width * source_height / source_width), 1)
    # Supersampling prevents thin strokes from being lost to aliasing.
    factor = 2 if source_width > 1.3 * width else 1
    supersampled_size = factor * size[0], factor * size[1]
    homography = compute_homography(corners, UNIT_SQUARE * supersampled_size)
    supersampled = cv2.warpPerspective(pixels, homography, supersampled_size)
    return RectifiedImage(downsample_image(np.asarray(supersampled, dtype=np.uint8), size), corners)


def downsample_image(image: PixelArray, size: tuple[int, int]) -> PixelArray:
    """Resize `image` to `size` (width, height) by area averaging.

    The image is first subsampled to at most three times `size`, so that the cost is independent of
    the input resolution.
    """
    factor = int(np.clip(np.ceil(image.shape[1] / size[0]), 1, 3))
    subsampled = cv2.resize(image, (factor * size[0], factor * size[1]))
    return np.asarray(cv2.resize(subsampled, size, interpolation=cv2.INTER_AREA), dtype=np.uint8)


def compute_side_lengths(corners: FloatArray) -> tuple[float, float]:
    """Return the mean length of the first and third sides, and that of the second and fourth."""
    lengths = np.linalg.norm(np.roll(corners, -1, axis=0) - corners, axis=1)
    return float(lengths[::2].mean()), float(lengths[1::2].mean())


def compute_homography(source: FloatArray, target: FloatArray) -> FloatArray:
    """Return the 3x3 matrix that maps the quadrilateral `source` onto `target`."""
    matrix = cv2.getPerspectiveTransform(source.astype(np.float32), target.astype(np.float32))
    return np.asarray(matrix, dtype=np.float64)


def transform_points(points: FloatArray, homography: FloatArray) -> FloatArray:
    """Apply `homography` to an array of shape (point_count, 2)."""
    return np.asarray(cv2.perspectiveTransform(points[None], homography)[0], dtype=np.float64)


def order_corners(corners: np.ndarray) -> FloatArray:
    """Sort the corners clockwise, so that the upper of the two long sides comes first."""
    offsets = corners - corners.mean(axis=0)
    clockwise = corners[np.argsort(np.arctan2(offsets[:, 1], offsets[:, 0]))].astype(np.float64)
    rotations = (np.roll(clockwise, -shift, axis=0) for shift in range(4))
    candidates = [rotation for rotation in rotations if _starts_with_long_side(rotation)]
    return np.asarray(min(candidates, key=lambda rotation: float(rotation[:2, 1].sum())))


def _starts_with_long_side(corners: FloatArray) -> bool:
    width, height = compute_side_lengths(corners)
    return width >= height
