import re

import cv2
import numpy as np
import pytest
from benchmarks.exposure import get_region_visibility, measure_exposure
from PIL import Image, ImageDraw, ImageFont
from skimage.data import lbp_frontal_face_cascade_filename
from skimage.feature import Cascade
from tools.regions import read_regions

from patchid_client.anonymization.anonymizer import Anonymizer
from patchid_client.anonymization.segmenter import BACKBONE, LAYERS, Segmenter
from patchid_client.backbones.vit import load_truncated_vit
from patchid_client.imaging.errors import UnusablePhotoError
from patchid_client.preprocessing.devices import select_device
from patchid_common.config.recipe import RecipeOptions
from patchid_simulations.synthetic.cardholders import generate_cardholder
from patchid_simulations.synthetic.cards import CARD_HEIGHT_PIXELS, CARD_WIDTH_PIXELS, draw_card

CARD = draw_card("heron", np.random.default_rng(12345))
CARDHOLDER = generate_cardholder(np.random.default_rng(12345))
CARD_SIZE_PIXELS = CARD_WIDTH_PIXELS, CARD_HEIGHT_PIXELS
CARD_BOX = (0, 0, *CARD_SIZE_PIXELS)
SCENE_SCALE = 0.8
NEWSPAPER_GREY_LEVEL = 225


def create_anonymizer(**recipe_options):
    backbone = load_truncated_vit(BACKBONE, LAYERS, None, select_device("auto", None))
    recipe = RecipeOptions(**recipe_options).resolve()
    return Anonymizer(recipe, Segmenter(backbone), None, thread_count=0)


@pytest.fixture(scope="module")
def anonymizer():
    return create_anonymizer()


@pytest.fixture(scope="module")
def ocr_reader():
    import easyocr

    return easyocr.Reader(["en"], verbose=False, download_enabled=False)


def compute_visible_fraction(crop, box, transform=None):
    """Return the visible fraction of `box`, which the affine `transform` maps into the photo."""
    left, top, right, bottom = box
    corners = np.array([[left, top], [right, top], [right, bottom], [left, bottom]], float)
    if transform is not None:
        corners = cv2.transform(corners[None], transform)[0]
    return get_region_visibility(crop, corners).mean()


def render_scene(card_pixels, angle_degrees, background_level):
    """Return a photo of the card on a grey background, and the card-to-photo transform."""
    center = CARD_WIDTH_PIXELS / 2, CARD_HEIGHT_PIXELS / 2
    transform = cv2.getRotationMatrix2D(center, angle_degrees, SCENE_SCALE)
    transform[:, 2] += (230, 500)
    scene = np.full((1900, 1800, 3), background_level, np.uint8)
    if background_level == NEWSPAPER_GREY_LEVEL:
        for y in range(30, 1900, 38):
            cv2.putText(scene, "the news of the day " * 7, (10, y), 3, 1, (30, 30, 30), 2)
    cv2.warpAffine(card_pixels, transform, (1800, 1900), scene, borderMode=cv2.BORDER_TRANSPARENT)
    return scene, transform


def count_faces(pixels):
    cascade = Cascade(lbp_frontal_face_cascade_filename())
    return len(cascade.detect_multi_scale(pixels[::2, ::2], 1.1, 1, (40, 40), (220, 220)))


def test_anonymizer_masks_all_specimen_regions(specimen_directory):
    regions_by_photo = dict(list(read_regions(specimen_directory / "regions.csv").items())[::3])
    metrics = measure_exposure(specimen_directory, regions_by_photo)
    assert metrics["leaks"] == metrics["refused"] == []
    assert metrics["exposed"].keys() == {"text", "portrait", "ghost", "signature"}
    assert metrics["kept_to_card"] == (16, 16)
    assert metrics["median_card_visible"] > 0.25


