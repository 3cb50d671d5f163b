import csv
from collections import Counter, defaultdict

import numpy as np
from PIL import Image

from patchid_client.imaging.decoding import read_photo


def read_csv_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_manifest_covers_all_layouts_cameras_and_species(specimen_directory):
    manifest = read_csv_rows(specimen_directory / "manifest.csv")
    assert Counter(row["label"] for row in manifest) == {"real": 24, "fake": 24}
    expected_species = {"", "print-colour", "print-grey", "print-glossy", "screen"}
    assert {row["attack"] for row in manifest} == expected_species
    assert len({(row["layout"], row["site"]) for row in manifest}) == 3 * 4


def test_image_size_and_jpeg_tables_are_independent_of_label(specimen_directory):
    counts_by_label = defaultdict(Counter)
    for row in read_csv_rows(specimen_directory / "manifest.csv"):
        with Image.open(specimen_directory / row["path"]) as image:
            counts_by_label[row["label"]][image.size, str(image.quantization)] += 1
    assert counts_by_label["real"] == counts_by_label["fake"]


def test_annotated_regions_contain_high_contrast_content(specimen_directory):
    name = "real/00000-0.jpg"
    photo = read_photo(specimen_directory / name)
    rows = [
        row for row in read_csv_rows(specimen_directory / "regions.csv") if row["photo"] == name
    ]
    assert {row["kind"] for row in rows} == {"card", "text", "portrait", "ghost", "signature"}
    assert photo.synthetic
    for row in rows:
        corners = np.array(row["corners"].split(), int).reshape(4, 2)
        (left, top), (right, bottom) = corners.min(axis=0), corners.max(axis=0)
        assert photo.pixels[top:bottom, left:right, 1].std() > 15, row["kind"]


def test_seed_determines_photo_bytes(run_cli, specimen_directory, tmp_path):
    def read_photo_bytes(directory):
        return (directory / "fake/screen/00000-3.jpg").read_bytes()

    for seed in (1, 2):
        run_cli("specimens", tmp_path / str(seed), "--cardholders", 1, "--seed", seed)
    assert read_photo_bytes(tmp_path / "1") == read_photo_bytes(specimen_directory)
    assert read_photo_bytes(tmp_path / "2") != read_photo_bytes(specimen_directory)


def test_specimens_command_rejects_non_empty_directory(run_cli_expect_error, tmp_path):
    (tmp_path / "manifest.csv").write_text("existing content")
    assert run_cli_expect_error("specimens", tmp_path).code == "directory-not-empty"
    assert (tmp_path / "manifest.csv").read_text() == "existing content"
