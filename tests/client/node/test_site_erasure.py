"""Erasure from a site's ledger and runs, and personalization when an earlier run is corrupt."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from patchid_client.feature_store.history import Usage
from patchid_client.node.ledger import open_ledger
from patchid_client.node.local_report import FIGURES_FILE, finalize_new_runs, get_run_warnings
from patchid_client.node.site_directory import SiteDirectory

RELEASE_DIRECTORY = Path(__file__).parents[2] / "released/0.2.0"
CARDHOLDER, MODEL_IDS = "specimen-5-00000", {"m-808ecc12ac8e", "m-f9d7adbdc771"}
REPLY = b"a reply that depends on the cardholder"


@pytest.fixture
def site(tmp_path):
    shutil.copytree(RELEASE_DIRECTORY, tmp_path, symlinks=True, dirs_exist_ok=True)
    return SiteDirectory(tmp_path / "bank")


def test_erase_wipes_ledger_and_its_journal(site, tmp_path):
    site.read_spending()
    with closing(sqlite3.connect(site.ledger_path)) as database, database:
        database.executemany("INSERT INTO replies VALUES (?, ?)", enumerate([REPLY * 999] * 3))
    with open_ledger(site.ledger_path) as ledger:
        ledger.delete_replies()
    # The hard link exposes the journal's disk blocks after the journal is unlinked.
    (link_path := tmp_path / "journal-link").hardlink_to(f"{site.ledger_path}-journal")
    assert REPLY in link_path.read_bytes()
    initial_spending = site.read_spending()
    site.erase_cardholders([CARDHOLDER])
    assert not any(link_path.read_bytes())
    assert REPLY not in site.ledger_path.read_bytes()
    assert site.read_spending() == initial_spending


@pytest.mark.parametrize("name", ["plan.json", "edition.txt"])
def test_erase_reports_models_of_corrupt_run(site, name):
    (site.store_directory / "models.jsonl").unlink()
    (site.path / "runs/1" / name).write_text("{")
    affected_models = site.erase_cardholders([CARDHOLDER]).affected_models
    assert {record.model for record, _ in affected_models} == MODEL_IDS
    assert all(usage <= Usage.UNKNOWN for _, usage in affected_models)


@pytest.mark.parametrize("name", ["plan.json", "model.safetensors"])
def test_failed_run_does_not_block_later_runs(site, name):
    old_run, new_run = site.path / "runs/1", site.path / "runs/2"
    (old_run / FIGURES_FILE).unlink()
    shutil.copytree(old_run, new_run, symlinks=True)
    (old_run / name).write_text("{")
    (report,) = finalize_new_runs(site)
    assert str(new_run) in report
    assert get_run_warnings(new_run) == []
    assert name in get_run_warnings(old_run)[0]
