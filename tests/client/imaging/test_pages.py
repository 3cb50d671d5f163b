"""Which frames of a multi-image file count as pages."""

import io

import numpy as np
import pytest
import tifffile
from PIL import Image

from patchid_client.imaging.decoding import read_pages, read_photo
from patchid_client.imaging.errors import UnusablePhotoError
from pdfs import encode_frames, encode_image

FIRST, SECOND = (
    Image.fromarray(colours).resize((96, 64), Image.Resampling.BILINEAR)
    for colours in np.random.default_rng(0).integers(0, 255, (2, 3, 4, 3), np.uint8)
)


def assert_shows(source, *expected_images):
    for page, expected in zip(read_pages(source), expected_images, strict=True):
        assert np.abs(page.get_photo().pixels.astype(int) - expected).mean() < 6


@pytest.mark.parametrize("image_format", ["TIFF", "MPO", "PNG", "WEBP", "HEIF", "AVIF"])
def test_every_frame_is_a_page(image_format):
    content = encode_frames(image_format, FIRST, SECOND)
    assert_shows(content, FIRST, SECOND)
    with pytest.raises(UnusablePhotoError) as raised:
        read_photo(content)
    assert raised.value.code == "several-cards"


def test_pillow_image_is_read_whole_and_keeps_its_position():
    image = Image.open(io.BytesIO(encode_frames("TIFF", FIRST, SECOND)))
    assert_shows(image, FIRST, SECOND)
    assert image.tell() == 0


def test_tiff_preview_is_omitted_only_if_it_shows_an_earlier_page():
    with tifffile.TiffWriter(buffer := io.BytesIO()) as writer:
        writer.write(np.asarray(FIRST))
        writer.write(np.asarray(FIRST.reduce(2)), subfiletype=1)
        writer.write(np.asarray(SECOND), subfiletype=1)
    assert_shows(buffer.getvalue(), FIRST, SECOND)


def test_mpo_gain_map_is_omitted():
    assert_shows(encode_frames("MPO", FIRST, SECOND.convert("L").reduce(2)), FIRST)


def test_mpo_without_its_indexed_second_frame_decodes_to_first_frame():
    content = encode_frames("MPO", FIRST, SECOND)
    assert_shows(content[: content.index(b"\xff\xd9\xff\xd8") + 2], FIRST)


def test_underexposed_page_is_not_blank():
    dark_image = SECOND.point(lambda level: level // 16)
    assert_shows(encode_frames("TIFF", FIRST, dark_image), FIRST, dark_image)


@pytest.mark.parametrize("image_format", ["TIFF", "MPO"])
def test_file_over_page_limit_is_rejected(image_format):
    (page,) = read_pages(encode_frames(image_format, *[FIRST] * 21))
    assert page.content.code == "too-large"


def test_tiff_with_non_square_pixels_is_rejected():
    assert_shows(encode_image(FIRST, "TIFF", dpi=(204, 196)), FIRST)
    (page,) = read_pages(encode_image(FIRST, "TIFF", dpi=(204, 98)))
    assert page.content.code == "unreadable"
