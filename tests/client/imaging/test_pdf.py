"""A PDF decodes to what a viewer shows."""

import numpy as np
import pytest
from PIL import Image, ImageChops, ImageCms, ImageDraw

from patchid_client.imaging import pdf_rendering
from patchid_client.imaging.decoding import has_image_signature, read_pages, read_photo
from patchid_client.imaging.errors import UnusablePhotoError
from pdfs import FULL_IMAGE, FULL_IMAGE_BOX, PdfBuilder, encode_image


def create_image(seed):
    colours = np.random.default_rng(seed).integers(20, 220, (6, 8, 3), np.uint8)
    return Image.fromarray(colours).resize((640, 480), Image.Resampling.BILINEAR)


SHOWN, HIDDEN = (encode_image(create_image(seed), quality=90) for seed in (0, 1))
SECOND_IMAGE = FULL_IMAGE.replace("I0", "I1")


def assert_decodes_to(content, image_content):
    photo, expected = read_photo(content), read_photo(image_content)
    assert np.array_equal(photo.pixels, expected.pixels)
    assert photo.jpeg_quality == expected.jpeg_quality
    assert photo.hidden is None


def get_rejection_code(content):
    with pytest.raises(UnusablePhotoError) as raised:
        read_photo(content)
    return raised.value.code


@pytest.mark.parametrize(
    ("operators", "entries"),
    [
        (FULL_IMAGE + SECOND_IMAGE, ""),
        (FULL_IMAGE + "q 200 0 0 150 20 20 cm /I1 Do Q", "/CropBox[0 0 595 250]"),
        ("q 2000 0 0 1500 900 0 cm /I0 Do Q " + SECOND_IMAGE, ""),
        (f"q 0 0 1 1 re W n {FULL_IMAGE} Q q 120 0 0 90 20 20 cm /I1 Do Q", ""),
        (SECOND_IMAGE + "BT 3 Tr /F 90 Tf 30 500 Td (OCR text layer) Tj ET", ""),
    ],
    ids=["covered", "outside-crop-box", "outside-page", "clipped", "invisible-text"],
)
def test_only_visible_image_is_decoded(operators, entries):
    assert_decodes_to(PdfBuilder(HIDDEN, SHOWN).add_page(operators, entries).build(), SHOWN)


def test_stamp_annotation_replaces_image_under_it():
    builder = PdfBuilder(HIDDEN, SHOWN)
    builder.add_page(FULL_IMAGE, builder.add_stamp("/I1", FULL_IMAGE_BOX))
    assert_decodes_to(builder.build(), SHOWN)


def test_image_in_disabled_layer_is_ignored():
    builder = PdfBuilder(SHOWN)
    layer = builder.add_object("/Type/OCG/Name(layer)")
    builder.add_image(HIDDEN, f"/OC {layer}")
    builder.add_page(FULL_IMAGE + SECOND_IMAGE)
    assert_decodes_to(builder.build(f"/OCProperties<</OCGs[{layer}]/D<</OFF[{layer}]>>>>"), SHOWN)


@pytest.mark.parametrize(
    ("operators", "entries"),
    [(FULL_IMAGE, "/CropBox[300 300 580 720]"), (f"300 0 300 842 re W n {FULL_IMAGE}", "")],
    ids=["crop-box", "clipping-path"],
)
def test_hidden_half_of_image_is_cropped(operators, entries):
    pixels = read_photo(PdfBuilder(SHOWN).add_page(operators, entries).build()).pixels
    assert 304 <= pixels.shape[1] <= 320
    assert np.array_equal(pixels, read_photo(SHOWN).pixels[:, -pixels.shape[1] :])


@pytest.mark.parametrize(("rotation", "quadrant"), [(0, (1, 0)), (90, (0, 0)), (180, (0, 1))])
def test_covered_region_is_marked_in_upright_photo(rotation, quadrant):
    builder = PdfBuilder(SHOWN).add_page(FULL_IMAGE + "20 300 280 210 re f", f"/Rotate {rotation}")
    hidden = read_photo(builder.build()).hidden
    fractions = np.asarray(Image.fromarray(np.float32(hidden)).resize((2, 2), Image.Resampling.BOX))
    assert fractions[quadrant] > 0.95
    assert fractions.sum() < 1.05


def test_image_drawn_by_soft_mask_is_rejected():
    builder = PdfBuilder()
    mask = builder.add_image(create_image(1).convert("L"))
    builder.add_image(SHOWN, f"/SMask {mask}")
    assert get_rejection_code(builder.add_page(SECOND_IMAGE).build()) == "unreadable"


def test_decode_array_is_applied():
    builder = PdfBuilder()
    builder.add_image(SHOWN, "/Decode[1 0 1 0 1 0]")
    pixels = read_photo(builder.add_page().build()).pixels
    assert np.abs(255 - pixels.astype(int) - read_photo(SHOWN).pixels).mean() < 2


