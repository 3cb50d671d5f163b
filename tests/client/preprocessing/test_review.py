import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect

from browser import find_layout_defects, requires_chromium
from patchid_client.imaging.decoding import read_photo
from patchid_client.preprocessing import review
from patchid_common.model.quality_checks import NOT_AN_ID_MESSAGE
from patchid_simulations.synthetic.cards import draw_card

SUBDIRECTORY = "Ünï <b>"


@pytest.fixture
def input_directory(specimen_directory, tmp_path):
    """Two photos with the same stem, one of them with EXIF data, and one blank image."""
    directory = tmp_path / "photos" / SUBDIRECTORY
    directory.mkdir(parents=True)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Make] = 6, "SecretMaker"
    with Image.open(specimen_directory / "real/00000-0.jpg") as image:
        image.rotate(90, expand=True).save(directory / "a.JPG", exif=exif)
    card = draw_card("heron", np.random.default_rng(12345))
    Image.fromarray(card.pixels).save(directory / "a.png")
    Image.new("RGB", (800, 600), "white").save(directory / "blank.jpg")
    return directory.parent


def test_anonymize_mirrors_input_directory(run_cli, input_directory, tmp_path):
    output_directory = tmp_path / "masked"
    stdout = run_cli("anonymize", input_directory, "--out", output_directory)
    assert f"{SUBDIRECTORY}/blank.jpg: {NOT_AN_ID_MESSAGE}" in stdout
    input_names = {"a.png": "a.JPG", "a.png.png": "a.png"}
    assert {path.name for path in (output_directory / SUBDIRECTORY).iterdir()} == input_names.keys()
    for output_name, input_name in input_names.items():
        original_pixels = read_photo(input_directory / SUBDIRECTORY / input_name).pixels
        with Image.open(output_directory / SUBDIRECTORY / output_name) as image:
            assert not image.info
            masked_pixels = np.asarray(image)
        visible_mask = masked_pixels.any(axis=2)
        assert np.array_equal(masked_pixels[visible_mask], original_pixels[visible_mask])
        assert 0.1 < visible_mask.mean() < 0.8
    html = (output_directory / "review.html").read_text()
    assert html.count("data:image/jpeg") == 2
    assert "Ünï &lt;b&gt;/blank.jpg" in html


def test_anonymize_overwrites_only_previous_output_of_same_input(
    run_cli, run_cli_expect_error, input_directory
):
    subdirectory, output_directory = input_directory / SUBDIRECTORY, input_directory / "masked"
    error = run_cli_expect_error("anonymize", input_directory, "--out", input_directory)
    assert error.code == "directory-not-empty"
    run_cli("anonymize", input_directory, "--out", output_directory)
    error = run_cli_expect_error("anonymize", subdirectory, "--out", output_directory)
    assert error.code == "directory-not-empty"

    shutil.move(subdirectory / "blank.jpg", subdirectory / "a.JPG")
    assert "1 masked, 1 skipped" in run_cli("anonymize", input_directory, "--out", output_directory)
    assert not (output_directory / SUBDIRECTORY / "a.png").exists()

    (subdirectory / "a.png").rename(input_directory / "b.png")
    run_cli("anonymize", input_directory, "--out", output_directory)
    assert [path.name for path in output_directory.rglob("*.png")] == ["b.png"]


@requires_chromium
def test_review_page_supports_lightbox_and_pagination(
    page, run_cli, specimen_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(review, "PHOTOS_PER_PAGE", 1)
    photo_directory = tmp_path / "march"
    photo_directory.mkdir()
    for index, name in enumerate(("a.jpg", "a.png")):
        with Image.open(specimen_directory / f"real/0000{index}-0.jpg") as image:
            image.save(photo_directory / name)
    for index in range(60):
        (photo_directory / f"{'broken' * 12}-{index}.jpg").write_bytes(b"no photo")
    run_cli("anonymize", photo_directory, "--out", tmp_path / "out")
    page.goto((tmp_path / "out/review.html").as_uri())
    expect(page.locator("body")).to_contain_text("From march, on 20")
    assert find_layout_defects(page, "phone") == find_layout_defects(page, "desk") == []

    thumbnail = page.locator(".thumbnail")
    thumbnail_box = thumbnail.bounding_box()
    header_y, footer_y = (element.bounding_box()["y"] for element in page.locator("nav").all())
    assert header_y < thumbnail_box["y"] < min(footer_y, 400)
    thumbnail.click()
    lightbox = page.locator(".lightbox span")
    assert lightbox.bounding_box()["width"] > 2 * thumbnail_box["width"]
    expect(page.locator(".lightbox img")).not_to_have_js_property("naturalWidth", 0)
    expected_ratio = thumbnail.evaluate("image => image.naturalWidth / image.naturalHeight")
    lightbox_box = lightbox.bounding_box()
    assert lightbox_box["width"] / lightbox_box["height"] == pytest.approx(expected_ratio, 0.02)
    lightbox.click()
    expect(lightbox).to_be_hidden()

    captions = [page.locator("figcaption").inner_text()]
    page.locator("nav a").last.click()
    captions.append(page.locator("figcaption").inner_text())
    assert sorted(caption.split()[0] for caption in captions) == ["a.jpg", "a.png"]
