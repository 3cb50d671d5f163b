"""Distractors: another card, a passport's facing page, a letter, a face or a finger.

Their corners are in card coordinates, in which the card spans from the origin to
`CARD_SIZE_PIXELS`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np
import skimage.data
from numpy.random import Generator

from patchid_simulations.synthetic.rendering import generate_noise
from tools.segmenter import marks
from tools.segmenter.frames import (
    CARD_CORNERS,
    CARD_HEIGHT_PIXELS,
    CARD_SIZE_PIXELS,
    CARD_WIDTH_PIXELS,
    Array,
    FontPaths,
    Frame,
    LabelledCard,
    choose_item,
)


@dataclass(frozen=True)
class SceneObject:
    """A planar object that is composited into a scene.

    Attributes:
        pixels: The RGB image.
        corners: The image's quadrilateral in card coordinates.
        alpha: The opacity of each pixel, or None for an opaque rectangle.
        card: The labels, if the object is a card.
    """

    pixels: Array
    corners: Array
    alpha: Array | None = None
    card: LabelledCard | None = None


def sample_distractor(
    generator: Generator,
    frames: Sequence[Frame],
    collages: Sequence[LabelledCard],
    fonts: FontPaths,
) -> SceneObject | None:
    """Return a random object that is drawn behind the card, or None."""
    match generator.choice(5, p=[0.38, 0.26, 0.08, 0.15, 0.13]):
        case 1:
            cards = [*collages, *(frame.card for frame in frames)]
            return _generate_adjacent_card(generator, cards)
        case 2:
            return _generate_facing_page(generator, frames, fonts)
        case 3:
            return _generate_letter(generator, fonts)
        case 4:
            return _generate_presenter_face(generator, frames)
    return None


def generate_finger(generator: Generator) -> SceneObject:
    """Return a finger that overlaps the card's edge. Its tip is at the right of its image."""
    alpha = np.zeros((60, 240), np.float32)
    if generator.random() < 0.75:
        cv2.line(alpha, (0, 30), (210, 30), (1,), 56)
    else:
        cv2.ellipse(alpha, (180, 30), (58, 28), 0, 0, 360, (1,), -1)
    skin_colour = np.array([245, 195, 170]) * generator.uniform(0.35, 1) ** np.array([0.85, 1, 1.1])
    shading = 1 - generator.uniform(0, 0.5) * (1 - cv2.GaussianBlur(alpha, (0, 0), 12))
    pixels = skin_colour * generator.uniform(0.92, 1.05, 3) * shading[..., None]
    pixels *= 1 + generator.uniform(0, 0.05) * generate_noise(generator, (60, 240, 1), (2, 9))
    if generator.random() < 0.6:
        is_unpainted = generator.random() < 0.7
        nail_colour = skin_colour * 1.12 if is_unpainted else generator.uniform(0, 255, 3)
        cv2.ellipse(pixels, (208, 30), (24, 18), 0, 0, 360, nail_colour.tolist(), -1)
    radial_vector = generator.normal(size=2)
    radial_vector /= np.abs(radial_vector).max()
    edge_point = (radial_vector + 1) / 2 * CARD_SIZE_PIXELS
    direction = -radial_vector / np.linalg.norm(radial_vector) + generator.normal(0, 0.25, 2)
    direction /= np.linalg.norm(direction)
    width = generator.uniform(80, 210)
    tip = edge_point + direction * generator.uniform(40, 200)
    base = tip - direction * 4 * width
    normal = width / 2 * direction[::-1] * [-1, 1]
    corners = np.array([base - normal, tip - normal, tip + normal, base + normal], np.float32)
    alpha_sigma = generator.uniform(0.4, 2.5)
    return SceneObject(
        _convert_to_uint8(pixels), corners, cv2.GaussianBlur(alpha, (0, 0), alpha_sigma)
    )


def _generate_adjacent_card(generator: Generator, cards: Sequence[LabelledCard]) -> SceneObject:
    """Return a card that is separate from the main card, touches it, or is partly behind it."""
    gap_fraction = generator.choice(
        [0, 0.01, generator.uniform(0, 0.4), -generator.uniform(0, 0.3)], p=[0.3, 0.2, 0.38, 0.12]
    )
    size = np.multiply(CARD_SIZE_PIXELS, generator.uniform(0.95, 1.05))
    axis = generator.integers(2)
    origin = generator.normal(0, generator.choice([2, 60]), 2)
    if generator.random() < 0.5:
        origin[axis] = CARD_SIZE_PIXELS[axis] * (1 + gap_fraction)
    else:
        origin[axis] = -size[axis] - gap_fraction * CARD_SIZE_PIXELS[axis]
    card = choose_item(generator, cards)
    corners = _sample_corners(generator, origin, size, 0.004 + abs(gap_fraction) / 3)
    return SceneObject(card.pixels, corners, card=card)


