import io
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pypdfium2
import pytest
import tifffile
from PIL import ExifTags, Image
from PIL.ImageCms import ImageCmsProfile, createProfile

from patchid_client.imaging import raster
from patchid_client.imaging.decoding import read_photo
from patchid_client.imaging.errors import UnusablePhotoError

QUADRANT_COLOURS = np.array(
    [[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [220, 220, 220]]], np.uint8
)
UPRIGHT_IMAGE = Image.fromarray(QUADRANT_COLOURS.repeat(32, 0).repeat(48, 1))
INVERSE_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}
UNROTATED_MATRIX = pypdfium2.PdfMatrix().scale(300, 200)


def assert_decodes_upright(path, expected_colours=QUADRANT_COLOURS):
    pixels = read_photo(path).pixels
    assert pixels.shape == (64, 96, 3)
    assert np.abs(pixels[16::32, 24::48].astype(int) - expected_colours).max() < 12


def assert_rejected(source, expected_code):
    with pytest.raises(UnusablePhotoError) as raised:
        read_photo(source)
    assert raised.value.code == expected_code


def create_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def encode_noise_jpeg(**save_options):
    pixels = np.random.default_rng(0).integers(0, 255, (64, 96, 3), np.uint8)
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", **save_options)
    return buffer.getvalue()


