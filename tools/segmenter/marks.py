"""Synthetic personal marks. Each is an alpha mask with values from 0 to 1, unless stated."""

import string
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont

from patchid_simulations.synthetic.cardholders import draw_portrait, draw_signature
from tools.segmenter.frames import Array, choose_item

_ALPHABETS = (
    string.ascii_uppercase,
    string.ascii_lowercase,
    string.digits + ". ",
    string.ascii_uppercase + string.digits + "<" * 20,  # Machine-readable zone
    "".join(map(chr, range(0x410, 0x430))),  # Cyrillic
    "".join(map(chr, range(0x3B1, 0x3CA))),  # Greek
    "".join(map(chr, range(0x627, 0x63B))),  # Arabic
)
_ALPHABET_PROBABILITIES = (0.3, 0.2, 0.25, 0.1, 0.06, 0.05, 0.04)


def generate_text(
    generator: Generator, font_paths: Sequence[str], font_size: int, character_count: int
) -> Array:
    """Render random characters from a random alphabet."""
    alphabet = _ALPHABETS[generator.choice(len(_ALPHABETS), p=_ALPHABET_PROBABILITIES)]
    text = "".join(generator.choice(list(alphabet), character_count)).strip() or "M"
    return _render_text(text, generator.choice(font_paths), font_size)


def generate_watermark(generator: Generator, font_paths: Sequence[str]) -> Array:
    """Render a date or a number, of the type that cards repeat in their background."""
    characters = generator.choice(list(string.digits * 3 + "ABXK  .."), generator.integers(4, 10))
    text = (" " * generator.integers(3)).join(characters).strip() or "8"
    return _render_text(text, generator.choice(font_paths), int(generator.integers(22, 80)))


def generate_perforation(generator: Generator, font_paths: Sequence[str]) -> Array:
    """Render text as a dot matrix."""
    bitmap = generate_text(generator, font_paths, 11, int(generator.integers(5, 10))) > 0.4
    pitch = int(generator.integers(4, 8))
    dot = cv2.circle(np.zeros((pitch, pitch), np.float32), (pitch // 2,) * 2, pitch // 4, (1,), -1)
    return np.kron(bitmap, dot).astype(np.float32)


def generate_barcode(generator: Generator) -> Array:
    """Render a linear, stacked or square barcode."""
    row_count, column_count, module_width, module_height = (
        (1, generator.integers(60, 200), 2, generator.integers(30, 110)),
        (generator.integers(12, 30), generator.integers(100, 300), 2, 6),
        (*[generator.integers(21, 50)] * 2, *[generator.integers(3, 7)] * 2),
    )[generator.integers(3)]
    modules = generator.random((row_count, column_count)) < 0.5
    return modules.repeat(module_height, 0).repeat(module_width, 1).astype(np.float32)


def generate_signature(
    generator: Generator, signature_crops: Sequence[Array], font_paths: Sequence[str]
) -> Array:
    """Return a real signature, text in a script font, a specimen signature or random strokes."""
    width = int(generator.integers(70, 340))
    size = width, int(np.clip(width * generator.uniform(0.2, 0.8), 35, 130))
    style_sample = generator.random()
    if style_sample < 0.3 and signature_crops:
        alpha = convert_to_alpha(choose_item(generator, signature_crops))
        alpha = ((alpha - np.median(alpha)) / (alpha.max() - np.median(alpha) + 1e-3)).clip(0, 1)
    elif style_sample < 0.55:
        name = "".join(
            generator.choice(list(string.ascii_lowercase + "  "), generator.integers(3, 12))
        )
        image = Image.fromarray(_render_text(f"A{name}".title(), generator.choice(font_paths), 70))
        alpha = np.asarray(image.rotate(generator.normal(0, 8), Image.Resampling.BILINEAR, True))
    elif style_sample < 0.65:
        alpha = np.asarray(draw_signature(generator, size)) / np.float32(255)
    else:
        alpha = _draw_random_strokes(generator, size)
    return cv2.resize(alpha, size, interpolation=cv2.INTER_AREA)


def generate_portrait(generator: Generator, portrait_crop: Array, width: float) -> Array:
    """Return either an alpha mask, or an opaque RGB portrait with values from 0 to 255."""
    size = int(width), int(width * generator.uniform(1.15, 1.4))
    if generator.random() < 0.12:
        return cv2.resize(np.asarray(draw_portrait(generator), np.float32), size)
    alpha: Array = cv2.resize(convert_to_alpha(portrait_crop), size, interpolation=cv2.INTER_AREA)
    alpha = alpha.clip(0, 1)[:, :: generator.choice([-1, 1])] ** generator.uniform(0.6, 1.4)
    if generator.random() < 0.55:
        oval = cv2.ellipse(np.zeros_like(alpha), ((size[0] / 2, size[1] / 2), size, 0), (1,), -1)
        return alpha * cv2.GaussianBlur(oval, (0, 0), 3) if generator.random() < 0.5 else alpha
    channel_gammas = 1 + generator.uniform(0, 1) * np.array([-0.3, 0.1, 0.5])
    pixels = (1 - alpha[..., None]) ** channel_gammas * generator.uniform(190, 255, 3)
    return np.asarray(pixels, np.float32)


def convert_to_alpha(grey: Array) -> Array:
    """Map the darkest grey levels to 1 and the brightest to 0."""
    low, high = np.percentile(grey, [1, 97])
    return np.asarray(((high - grey) / (high - low + 1)).clip(0, 1), dtype=np.float32)


def _render_text(text: str, font_path: str, font_size: int) -> Array:
    font = ImageFont.truetype(font_path, font_size)
    left, top, right, bottom = font.getbbox(text)
    image = Image.new("L", (int(right - left) + 4, int(bottom - top) + 4))
    ImageDraw.Draw(image).text((2 - left, 2 - top), text, 255, font)
    return np.asarray(image, np.float32) / 255


def _draw_random_strokes(generator: Generator, size: tuple[int, int]) -> Array:
    """Draw random cubic curves at twice `size`, and crop the result to them."""
    canvas = np.zeros((2 * size[1], 2 * size[0]), np.uint8)
    thickness = int(generator.integers(1, 6))
    for _ in range(generator.integers(1, 4)):
        knot_count = int(generator.integers(4, 22))
        knots = generator.normal(0, [0.1, 0.3], (knot_count, 2))
        knots[:, 0] += np.linspace(0, 1, knot_count)
        curve = cv2.resize(knots, (2, 20 * knot_count), interpolation=cv2.INTER_CUBIC)
        curve = (curve - curve.min(axis=0)) / np.ptp(curve, axis=0) * generator.uniform(0.6, 1, 2)
        points = (curve * canvas.shape[::-1]).astype(np.int32)
        cv2.polylines(canvas, [points], False, (255,), thickness)
    left, top, width, height = cv2.boundingRect(canvas)
    return canvas[top : top + height, left : left + width] / np.float32(255)
