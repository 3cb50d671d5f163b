"""Erasure deletes all of a cardholder's data, reports every affected model, and is remembered."""

import sqlite3
from contextlib import closing

import pytest

import patchid
from local_federation import expect_error
from patchid_client.feature_store.erasure import erase_cardholders, register_model
from patchid_client.feature_store.history import History, Usage
from patchid_client.feature_store.model_log import record_model
from patchid_client.feature_store.reader import Store
from patchid_common.config.splits import TEST, TRAIN, SplitRule
from stores import create_gaussian_store

RULE = SplitRule()
TRAIN_ID, TEST_ID = (
    next(
        name for name in map("id-{}".format, range(99)) if RULE.assign_splits([name], [""]) == split
    )
    for split in (TRAIN, TEST)
)
PHOTOS, BATCH = {"a": "annabel", "b": "bobby"}, {"z": "zebediah"}


def log_model(fake_store, model_id="model"):
    register_model(Store(fake_store.path), model_id, fake_store.directory / model_id, RULE)


def erase_and_get_usages(fake_store, cardholder):
    result = erase_cardholders(fake_store.path, [cardholder])
    return {record.model: usage for record, usage in result.affected_models}


def has_batch_data(fake_store):
    return fake_store.has_features("z") or b"zebediah" in fake_store.read_bytes()


@pytest.mark.parametrize("conflicting_content", ["a", "a|png"])
def test_rejected_batch_leaves_no_data(fake_store, conflicting_content):
    fake_store.prepare(PHOTOS)
    with expect_error("conflicting-labels"):
        fake_store.prepare(BATCH | {conflicting_content: "cy"}, "add")
    assert not has_batch_data(fake_store)


@pytest.mark.parametrize("is_new_store", [False, True])
def test_erase_finds_cardholder_of_interrupted_update(fake_store, interrupt_update, is_new_store):
    if not is_new_store:
        fake_store.prepare(PHOTOS)
    interrupt_update(BATCH, "add")
    with expect_error("unknown-cardholder"):
        erase_cardholders(fake_store.path, ["misspelled"])
    assert fake_store.has_features("z")
    assert erase_cardholders(fake_store.path, ["zebediah"]).photo_count == 1
    assert not has_batch_data(fake_store)


def test_erase_deletes_unattributed_features_of_version_3(fake_store, interrupt_update):
    fake_store.prepare(PHOTOS)
    interrupt_update(BATCH, "add")
    fake_store.downgrade_to_version_3()
    with expect_error("unknown-cardholder"):
        erase_cardholders(fake_store.path, ["zebediah"])
    assert not has_batch_data(fake_store)


@pytest.mark.parametrize("is_version_3", [False, True])
def test_erase_overwrites_last_pages_instead_of_truncating(fake_store, is_version_3):
    fake_store.prepare(PHOTOS | {f"z{index}": "zebediah" for index in range(20)})
    if is_version_3:
        fake_store.downgrade_to_version_3()
    database_path = fake_store.path / "store.sqlite"
    initial_size = database_path.stat().st_size
    erase_cardholders(fake_store.path, ["zebediah"])
    assert database_path.stat().st_size >= initial_size
    assert not any(fake_store.has_features(f"z{index}") for index in range(20))


def test_reader_retains_journal_after_crash_recovery(fake_store):
    fake_store.prepare(PHOTOS | BATCH)
    with closing(sqlite3.connect(fake_store.path / "store.sqlite")) as database:
        database.executescript("PRAGMA cache_size = 1; BEGIN; DELETE FROM features")
        crashed_files = {path: path.read_bytes() for path in fake_store.path.iterdir()}
    for path, content in crashed_files.items():
        path.write_bytes(content)
    # The hard link exposes the journal's disk blocks after the journal is unlinked.
    link_path = fake_store.directory / "journal-link"
    link_path.hardlink_to(fake_store.path / "store.sqlite-journal")
    assert len(Store(fake_store.path).photos) == 3
    erase_cardholders(fake_store.path, ["zebediah"])
    assert not any(link_path.read_bytes())


@pytest.mark.parametrize(
    ("old_id", "new_id", "expected_usages"),
    [
        (TRAIN_ID, TEST_ID, {"before": Usage.TRAINED, "after": Usage.TESTED}),
        (TEST_ID, TRAIN_ID, {"before": Usage.TESTED, "after": Usage.TRAINED}),
    ],
)
def test_erase_reports_usage_under_previous_id(fake_store, old_id, new_id, expected_usages):
    fake_store.prepare(PHOTOS | {"z": old_id})
    log_model(fake_store, "before")
    fake_store.prepare(PHOTOS | {"z": new_id})
    log_model(fake_store, "after")
    with expect_error("unknown-cardholder"):
        erase_cardholders(fake_store.path, [old_id])
    assert erase_and_get_usages(fake_store, new_id) == expected_usages


