"""Training samples: a real card or a collage in a scene, framed for the coarse or the fine pass."""

from collections.abc import Sequence
from functools import cache

import cv2
import numpy as np
import skimage.data
from numpy.random import Generator

from patchid_client.anonymization.segmenter import TOKEN_SIZE_PIXELS, UPSCALE_FACTOR
from patchid_simulations.synthetic.rendering import generate_noise
from tools.segmenter.distractors import (
    SceneObject,
    create_rotation_matrix,
    generate_finger,
    sample_distractor,
)
from tools.segmenter.frames import (
    CARD_CORNERS,
    CARD_SIZE_PIXELS,
    Array,
    FontPaths,
    Frame,
    LabelledCard,
    choose_item,
)

INTERIOR_INSET_PIXELS = 70
"""In card coordinates. It keeps the interiors of touching cards disjoint."""
_INTERIOR_LABELS = np.pad(
    np.full(np.subtract(CARD_SIZE_PIXELS, 2 * INTERIOR_INSET_PIXELS)[::-1], 255, np.uint8),
    INTERIOR_INSET_PIXELS,
)
_ROUNDED_CARD_ALPHA = cv2.dilate(
    np.pad(np.ones(np.subtract(CARD_SIZE_PIXELS, 64)[::-1], np.float32), 32),
    cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (65, 65)),
)
_UNIT_SQUARE = CARD_CORNERS / CARD_SIZE_PIXELS
_BACKGROUND_PHOTO_NAMES = ("coffee", "rocket", "chelsea", "brick", "grass", "gravel")


