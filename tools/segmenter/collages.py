"""Collages: synthetic cards with a real or generated background and randomly positioned marks."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.random import Generator

from patchid_simulations.synthetic import cards as specimen_cards
from patchid_simulations.synthetic.rendering import generate_noise, generate_sinusoid
from tools.segmenter import marks
from tools.segmenter.frames import (
    CARD_CHANNEL,
    CARD_HEIGHT_PIXELS,
    CARD_SIZE_PIXELS,
    CARD_WIDTH_PIXELS,
    FACE_CATEGORIES,
    FACE_CHANNEL,
    MARK_CHANNEL,
    Array,
    FontPaths,
    Frame,
    LabelledCard,
    choose_item,
)

MAX_PLACEMENT_ATTEMPTS = 12
_CARD_SHAPE = (CARD_HEIGHT_PIXELS, CARD_WIDTH_PIXELS)


def generate_collage(
    generator: Generator, frames: Sequence[Frame], fonts: FontPaths
) -> LabelledCard:
    """Compose a card from `frames`, which all show the same document type."""
    labels = np.zeros((*_CARD_SHAPE, 3), np.uint8)
    labels[..., CARD_CHANNEL] = 255
    style_sample = generator.random()
    if style_sample < 0.06:
        return _generate_specimen(generator, labels)
    if style_sample < 0.2:
        real_card = choose_item(generator, frames).card
        pixels, labels = real_card.pixels.astype(np.float32), real_card.labels.copy()
    elif style_sample < 0.5:
        background = choose_item(generator, frames).background
        pixels = cv2.flip(background, int(generator.integers(-1, 2))).astype(np.float32)
    else:
        pixels = _generate_security_background(generator)
    if generator.random() < 0.5:
        pixels *= _generate_colour_gains(generator)

    def add_mark(mark: Array, opacity: float, is_face: bool = False) -> None:
        if not is_face and generator.random() < 0.1:
            mark = np.rot90(mark, int(generator.choice([1, 3])))
        mark = mark[: CARD_HEIGHT_PIXELS - 12, : CARD_WIDTH_PIXELS - 12]
        for _ in range(MAX_PLACEMENT_ATTEMPTS):
            top, left = generator.integers(4, np.subtract(_CARD_SHAPE, mark.shape[:2]) - 4)
            window = np.s_[top : top + mark.shape[0], left : left + mark.shape[1]]
            if labels[window][..., MARK_CHANNEL].mean() < 8:
                break
        else:
            return
        if mark.ndim == 3:
            pixels[window] += opacity * (mark - pixels[window])
        else:
            colour = generator.uniform(0, 70, 3) if is_face or generator.random() < 0.93 else 255
            pixels[window] += opacity * mark[..., None] * (colour - pixels[window])
        labels[window][..., [MARK_CHANNEL, FACE_CHANNEL] if is_face else [MARK_CHANNEL]] = 255

    # The other 20% are card backs, which have no portrait.
    if generator.random() < 0.8:
        portrait_crop = choose_item(generator, frames).crops["portrait"][0]
        portrait = marks.generate_portrait(generator, portrait_crop, generator.uniform(170, 330))
        add_mark(portrait, 1, is_face=True)
        for _ in range(generator.integers(3)):
            ghost = marks.generate_portrait(generator, portrait_crop, generator.uniform(40, 160))
            add_mark(ghost, generator.uniform(0.15, 0.9), is_face=True)
    for _ in range(generator.integers(3)):
        signature_crops = choose_item(generator, frames).crops["signature"]
        signature = marks.generate_signature(generator, signature_crops, fonts.script)
        add_mark(signature, generator.uniform(0.25, 1))
    for _ in range(generator.choice(3, p=[0.45, 0.4, 0.15])):
        add_mark(marks.generate_watermark(generator, fonts.print), generator.uniform(0.05, 0.3))
    if generator.random() < 0.3:
        add_mark(marks.generate_barcode(generator), generator.uniform(0.6, 1))
    if generator.random() < 0.25:
        add_mark(marks.generate_perforation(generator, fonts.print), generator.uniform(0.4, 1))
    for _ in range(generator.integers(3, 22)):
        character_count = int(generator.choice([1, 1, 2, 4, 7, 10, 14, 22, 40]))
        font_size = int(generator.integers(13, 36))
        text = marks.generate_text(generator, fonts.print, font_size, character_count)
        add_mark(text, generator.uniform(0.4, 1))
    return LabelledCard(pixels.clip(0, 255).astype(np.uint8), labels)


def _generate_colour_gains(generator: Generator) -> Array:
    """Return per-pixel RGB gains with gradients and panels, whose edges are not card edges."""
    amplitude = generator.uniform(0, 0.12)
    gains = 1 + amplitude * generate_noise(generator, (*_CARD_SHAPE, 3), (350, 250))
    for _ in range(generator.integers(3)):
        (top, bottom), (left, right) = (
            np.sort(generator.integers(-99, length + 99, 2).clip(0)) for length in _CARD_SHAPE
        )
        gains[top:bottom, left:right] *= generator.uniform(0.75, 1.2, 3).astype(np.float32)
    return np.asarray(gains, np.float32)


def _generate_security_background(generator: Generator) -> Array:
    """Render the non-personal content of a card: tints, line patterns and emblems."""
    tint = generator.uniform(170, 245) + generator.normal(0, 14, 3)
    tint_noise = generate_noise(generator, (*_CARD_SHAPE, 3), (400, 300))
    pixels = (tint + tint_noise * generator.uniform(0, 18)).astype(np.float32)
    for _ in range(generator.integers(1, 6)):
        noise_scale = generator.uniform(40, 300)
        noise: Array = generate_noise(generator, (*_CARD_SHAPE, 1), (noise_scale, noise_scale))
        noise = cv2.GaussianBlur(noise, (0, 0), 6)[..., None]
        pattern = (
            generate_sinusoid(_CARD_SHAPE, generator.uniform(3, 14), generator.uniform(0, 3)) > 0.3,
            np.sin(noise * generator.uniform(15, 70)) > 0.6,
            np.float32(1),
        )[generator.integers(3)]
        contrast = generator.uniform(5, 45) * generator.uniform(0.5, 1, 3).astype(np.float32)
        pixels -= (noise > generator.uniform(-1, 1)) * pattern * contrast
    return pixels


def _generate_specimen(generator: Generator, labels: Array) -> LabelledCard:
    """Draw a specimen card, and add its marks to `labels`."""
    card = specimen_cards.draw_card(generator.choice(list(specimen_cards.LAYOUTS)), generator)
    pixels = cv2.resize(card.pixels, CARD_SIZE_PIXELS, interpolation=cv2.INTER_AREA)
    ink_mask = (pixels.min(axis=2) < 130).astype(np.uint8)
    labels[..., MARK_CHANNEL] = 255 * cv2.dilate(ink_mask, np.ones((5, 11), np.uint8))
    scale = np.divide(CARD_SIZE_PIXELS, card.pixels.shape[1::-1])
    for category, box in card.regions:
        left, top, right, bottom = (np.array(box) * np.tile(scale, 2)).astype(int)
        channels = [MARK_CHANNEL, FACE_CHANNEL] if category in FACE_CATEGORIES else [MARK_CHANNEL]
        labels[top:bottom, left:right, channels] = 255
    return LabelledCard(pixels, labels)