@pytest.mark.parametrize("is_version_3", [False, True])
def test_erase_does_not_guess_unrecorded_usage(fake_store, is_version_3):
    fake_store.prepare(PHOTOS | {"z": TRAIN_ID})
    fake_store.prepare(PHOTOS | {"z": TEST_ID})
    if is_version_3:
        fake_store.downgrade_to_version_3()
    record_model(fake_store.path, "late", fake_store.directory / "late", 0, RULE)
    assert erase_and_get_usages(fake_store, TEST_ID) == {"late": Usage.UNKNOWN}


@pytest.mark.parametrize("later_photos", [{}, {"z": TRAIN_ID}, {"y": TRAIN_ID}, {"z": TEST_ID}])
def test_erase_reports_model_of_removed_photo(fake_store, later_photos):
    fake_store.prepare(PHOTOS | {"z": TRAIN_ID})
    log_model(fake_store)
    fake_store.prepare(PHOTOS)
    assert TRAIN_ID.encode() not in fake_store.read_bytes()
    log_model(fake_store, "unaffected")
    fake_store.prepare(PHOTOS | later_photos)
    cardholder = next(iter(later_photos.values()), TRAIN_ID)
    assert erase_and_get_usages(fake_store, cardholder) == {"model": Usage.TRAINED}


def test_repeated_erase_reports_models_after_interruption(fake_store, monkeypatch, run_cli):
    def interrupt(*_):
        raise KeyboardInterrupt

    fake_store.prepare({"z": TRAIN_ID})
    log_model(fake_store, "m-1")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(History, "find_affected_models", interrupt)
        erase_cardholders(fake_store.path, [TRAIN_ID])
    assert "m-1   was trained on them" in run_cli(
        "erase", fake_store.path, "--cardholder", TRAIN_ID
    )


def test_run_is_not_saved_after_erasure_of_its_cardholder(tmp_path):
    store = create_gaussian_store(tmp_path / "store")
    run = patchid.simulate(store, sites=2)
    erase_cardholders(store.directory, ["holder-1"])
    with expect_error("cardholder-erased"):
        run.save(tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_model_is_registered_after_erasure_of_later_cardholder(fake_store):
    fake_store.prepare({"a": TRAIN_ID})
    store = Store(fake_store.path)
    fake_store.prepare(BATCH, "add")
    with expect_error("store-changed"):
        store.require_unchanged()
    erase_cardholders(fake_store.path, ["zebediah"])
    register_model(store, "model", fake_store.directory / "model", RULE)
    assert erase_and_get_usages(fake_store, TRAIN_ID) == {"model": Usage.TRAINED}


@pytest.mark.parametrize("mode", ["add", "update"])
@pytest.mark.parametrize(
    "photos", [BATCH, {"new": "Zebediah"}, {"z": "other"}, {"z|png": "other"}, {"z": ""}]
)
def test_update_skips_erased_cardholder_and_their_photos(fake_store, mode, photos):
    fake_store.prepare(PHOTOS | BATCH)
    erase_cardholders(fake_store.path, ["zebediah"])
    (skipped_file,) = fake_store.prepare(PHOTOS | photos, mode).skipped
    assert skipped_file.code == "cardholder-erased"
    assert len(Store(fake_store.path).photos) == 2
    assert not has_batch_data(fake_store)


def test_emptied_store_remembers_erasure_until_readmission(
    fake_store, run_cli, run_cli_expect_error
):
    fake_store.prepare(BATCH | {"y": "zebediah"})
    assert "0 cardholders" in run_cli("erase", fake_store.path, "--cardholder", "zebediah")
    with expect_error("store-empty"):
        Store(fake_store.path)
    command = "prepare", fake_store.write_manifest(BATCH), "--out", fake_store.path, "--add"
    assert run_cli_expect_error(*command).code == "no-usable-photos"
    assert "1 added" in run_cli(*command, "--readmit", "Zebediah")
    assert fake_store.prepare({"y": "zebediah"}, "add").added_count == 1


def test_prepare_function_readmits_single_id(fake_store):
    fake_store.prepare(PHOTOS | BATCH)
    erase_cardholders(fake_store.path, ["zebediah"])
    manifest_path = fake_store.write_manifest(BATCH)
    store = patchid.prepare(manifest_path, fake_store.path, add=True, readmit="zebediah")
    assert len(store.photos) == 3
