import csv

import cv2
import numpy as np
import pytest
from PIL import Image

from patchid_client.inference.heatmap import MAX_SIDE_PIXELS


@pytest.mark.parametrize("anonymization", ["full", "pseudo", "none"])
def test_heatmap_masks_personal_data_for_every_recipe(
    create_permissive_detector, specimen_directory, bona_fide_path, anonymization
):
    detector = create_permissive_detector(anonymization=anonymization)
    heatmap = np.asarray(detector.score(bona_fide_path, heatmap=True).heatmap).astype(int)
    with (specimen_directory / "regions.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["photo"] == "real/00000-0.jpg"]
    crop = detector._pipeline.anonymizer.mask_photo(np.asarray(Image.open(bona_fide_path)))
    scale = MAX_SIDE_PIXELS / max(crop.visible.shape)
    region_mask = np.zeros(heatmap.shape[:2], np.uint8)
    for row in rows:
        if row["kind"] != "card":
            corners = np.reshape(row["corners"].split(), (4, 2)).astype(float) - crop.origin
            cv2.fillConvexPoly(region_mask, (corners * scale).round().astype(np.int32), 1)
    # The regions contain only black, and the fill and outline colours of the patches.
    colours, pixel_counts = np.unique(heatmap[region_mask > 0], axis=0, return_counts=True)
    assert np.sort(pixel_counts)[-4:].sum() > 0.97 * pixel_counts.sum() > 10_000
    assert len(np.unique(heatmap[region_mask == 0], axis=0)) > 5 * len(colours)


def test_heatmap_is_blue_for_bona_fide_and_red_for_attack(
    run_cli, model_file, bona_fide_path, attack_path, tmp_path
):
    run_cli("score", model_file, bona_fide_path, attack_path, "--heatmap", tmp_path)

    def count_red_and_blue_pixels(name):
        pixels = np.asarray(Image.open(tmp_path / name), dtype=int)[:-40]
        red_minus_blue = pixels[..., 0] - pixels[..., 2]
        return (red_minus_blue > 70).sum(), (red_minus_blue < -70).sum()

    red_count, blue_count = count_red_and_blue_pixels("real/00000-0.png")
    assert blue_count > 3 * red_count
    red_count, blue_count = count_red_and_blue_pixels("fake/screen/00000-3.png")
    assert red_count > 3 * blue_count


def test_heatmap_has_no_score_colours_for_cannot_assess(detector, attack_path):
    with Image.open(attack_path) as image:
        dark_image = image.convert("L").point(lambda value: value // 9)
    result = detector.score(dark_image, heatmap=True)
    assert result.verdict == "cannot-assess"
    assert result.score is not None
    assert not np.ptp(np.asarray(result.heatmap), axis=2).any()