@pytest.mark.parametrize(
    ("angle_degrees", "background_level"),
    [(0, 250), (90, 60), (180, NEWSPAPER_GREY_LEVEL), (37, 120), (250, NEWSPAPER_GREY_LEVEL)],
)
def test_anonymizer_handles_any_rotation_and_background(
    anonymizer, angle_degrees, background_level
):
    scene, transform = render_scene(CARD.pixels, angle_degrees, background_level)
    crop = anonymizer.mask_photo(scene)
    assert max(compute_visible_fraction(crop, box, transform) for _, box in CARD.regions) < 0.1
    card_area = CARD_WIDTH_PIXELS * CARD_HEIGHT_PIXELS * SCENE_SCALE**2
    visible_card_area = compute_visible_fraction(crop, CARD_BOX, transform) * card_area
    assert visible_card_area > 0.95 * crop.visible.sum() > 0.25 * card_area


@pytest.mark.parametrize("recipe_options", [{}, {"whole_image": True}, {"recipe": "paper"}])
def test_anonymizer_masks_cropped_card(recipe_options):
    crop = create_anonymizer(**recipe_options).mask_photo(CARD.pixels)
    assert max(compute_visible_fraction(crop, box) for _, box in CARD.regions) < 0.1
    assert compute_visible_fraction(crop, CARD_BOX) > 0.25


def test_anonymizer_masks_barcodes_single_letters_and_vertical_text_on_card_back(anonymizer):
    back = Image.fromarray(cv2.resize(CARD.pixels[350:520, 750:1350], CARD_SIZE_PIXELS))
    draw, font = ImageDraw.Draw(back), ImageFont.load_default(34)
    qr_code = cv2.QRCodeEncoder.create().encode("S12345678")[2:-2, 2:-2].repeat(10, 0).repeat(10, 1)
    barcode = (np.random.default_rng(0).random((1, 170)) < 0.5).repeat(110, 0).repeat(3, 1)
    number = Image.new("L", (330, 40))
    ImageDraw.Draw(number).text((0, 0), "4711 0815 2024 77", 255, font)
    back.paste(Image.fromarray(qr_code), (1000, 90))
    back.paste(Image.fromarray(barcode), (100, 660))
    back.paste((20, 20, 20), (1290, 420), number.rotate(90, expand=True))
    boxes = [
        (1000, 90, 1000 + len(qr_code), 90 + len(qr_code)),
        (100, 660, 610, 770),
        (1298, 460, 1324, 750),
    ]
    texts = {(100, 90): "12 Harbour Lane", (100, 140): "Exempla", (700, 450): "B"}
    for position, text in texts.items():
        draw.text(position, text, (20, 20, 20), font)
        boxes.append(draw.textbbox(position, text, font))
    scene, transform = render_scene(np.asarray(back), 4, 70)
    crop = anonymizer.mask_photo(scene)
    assert [box for box in boxes if compute_visible_fraction(crop, box, transform) > 0.1] == []
    assert compute_visible_fraction(crop, CARD_BOX, transform) > 0.4


@pytest.mark.parametrize(
    ("pixels", "expected_codes"),
    [
        (np.full((900, 1200, 3), 200, np.uint8), {"not-an-id"}),
        (np.random.default_rng(0).integers(0, 255, (900, 1200, 3), np.uint8), {"not-an-id"}),
        (np.zeros((3, 4000, 3), np.uint8), {"not-an-id"}),
        (cv2.resize(CARD.pixels, (150, 95)), {"too-small"}),
        (cv2.GaussianBlur(CARD.pixels, (0, 0), 16), {"illegible", "too-few-patches"}),
    ],
    ids=["blank", "noise", "elongated", "undersized", "blurred"],
)
def test_anonymizer_rejects_unusable_photos(anonymizer, pixels, expected_codes):
    with pytest.raises(UnusablePhotoError) as exception_info:
        anonymizer.mask_photo(pixels)
    error = exception_info.value
    assert error.code in expected_codes
    # If a card was detected, the remedy is a new photo and not another option.
    assert bool(error.option_hint) == (error.code == "not-an-id")


