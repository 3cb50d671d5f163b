"""Annotated video frames, and the backgrounds, portraits and signatures extracted from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image

from patchid_client.anonymization.ocr import TextDetector
from tools.regions import Regions

type Array = NDArray[Any]

CARD_SIZE_PIXELS = CARD_WIDTH_PIXELS, CARD_HEIGHT_PIXELS = 960, 608
CARD_CORNERS = np.array([[0, 0], [1, 0], [1, 1], [0, 1]], np.float32) * np.float32(CARD_SIZE_PIXELS)
CARD_CHANNEL, MARK_CHANNEL, FACE_CHANNEL, INTERIOR_CHANNEL = range(4)
FACE_CATEGORIES = ("portrait", "ghost")


class FontPaths(NamedTuple):
    """Font files by style. The field names are the subdirectories of the FONTS argument."""

    print: list[str]
    script: list[str]


@dataclass(frozen=True)
class LabelledCard:
    """A rectified card image of `CARD_SIZE_PIXELS`.

    Attributes:
        pixels: The RGB image.
        labels: The card, mark and face channels, with values 0 or 255.
    """

    pixels: Array
    labels: Array


@dataclass(frozen=True)
class Frame:
    """A real video frame.

    Attributes:
        pixels: The frame, downscaled so that the card is at most `CARD_WIDTH_PIXELS` wide.
        corners: The card's quadrilateral in `pixels`.
        card: The rectified card.
        background: The rectified card with its marks inpainted.
        crops: Greyscale crops of the categories `portrait` and `signature`.
    """

    pixels: Array
    corners: Array
    card: LabelledCard
    background: Array
    crops: dict[str, list[Array]]


def choose_item[T](generator: Generator, items: Sequence[T]) -> T:
    """Return a uniformly sampled element of `items`."""
    return items[int(generator.integers(len(items)))]


def load_frame(path: Path, regions: Regions, text_detector: TextDetector) -> Frame:
    """Read a frame, rectify its card, and convert `regions` to pixel labels."""
    corners = next(points for category, points in regions if category == "card").astype(np.float32)
    homography_to_card = cv2.getPerspectiveTransform(corners, CARD_CORNERS)
    scale = min(1, CARD_WIDTH_PIXELS / float(np.linalg.norm(corners[1] - corners[0])))
    pixels = np.asarray(Image.open(path).convert("RGB"))
    pixels = cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    corners *= scale
    rectified: Array = cv2.warpPerspective(
        pixels, cv2.getPerspectiveTransform(corners, CARD_CORNERS), CARD_SIZE_PIXELS
    )

    labels = np.zeros_like(rectified)
    labels[..., CARD_CHANNEL] = 255
    # The text annotations of most frames are incomplete, so the text detector labels the rest.
    for box in text_detector.detect_text(rectified).boxes:
        cv2.fillPoly(labels, [box.round().astype(np.int32)], (255, 255, 0))
    crops: dict[str, list[Array]] = {"portrait": [], "signature": []}
    for category, points in regions:
        if category == "card":
            continue
        box = cv2.perspectiveTransform(points[None], homography_to_card)[0]
        top_left, bottom_right = box.min(axis=0) - 3, box.max(axis=0) + 3
        size = bottom_right - top_left
        if category == "portrait" and size[0] < 0.19 * CARD_WIDTH_PIXELS:
            # Some annotations enclose only the face. The hair and chin are also personal data.
            top_left = top_left - size * [0.22, 0.3]
            bottom_right = bottom_right + size * [0.22, 0.12]
        (left, top), (right, bottom) = top_left.clip(0).astype(int), bottom_right.astype(int)
        window = np.s_[top:bottom, left:right]
        labels[window][..., MARK_CHANNEL] = 255
        if category in FACE_CATEGORIES:
            labels[window][..., FACE_CHANNEL] = 255
        if category in crops:
            crops[category].append(cv2.cvtColor(rectified[window], cv2.COLOR_RGB2GRAY))
    card = LabelledCard(rectified, labels)
    return Frame(pixels, corners, card, _inpaint_marks(card), crops)


def _inpaint_marks(card: LabelledCard) -> Array:
    """Fill the marks with the local mean colour plus texture from other parts of the card."""
    hole_mask = cv2.dilate(card.labels[..., MARK_CHANNEL], np.ones((11, 11), np.uint8)) > 0
    weights = (~hole_mask)[..., None].astype(np.float32)
    local_mean: Array = cv2.GaussianBlur(card.pixels * weights, (0, 0), 45)
    local_mean /= cv2.GaussianBlur(weights, (0, 0), 45)[..., None] + 1e-6
    texture = (card.pixels - local_mean) * weights
    for shift in ((200, 310), (-130, 520), (330, -170), (70, 140)):
        fill_mask = np.roll(~hole_mask, shift, (0, 1)) & hole_mask
        texture[fill_mask] = np.roll(texture, shift, (0, 1))[fill_mask]
        hole_mask &= ~fill_mask
    return np.asarray((local_mean + texture).clip(0, 255), dtype=np.uint8)
