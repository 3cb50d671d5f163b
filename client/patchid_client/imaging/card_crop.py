"""The region of a photo that contains the card, with its anonymization mask."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any, Self

import cv2
import numpy as np

from patchid_common.arrays import BoolArray, FloatArray, PixelArray
from patchid_common.model.quality_checks import ImageQuality

type DetectionCache = dict[object, Any]
"""In-memory detection results, for callers that process the same photos with several recipes."""


@dataclass(frozen=True)
class CardCrop:
    """The original, unresampled pixels around a card, and the mask of those that may be used."""

    pixels: PixelArray
    """[row, column, RGB], cropped from the upright photo. The mask is not yet applied."""
    visible: BoolArray
    """False where masked. It is separate from `pixels`, because photos contain true black too."""
    origin: tuple[int, int]
    """The offset of the crop in the upright photo, in pixels."""
    seed: int
    card_width: int
    masked_fraction: float
    quality: ImageQuality
    is_portrait_orientation: bool
    """Whether the card's long side is vertical in the photo."""
    corners: FloatArray
    """The card's corners in the upright photo, clockwise."""

    @classmethod
    def from_unmasked(cls, pixels: PixelArray, seed: int, quality: ImageQuality) -> Self:
        """Treat a whole image as the card, with no pixel masked."""
        height, width = pixels.shape[:2]
        return cls(
            pixels=pixels,
            visible=np.ones((height, width), dtype=bool),
            origin=(0, 0),
            seed=seed,
            card_width=max(height, width),
            masked_fraction=0.0,
            quality=quality,
            is_portrait_orientation=height > width,
            corners=np.array([[0, 0], [width, 0], [width, height], [0, height]], dtype=np.float64),
        )

    def downscale(self, card_width: int) -> Self:
        """Resize `pixels` and `visible` so that the card is `card_width` pixels wide.

        The mask is applied first, so that no masked pixel is averaged into a visible one.
        """
        shape = [max(round(side * card_width / self.card_width), 1) for side in self.visible.shape]
        pixels, visible = (
            cv2.resize(image, shape[::-1], interpolation=cv2.INTER_AREA)
            for image in (self.apply_mask(), 255 * self.visible.view(np.uint8))
        )
        return replace(self, pixels=np.asarray(pixels, np.uint8), visible=visible == 255)

    def apply_mask(self, window: tuple[slice, slice] = np.s_[:, :]) -> PixelArray:
        """Return the pixels of `window`, with the masked ones set to black."""
        pixels, visible = self.pixels[window], self.visible[window].view(np.uint8)
        return np.asarray(cv2.copyTo(pixels, visible, np.zeros_like(pixels)), dtype=np.uint8)


def compute_seed(pixels: PixelArray) -> int:
    """Hash a photo into a random seed, so that its sampling is reproducible only from the photo."""
    digest = hashlib.sha256()
    for row in pixels[::4]:
        digest.update(np.ascontiguousarray(row).data)
    return int.from_bytes(digest.digest())


def compute_digest(seed: int) -> str:
    """Hash a photo's seed into an identifier that can be stored without revealing the seed."""
    return hashlib.sha256(str(seed).encode()).hexdigest()
