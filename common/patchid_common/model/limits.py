"""The image quality that a model requires, and the histograms from which it is estimated.

Sites count their photos along three quality axes, in bins of a quarter octave. Higher is better on
every axis.
"""

from collections.abc import Sequence

import numpy as np

from patchid_common.arrays import FloatArray, IntArray
from patchid_common.config.settings import Settings

WIDTH_AXIS, SHARPNESS_AXIS, BRIGHTNESS_AXIS = QUALITY_AXES = range(3)
"""The card's width in pixels, the reciprocal of its blur, and its brightness."""
QUALITY_BIN_COUNT = 32
QUALITY_BIN_EDGES = np.outer([128, 1 / 32, 1 / 256], 2 ** (np.arange(QUALITY_BIN_COUNT + 1) / 4))
QUALITY_BIN_EDGES[WIDTH_AXIS] = QUALITY_BIN_EDGES[WIDTH_AXIS].round()
WIDTH_TOLERANCE = 1.5
MIN_PATCH_COUNT = 6
"""The patch count of an augmented view, at which a model's errors on augmentations are measured."""


class QualityLimits(Settings):
    """The range of image quality within which a model assesses a photo. Widths are in pixels."""

    min_width: float
    max_width: float | None
    """A wider card is downscaled to the training range instead of being rejected."""
    max_blur: float
    min_brightness: float
    min_patches: int

    @classmethod
    def create_default(
        cls, card_widths: Sequence[int] | None, requires_document: bool
    ) -> "QualityLimits":
        """Create the limits for a model whose errors on augmented photos were not measured."""
        return cls(
            min_width=card_widths[0] / WIDTH_TOLERANCE if card_widths else 0,
            max_width=card_widths[1] * WIDTH_TOLERANCE if card_widths else None,
            # Subjects other than documents may have no sharp edges even when they are in focus.
            max_blur=1.5 if requires_document else 5,
            min_brightness=0.33,
            min_patches=8,
        )


def find_quality_bins(measurements: FloatArray) -> IntArray:
    """Map measurements [photo, (card width, blur, brightness)] to bin indices [photo, axis]."""
    values = measurements.copy()
    values[:, SHARPNESS_AXIS] = 1 / values[:, SHARPNESS_AXIS].clip(1e-3)
    return np.asarray((QUALITY_BIN_EDGES[:, 1:-1] <= values[..., None]).sum(axis=2))


def compute_typical_range(counts: FloatArray, axis: int) -> tuple[float, float] | None:
    """Return the bin edges that enclose the 1st to 99th percentile, or None without counts."""
    if not counts.any():
        return None
    first_bin, last_bin = np.searchsorted(np.cumsum(counts) / counts.sum(), [0.01, 0.99])
    return float(QUALITY_BIN_EDGES[axis, first_bin]), float(QUALITY_BIN_EDGES[axis, last_bin + 1])


def compute_typical_widths(counts: FloatArray) -> tuple[int, int] | None:
    """Return the typical range of card widths in pixels, from the width histogram."""
    widths = compute_typical_range(counts, WIDTH_AXIS)
    return (int(widths[0]), int(widths[1])) if widths else None
