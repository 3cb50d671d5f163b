"""Tests `patchid prepare`: incremental updates, recovery, migration and invalid input."""

import errno
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from patchid_client.datasets.entries import Labels
from patchid_client.datasets.inputs import PhotoOptions
from patchid_client.feature_store.reader import PhotoRecord, Store
from patchid_client.feature_store.writer import open_store_writer
from patchid_client.imaging import decoding
from patchid_client.preprocessing.prepare import prepare_store
from patchid_common.errors import PatchIDError

RECIPE_OPTIONS = ("--whole-image", "--anonymization", "none")
DEFAULT_OPTIONS = (*RECIPE_OPTIONS, "--distinct-cardholders")
VIEWS_PER_PHOTO = 11


def write_noise_image(path, seed, size=192):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 255, (size, size, 3), np.uint8)
    Image.fromarray(pixels).save(path)


@pytest.fixture
def photo_directory(tmp_path):
    for seed, name in enumerate(["real/a.png", "real/b.png", "fake/print/c.png"]):
        write_noise_image(tmp_path / "photos" / name, seed)
    return tmp_path / "photos"


@pytest.fixture
def store_directory(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def run_prepare(run_cli, photo_directory, store_directory):
    """Return a function that prepares `photo_directory`, by default into `store_directory`."""

    def run_command(*options, output_directory=store_directory):
        return run_cli(
            "prepare", photo_directory, "--out", output_directory, *DEFAULT_OPTIONS, *options
        )

    return run_command


@pytest.fixture
def run_prepare_expect_error(run_cli_expect_error, store_directory):
    def run_command(source, *options, output_directory=store_directory):
        return run_cli_expect_error(
            "prepare", source, "--out", output_directory, *DEFAULT_OPTIONS, *options
        )

    return run_command


def read_feature_bytes(directory):
    """Map each photo's labels to the feature bytes of its views."""
    store = Store(directory)
    photo_views = store.read_views(store.photos, include_augmentations=True)
    return {
        photo.labels: [view.features.tobytes() for view in views]
        for photo, views in zip(store.photos, photo_views, strict=True)
    }


def downgrade_to_version_2(directory):
    with closing(sqlite3.connect(directory / "store.sqlite")) as database:
        for table in ("photos", "features", "qualities"):
            database.execute(f"UPDATE {table} SET key = substr(key, 1, 64)")
        database.executescript(
            "DROP TABLE masks; DROP TABLE staged; DROP TABLE erasures; DROP TABLE periods;"
            "ALTER TABLE about DROP COLUMN zones; ALTER TABLE about DROP COLUMN salt;"
            "DROP TABLE copies; DROP TABLE checksums; ALTER TABLE about DROP COLUMN checksum;"
            "ALTER TABLE about DROP COLUMN edition; ALTER TABLE photos DROP COLUMN since;"
            "ALTER TABLE photos DROP COLUMN labels_since; ALTER TABLE photos DROP COLUMN added;"
            "ALTER TABLE refusals DROP COLUMN lasting; PRAGMA user_version = 2"
        )


def count_feature_rows(directory):
    """Count the committed feature rows, or return 0 if the table does not exist yet."""
    uri = f"file:{directory}/store.sqlite?mode=ro"
    with suppress(sqlite3.Error), closing(sqlite3.connect(uri, uri=True)) as database:
        return database.execute("SELECT count(*) FROM features").fetchone()[0]
    return 0


def zero_bytes(content, offset, length):
    return content[:offset] + bytes(length) + content[offset + length :]


def test_prepare_creates_private_store_and_is_idempotent(run_prepare, store_directory):
    assert "3 added, 0 unchanged" in run_prepare()
    paths = store_directory, *store_directory.iterdir()
    assert not any(path.stat().st_mode & 0o077 for path in paths)
    assert "0 added, 3 unchanged" in run_prepare()


def test_prepare_tracks_renamed_edited_and_removed_photos(
    run_prepare, photo_directory, store_directory, tmp_path
):
    run_prepare()
    initial_features = read_feature_bytes(store_directory)
    (photo_directory / "real/a.png").rename(photo_directory / "fake/print/renamed.png")
    write_noise_image(photo_directory / "real/b.png", 7)
    (photo_directory / "fake/print/c.png").unlink()
    assert "1 added, 1 unchanged, 2 erased" in run_prepare()

    run_prepare(output_directory=tmp_path / "reference")
    assert read_feature_bytes(store_directory) == read_feature_bytes(tmp_path / "reference")
    disk_content = b"".join(path.read_bytes() for path in store_directory.iterdir())
    remaining_photo_count = sum(
        any(view[:64] in disk_content for view in views) for views in initial_features.values()
    )
    assert remaining_photo_count == 1
    assert b"c.png" not in disk_content


def test_writer_wipes_erased_features_from_journal(
    run_prepare, photo_directory, store_directory, tmp_path
):
    run_prepare()
    store = Store(store_directory)
    all_views = [view for views in read_feature_bytes(store_directory).values() for view in views]
    # The hard link exposes the journal's disk blocks after the journal is unlinked.
    journal_path, link_path = store_directory / "store.sqlite-journal", tmp_path / "journal-link"
    with open_store_writer(store_directory, store.recipe, photo_directory) as writer:
        writer.commit_index(photo_directory, [PhotoRecord("a", store.photos[0].key, Labels())])
        link_path.hardlink_to(journal_path)
        assert any(view[:64] in link_path.read_bytes() for view in all_views)
    assert not any(link_path.read_bytes())
    assert not journal_path.exists()


def test_version_2_migration_retains_photos_with_missing_files(
    run_prepare, photo_directory, store_directory
):
    rows = "path,label\nreal/a.png,real\nreal/b.png,real\nfake/print/c.png,fake\n"
    (photo_directory / "manifest.csv").write_text(rows)
    run_prepare()
    initial_features = read_feature_bytes(store_directory)
    assert all(len(views) == VIEWS_PER_PHOTO for views in initial_features.values())
    downgrade_to_version_2(store_directory)
    assert read_feature_bytes(store_directory) == {
        labels: views[:1] for labels, views in initial_features.items()
    }
    (photo_directory / "fake/print/c.png").unlink()
    assert "0 added, 1 unchanged, 0 erased, 0 skipped. 2 refreshed." in run_prepare()
    assert read_feature_bytes(store_directory) == {
        labels: views[:1] if labels.is_attack else views
        for labels, views in initial_features.items()
    }


@pytest.mark.parametrize("error", [OSError(errno.EIO, "Input/output error"), MemoryError()])
def test_transient_failure_is_reported_and_retried(
    run_prepare, store_directory, monkeypatch, error
):
    read_source = decoding._read_source

    def read_with_failure(source, *arguments):
        if source.name == "b.png":
            raise error
        return read_source(source, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(decoding, "_read_source", read_with_failure)
        assert "Skipped real/b.png" in run_prepare()
    assert "1 added, 2 unchanged" in run_prepare()
    assert not Store(store_directory).rejected

    # A transient failure during a refresh retains the previous features.
    downgrade_to_version_2(store_directory)
    monkeypatch.setattr(decoding, "_read_source", read_with_failure)
    assert "0 erased, 0 skipped" in run_prepare()


def test_reader_detects_corruption_that_affects_content(run_prepare, store_directory):
    run_prepare()
    database_path = store_directory / "store.sqlite"
    content, expected_features = database_path.read_bytes(), read_feature_bytes(store_directory)
    label_offset = content.index(b"print", content.index(b"fake/print/c.png") + 16)
    blocks = [(offset, 4096) for offset in range(0, len(content), 3 * 4096)]
    detected_count = 0
    for offset, length in [(label_offset, 1), *blocks]:
        database_path.write_bytes(zero_bytes(content, offset, length))
        try:
            assert read_feature_bytes(store_directory) == expected_features
        except PatchIDError as error:
            detected_count += error.code in ("store-corrupt", "store-unusable")
    assert detected_count > 50


@pytest.mark.parametrize("view_index", [0, 5])
def test_prepare_repairs_corrupt_features(run_prepare, store_directory, view_index):
    run_prepare()
    database_path = store_directory / "store.sqlite"
    content, expected_features = database_path.read_bytes(), read_feature_bytes(store_directory)
    offset = content.index(next(iter(expected_features.values()))[view_index][:16])
    database_path.write_bytes(zero_bytes(content, offset, 8))
    assert "2 unchanged" in run_prepare()
    assert read_feature_bytes(store_directory) == expected_features


def test_paper_recipe_stores_no_augmentations(run_prepare, store_directory):
    run_prepare("--recipe", "paper", "--max-patches", 1)
    assert not any(photo.has_augmentations for photo in Store(store_directory).photos)


def test_skipped_photos_are_reported_on_every_run(run_prepare, photo_directory, store_directory):
    (photo_directory / "real/broken.jpg").write_bytes(b"\xff\xd8\xff truncated")
    (photo_directory / "real/empty.jpg").touch()
    write_noise_image(photo_directory / "real/tiny.png", 9, size=20)
    shutil.copy(photo_directory / "real/a.png", photo_directory / "real/duplicate.png")
    first_lines = run_prepare().splitlines()[:-1]
    assert run_prepare().splitlines()[:-1] == first_lines

    store = Store(store_directory)
    assert len(store.photos) == 3
    options = PhotoOptions(distinct_cardholders=True)
    skipped = prepare_store(photo_directory, store_directory, store.recipe, options).skipped
    assert first_lines == [f"Skipped {file.name}: {file.reason}" for file in skipped]
    assert {file.name: file.code for file in skipped} == {
        "real/broken.jpg": "photo-rejected",
        "real/duplicate.png": "duplicate-photo",
        "real/empty.jpg": "file-empty",
        "real/tiny.png": "photo-rejected",
    }
    reasons = {file.name: file.reason for file in skipped}
    assert len(set(reasons.values())) == 4
    assert "real/a.png" in reasons["real/duplicate.png"]


def test_prepare_resumes_after_sigkill(run_prepare, photo_directory, store_directory, tmp_path):
    for seed in range(10, 18):
        write_noise_image(photo_directory / f"real/{seed}.png", seed)
    executable = Path(sys.executable).with_name("patchid")
    command = [executable, "prepare", photo_directory, "--out", store_directory, *DEFAULT_OPTIONS]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.returncode is None and not count_feature_rows(store_directory):
            with suppress(subprocess.TimeoutExpired):
                process.wait(timeout=0.02)
        process.kill()
    with pytest.raises(PatchIDError) as raised:
        Store(store_directory)
    assert raised.value.code == "store-incomplete"
    assert " 0 unchanged" not in run_prepare()
    run_prepare(output_directory=tmp_path / "reference")
    assert read_feature_bytes(store_directory) == read_feature_bytes(tmp_path / "reference")


def test_invalid_input_leaves_store_unchanged(
    run_prepare, run_prepare_expect_error, photo_directory, store_directory, tmp_path
):
    run_prepare()
    expected_features = read_feature_bytes(store_directory)

    error = run_prepare_expect_error(photo_directory, "--patch-size", 32)
    assert error.code == "recipe-mismatch"
    assert all(value in str(error) for value in ("patch_size", "64", "32"))
    assert run_prepare_expect_error(tmp_path / "absent").code == "input-not-found"

    (other_directory := tmp_path / "other").mkdir()
    assert run_prepare_expect_error(other_directory).code == "input-empty"
    write_noise_image(other_directory / "real/z.png", 99)
    assert run_prepare_expect_error(other_directory).code == "update-erases-all"
    (other_directory / "manifest.csv").write_text("path,label\nreal/z.png,real\nreal/a.png,real\n")
    assert run_prepare_expect_error(other_directory).code == "update-erases-all"

    with open_store_writer(store_directory, Store(store_directory).recipe, photo_directory):
        assert run_prepare_expect_error(photo_directory).code == "store-locked"

    original_path = photo_directory / "real/a.png"
    duplicate_path = photo_directory / "fake/print/duplicate.png"
    shutil.copy(original_path, duplicate_path)
    assert run_prepare_expect_error(photo_directory).code == "conflicting-labels"
    Image.open(original_path).save(duplicate_path, compress_level=0)
    assert run_prepare_expect_error(photo_directory).code == "conflicting-labels"

    (photo_directory / "manifest.csv").write_text("path,label\nunmounted/a.jpg,real\n")
    assert run_prepare_expect_error(photo_directory, "--erase").code == "no-usable-photos"
    assert read_feature_bytes(store_directory) == expected_features


def test_prepare_rejects_output_directory_with_other_files(
    run_prepare_expect_error, photo_directory
):
    error = run_prepare_expect_error(photo_directory, output_directory=photo_directory)
    assert error.code == "output-not-store"


def test_prepare_leaves_no_store_if_all_photos_are_rejected(
    run_prepare_expect_error, photo_directory, store_directory
):
    for path in photo_directory.rglob("*.png"):
        path.write_text(path.name)
    error = run_prepare_expect_error(photo_directory)
    assert error.code == "no-usable-photos"
    assert "JPEG" in str(error)
    assert not store_directory.exists()


def test_missing_cardholders_produce_manifest_template(
    run_cli, run_cli_expect_error, photo_directory, store_directory, tmp_path
):
    (photo_directory / "fake/print").rename(photo_directory / "fake/=1+1")
    options = "--out", store_directory, *RECIPE_OPTIONS
    template_path = tmp_path / "store-manifest.csv"
    error = run_cli_expect_error("prepare", photo_directory, *options)
    assert error.code == "missing-cardholders"
    assert str(template_path) in str(error)
    assert not store_directory.exists()
    assert ",'=1+1," in template_path.read_text()

    completed_manifest = template_path.read_text().replace(",,,,\n", ",ann,,,\n")
    template_path.write_text(completed_manifest)
    run_cli_expect_error("prepare", photo_directory, *options)
    assert template_path.read_text() == completed_manifest
    assert "1 cardholders" in run_cli("prepare", template_path, *options)
    assert Store(store_directory).species == ("=1+1",)


def test_prepare_accepts_directories_of_precomputed_patches(run_cli, store_directory, tmp_path):
    for seed in range(5):
        write_noise_image(tmp_path / f"Train/User_001/{seed:06d}.jpg", seed, size=64)
    write_noise_image(tmp_path / "Train/User_002/000001.jpg", 9, size=128)
    manifest_path = tmp_path / "manifest.csv"
    manifest_path.write_text(
        "path,label,cardholder\nTrain/User_001,real,1\nTrain/User_002,fake,2\n"
    )
    assert "128x128" in run_cli("prepare", manifest_path, "--out", store_directory)
    (photo,) = Store(store_directory).photos
    assert (photo.patch_count, photo.has_augmentations) == (5, True)


def test_prepare_leaves_newer_format_version_unmodified(
    run_prepare, run_prepare_expect_error, photo_directory, store_directory
):
    run_prepare()
    database_path = store_directory / "store.sqlite"
    with closing(sqlite3.connect(database_path)) as database:
        database.execute("PRAGMA user_version = 99")
    expected_content = database_path.read_bytes()
    assert run_prepare_expect_error(photo_directory).code == "store-version-too-new"
    assert database_path.read_bytes() == expected_content


@pytest.mark.usefixtures("specimen_store")  # Creating that store caches the weights.
def test_prepare_uses_no_network_with_cached_weights(specimen_directory, tmp_path):
    photo_path = specimen_directory / "real/00000-0.jpg"
    (tmp_path / "m.csv").write_text(f"path,label,cardholder\n{photo_path},real,a\n")
    script = """
import os, sys
def exit_on_network_access(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        print(event, arguments)
        os._exit(3)
sys.addaudithook(exit_on_network_access)
for name in ("HF_HUB_OFFLINE", "ORT_DISABLE_TELEMETRY"):
    os.environ.pop(name, None)
from patchid.cli import main
assert main(["prepare", "m.csv", "--out", "store"]) == 0
assert "onnxruntime" in sys.modules and os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