def test_anonymizer_masks_fingerprint_and_microprint(anonymizer):
    card = Image.fromarray(CARD.pixels).resize((2 * CARD_WIDTH_PIXELS, 2 * CARD_HEIGHT_PIXELS))
    draw, font = ImageDraw.Draw(card), ImageFont.load_default(11)
    for radius in range(10, 130, 13):
        draw.ellipse((2400 - radius, 1000 - radius, 2400 + radius, 1000 + radius), None, "black", 5)
    position, microprint = (1500, 420), "MORAVEKO ANNABELLE 24.05.2001 " * 3
    draw.text(position, microprint, "black", font)
    crop = anonymizer.mask_photo(np.asarray(card))
    assert compute_visible_fraction(crop, (2320, 920, 2480, 1080)) < 0.1
    assert compute_visible_fraction(crop, draw.textbbox(position, microprint, font)) < 0.1


def test_anonymizer_rejects_zones_on_truncated_card(anonymizer):
    scene = render_scene(CARD.pixels, 0, 60)[0][:, :1200].copy()
    assert anonymizer.mask_photo(scene).visible.any()
    with pytest.raises(UnusablePhotoError) as exception_info:
        anonymizer.mask_photo(scene, zones=[(0.6, 0.4, 0.9, 0.5)])
    assert exception_info.value.code == "partly-in-view"


def test_level_none_crops_to_annotated_corners_without_masking():
    corners = ((104, 104), (904, 104), (904, 604), (104, 604))
    crop = create_anonymizer(anonymization="none").mask_photo(CARD.pixels, corners)
    assert crop.visible.mean() > 0.99
    assert np.array_equal(crop.pixels, CARD.pixels[104:604, 104:904])


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("angle_degrees", [0, 180])
def test_zone_is_masked_in_any_orientation(anonymizer, angle_degrees, is_mirrored):
    scene, transform = render_scene(CARD.pixels, angle_degrees, 60)
    if is_mirrored:
        scene = scene[:, ::-1].copy()
        transform = transform * [[-1], [1]] + [[0, 0, 1799], [0, 0, 0]]
    zone = (0.62, 0.4, 0.95, 0.55)
    box = np.multiply(zone, CARD_SIZE_PIXELS * 2)
    assert compute_visible_fraction(anonymizer.mask_photo(scene), box, transform) > 0.5
    crop = anonymizer.mask_photo(scene, zones=[zone])
    assert compute_visible_fraction(crop, box, transform) < 0.005


def test_masked_card_has_no_readable_field_or_detectable_face(anonymizer, ocr_reader):
    def recognize_text(pixels):
        resized = cv2.resize(pixels, None, fx=0.6, fy=0.6, interpolation=cv2.INTER_AREA)
        return re.sub(r"[. ,]", "", "|".join(ocr_reader.readtext(resized, detail=0))).upper()

    fields = [
        CARDHOLDER.surname,
        CARDHOLDER.given_name,
        CARDHOLDER.number[1:],
        f"{CARDHOLDER.birth:%d%m%Y}",
    ]
    substrings = [field[index : index + 4] for field in fields for index in range(len(field) - 3)]
    assert CARDHOLDER.surname in recognize_text(CARD.pixels)
    assert count_faces(CARD.pixels) > 0
    full_crop = anonymizer.mask_photo(CARD.pixels)
    pseudo_crop = create_anonymizer(anonymization="pseudo").mask_photo(CARD.pixels)
    for crop in (full_crop, pseudo_crop):
        text = recognize_text(crop.apply_mask())
        assert not any(substring in text for substring in substrings)
        assert count_faces(crop.apply_mask()) == 0
    assert pseudo_crop.visible.sum() > full_crop.visible.sum()


def test_level_pseudo_reveals_only_field_fragments():
    anonymizer = create_anonymizer(anonymization="pseudo")
    for seed in range(3):
        card = draw_card("tide", np.random.default_rng(seed))
        crop = anonymizer.mask_photo(card.pixels)
        fractions = [compute_visible_fraction(crop, box) for _, box in card.regions]
        portrait, ghost, signature, surname, given_name, *numbers = fractions[:-3]
        mrz_lines = fractions[-3:]
        assert max(portrait, ghost, signature, *mrz_lines) < 0.02
        assert min(surname, given_name) == 0
        assert 0.05 < max(numbers) <= max(fractions) < 0.4