def create_pdf(*images_and_matrices, page_rotation=0):
    document = pypdfium2.PdfDocument.new()
    page = document.new_page(600, 600)
    for source, matrix in images_and_matrices:
        image = pypdfium2.PdfImage.new(document)
        if isinstance(source, bytes):
            image.load_jpeg(io.BytesIO(source))
        else:
            image.set_bitmap(pypdfium2.PdfBitmap.from_pil(source))
        image.set_matrix(matrix)
        page.insert_obj(image)
    page.gen_content()
    page.set_rotation(page_rotation)
    document.save(buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tiff", ".heic"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(tmp_path, orientation, suffix):
    image = UPRIGHT_IMAGE
    if orientation > 1:
        image = image.transpose(INVERSE_TRANSPOSITIONS[orientation])
    path = tmp_path / f"Müller{suffix.upper()}"
    image.save(path, exif=create_exif(orientation).tobytes())
    assert_decodes_upright(path)


@pytest.mark.parametrize(
    ("name", "mode"), [("a.jpg", "CMYK"), ("a.tif", "CMYK"), ("a.png", "P"), ("a.webp", "RGBA")]
)
def test_colour_modes_are_converted_to_rgb(tmp_path, name, mode):
    image = UPRIGHT_IMAGE.quantize(4) if mode == "P" else UPRIGHT_IMAGE.convert(mode)
    image.save(tmp_path / name)
    assert_decodes_upright(tmp_path / name)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_16_bit_greyscale_is_scaled(tmp_path, name):
    Image.fromarray(np.asarray(UPRIGHT_IMAGE)[..., 0].astype(np.uint16) * 257).save(tmp_path / name)
    assert_decodes_upright(tmp_path / name, QUADRANT_COLOURS[..., :1])


@pytest.mark.parametrize(
    ("dtype", "white_level"),
    [("uint32", 2**32 - 1), ("int32", 2**31 - 1), ("int32", 65535), ("int32", 255), ("float32", 1)],
)
def test_32_bit_greyscale_is_scaled(tmp_path, dtype, white_level):
    values = np.asarray(UPRIGHT_IMAGE)[..., 0] / 255 * white_level
    tifffile.imwrite(tmp_path / "a.tif", values.astype(dtype))
    assert_decodes_upright(tmp_path / "a.tif", QUADRANT_COLOURS[..., :1])


@pytest.mark.parametrize("name", ["a.mpo", "a.tif"])
def test_blank_frame_is_ignored(tmp_path, name):
    second_frame = Image.new("RGB", UPRIGHT_IMAGE.size)
    UPRIGHT_IMAGE.save(tmp_path / name, save_all=True, append_images=[second_frame])
    assert_decodes_upright(tmp_path / name)


def test_orientation_is_applied_despite_malformed_exif_tag(tmp_path):
    orientation_tag = struct.pack("<HHHIHH", 2, ExifTags.Base.Orientation, 3, 1, 6, 0)
    malformed_tag = struct.pack("<HHI4sI", ExifTags.Base.XResolution, 2, 3, b"72", 0)
    exif = b"Exif\0\0II*\0\x08\0\0\0" + orientation_tag + malformed_tag
    UPRIGHT_IMAGE.transpose(INVERSE_TRANSPOSITIONS[6]).save(tmp_path / "a.jpg", exif=exif)
    assert_decodes_upright(tmp_path / "a.jpg")


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
@pytest.mark.parametrize(
    "exif", [b"Exif\0\0garbage!", b"Exif\0\0II*\0\xff\xff\xff\x7f", b"Exif\0\0MM"]
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_unparsable_exif_is_ignored(tmp_path, suffix, exif):
    UPRIGHT_IMAGE.save(tmp_path / f"a{suffix}", exif=exif)
    assert_decodes_upright(tmp_path / f"a{suffix}")


@pytest.mark.parametrize(
    "profile", [b"junk" * 99, ImageCmsProfile(createProfile("sRGB")).tobytes()], ids=["junk", "rgb"]
)
def test_mismatched_icc_profile_is_ignored(tmp_path, profile):
    UPRIGHT_IMAGE.convert("CMYK").save(tmp_path / "a.jpg", icc_profile=profile)
    assert_decodes_upright(tmp_path / "a.jpg")


@pytest.mark.parametrize("orientation", range(2, 9))
def test_orientation_is_applied_to_uncompressed_greyscale_tiff(tmp_path, orientation):
    image = UPRIGHT_IMAGE.getchannel(0).transpose(INVERSE_TRANSPOSITIONS[orientation])
    image.save(tmp_path / "a.tif", tiffinfo={ExifTags.Base.Orientation: orientation})
    assert_decodes_upright(tmp_path / "a.tif", QUADRANT_COLOURS[..., :1])


@pytest.mark.parametrize("save_options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_jpeg_without_end_marker_decodes_only_if_image_data_is_complete(save_options):
    jpeg = encode_noise_jpeg(**save_options)
    for content in (jpeg[:-2], jpeg[:-1], jpeg + b"\xff\xda" * 999):
        assert np.array_equal(read_photo(content).pixels, read_photo(jpeg).pixels)
    for missing_byte_count in (40, 400, len(jpeg) // 2):
        assert_rejected(jpeg[:-missing_byte_count], "unreadable")


def test_jpeg_over_scan_limit_is_rejected(monkeypatch):
    jpeg = encode_noise_jpeg(progressive=True)
    last_scan = jpeg[jpeg.rindex(b"\xff\xda") : -2]
    content = jpeg[:-2] + last_scan * 60 + jpeg[-2:]
    assert_rejected(content, "unreadable")
    # Control: the scan limit is the only reason for the rejection.
    monkeypatch.setattr(raster, "MAX_JPEG_SCANS", 100)
    assert read_photo(content).pixels.shape == (64, 96, 3)


def test_pdf_image_is_extracted_without_resampling():
    logo = UPRIGHT_IMAGE, pypdfium2.PdfMatrix().scale(30, 20)
    scan = read_photo(create_pdf((encode_noise_jpeg(), UNROTATED_MATRIX), logo))
    photo = read_photo(encode_noise_jpeg())
    assert np.array_equal(scan.pixels, photo.pixels)
    assert scan.jpeg_quality == photo.jpeg_quality
    bitmap_scan = read_photo(create_pdf((UPRIGHT_IMAGE, UNROTATED_MATRIX)))
    assert np.array_equal(bitmap_scan.pixels, UPRIGHT_IMAGE)


@pytest.mark.parametrize(
    ("image_rotation", "page_rotation", "is_mirrored"),
    list(product((0, 90, 180), (0, 90, 270), (False, True))),
)
def test_pdf_image_orientation_matches_rendered_page(image_rotation, page_rotation, is_mirrored):
    centred_matrix = UNROTATED_MATRIX.translate(-150, -100)
    matrix = centred_matrix.mirror(is_mirrored, False).rotate(image_rotation).translate(300, 300)
    content = create_pdf((UPRIGHT_IMAGE, matrix), page_rotation=page_rotation)
    rendered = np.asarray(pypdfium2.PdfDocument(content)[0].render().to_pil().convert("RGB"))
    corner_colours = read_photo(content).pixels[[0, -1]][:, [0, -1]]
    assert np.abs(corner_colours.astype(int) - rendered[250:351:100, 250:351:100]).max() < 12


@pytest.mark.parametrize(("image_count", "code"), [(0, "not-an-id"), (2, "several-cards")])
def test_pdf_without_exactly_one_image_is_rejected(image_count, code):
    matrices = (UNROTATED_MATRIX.translate(0, 300 * index) for index in range(image_count))
    assert_rejected(create_pdf(*((UPRIGHT_IMAGE, matrix) for matrix in matrices)), code)


@pytest.mark.parametrize("mode", ["RGB", "P", "RGBA"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_strip_conversion_matches_whole_image_conversion(monkeypatch, orientation, mode):
    image = Image.open(io.BytesIO(encode_noise_jpeg())).convert(mode)
    image.save(buffer := io.BytesIO(), "PNG", exif=create_exif(orientation))
    expected_pixels = read_photo(buffer.getvalue()).pixels
    monkeypatch.setattr(raster, "STRIP_PIXELS", 1000)
    assert np.array_equal(read_photo(buffer.getvalue()).pixels, expected_pixels)


def test_transparent_pixels_decode_to_white(tmp_path):
    transparent_image = UPRIGHT_IMAGE.copy()
    transparent_image.putalpha(0)
    transparent_image.save(tmp_path / "a.png")
    assert (read_photo(tmp_path / "a.png").pixels == 255).all()


@pytest.mark.parametrize("quality", [40, 75, 95])
def test_jpeg_quality_estimate_matches_encoder_setting(tmp_path, quality):
    UPRIGHT_IMAGE.save(tmp_path / "a.jpg", quality=quality)
    assert read_photo(tmp_path / "a.jpg").jpeg_quality == pytest.approx(quality, abs=1)


def test_200_megapixel_image_is_decoded(tmp_path):
    Image.new("L", (16320, 12240), 77).save(tmp_path / "a.jpg")
    assert read_photo(tmp_path / "a.jpg").pixels.shape == (12240, 16320, 3)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side_pixels", [16500, 60000])
def test_image_over_pixel_limit_is_rejected_from_header(tmp_path, side_pixels):
    UPRIGHT_IMAGE.save(path := tmp_path / "a.png")
    png = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side_pixels, side_pixels) + png[24:29]
    path.write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    assert_rejected(path, "too-large")


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif", ".heic"])
def test_truncated_file_is_rejected(tmp_path, suffix):
    UPRIGHT_IMAGE.save(path := tmp_path / f"a{suffix}")
    path.write_bytes(path.read_bytes()[: -path.stat().st_size // 4])
    assert_rejected(path, "unreadable")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".heic", ".avif", ".bmp", ".webp"])
def test_host_pixel_limit_is_overridden_and_restored(tmp_path, monkeypatch, suffix):
    UPRIGHT_IMAGE.save(path := tmp_path / f"a{suffix}")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(assert_decodes_upright, [path] * 16))
    assert Image.MAX_IMAGE_PIXELS == 100


def test_detector_import_preserves_pillow_limit_and_warning_filters():
    script = """
import warnings
from PIL import Image
original_limit = Image.MAX_IMAGE_PIXELS
from patchid_client import Detector
assert Image.MAX_IMAGE_PIXELS == original_limit
assert Image.DecompressionBombWarning not in [entry[2] for entry in warnings.filters]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
