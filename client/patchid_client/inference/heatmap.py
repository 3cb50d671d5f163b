"""Draw a photo's patch scores on its anonymized card."""

import cv2
import numpy as np
from PIL import Image, ImageDraw

from patchid_client.imaging.card_crop import CardCrop
from patchid_client.preprocessing.pipeline import PatchSet
from patchid_common.arrays import FloatArray
from patchid_common.model.verdict import Result

MAX_SIDE_PIXELS = 1000
MIN_WIDTH_PIXELS = 640
_PATCH_ALPHA = 170
# RGB at a score of 0, at the threshold and at 1. Blue and vermilion are colour-blind safe.
_COLOUR_STOPS = np.array([[0, 114, 178], [245, 245, 245], [213, 94, 0]])


def draw_heatmap(
    patch_set: PatchSet,
    background: CardCrop | None,
    patch_size: int,
    patch_scores: FloatArray,
    result: Result,
) -> Image.Image:
    """Draw each patch in the colour of its score, with a legend below the card.

    For `cannot-assess`, the scores are unreliable, so only the patch outlines are drawn.

    Args:
        patch_set: The patches that were scored.
        background: The same crop, fully anonymized. If None, the background is black.
        patch_size: The side of a patch, in pixels of the crop.
        patch_scores: One score per patch.
        result: The photo's result.
    """
    card = background.apply_mask() if background else np.zeros_like(patch_set.crop.pixels)
    scale = min(MAX_SIDE_PIXELS / max(card.shape[:2]), 1)
    thumbnail = cv2.resize(card, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    width, card_height = max(thumbnail.shape[1], MIN_WIDTH_PIXELS), thumbnail.shape[0]
    # The font scales with the width, so that it stays legible when a phone downscales the image.
    font_size = width // 25
    legend_height = font_size * (7 if result.synthetic else 4) // 2
    image = Image.new("RGB", (width, card_height + legend_height))
    image.paste(Image.fromarray(thumbnail))
    draw = ImageDraw.Draw(image, "RGBA")

    for (top, left), score in zip(patch_set.positions * scale, patch_scores, strict=True):
        box = left, top, left + patch_size * scale - 1, top + patch_size * scale - 1
        if result.verdict == "cannot-assess":
            draw.rectangle(box, outline="grey")
        else:
            colour = _interpolate_colour(score, result.threshold)
            draw.rectangle(box, fill=(*colour, _PATCH_ALPHA), outline=colour)
    _draw_legend(draw, result, card_height + font_size // 2, width, font_size)
    return image


def _draw_legend(
    draw: ImageDraw.ImageDraw, result: Result, top: int, width: int, font_size: int
) -> None:
    margin = font_size // 2
    if result.verdict == "cannot-assess":
        labels = [(margin, top, "Cannot assess: no scores are shown")]
    else:
        bar_left, bar_right = 3 * font_size, width - 3 * font_size
        for x in range(bar_left, bar_right):
            colour = _interpolate_colour((x - bar_left) / (bar_right - bar_left), result.threshold)
            draw.line((x, top, x, top + font_size), fill=colour)
        labels = [(margin, top, "real"), (bar_right + margin, top, "fake")]
    if result.synthetic:
        labels.append((margin, top + 3 * font_size // 2, "Model trained on synthetic specimens"))
    for x, y, text in labels:
        draw.text((x, y), text, fill="white", font_size=font_size)


def _interpolate_colour(score: float, threshold: float) -> tuple[int, ...]:
    return tuple(round(np.interp(score, [0, threshold, 1], channel)) for channel in _COLOUR_STOPS.T)
