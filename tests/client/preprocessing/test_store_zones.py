"""A store retains its zones, applies them to every update, and can be repaired."""

import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
from PIL import Image

import patchid
from local_federation import expect_error
from patchid_client.datasets.zones import Zone
from patchid_client.feature_store.reader import Store
from patchid_client.feature_store.zones import read_store_zones
from patchid_client.imaging.errors import create_not_an_id_error
from patchid_client.inference import detector
from patchid_client.preprocessing import prepare

BOX, OTHER_BOX = (0.1, 0.2, 0.5, 0.6), (0.6, 0.6, 0.9, 0.9)
PHOTOS, BATCH = {"a": "ann", "b": "bob"}, {"c": "cy"}
RELEASE_DIRECTORY = Path(__file__).parents[2] / "released/0.2.0"


def get_counts(result):
    """Return the numbers of added, refreshed, unchanged, erased and skipped photos."""
    *counts, skipped = vars(result).values()
    return *counts, len(skipped)


def test_batch_update_and_refresh_use_stored_zones(fake_store, monkeypatch, caplog):
    fake_store.prepare(PHOTOS, boxes=[BOX])
    fake_store.prepare(BATCH, "add")
    assert get_counts(fake_store.prepare(PHOTOS | BATCH)) == (0, 0, 3, 0, 0)
    monkeypatch.setattr(prepare, "ANONYMIZER_VERSION", 99)
    assert get_counts(fake_store.prepare(PHOTOS | BATCH)) == (0, 3, 0, 0, 0)
    assert all(fake_store.has_features(name, (BOX,)) for name in "abc")
    assert not any(map(fake_store.has_features, "abc"))
    assert not caplog.records


def test_interrupted_update_resumes_with_its_zones(fake_store, interrupt_update):
    interrupt_update(PHOTOS, boxes=[BOX])
    assert get_counts(fake_store.prepare(PHOTOS)) == (0, 0, 2, 0, 0)
    assert not fake_store.has_features("a")


@pytest.mark.parametrize("mode", ["add", "update"])
@pytest.mark.parametrize("is_version_3", [False, True])
@pytest.mark.parametrize("old_zones", [(), (OTHER_BOX,)])
def test_passing_zones_replaces_unmasked_features(fake_store, mode, is_version_3, old_zones):
    fake_store.prepare(PHOTOS, boxes=old_zones)
    if is_version_3:
        fake_store.downgrade_to_version_3()
    result = fake_store.prepare(PHOTOS, mode, boxes=[*old_zones, BOX])
    assert get_counts(result) == (0, 2, 0, 0, 0)
    assert fake_store.has_features("a", (*old_zones, BOX))
    assert not fake_store.has_features("a", old_zones)


def test_complete_manifest_repairs_unmasked_batch(fake_store):
    fake_store.prepare(PHOTOS, "add")
    fake_store.downgrade_to_version_3()
    assert get_counts(fake_store.prepare(PHOTOS, boxes=[BOX])) == (0, 2, 0, 0, 0)
    with expect_error("update-erases-batches"):
        fake_store.prepare({"a": "ann"})


def test_repair_deletes_features_of_photo_that_cannot_be_masked(fake_store):
    fake_store.prepare(photos := PHOTOS | {"cropped": "cy"})
    assert get_counts(fake_store.prepare(photos, "add", boxes=[BOX])) == (0, 2, 0, 1, 1)
    assert not fake_store.has_features("cropped")


def test_partial_repair_reports_remaining_photos(fake_store, caplog):
    fake_store.prepare(PHOTOS)
    fake_store.prepare({"a": "ann"}, "add", boxes=[BOX])
    (warning,) = caplog.messages
    assert warning.startswith("1 photo(s)")
    assert "b.jpg" in warning
    caplog.clear()
    fake_store.prepare({"b": "bob"}, "add")
    assert not caplog.records
    assert not fake_store.has_features("b")


def test_batch_extends_zones_and_complete_input_replaces_them(fake_store):
    fake_store.prepare(PHOTOS, boxes=[BOX])
    fake_store.prepare(BATCH, "add", boxes=[OTHER_BOX])
    assert fake_store.has_features("c", (BOX, OTHER_BOX))
    fake_store.prepare(PHOTOS | BATCH, boxes=[OTHER_BOX])
    assert read_store_zones(fake_store.path) == [Zone("", OTHER_BOX)]


def test_rejected_update_retains_zones(fake_store):
    fake_store.prepare(PHOTOS, boxes=[BOX])
    with expect_error("conflicting-labels"):
        fake_store.prepare(PHOTOS | {"a|png": "cy"}, boxes=[OTHER_BOX])
    assert read_store_zones(fake_store.path) == [Zone("", BOX)]


