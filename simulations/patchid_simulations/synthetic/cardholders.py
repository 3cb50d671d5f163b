"""Generate a fictional cardholder's personal data: field values, a portrait and a signature."""

import datetime
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFilter

from patchid_common.arrays import FloatArray

ISSUER_CODE = "XXS"


@dataclass(frozen=True)
class Cardholder:
    surname: str
    given_name: str
    number: str
    birth: datetime.date
    expiry: datetime.date
    sex: str

    def format_machine_readable_zone(self) -> list[str]:
        """Return three 30-character lines in the format of an ID-1 card, without check digits."""
        lines = (
            f"I<{ISSUER_CODE}{self.number}<SPECIMEN",
            f"{self.birth:%y%m%d}<{self.sex}{self.expiry:%y%m%d}<{ISSUER_CODE}",
            f"{self.surname}<<{self.given_name}",
        )
        return [line.ljust(30, "<") for line in lines]


def generate_cardholder(generator: Generator) -> Cardholder:
    card_number = f"S{generator.integers(10**8):08d}"
    return Cardholder(
        surname=_sample_name(generator),
        given_name=_sample_name(generator),
        number=card_number,
        birth=_sample_date(generator, first_year=1950, year_count=55),
        expiry=_sample_date(generator, first_year=2028, year_count=10),
        sex=generator.choice(["F", "M"]),
    )


def _sample_name(generator: Generator) -> str:
    syllable_count = int(generator.integers(3, 5))
    consonants = generator.choice(list("BDFGKLMNPRSTVZ"), syllable_count)
    vowels = generator.choice(list("AEIOU"), syllable_count)
    return "".join(map(str.__add__, consonants, vowels, strict=True))


def _sample_date(generator: Generator, first_year: int, year_count: int) -> datetime.date:
    offset = datetime.timedelta(days=int(generator.integers(365 * year_count)))
    return datetime.date(first_year, 1, 1) + offset


def _scale_colour(rgb: FloatArray, factor: float = 1) -> tuple[int, ...]:
    return tuple(int(channel) for channel in (rgb * factor).clip(0, 255))


def draw_portrait(generator: Generator) -> Image.Image:
    """Draw a head-and-shoulders portrait of 300x380 pixels."""
    skin_rgb = np.array([238.0, 196.0, 170.0]) * generator.uniform(0.55, 1.03)
    hair_rgb = np.array([95.0, 68.0, 45.0]) * generator.uniform(0.25, 1.5)
    face_radius, eye_offset, mouth_radius, hairline_y, hair_bottom = generator.uniform(
        [72, 30, 22, 82, 170], [86, 37, 32, 108, 320]
    )
    face_left, face_right = 150 - face_radius, 150 + face_radius
    eye_centres = (150 - eye_offset, 150 + eye_offset)

    # Hair, shoulders, neck, face shading, eye sockets and nose, which are blurred together.
    image = Image.new("RGB", (300, 380), _scale_colour(generator.uniform(205, 235, 3)))
    draw = ImageDraw.Draw(image)
    draw.ellipse((135 - face_radius, 28, 165 + face_radius, hair_bottom), _scale_colour(hair_rgb))
    draw.ellipse((0, 305, 300, 520), _scale_colour(generator.uniform(25, 150, 3)))
    draw.rounded_rectangle((112, 240, 188, 335), 30, _scale_colour(skin_rgb, 0.8))
    for step in range(10):
        box = (face_left + 4 * step, 62 + 3 * step, face_right - 4 * step, 288 - 5 * step)
        draw.ellipse(box, _scale_colour(skin_rgb, 0.86 + 0.018 * step))
    draw.chord((face_left, 45, face_right, 2 * hairline_y - 45), 180, 360, _scale_colour(hair_rgb))
    for x in eye_centres:
        draw.ellipse((x - 24, 143, x + 24, 176), _scale_colour(skin_rgb, 0.74))
    draw.polygon([(150, 165), (134, 212), (166, 212)], _scale_colour(skin_rgb, 0.93))
    draw.ellipse((132, 204, 168, 217), _scale_colour(skin_rgb, 0.66))
    image = image.filter(ImageFilter.GaussianBlur(4))

    # Eyebrows, eyes and mouth, which stay sharper.
    draw = ImageDraw.Draw(image)
    outline_colour = _scale_colour(skin_rgb, 0.35)
    for x in eye_centres:
        draw.arc((x - 23, 134, x + 23, 156), 200, 340, _scale_colour(hair_rgb, 0.7), 6)
        draw.ellipse((x - 15, 154, x + 15, 168), (228, 225, 220), outline_colour, 2)
        draw.ellipse((x - 7, 154, x + 7, 168), _scale_colour(hair_rgb, 0.5))
    mouth_left, mouth_right = 150 - mouth_radius, 150 + mouth_radius
    draw.ellipse((mouth_left, 234, mouth_right, 250), _scale_colour(skin_rgb * [0.8, 0.52, 0.55]))
    draw.line((mouth_left, 241, mouth_right, 241), outline_colour, 2)
    return image.filter(ImageFilter.GaussianBlur(1))


def draw_signature(generator: Generator, size: tuple[int, int]) -> Image.Image:
    """Draw a looping pen stroke, and return it as an alpha mask of `size` (width, height)."""
    time = np.linspace(0, 1, 600)
    loop_count = generator.uniform(5, 10)
    phase = 2 * np.pi * loop_count * time + np.sin(generator.uniform(5, 15) * time)
    amplitude = np.interp(time, np.linspace(0, 1, 9), generator.uniform(0.15, 1, 9))
    x = time + amplitude * np.cos(phase) * generator.uniform(0.03, 0.08)
    y = amplitude * np.sin(phase) + generator.uniform(-0.6, 0.6) * time
    points = np.column_stack([x, y])
    points = (points - points.min(axis=0)) / np.ptp(points, axis=0) * (2 * np.array(size) - 12) + 6
    # 2x supersampling anti-aliases the stroke.
    mask = Image.new("L", (2 * size[0], 2 * size[1]))
    stroke_width = int(generator.integers(4, 8))
    ImageDraw.Draw(mask).line(points.ravel().tolist(), 255, stroke_width, joint="curve")
    return mask.reduce(2)