def generate_sample(
    generator: Generator,
    frames: Sequence[Frame],
    collages: Sequence[LabelledCard],
    fonts: FontPaths,
    size: tuple[int, int],
    is_fine_pass: bool,
) -> tuple[Array, Array]:
    """Return an image of `size` (width, height), and its labels on the decoder's output grid.

    With `is_fine_pass`, the card is axis-aligned and nearly fills the image, and no other card is
    labelled.
    """
    frame = choose_item(generator, frames)
    canvas_size = 2 * size[0], 2 * size[1]
    distractor = sample_distractor(generator, frames, collages, fonts)
    is_non_card_distractor = distractor is not None and distractor.card is None
    # The fine pass may also run on a whole letter or face, with or without a card.
    omit_card = generator.random() < (0.12 if is_non_card_distractor else 0.03 * (not is_fine_pass))
    is_distractor_in_frame = distractor is not None and (
        not is_fine_pass or (is_non_card_distractor and generator.random() < 0.12)
    )
    omit_card &= is_distractor_in_frame or not is_fine_pass
    framed_points = CARD_CORNERS
    if distractor and omit_card:
        framed_points = distractor.corners
    elif distractor and is_distractor_in_frame:
        framed_points = np.vstack([CARD_CORNERS, distractor.corners])
    left, top, width, height = cv2.boundingRect(framed_points)
    target_corners, is_cropped = _sample_placement(
        generator, np.array(canvas_size), is_fine_pass, height / width, distractor is not None
    )
    source_corners = (_UNIT_SQUARE * (width, height) + (left, top)).astype(np.float32)
    homography = cv2.getPerspectiveTransform(source_corners, target_corners)
    card_corners = cv2.perspectiveTransform(CARD_CORNERS[None], homography)[0]

    style_sample = generator.random()
    use_real_card = style_sample < 0.3 and not omit_card
    if not omit_card and style_sample < (0.45 if distractor else 0.7):
        frame_homography = cv2.getPerspectiveTransform(frame.corners, card_corners)
        scene = cv2.warpPerspective(
            frame.pixels, frame_homography, canvas_size, borderMode=cv2.BORDER_REPLICATE
        )
    else:
        scene = _generate_background(generator, canvas_size, card_corners)
    brightness = min(np.median(scene[::16, ::16]) / 400 + generator.uniform(0.45, 0.85), 1.05)
    labels = np.zeros((*scene.shape[:2], 4), np.uint8)
    if distractor:
        _draw_object(scene, labels, distractor, homography, brightness, not is_fine_pass)
    if not omit_card:
        card = frame.card if use_real_card else choose_item(generator, collages)
        # A collage is slightly enlarged, so that it covers the frame's real card completely.
        corners = CARD_CORNERS if use_real_card else CARD_CORNERS * (1.016, 1.02) - (8, 6)
        alpha = None if use_real_card or generator.random() < 0.5 else _ROUNDED_CARD_ALPHA
        card_object = SceneObject(card.pixels, corners.astype(np.float32), alpha, card)
        _draw_object(scene, labels, card_object, homography, 1 if use_real_card else brightness)
        for _ in range(generator.choice(4, p=[0.68, 0.18, 0.1, 0.04])):
            _draw_object(scene, labels, generate_finger(generator), homography, brightness)
    if is_cropped:
        left, top, width, height = cv2.boundingRect(card_corners)
        window = np.s_[max(top, 0) : top + height, max(left, 0) : left + width]
        cropped_scene = np.zeros_like(scene)
        cropped_scene[window] = scene[window]
        scene = cropped_scene
    grid_size = [length // TOKEN_SIZE_PIXELS * UPSCALE_FACTOR for length in size]
    image = _degrade_image(generator, cv2.resize(scene, size, interpolation=cv2.INTER_AREA))
    return image, cv2.resize(labels, grid_size, interpolation=cv2.INTER_AREA)


def _draw_object(
    scene: Array,
    labels: Array,
    scene_object: SceneObject,
    card_homography: Array,
    brightness: float,
    is_labelled: bool = True,
) -> None:
    """Composite an object into `scene` and `labels`, in place.

    `card_homography` maps card coordinates to scene coordinates.
    """
    size = scene.shape[1::-1]
    source_corners = (_UNIT_SQUARE * scene_object.pixels.shape[1::-1]).astype(np.float32)
    homography = card_homography @ cv2.getPerspectiveTransform(source_corners, scene_object.corners)
    source_alpha = scene_object.alpha
    if source_alpha is None:
        source_alpha = np.ones(scene_object.pixels.shape[:2], np.float32)
    alpha = cv2.warpPerspective(source_alpha, homography, size)
    source_pixels = cv2.convertScaleAbs(scene_object.pixels, alpha=brightness)
    pixels = cv2.warpPerspective(source_pixels, homography, size, borderMode=cv2.BORDER_REPLICATE)
    scene[:] = cv2.blendLinear(pixels, scene, alpha, 1 - alpha)
    object_labels = np.zeros_like(labels)
    if scene_object.card and is_labelled:
        source_labels = np.dstack([scene_object.card.labels, _INTERIOR_LABELS])
        object_labels = cv2.warpPerspective(source_labels, homography, size)
    cv2.copyTo(object_labels, (alpha > 0.5).view(np.uint8), labels)


def _sample_placement(
    generator: Generator,
    canvas_size: Array,
    is_fine_pass: bool,
    height_to_width: float,
    has_distractor: bool,
) -> tuple[Array, bool]:
    """Return the content's quadrilateral on the canvas, and whether to crop the scene to it."""
    centered_square = _UNIT_SQUARE - 0.5
    is_cropped = generator.random() < 0.12 and not has_distractor
    if is_fine_pass or is_cropped:
        has_same_orientation = (canvas_size[0] > canvas_size[1]) == (height_to_width < 1)
        quarter_turns = generator.choice([0, 0, 2] if has_same_orientation else [1, 3])
        if is_fine_pass and generator.random() < 0.06:
            quarter_turns += 1
        scale = generator.uniform(0.74, 1, 2) if is_fine_pass else generator.uniform(0.94, 1.04)
        jitter = generator.normal(0, 0.003 if is_cropped else generator.uniform(0, 0.035), (4, 2))
        offset = generator.normal(0, 0.02 * is_fine_pass, 2)
        corners = np.roll(centered_square, quarter_turns, axis=0) * scale + jitter + offset + 0.5
        return (corners * canvas_size).astype(np.float32), is_cropped and is_fine_pass
    angle = generator.choice([0, 0, 0, 1, 2, 3]) * np.pi / 2 + generator.normal(0, 0.1)
    if generator.random() < (0.1 if has_distractor else 0.25):
        angle = generator.uniform(0, 2 * np.pi)
    corners = (
        (centered_square + generator.normal(0, 0.03, (4, 2)))
        * [1, height_to_width * generator.uniform(0.95, 1.17)]
        @ create_rotation_matrix(angle)
    )
    scale_range = (0.65, 1.15) if has_distractor else (0.3, 1.02)
    corners *= (canvas_size / np.ptp(corners, axis=0)).min() * generator.uniform(*scale_range)
    max_offset = canvas_size - np.ptp(corners, axis=0)
    corners = corners - corners.min(axis=0) + max_offset * generator.random(2)
    return corners.astype(np.float32), False


def _generate_background(generator: Generator, size: tuple[int, int], card_corners: Array) -> Array:
    """Render a textured surface with optional clutter, text and a sheet of paper under the card."""
    tint = generator.uniform(20, 235) * generator.uniform(0.7, 1.1, 3)
    scale_x, scale_y = np.exp(generator.uniform(0.7, 5, 2))
    texture = generate_noise(generator, (size[1], size[0], 1), (scale_x, scale_y))
    background = tint.astype(np.float32) * (1 + generator.uniform(0, 0.25) * texture)
    background = background.clip(0, 255).astype(np.uint8)
    if generator.random() < 0.3:
        background = _sample_background_photo(generator, size)
    for _ in range(generator.integers(6) * generator.integers(2)):
        center, extent = generator.random(2) * size, generator.uniform(10, 300, 2)
        box = (center.tolist(), extent.tolist(), generator.uniform(0, 180))
        colour = generator.uniform(0, 255, 3).tolist()
        if generator.random() < 0.5:
            cv2.ellipse(background, box, colour, -1)
        else:
            cv2.fillPoly(background, [cv2.boxPoints(box).astype(np.int32)], colour)
    if generator.random() < 0.35:
        center = card_corners.mean(axis=0)
        sheet_corners = (card_corners - center) * generator.uniform(1.4, 3) + center
        sheet_corners = (sheet_corners + generator.normal(0, 20, 2)).astype(np.int32)
        cv2.fillPoly(background, [sheet_corners], [generator.uniform(190, 255)] * 3)
    if generator.random() < 0.25:
        line_pitch = int(generator.integers(12, 40))
        for y in range(int(generator.integers(size[1] // 2)), size[1], line_pitch):
            text = "".join(generator.choice(list("etaoinshrdlu   "), 110))
            font_scale = line_pitch / 40
            cv2.putText(background, text, (10, y), cv2.FONT_HERSHEY_COMPLEX, font_scale, (30,) * 3)
    return np.asarray(background)


def _sample_background_photo(generator: Generator, size: tuple[int, int]) -> Array:
    """Return a tinted random crop of one of scikit-image's public-domain photos."""
    photo = _load_background_photo(choose_item(generator, _BACKGROUND_PHOTO_NAMES))
    top, left = generator.integers(np.floor_divide(photo.shape[:2], 2))
    tinted_crop = photo[top:, left:] * generator.uniform(0.7, 1.3, 3)
    return np.asarray(cv2.resize(tinted_crop.clip(0, 255).astype(np.uint8), size))


@cache
def _load_background_photo(name: str) -> Array:
    return np.asarray(np.atleast_3d(getattr(skimage.data, name)()))


def _degrade_image(generator: Generator, image: Array) -> Array:
    """Apply a random colour cast, shadow, glare, blur, noise and JPEG compression."""
    plane_shape = (*image.shape[:2], 1)
    pixels: Array = image.astype(np.float32)
    if generator.random() < 0.3:
        pixels = pixels.mean(axis=2, keepdims=True).repeat(3, axis=2)
    channel_gains = generator.uniform(0.3 if generator.random() < 0.15 else 0.85, 1.1, 3)
    pixels *= (channel_gains * generator.uniform(0.55, 1.25)).astype(np.float32)
    if generator.random() < 0.3:
        scale_x, scale_y = generator.uniform(60, 500, 2)
        noise = generate_noise(generator, plane_shape, (scale_x, scale_y))
        shadow = (noise * generator.uniform(2, 20)).clip(0, 1)
        pixels *= 1 - generator.uniform(0.2, 0.7) * shadow
    if generator.random() < 0.25:
        noise = generate_noise(generator, plane_shape, (170, 170))
        glare = (noise * 0.4 + generator.uniform(0, 0.3)).clip(0, 0.7)
        pixels += glare * (255 - pixels)
    if generator.random() < 0.45:
        pixels = cv2.GaussianBlur(
            pixels, (0, 0), generator.uniform(0.2, 1.7), sigmaY=generator.uniform(0.2, 1.7)
        )
    pixels += generate_noise(generator, plane_shape, (1.5, 1.5)) * generator.uniform(0, 4)
    jpeg_options = [cv2.IMWRITE_JPEG_QUALITY, int(generator.integers(50, 100))]
    jpeg_bytes = cv2.imencode(".jpg", pixels.clip(0, 255).astype(np.uint8), jpeg_options)[1]
    return np.asarray(cv2.imdecode(jpeg_bytes, cv2.IMREAD_COLOR))