def _generate_facing_page(
    generator: Generator, frames: Sequence[Frame], fonts: FontPaths
) -> SceneObject:
    """Return the facing page of an open passport. It has few marks, and is not labelled as card."""
    page = choose_item(generator, frames).background.astype(np.float32)
    tint = generator.uniform(170, 250) + generator.normal(0, 10, 3)
    page = np.asarray((page - page.mean(axis=(0, 1))) * generator.uniform(0, 1) ** 2 + tint)
    for _ in range(generator.integers(5)):
        if generator.random() < 0.4:
            mark = marks.generate_signature(generator, [], fonts.script)
        else:
            mark = marks.generate_text(generator, fonts.print, 24, int(generator.integers(5, 25)))
        _draw_mark(page, mark, *(generator.random(2) * 0.8 * CARD_SIZE_PIXELS).astype(int))
    origin = np.array([0, CARD_HEIGHT_PIXELS * (-1 if generator.random() < 0.85 else 1)])
    corners = _sample_corners(generator, origin, np.array(CARD_SIZE_PIXELS), 0)
    return SceneObject(_convert_to_uint8(page), corners)


def _generate_letter(generator: Generator, fonts: FontPaths) -> SceneObject:
    """Return a printed A4 or A5 sheet that lies behind the card."""
    page = np.empty((840, 594, 3), np.float32)
    page[:] = generator.uniform(205, 255) + generator.normal(0, 3, 3)
    font_paths = [choose_item(generator, fonts.print)]
    font_size = int(generator.integers(9, 16))
    margin, top = int(generator.integers(30, 80)), 30
    _draw_mark(page, marks.generate_text(generator, font_paths, 2 * font_size, 14), margin, top)
    while (top := top + int(generator.integers(40, 200))) < 780:
        character_count = int(generator.choice([16, 60, 80]))
        line = marks.generate_text(generator, font_paths, font_size, character_count)
        line = line[:, : 594 - 2 * margin]
        for _ in range(generator.integers(1, 14)):
            top += 2 * font_size
            _draw_mark(page, np.roll(line, generator.integers(99), axis=1), margin, top)
    if generator.random() < 0.4:
        signature = marks.generate_signature(generator, [], fonts.script)
        _draw_mark(page, signature[::2, ::2], margin, 750)
    size = np.array([1, 1.414]) * CARD_WIDTH_PIXELS * generator.uniform(1.6, 2.8)
    if generator.random() < 0.2:
        page, size = np.rot90(page), size[::-1]
    origin = -generator.uniform(0.03, 0.97, 2) * (size - CARD_SIZE_PIXELS)
    return SceneObject(_convert_to_uint8(page), _sample_corners(generator, origin, size, 0.06))


def _generate_presenter_face(generator: Generator, frames: Sequence[Frame]) -> SceneObject:
    """Return a face beside or above the card that is much larger than a card's portrait."""
    face: Array
    if generator.random() < 0.2:
        face = _load_astronaut_face()
    else:
        darkness = marks.convert_to_alpha(choose_item(generator, frames).crops["portrait"][0])
        channel_gammas = 1 + generator.uniform(0, 1.3) * np.array([-0.3, 0.1, 0.5])
        face = _convert_to_uint8(
            (1 - darkness[..., None]) ** channel_gammas * generator.uniform(150, 255)
        )
    face = cv2.resize(face[:, :: generator.choice([-1, 1])], (300, 380))
    # The alpha mask is a superellipse.
    x, y = np.abs(np.meshgrid(np.linspace(-1, 1, 300), np.linspace(-1, 1, 380)))
    exponent = generator.choice([2, 3, 8])
    alpha = ((1 - x**exponent - y**exponent) * generator.uniform(3, 40)).clip(0, 1)
    size = np.array([1, 1.27]) * CARD_WIDTH_PIXELS * generator.uniform(0.9, 2.2)
    gap = generator.uniform(-0.15, 0.3) * CARD_WIDTH_PIXELS
    axis = int(generator.random() < 0.25)
    origin = -generator.uniform(0.2, 1, 2) * (size - CARD_SIZE_PIXELS)
    is_right_of_card = axis == 0 and generator.random() < 0.5
    origin[axis] = CARD_WIDTH_PIXELS + gap if is_right_of_card else -size[axis] - gap
    corners = _sample_corners(generator, origin, size, 0.1)
    return SceneObject(face, corners, alpha.astype(np.float32))


@cache
def _load_astronaut_face() -> Array:
    return np.asarray(skimage.data.astronaut()[:300, 100:340])  # type: ignore[no-untyped-call]


def create_rotation_matrix(angle_radians: float) -> Array:
    """Return the matrix that rotates row vectors when it is multiplied from the right."""
    cosine, sine = np.cos(angle_radians), np.sin(angle_radians)
    return np.array([[cosine, sine], [-sine, cosine]])


def _sample_corners(
    generator: Generator, origin: Array, size: Array, angle_std_radians: float
) -> Array:
    """Return the corners of a rectangle that is randomly rotated about its center."""
    rotation = create_rotation_matrix(generator.normal(0, angle_std_radians))
    centered_corners = (CARD_CORNERS / CARD_SIZE_PIXELS - 0.5) * size
    return np.asarray(centered_corners @ rotation + origin + size / 2, np.float32)


def _draw_mark(page: Array, alpha: Array, left: int, top: int) -> None:
    window = page[top : top + alpha.shape[0], left : left + alpha.shape[1]]
    window *= 1 - 0.85 * alpha[: window.shape[0], : window.shape[1], None]


def _convert_to_uint8(pixels: Array) -> Array:
    return np.ascontiguousarray(pixels.clip(0, 255), np.uint8)