@pytest.mark.parametrize("is_stored_inverted", [False, True])
def test_cmyk_jpeg_decodes_in_either_polarity(is_stored_inverted):
    cmyk, builder = create_image(0).convert("CMYK"), PdfBuilder()
    if is_stored_inverted:  # Pillow's encoder inverts.
        builder.add_image(encode_image(cmyk, quality=95), "/Decode[1 0 1 0 1 0 1 0]")
    else:
        builder.add_image(encode_image(ImageChops.invert(cmyk), quality=95))
    photo = read_photo(builder.add_page().build())
    assert np.abs(photo.pixels.astype(int) - create_image(0)).mean() < 2
    assert photo.hidden is None


def test_jpeg_with_colour_profile_keeps_its_own_pixels():
    builder = PdfBuilder(SHOWN)
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    reference = builder.add_object("/N 3", profile)
    builder.add_image(SHOWN, f"/ColorSpace[/ICCBased {reference}]")
    assert_decodes_to(builder.add_page(SECOND_IMAGE).build(), SHOWN)


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_sharp_scan_matches_its_render(mode):
    scan = Image.new(mode, (1240, 1754), "white")
    for top in range(20, 1700, 31):
        ImageDraw.Draw(scan).line((0, top, 1240, top + 9), "black", 2)
    assert_decodes_to(encode_image(scan, "PDF", resolution=150), encode_image(scan))


@pytest.mark.parametrize("prefix", [b"\xef\xbb\xbf", b"\r\n" * 400], ids=["bom", "newlines"])
def test_bytes_before_header_are_ignored(prefix):
    content = prefix + PdfBuilder(SHOWN).add_page().build()
    assert has_image_signature(content)
    assert_decodes_to(content, SHOWN)


def test_file_that_is_both_image_and_pdf_is_rejected():
    png = encode_image(Image.new("RGB", (8, 8)), "PNG")
    assert get_rejection_code(png + PdfBuilder(SHOWN).add_page().build()) == "unreadable"
    assert read_photo(encode_image(create_image(0), comment="%PDF-1.7")).pixels.any()


def test_non_square_pixels_are_rejected():
    content = PdfBuilder(create_image(0).resize((640, 240))).add_page().build()
    assert get_rejection_code(content) == "unreadable"


def test_every_page_is_read_despite_unusable_page():
    builder = PdfBuilder(SHOWN, HIDDEN).add_page().add_page("0 0 300 300 re f").add_page("")
    pages = list(read_pages(builder.add_page(SECOND_IMAGE).build()))
    assert [page.label for page in pages] == ["Page 1 of 4", "Page 2 of 4", "Page 4 of 4"]
    assert pages[1].content.code == "unreadable"
    assert np.array_equal(pages[2].get_photo().pixels, read_photo(HIDDEN).pixels)


def test_blank_page_of_duplex_scan_is_ignored():
    paper = Image.fromarray(np.random.default_rng(0).integers(235, 255, (480, 640), np.uint8))
    assert_decodes_to(PdfBuilder(paper, SHOWN).add_page().add_page(SECOND_IMAGE).build(), SHOWN)


def test_pdf_with_attached_photo_is_rejected():
    builder = PdfBuilder(SHOWN).add_page()
    file = builder.add_object(f"/Type/Filespec/F(id.jpg)/EF<</F {builder.add_object('', HIDDEN)}>>")
    content = builder.build(f"/Names<</EmbeddedFiles<</Names[(id.jpg) {file}]>>>>")
    assert get_rejection_code(content) == "unreadable"


def test_pdf_over_page_limit_is_rejected():
    builder = PdfBuilder(SHOWN).add_page()
    for _ in range(20):
        builder.add_page("")
    assert get_rejection_code(builder.build()) == "too-large"


def test_render_timeout_rejects_page(monkeypatch):
    monkeypatch.setattr(pdf_rendering, "RENDER_TIMEOUT_SECONDS", 0)
    assert get_rejection_code(PdfBuilder(SHOWN).add_page().build()) == "too-large"


@pytest.mark.parametrize("left", [100, 101, 102, 103])
def test_edge_of_crop_box_is_not_marked_as_hidden(left):
    builder = PdfBuilder(SHOWN).add_page(FULL_IMAGE, f"/CropBox[{left} 400 {left + 300} 590]")
    photo = read_photo(builder.build())
    assert photo.pixels.shape[1] == pytest.approx(300 * 640 / 560, abs=16)
    assert photo.hidden is None


def test_image_that_is_drawn_twice_is_decoded_once():
    assert_decodes_to(PdfBuilder(SHOWN).add_page(FULL_IMAGE * 2).build(), SHOWN)
