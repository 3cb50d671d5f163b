"""Scenes with distractors. They are rendered independently of the segmenter's training data."""

import cv2
import numpy as np
import pytest
from benchmarks.exposure import get_region_visibility
from PIL import Image, ImageDraw, ImageFont
from sklearn.datasets import load_sample_image

from patchid_client.anonymization.anonymizer import Anonymizer
from patchid_client.anonymization.segmenter import BACKBONE, LAYERS, Segmenter
from patchid_client.backbones.vit import load_truncated_vit
from patchid_client.imaging.errors import UnusablePhotoError
from patchid_client.preprocessing.devices import select_device
from patchid_common.config.recipe import RecipeOptions
from patchid_simulations.synthetic.cardholders import draw_portrait
from patchid_simulations.synthetic.cards import draw_card

CARD_SIZE_PIXELS = 1000, 630
ZONE = (0.62, 0.4, 0.95, 0.55)


@pytest.fixture(scope="module")
def anonymizer():
    backbone = load_truncated_vit(BACKBONE, LAYERS, None, select_device("auto", None))
    return Anonymizer(RecipeOptions().resolve(), Segmenter(backbone), None, thread_count=0)


def render_front(seed=7, layout="heron"):
    card = draw_card(layout, np.random.default_rng(seed))
    return Image.fromarray(card.pixels).resize(CARD_SIZE_PIXELS)


def render_text_page(size, colour, lines):
    page = Image.new("RGB", size, colour)
    for position, text, font_size in lines:
        ImageDraw.Draw(page).text(position, text, (25, 25, 30), ImageFont.load_default(font_size))
    return page


def render_back():
    lines = [((50, 50), "12 Harbour Lane, Exempla", 30), ((50, 110), "Height 168 cm", 30)]
    mrz_line = "I<EXA4821937K<<<8703148<<<<<<<<<<<4"
    lines += [((50, 430 + 55 * row), mrz_line, 44) for row in range(3)]
    page = render_text_page(CARD_SIZE_PIXELS, (205, 215, 230), lines)
    barcode = np.random.default_rng(0).random((25, 25)) < 0.5
    page.paste(Image.fromarray(barcode.repeat(8, 0).repeat(8, 1)), (740, 50))
    return page


def render_facing_page():
    return render_text_page(CARD_SIZE_PIXELS, (225, 222, 215), [((60, 50), "Official remarks", 28)])


def render_letter():
    lines = [
        ((220, 200), "Southern Gas Limited", 90),
        ((220, 480), "Ms Ann Example, 4 Mill Road", 46),
    ]
    sentence = "We have changed the day on which your monthly payment will be collected."
    lines += [((220, 1750 + 90 * row), sentence, 50) for row in range(10)]
    return render_text_page((2300, 3200), (238, 236, 230), lines)


def render_face():
    return draw_portrait(np.random.default_rng(3)).convert("RGB").resize((1200, 1500))


def render_scene(size, *layers, background=(110, 80, 55)):
    """Paste (image, origin) `layers` onto a colour or an image, and add blur and noise."""
    is_image = isinstance(background, Image.Image)
    scene = background.resize(size) if is_image else Image.new("RGB", size, background)
    for image, origin in layers:
        scene.paste(image, origin)
    noise = np.random.default_rng(0).normal(0, 2, (size[1], size[0], 1)).astype(np.float32)
    return (cv2.GaussianBlur(np.asarray(scene), (0, 0), 0.7) + noise).clip(0, 255).astype(np.uint8)


def compute_visible_fraction(crop, card_origin, box=(0, 0, 1, 1)):
    """Return the visible fraction of `box`, which is given in fractions of the card."""
    left, top, right, bottom = np.multiply(box, CARD_SIZE_PIXELS * 2) + card_origin * 2
    corners = np.array([[left, top], [right, top], [right, bottom], [left, bottom]])
    return get_region_visibility(crop, corners).mean()


