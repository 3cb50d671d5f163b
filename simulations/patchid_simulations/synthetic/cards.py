"""Draw a fictional issuer's cards in three layouts, and annotate their personal data regions."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont

from patchid_common.arrays import PixelArray
from patchid_simulations.synthetic.cardholders import (
    draw_portrait,
    draw_signature,
    generate_cardholder,
)

CARD_WIDTH_PIXELS, CARD_HEIGHT_PIXELS = 1370, 864
_TEXT_COLOUR = (24, 26, 36)

type BoundingBox = tuple[float, float, float, float]
"""Left, top, right and bottom, in pixels."""


@dataclass(frozen=True)
class Layout:
    """The two colours of the background gradient, and the top-left (x, y) of each element."""

    gradient_colours: tuple[tuple[int, int, int], tuple[int, int, int]]
    portrait_origin: tuple[int, int]
    fields_origin: tuple[int, int]
    ghost_image_origin: tuple[int, int]
    signature_origin: tuple[int, int]


LAYOUTS = {
    "heron": Layout(
        ((196, 220, 232), (226, 216, 232)), (50, 170), (400, 170), (1190, 170), (720, 530)
    ),
    "thistle": Layout(
        ((232, 212, 216), (230, 228, 200)), (1020, 170), (50, 170), (840, 170), (380, 530)
    ),
    "tide": Layout(
        ((204, 228, 208), (232, 222, 198)), (50, 150), (1000, 170), (410, 170), (60, 560)
    ),
}


@dataclass(frozen=True)
class Card:
    pixels: PixelArray
    regions: list[tuple[str, BoundingBox]]
    """Each personal data region's category ("text", "portrait", "ghost" or "signature") and box."""


def draw_card(layout_name: str, generator: Generator) -> Card:
    """Draw the card of a random cardholder in the layout `LAYOUTS[layout_name]`."""
    layout, cardholder = LAYOUTS[layout_name], generate_cardholder(generator)
    image = _draw_template(layout).copy()
    draw = ImageDraw.Draw(image)
    regions: list[tuple[str, BoundingBox]] = []

    def paste_region(
        category: str, element: Image.Image, origin: tuple[int, int], mask: Image.Image | None
    ) -> None:
        image.paste(element, origin, mask)
        regions.append((category, (*origin, origin[0] + element.width, origin[1] + element.height)))

    portrait = draw_portrait(generator)
    paste_region("portrait", portrait, layout.portrait_origin, None)
    ghost_image = portrait.convert("L").resize((120, 152))
    ghost_mask = Image.new("L", ghost_image.size, 130)
    paste_region("ghost", ghost_image, layout.ghost_image_origin, ghost_mask)
    signature_mask = draw_signature(generator, (int(generator.integers(200, 290)), 90))
    signature_fill = Image.new("RGB", signature_mask.size, (30, 36, 84))
    paste_region("signature", signature_fill, layout.signature_origin, signature_mask)

    fields = {
        "Surname": cardholder.surname,
        "Given name": cardholder.given_name,
        "Date of birth / Sex": f"{cardholder.birth:%d.%m.%Y}   {cardholder.sex}",
        "Card number": cardholder.number,
        "Expires": f"{cardholder.expiry:%d.%m.%Y}",
    }
    left, top = layout.fields_origin
    label_font, value_font, mrz_font = map(ImageFont.load_default, (19, 36, 42))
    for row, (label, value) in enumerate(fields.items()):
        draw.text((left, top + 76 * row), label, (60, 70, 110), label_font)
        value_origin = left, top + 76 * row + 22
        draw.text(value_origin, value, _TEXT_COLOUR, value_font)
        regions.append(("text", draw.textbbox(value_origin, value, value_font)))
    for row, line in enumerate(cardholder.format_machine_readable_zone()):
        baseline = 735 + 48 * row
        for column, character in enumerate(line):
            draw.text((250 + 30 * column, baseline), character, _TEXT_COLOUR, mrz_font, anchor="ms")
        regions.append(("text", (235, baseline - 32, 1135, baseline + 2)))
    return Card(np.asarray(image), regions)


@cache
def _draw_template(layout: Layout) -> Image.Image:
    """Draw a card without personal data: a gradient, guilloche lines, a rosette and headings."""
    # 2x supersampling anti-aliases the lines.
    width, height = 2 * CARD_WIDTH_PIXELS, 2 * CARD_HEIGHT_PIXELS
    left_colour, right_colour = layout.gradient_colours
    weight = np.linspace(0, 1, width)[None, :, None]
    gradient = np.array(left_colour) * (1 - weight) + np.array(right_colour) * weight
    image = Image.fromarray(gradient.repeat(height, axis=0).astype(np.uint8))
    draw = ImageDraw.Draw(image)
    generator = np.random.default_rng(left_colour)
    x = np.linspace(0, width, 400)
    for gradient_colour in layout.gradient_colours:
        line_colour = tuple(int(channel * 0.86) for channel in gradient_colour)
        x_scale, amplitude, phase_step = generator.uniform([50, 25, 0.1], [130, 60, 0.3])
        for row in range(-4, height // 22 + 4):
            y = 22 * row + amplitude * np.sin(x / x_scale + phase_step * row)
            draw.line(np.column_stack([x, y]).ravel().tolist(), line_colour, 2)
    angle = np.linspace(0, 2 * np.pi, 900)
    for curve_index in range(14):
        radius = 250 + 90 * np.sin(9 * angle + curve_index * np.pi / 7)
        points = [1560 + radius * np.cos(angle), 820 + radius * np.sin(angle)]
        draw.line(np.column_stack(points).ravel().tolist(), line_colour, 2)

    image = image.reduce(2)
    draw = ImageDraw.Draw(image)
    draw.text(
        (50, 45), "ISLES OF EXEMPLA  IDENTITY CARD", (40, 56, 104), ImageFont.load_default(44)
    )
    draw.text((1020, 36), "SPECIMEN", (170, 30, 36), ImageFont.load_default(60), stroke_width=1)
    return image