@pytest.mark.parametrize("mode", ["add", "update"])
def test_unrecorded_zones_are_not_dropped_silently(fake_store, mode):
    fake_store.prepare(PHOTOS, boxes=[BOX])
    fake_store.downgrade_to_version_3()
    with expect_error("zones-unknown"):
        fake_store.prepare(PHOTOS, mode)
    assert not fake_store.has_features("a")
    assert get_counts(fake_store.prepare(PHOTOS, mode, boxes=[BOX])) == (0, 0, 2, 0, 0)
    assert get_counts(fake_store.prepare(PHOTOS, boxes=[])) == (0, 2, 0, 0, 0)


def test_version_3_store_warns_until_its_zones_are_known(fake_store, caplog):
    fake_store.prepare(PHOTOS)
    fake_store.downgrade_to_version_3()
    fake_store.prepare(BATCH, "add")
    assert read_store_zones(fake_store.path) is None
    fake_store.prepare(PHOTOS | BATCH)
    assert read_store_zones(fake_store.path) == []
    (warning,) = caplog.messages
    assert "--zones" in warning


def test_reencoded_photo_in_batch_is_still_a_duplicate(fake_store):
    fake_store.prepare(PHOTOS, boxes=[BOX])
    (skipped_file,) = fake_store.prepare({"a|png": "ann"}, "add").skipped
    assert skipped_file.code == "duplicate-photo"


@pytest.fixture
def site_path(fake_store, tmp_path):
    """A site of release 0.2.0, whose store has been given `BOX`."""
    shutil.copytree(RELEASE_DIRECTORY, tmp_path, symlinks=True, dirs_exist_ok=True)
    manifest_path, site_path = fake_store.write_manifest(BATCH), tmp_path / "bank"
    patchid.prepare(manifest_path, site_path, add=True, zones=fake_store.write_zones(BOX))
    return site_path


def test_site_batch_uses_stored_zones(site_path, fake_store, run_cli):
    run_cli("client", "prepare", site_path, fake_store.write_manifest({"d": "di"}), "--add")
    assert fake_store.has_features("d", (BOX,))
    assert len(Store(fake_store.path).photos) == 26


def test_init_rejects_zones_that_prepared_store_lacks(site_path, fake_store, run_cli_expect_error):
    arguments = site_path.with_name("new"), site_path / "federation.toml", fake_store.path
    zones_path = fake_store.write_zones(OTHER_BOX)
    error = run_cli_expect_error("client", "init", *arguments, "--zones", zones_path)
    assert error.code == "zones-not-applied"


@pytest.fixture
def mask_card(monkeypatch):
    """Replace the detector's networks, and return the mock that receives each photo's zones."""
    pipeline = Mock(map_entries=lambda function, entries, _: map(function, entries))
    pipeline.mask_card.side_effect = create_not_an_id_error()
    monkeypatch.setattr(detector, "Pipeline", Mock(return_value=pipeline))
    monkeypatch.setattr(detector, "create_extractor", Mock())
    return pipeline.mask_card


@pytest.mark.parametrize("name", ["", "latest", "latest/best.safetensors", "models/m-808ecc12ac8e"])
def test_scoring_with_site_model_uses_stored_zones(site_path, fake_store, mask_card, run_cli, name):
    Image.new("RGB", (200, 200)).save(photo_path := site_path.with_name("photo.png"))
    model_path = site_path / name
    run_cli("score", model_path, photo_path)
    patchid.score(model_path, photo_path)
    patchid.Detector.load(model_path).score(photo_path)
    run_cli("score", model_path, photo_path, "--zones", fake_store.write_zones(OTHER_BOX))
    assert [call.args[-1] for call in mask_card.call_args_list] == [(BOX,)] * 3 + [(OTHER_BOX,)]


def test_serve_uses_stored_zones(site_path, mask_card, run_cli, monkeypatch):
    monkeypatch.setattr("patchid_client.serving.service.create_app", create_app := Mock())
    monkeypatch.setattr("uvicorn.Server", Mock())
    run_cli("serve", site_path, "--port", 0)
    create_app.call_args.args[0].score(Image.new("RGB", (200, 200)))
    assert mask_card.call_args.args[-1] == (BOX,)


def test_unrelated_policy_file_does_not_prevent_scoring(tmp_path, mask_card):
    (tmp_path / "policy.toml").write_text("retention_days = 30")
    model_path = shutil.copy(RELEASE_DIRECTORY / "bank/latest/model.safetensors", tmp_path)
    patchid.Detector.load(model_path).score(Image.new("RGB", (200, 200)))
    assert mask_card.call_args.args[-1] == ()
