"""Tests appended batches, deleted photo files and cardholder erasure."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from patchid_client.feature_store.reader import Store
from stores import create_gaussian_store

RECIPE_OPTIONS = "--whole-image", "--anonymization", "none", "--max-patches", 2


@pytest.fixture
def write_batch(tmp_path):
    """Return a function that replaces the content of `inbox/`. All batches reuse the file names."""

    def replace_inbox(*cardholders, split=""):
        shutil.rmtree(directory := tmp_path / "inbox", ignore_errors=True)
        directory.mkdir()
        rows = ["path,label,cardholder,split"]
        for index, cardholder in enumerate(cardholders):
            generator = np.random.default_rng(list(f"{cardholder}{split}".encode()))
            pixels = generator.integers(0, 255, (128, 128, 3), np.uint8)
            Image.fromarray(pixels).save(directory / f"{index}.png")
            rows.append(f"{index}.png,real,{cardholder},{split}")
        (directory / "manifest.csv").write_text("\n".join(rows))
        return directory

    return replace_inbox


@pytest.fixture
def store_directory(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def run_prepare(run_cli, store_directory):
    return lambda source, *options: run_cli("prepare", source, "--out", store_directory, *options)


@pytest.fixture
def run_prepare_expect_error(run_cli_expect_error, store_directory):
    return lambda source, *options: run_cli_expect_error(
        "prepare", source, "--out", store_directory, *options
    )


def list_cardholders(store_directory):
    return sorted(photo.labels.cardholder for photo in Store(store_directory).photos)


def test_batches_accumulate_and_require_add_option(
    run_prepare, run_prepare_expect_error, write_batch, store_directory
):
    run_prepare(write_batch("ann", "bob"), *RECIPE_OPTIONS)
    batch = write_batch("cy", "di")
    assert run_prepare_expect_error(batch, *RECIPE_OPTIONS).code == "update-erases-all"
    assert "4 cardholders" in run_prepare(batch, "--add")
    assert "0 added, 4 unchanged" in run_prepare(batch, "--add")
    assert run_prepare_expect_error(batch, *RECIPE_OPTIONS).code == "update-erases-batches"
    error = run_prepare_expect_error(write_batch("eve"), "--add", "--patch-size", 32)
    assert error.code == "recipe-mismatch"
    assert list_cardholders(store_directory) == ["ann", "bob", "cy", "di"]

    # A batch's missing file must not match an earlier batch's photo of the same name.
    batch = write_batch("eve", "flo")
    (batch / "0.png").unlink()
    assert "Skipped 0.png" in run_prepare(batch, "--add")
    assert list_cardholders(store_directory) == ["ann", "bob", "cy", "di", "flo"]
    assert "4 erased" in run_prepare(write_batch("cy"), *RECIPE_OPTIONS, "--erase")


def test_cardholder_split_is_consistent_across_batches(
    run_prepare, run_prepare_expect_error, write_batch, store_directory
):
    run_prepare(write_batch("ann", split="test"), *RECIPE_OPTIONS)
    error = run_prepare_expect_error(write_batch("ann", split="train"), "--add")
    assert error.code == "conflicting-splits"
    run_prepare(write_batch("ann"), "--add")
    assert [photo.labels.split for photo in Store(store_directory).photos] == ["test"] * 2


def test_complete_manifest_retains_photos_with_deleted_files(
    run_prepare, run_prepare_expect_error, write_batch, tmp_path
):
    run_prepare(write_batch("ann", "bob"), *RECIPE_OPTIONS)
    run_prepare(last_batch := write_batch("cy"), *RECIPE_OPTIONS, "--add")
    manifest_path = tmp_path / "all.csv"
    rows = "path,label,cardholder\njan/0.png,fake,ann\njan/1.png,real,bob\ninbox/0.png,real,cy"
    manifest_path.write_text(rows.replace("jan/1.png", "renamed.png"))
    error = run_prepare_expect_error(manifest_path, *RECIPE_OPTIONS, "--erase")
    assert error.code == "ambiguous-missing-file"
    assert "1.png" in str(error)
    manifest_path.write_text(rows)
    assert "1 attack photos, 3 cardholders" in run_prepare(manifest_path, *RECIPE_OPTIONS)
    assert run_prepare_expect_error(last_batch, *RECIPE_OPTIONS).code == "update-erases-batches"


def test_batch_cannot_change_cardholder_of_stored_photo(
    run_prepare, run_prepare_expect_error, write_batch
):
    run_prepare(batch := write_batch("ann"), *RECIPE_OPTIONS)
    (batch / "manifest.csv").write_text("path,label\n0.png,real")
    error = run_prepare_expect_error(batch, *RECIPE_OPTIONS, "--add", "--distinct-cardholders")
    assert error.code == "conflicting-labels"


def test_erase_removes_cardholder_data_from_disk_without_photos(
    run_cli, run_cli_expect_error, run_prepare, write_batch, store_directory
):
    run_prepare(batch := write_batch("zebediah", "007", "cy"), *RECIPE_OPTIONS)
    shutil.rmtree(batch)
    store = Store(store_directory)
    (target_photo,) = (photo for photo in store.photos if photo.labels.cardholder == "zebediah")
    (views,) = store.read_views([target_photo], include_augmentations=True)
    feature_prefixes = [view.features.tobytes()[:64] for view in views]
    sensitive_values = [b"zebediah", target_photo.key.encode(), *feature_prefixes]

    error = run_cli_expect_error("erase", store_directory, "--cardholder=cy", "--cardholder=al")
    assert error.code == "unknown-cardholder"
    output = run_cli("erase", store_directory, "--cardholder", " Zebediah")
    assert "2 cardholders" in output.splitlines()[-1]
    disk_content = b"".join(path.read_bytes() for path in store_directory.iterdir())
    assert [value for value in sensitive_values if value in disk_content] == []
    output = run_cli("erase", store_directory, "--cardholder", 7, "--cardholder", "cy")
    assert "0 cardholders" in output


def test_erase_lists_models_that_used_cardholder(run_cli, store_directory, tmp_path):
    create_gaussian_store(store_directory)
    run_directory = tmp_path / "run"
    compare_command = "compare", store_directory, "--out", run_directory, "--methods", "federated"
    run_cli(*compare_command)
    model_id = json.loads(run_cli("model", run_directory, "--json"))["id"]
    run_cli(*compare_command, "--seed", 1)
    assert model_id != json.loads(run_cli("model", run_directory, "--json"))["id"]
    archive_directory = run_directory / "earlier" / model_id
    for split, expected_usage in (("train", "was trained"), ("test", "only tested")):
        output = run_cli("score", archive_directory, store_directory, "--split", split, "--json")
        results = [json.loads(line) for line in output.splitlines()]
        assert {result["model"] for result in results} == {model_id}
        cardholder = "holder-" + results[0]["path"].partition("-")[0]
        output = run_cli("erase", store_directory, "--cardholder", cardholder)
        (model_line,) = (line for line in output.splitlines() if model_id in line)
        assert expected_usage in model_line
        assert str(archive_directory) in model_line
