import csv

import numpy as np
import pytest
from PIL import Image

from patchid_client.feature_store.reader import Store


@pytest.fixture
def manifest_path(specimen_directory, tmp_path):
    path = tmp_path / "list.csv"
    path.write_text(
        "path,label,attack,cardholder,site\n"
        f"{specimen_directory}/real/00000-0.jpg,real,,secret-name,secret-branch\n"
        f"{specimen_directory}/fake/screen/00000-3.jpg,fake,screen,secret-name,secret-branch\n"
    )
    return path


def read_patches(directory):
    return sorted(np.asarray(Image.open(path)).tobytes() for path in directory.rglob("*.png"))


def list_file_names(directory):
    return {path.name for path in directory.rglob("*")}


def test_repeated_export_yields_identical_patches_with_new_names(run_cli, manifest_path, tmp_path):
    first_export, second_export = tmp_path / "first", tmp_path / "second"
    for output_directory in (first_export, second_export):
        run_cli("export", manifest_path, "--out", output_directory)
    assert read_patches(first_export) == read_patches(second_export)
    assert len(read_patches(first_export)) > 32
    assert list_file_names(first_export) & list_file_names(second_export) == {"manifest.csv"}
    assert len({path.stat().st_mtime for path in first_export.rglob("*")}) == 1
    manifest_text = (first_export / "manifest.csv").read_text(encoding="utf-8-sig")
    assert "secret" not in manifest_text
    rows = list(csv.DictReader(manifest_text.splitlines()))
    assert sorted(row["attack"] for row in rows) == ["", "screen"]
    assert len({row["cardholder"] for row in rows}) == 1


def test_export_pseudonymizes_custom_species_and_partial_cardholder_ids(
    run_cli, manifest_path, tmp_path
):
    manifest_path.write_text(
        manifest_path.read_text().replace(",screen,secret-name", ",secret-person,")
    )
    run_cli("export", manifest_path, "--out", tmp_path / "export", "--max-patches", 1)
    manifest_text = (tmp_path / "export/manifest.csv").read_text()
    assert "secret" not in manifest_text
    assert manifest_text.count("holder-") == manifest_text.count("species-") == 1


def test_exported_patches_yield_same_features_as_photos(run_cli, manifest_path, tmp_path):
    run_cli("export", manifest_path, "--out", tmp_path / "export")
    feature_means = []
    for input_path, store_name in ((manifest_path, "direct"), (tmp_path / "export", "received")):
        run_cli("prepare", input_path, "--out", tmp_path / store_name)
        store = Store(tmp_path / store_name)
        assert store.synthetic
        feature_means.append(np.concatenate(list(store.read_features(store.photos))).mean(axis=0))
    np.testing.assert_allclose(*feature_means, atol=1e-3)


def test_export_rejects_disabled_anonymization(run_cli_expect_error, manifest_path, tmp_path):
    output_directory = tmp_path / "export"
    error = run_cli_expect_error(
        "export", manifest_path, "--out", output_directory, "--anonymization", "none"
    )
    assert error.code == "anonymization-disabled"
    assert not output_directory.exists()


def test_export_rejects_existing_export_as_output_or_input(
    run_cli, run_cli_expect_error, manifest_path, tmp_path
):
    export_directory = tmp_path / "export"
    run_cli("export", manifest_path, "--out", export_directory)
    error = run_cli_expect_error("export", manifest_path, "--out", export_directory)
    assert error.code == "directory-not-empty"
    error = run_cli_expect_error("export", export_directory, "--out", tmp_path / "second")
    assert error.code == "no-usable-photos"
    assert not list(tmp_path.glob(".partial*"))