@pytest.mark.parametrize(
    ("scene_size", "card_origin", "render_distractor", "distractor_origin"),
    [
        pytest.param((2400, 1400), (1250, 400), render_back, (120, 380), id="separate-back"),
        pytest.param((2400, 1400), (200, 400), render_back, (1200, 400), id="touching-back"),
        pytest.param((1500, 1800), (250, 900), render_back, (250, 270), id="stacked-back"),
        pytest.param((1400, 1700), (200, 850), render_facing_page, (200, 220), id="open-passport"),
        pytest.param((2600, 3500), (1200, 950), render_letter, (150, 150), id="letter"),
        pytest.param((2600, 1800), (1480, 800), render_face, (200, 150), id="face"),
    ],
)
def test_detection_selects_front_and_masks_distractor(
    anonymizer, scene_size, card_origin, render_distractor, distractor_origin
):
    layers = (render_distractor(), distractor_origin), (render_front(), card_origin)
    crop = anonymizer.mask_photo(render_scene(scene_size, *layers), zones=[ZONE])
    expected_box = np.add(card_origin * 2, (0, 0, *CARD_SIZE_PIXELS))
    assert np.sort(crop.corners, axis=0)[[0, -1]].ravel() == pytest.approx(expected_box, abs=35)
    card_area = np.prod(CARD_SIZE_PIXELS)
    visible_card_area = compute_visible_fraction(crop, card_origin) * card_area
    assert visible_card_area > 0.99 * crop.visible.sum() > 0.25 * card_area
    assert compute_visible_fraction(crop, card_origin, ZONE) < 0.01


@pytest.mark.parametrize("second_origin", [(1300, 380), (1150, 400)], ids=["separate", "touching"])
def test_detection_rejects_two_fronts(anonymizer, second_origin):
    layers = (render_front(), (150, 400)), (render_front(8, "tide"), second_origin)
    with pytest.raises(UnusablePhotoError) as exception_info:
        anonymizer.mask_photo(render_scene((2500, 1400), *layers))
    assert exception_info.value.code == "several-cards"


@pytest.mark.parametrize(
    ("scene_size", "render_distractor"),
    [((2600, 3500), render_letter), ((2400, 1800), render_face)],
)
def test_detection_rejects_scene_without_card(anonymizer, scene_size, render_distractor):
    scene = render_scene(scene_size, (render_distractor(), (150, 150)), background=(150, 155, 150))
    with pytest.raises(UnusablePhotoError) as exception_info:
        anonymizer.mask_photo(scene)
    assert exception_info.value.code == "not-an-id"


def test_card_mask_excludes_occluding_finger(anonymizer):
    background = Image.fromarray(load_sample_image("china.jpg"))
    origin, fingertip_box = (400, 300), (0.87, 0.44, 0.98, 0.54)
    scene = render_scene((1800, 1300), (render_front(), origin), background=background)
    assert compute_visible_fraction(anonymizer.mask_photo(scene), origin, fingertip_box) > 0.7
    cv2.line(scene, (1700, 680), (1310, 605), (205, 150, 125), 150)
    assert compute_visible_fraction(anonymizer.mask_photo(scene), origin, fingertip_box) < 0.05


@pytest.mark.parametrize(("opacity", "font_size"), [(0.08, 64), (0.12, 44), (0.2, 32)])
def test_anonymizer_masks_low_contrast_date(anonymizer, opacity, font_size):
    card, font = render_front(), ImageFont.load_default(font_size)
    origin, text_position = (250, 230), (640, 270)
    crop_without_date = anonymizer.mask_photo(render_scene((1500, 1100), (card, origin)))
    draw = ImageDraw.Draw(card, "RGBA")
    draw.text(text_position, "14 03 87", (40, 40, 70, round(255 * opacity)), font, stroke_width=1)
    crop_with_date = anonymizer.mask_photo(render_scene((1500, 1100), (card, origin)))
    box = np.divide(draw.textbbox(text_position, "14 03 87", font), CARD_SIZE_PIXELS * 2)
    assert compute_visible_fraction(crop_without_date, origin, box) > 0.6
    assert compute_visible_fraction(crop_with_date, origin, box) < 0.1
