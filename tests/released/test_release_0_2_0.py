"""Files written by release 0.2.0 load completely and give that release's results."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import patchid
from patchid_client.node.site_directory import SiteDirectory
from patchid_common.metrics.scores import sigmoid
from patchid_common.model.head import compute_logits
from patchid_server.deployment.server_directory import ServerDirectory
from patchid_server.reporting.results import Results

RELEASE_DIRECTORY = Path(__file__).with_name("0.2.0")
GOLDENS = load_file(RELEASE_DIRECTORY / "goldens.safetensors")
MODEL_ID, PERSONALIZED_MODEL_ID = "m-808ecc12ac8e", "m-f9d7adbdc771"


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(RELEASE_DIRECTORY, tmp_path / "files", symlinks=True)


def test_model_gives_golden_scores_for_store(directory):
    store, model = patchid.Store(directory / "store"), patchid.Model.load(directory / "bank/latest")
    assert (model.id, len(store.photos), store.revision) == (MODEL_ID, 24, 1)
    scores = [
        [
            sigmoid(compute_logits(model.head[None], view.features.astype(float))).mean()
            for view in views
        ]
        for views in store.read_views(store.photos, include_augmentations=True)
    ]
    assert [row[0] for row in scores] == pytest.approx(GOLDENS["store_scores"], abs=1e-9)
    augmented_scores = np.concatenate([row[1:] for row in scores])
    assert augmented_scores == pytest.approx(GOLDENS["augmented_scores"], abs=1e-9)


def test_model_gives_golden_verdict_for_photo(directory):
    detector = patchid.Detector.load(directory / "bank/latest")
    result = detector.score(RELEASE_DIRECTORY.with_name("0.1.0") / "screen.jpg")
    assert (result.verdict, result.code, result.threshold) == ("fake", "copy-detected", 0.426)
    assert result.score == pytest.approx(0.99998, abs=1e-4)


@pytest.mark.parametrize(
    ("golden_name", "options", "tolerance"),
    [
        ("simulated_head", {"strategy": "fedavg-lbfgs"}, 1e-6),
        ("adam_head", {"strategy": "fedavg-adam", "rounds": 3}, 1e-5),
    ],
)
def test_store_trains_to_golden_head(directory, golden_name, options, tolerance):
    run = patchid.simulate(directory / "store", sites=2, **options)
    assert run.model.head == pytest.approx(GOLDENS[golden_name], abs=tolerance)


def test_personalized_model_keeps_its_base_model(directory):
    model = patchid.Model.load(directory / "bank/latest/best.safetensors")
    assert (model.id, model.description.tuning.base) == (PERSONALIZED_MODEL_ID, MODEL_ID)


def test_site_keeps_federation_policy_keys_and_ledger(directory):
    site = SiteDirectory(directory / "bank")
    federation = ServerDirectory(directory / "server").load_federation()
    assert site.federation == federation
    assert federation.digest == "9242 233d 9c34 7266 82ce 2435 7146 08e3"
    assert (federation.split_seed, federation.quorum) == (3, 2)
    assert federation.roster["bank"] == site.keys.public.encoded
    assert (site.policy.min_cardholders, site.policy.trainings_a_day) == (5, 9)
    spending = site.read_spending()
    assert (spending.training_count, spending.non_private_count) == (2, 1)
    total_mu_squared = spending.earlier_mu_squared + spending.latest_mu_squared
    assert total_mu_squared == pytest.approx(0.25155409690893576)


def test_erase_names_models_of_release(directory, run_cli):
    output = run_cli("erase", directory / "bank", "--cardholder", "specimen-5-00000")
    assert MODEL_ID in output
    assert PERSONALIZED_MODEL_ID in output


def assert_contains(actual, expected):
    """Compare JSON values, where later releases may have added keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    else:
        assert actual == expected


@pytest.mark.parametrize("name", ["results.json", "simulated-results.json"])
def test_results_round_trip_with_same_keys_and_values(directory, name):
    text = (directory / "run" / name).read_text()
    results = Results.model_validate_json(text)
    assert_contains(json.loads(results.model_dump_json()), json.loads(text))
