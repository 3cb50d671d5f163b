"""A site's state when its store or its ledger changes during or between trainings."""

from dataclasses import replace

import pytest

from local_federation import LocalFederation, expect_error
from patchid.cli import main
from patchid_client.feature_store.reader import PhotoRecord
from patchid_client.feature_store.writer import open_store_writer
from patchid_client.node.ledger import create_ledger
from patchid_client.node.local_report import get_run_warnings
from patchid_common.config.splits import TRAIN
from patchid_common.errors import CommunicationRoundError
from patchid_common.model.model_file import Model
from patchid_server.orchestration.run import run_training
from patchid_server.orchestration.settings import TrainingSettings
from stores import create_gaussian_store

SETTINGS = TrainingSettings()


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return create_gaussian_store(tmp_path_factory.mktemp("site") / "store", cardholder_count=60)


@pytest.fixture
def federation(store, tmp_path):
    return LocalFederation(tmp_path, store)


def train_with_callback(federation, round_number, callback):
    """Train, and call `callback` once, before the first site handles round `round_number`."""
    pending = [callback]

    def run_pending_callback(request):
        if request.header.round == round_number and pending:
            pending.pop()()

    return run_training(
        federation.create_aggregator(run_pending_callback), federation.config, SETTINGS
    )


def append_cohort(store):
    """Add a copy of one photo for each of six training cardholders, `added-0` to `added-5`."""
    photo, keys = store.photos[0], [f"added-{index}" for index in range(6)]
    with open_store_writer(store.directory, store.recipe, store.directory) as writer:
        features, records = next(store.read_features([photo])) + 1, writer.list_records()
        for key in keys:
            writer.add_features(key, features, replace(photo.metadata, digest=key))
            labels = replace(photo.labels, cardholder=key, split="train")
            records.append(PhotoRecord(key, key, labels, is_appended=True))
        writer.commit_index(store.directory, records)


def test_photo_added_during_training_is_used_from_next_training(federation, run_cli):
    site_path, initial_model = federation.site_paths[0], federation.train(SETTINGS).trained.model
    site_store = federation.open_site().dataset.store
    result = train_with_callback(federation, 3, lambda: append_cohort(site_store))
    assert result.trained.model.id == initial_model.id
    next_model = federation.train(SETTINGS).trained.model
    assert Model.load(site_path / "latest").id == next_model.id != initial_model.id
    assert Model.load(site_path / "models" / next_model.id).id == next_model.id
    output = run_cli("erase", site_path, "--cardholder", "added-0")
    assert f"{next_model.id}   was trained on them" in output
    assert initial_model.id not in output


def test_erasure_during_training_aborts_it_without_halting_site(federation, run_cli):
    site = federation.open_site()
    cardholder = site.dataset.get_split_photos(TRAIN, federation.config.split)[0].labels.cardholder
    with expect_error("training-changed", CommunicationRoundError):
        train_with_callback(
            federation, 3, lambda: run_cli("erase", site.path, "--cardholder", cardholder)
        )
    assert not (site.path / "runs").exists()
    model = federation.train(SETTINGS).trained.model
    assert model.description.origin.roster == tuple(federation.roster)


def test_site_with_recreated_ledger_keeps_runs_and_model_log(federation, run_cli):
    first_model, site = federation.train(SETTINGS).trained.model, federation.open_site()
    site.record_models()
    site.ledger_path.unlink()
    create_ledger(site.ledger_path)
    second_model = federation.train(
        TrainingSettings(strategy="fedavg-lbfgs", rounds=1)
    ).trained.model
    assert Model.load(site.path / "runs/1").id == first_model.id != second_model.id
    assert Model.load(site.path / "latest/best.safetensors").id == second_model.id
    output = run_cli("erase", site.path, "--cardholder", min(site.dataset.cardholders))
    assert first_model.id in output
    assert second_model.id in output


def test_status_warns_of_pending_personalization_and_unmet_max_bpcer(store, tmp_path, run_cli):
    federation = LocalFederation(tmp_path, store, max_bpcer="2 %")
    site = federation.open_site()
    assert site.policy.max_bpcer == 0.02
    federation.train(SETTINGS)
    (pending_warning,) = get_run_warnings(site.path / "latest")
    assert pending_warning in run_cli("client", "status", site.path)
    run_cli("client", "tune", site.path)
    (bpcer_warning,) = get_run_warnings(site.path / "latest")
    status = run_cli("client", "status", site.path)
    assert "max_bpcer" in bpcer_warning
    assert bpcer_warning in status
    assert pending_warning not in status


def test_erase_and_status_warn_below_min_cardholders(store, tmp_path, run_cli, capsys):
    federation = LocalFederation(tmp_path, store, min_cardholders=20)
    site = federation.open_site()
    assert "min_cardholders" not in run_cli("client", "status", site.path)
    assert main(["erase", str(site.path), "--cardholder", min(site.dataset.cardholders)]) == 0
    warning = federation.open_site().get_size_warning()
    assert "19" in warning
    assert "min_cardholders=20" in warning
    assert warning in capsys.readouterr().err
    assert warning in run_cli("client", "status", site.path)
