import json
from collections import defaultdict

import dp_accounting
import numpy as np
import pytest
from safetensors import safe_open
from sklearn.metrics import roc_auc_score

from local_federation import LocalFederation, add_privacy, expect_error
from patchid.cli import main
from patchid_client.feature_store.reader import Store
from patchid_client.training import dispatch
from patchid_client.training.dataset import FeatureDataset, compute_view_scores
from patchid_common.config.recipe import RecipeOptions
from patchid_common.config.splits import TEST
from patchid_common.metrics.evaluator import compute_pooled_eer
from patchid_common.model.probes import compute_ood_score
from patchid_common.privacy import gaussian_mechanism
from patchid_common.privacy.accounting import DPGuarantee
from patchid_common.protocol.requests import RequestType
from patchid_server.algorithms import dp_gradient_descent
from patchid_server.algorithms.public_axes import load_public_axes
from patchid_server.orchestration.settings import TrainingSettings
from patchid_simulations.runtime.in_process import train_federated
from patchid_simulations.runtime.settings import SimulationSettings
from stores import create_gaussian_store


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return create_gaussian_store(tmp_path_factory.mktemp("private") / "store", cardholder_count=24)


@pytest.fixture(scope="module")
def paired_store(tmp_path_factory):
    directory = tmp_path_factory.mktemp("paired") / "store"
    return create_gaussian_store(directory, cardholder_count=60, species=("", "print"))


@pytest.fixture
def seeded_noise(monkeypatch):
    generator = np.random.default_rng(0)
    monkeypatch.setattr(gaussian_mechanism, "sample_secure_normal", generator.standard_normal)


def simulate_training(store, site_count=2, **options):
    settings = SimulationSettings(out="", **options)
    datasets = list(settings.partition_store(store, site_count).values())
    return train_federated(datasets, settings.create_training_config(datasets), settings)


@pytest.mark.parametrize(
    ("partition", "claimed_overlap", "overlap", "expected_epsilon"),
    [("iid", None, 1, 2), ("by-attack", None, 3, 2), ("by-attack", 1, 3, 3.72)],
)
def test_stated_epsilon_matches_pld_accountant(
    store, monkeypatch, partition, claimed_overlap, overlap, expected_epsilon
):
    multipliers_by_cardholder, compute_reply = defaultdict(list), dispatch._compute_noisy_reply

    def record_release(dataset, config, request, noise_multiplier):
        photos = dataset.get_split_photos(request.split, config.split)
        for cardholder in {photo.labels.cardholder for photo in photos}:
            multipliers_by_cardholder[cardholder].append(noise_multiplier)
        return compute_reply(dataset, config, request, noise_multiplier)

    monkeypatch.setattr(dispatch, "_compute_noisy_reply", record_release)
    result = simulate_training(
        store, 3, partition=partition, epsilon=2, rounds=4, sites_per_cardholder=claimed_overlap
    )
    guarantee = result.trained.model.description.privacy
    assert (guarantee.delta, guarantee.sites_per_cardholder) == (1e-5, overlap)
    assert guarantee.epsilon == pytest.approx(expected_epsilon, abs=0.01)
    assert len(multipliers_by_cardholder) == 24
    assert set(map(len, multipliers_by_cardholder.values())) == {overlap, 6 * overlap}
    for multipliers in set(map(tuple, multipliers_by_cardholder.values())):
        accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
        for multiplier in multipliers:
            accountant.compose(dp_accounting.GaussianDpEvent(multiplier))
        assert accountant.get_epsilon(1e-5) == pytest.approx(guarantee.epsilon, abs=0.01)


def test_private_model_contains_no_species_name_from_data(tmp_path):
    species = "", "print by ann"
    store = create_gaussian_store(tmp_path / "store", cardholder_count=60, species=species)
    model = simulate_training(store, epsilon=50, rounds=1).trained.model
    assert model.description.species == ("other species",)
    assert b"by ann" not in model.to_bytes()


@pytest.mark.parametrize(("species", "missing_class"), [("", "attack"), ("print", "bona fide")])
def test_missing_class_aborts_training_before_moments(
    tmp_path, seeded_noise, species, missing_class
):
    store = create_gaussian_store(tmp_path / "store", cardholder_count=60, species=(species,))
    federation = LocalFederation(tmp_path, store)
    with expect_error("class-missing") as raised:
        federation.train(TrainingSettings(epsilon=4), add_privacy(federation.config, 4))
    assert missing_class in str(raised.value)
    audit_log = (federation.site_paths[0] / "sent.log").read_text()
    assert "noisy moments" not in audit_log
    assert "noisy local step" not in audit_log
    assert not (federation.site_paths[0] / "runs").exists()


@pytest.mark.parametrize(
    ("is_paired", "epsilon", "first_request_type", "step_count"),
    [
        (True, 8, RequestType.NOISY_LOCAL_STEP, 6),
        (True, 100, RequestType.NOISY_MOMENTS, 7),
        (False, 8, RequestType.NOISY_MOMENTS, 7),
    ],
)
def test_warm_start_requires_high_noise_and_cardholders_with_both_classes(
    paired_store, seeded_noise, monkeypatch, is_paired, epsilon, first_request_type, step_count
):
    request_types, compute_reply = [], dispatch._compute_noisy_reply

    def record_release(dataset, config, request, noise_multiplier):
        request_types.append(request.request_type)
        return compute_reply(dataset, config, request, noise_multiplier)

    monkeypatch.setattr(dispatch, "_compute_noisy_reply", record_release)
    dataset = FeatureDataset.from_store(paired_store).filter_photos(
        lambda photo: is_paired or int(photo.labels.cardholder[-1]) % 2 == photo.labels.is_attack
    )
    settings = SimulationSettings(out="", epsilon=epsilon, rounds=7)
    train_federated([dataset], settings.create_training_config([dataset]), settings)
    assert request_types[1:-2] == [first_request_type, *[RequestType.NOISY_STEP] * step_count]


def test_deployed_sites_accept_warm_start_within_budget(paired_store, tmp_path, seeded_noise):
    federation = LocalFederation(tmp_path, paired_store, budget=8, min_cardholders=10)
    result = federation.train(TrainingSettings(epsilon=8), add_privacy(federation.config, 8))
    assert "noisy local step" in (federation.site_paths[0] / "sent.log").read_text()
    assert result.trained.model.description.privacy.epsilon == pytest.approx(8)


def test_warm_start_has_lower_error_than_preconditioner_under_high_noise(
    paired_store, seeded_noise, monkeypatch
):
    def compute_mean_patch_eer():
        dataset, eers = FeatureDataset.from_store(paired_store), []
        for seed in range(2):
            trained = simulate_training(paired_store, epsilon=4, rounds=6, seed=seed).trained
            (scores,) = dataset.compute_scores(TEST, trained.config, trained.model.head[None])
            eers.append(compute_pooled_eer(scores))
        return np.mean(eers)

    warm_start_eer = compute_mean_patch_eer()
    monkeypatch.setattr(dp_gradient_descent, "WARM_START_MAX_SIGNAL_TO_NOISE", 0)
    assert warm_start_eer < compute_mean_patch_eer()


@pytest.mark.parametrize(
    ("counts", "expected_weights"), [((9, -9, 60), (1, 1)), ((240, 0, 60), (0.2, 1))]
)
def test_class_weights_ignore_insignificant_imbalance(counts, expected_weights):
    estimate = dp_gradient_descent._CardholderEstimate(np.array(counts, float), noise_std=10)
    assert estimate.compute_class_balance()[0] == pytest.approx(expected_weights)


def test_default_recipe_trains_in_span_of_public_axes(specimen_store, seeded_noise):
    store = Store(specimen_store)
    model = simulate_training(store, epsilon=100).trained.model
    axes = load_public_axes(store.recipe)
    assert len(axes) == 257
    coordinates = np.linalg.lstsq(axes.T, model.head)[0]
    assert coordinates @ axes == pytest.approx(model.head, abs=1e-6)
    scores = [
        compute_view_scores(model.head[None], views)[0, 0]
        for views in store.read_views(store.photos, include_augmentations=False)
    ]
    assert roc_auc_score([photo.labels.is_attack for photo in store.photos], scores) > 0.85
    assert model.description.copies
    assert all(
        np.median(compute_ood_score(model.probes["novelty_axes"], features)) < 1
        for features in store.read_features(store.photos)
    )


@pytest.mark.parametrize("patch_size", [32, 128])
def test_other_patch_sizes_do_not_use_public_axes(patch_size):
    recipe = RecipeOptions(patch_size=patch_size).resolve()
    assert len(load_public_axes(recipe)) == recipe.feature_dim + 1


def test_private_model_detects_attacks_with_300_cardholders(tmp_path):
    store = create_gaussian_store(tmp_path / "store", cardholder_count=300, species=("", "print"))
    result = simulate_training(store, epsilon=8)
    model, dataset = result.trained.model, FeatureDataset.from_store(store)
    scores = dataset.compute_scores(TEST, result.trained.config, model.head[None])[0].fuse_patches()
    eer = compute_pooled_eer(scores)
    assert eer < 0.1
    assert ((scores.values >= model.description.threshold) != (scores.groups > 0)).mean() < 0.25
    lower_bound, upper_bound = result.test.document.eer_interval
    assert lower_bound <= eer <= upper_bound
    assert model.description.cardholders[0] == pytest.approx(192, abs=50)


def test_model_results_and_report_state_guarantee(store, tmp_path, run_cli):
    options = "--sites", 2, "--epsilon", 4, "--rounds", 2, "--secure-aggregation"
    output = run_cli("compare", store.directory, "--out", tmp_path, *options)
    assert json.loads((tmp_path / "results.json").read_text())["privacy"]["epsilon"] == 4
    with safe_open(tmp_path / "model.safetensors", "numpy") as model_file:
        texts = output, model_file.metadata()["privacy"], (tmp_path / "report.html").read_text()
    statement = DPGuarantee(epsilon=4).describe()
    assert "epsilon 4 and delta 1e-05" in statement
    assert all(statement in text for text in texts)


@pytest.mark.parametrize(
    ("options", "expected_code"),
    [
        (("--epsilon", 4, "--strategy", "newton"), "strategy-not-private"),
        (("--epsilon", 0), "settings-invalid"),
        (("--delta", 1e-6), "epsilon-missing"),
    ],
)
def test_compare_rejects_invalid_privacy_options(
    store, tmp_path, run_cli_expect_error, options, expected_code
):
    command = "compare", store.directory, "--out", tmp_path, "--sites", 2
    error = run_cli_expect_error(*command, *options)
    assert error.code == expected_code
    assert "epsilon" in str(error)


def test_misspelled_epsilon_setting_is_rejected():
    with expect_error("setting-unknown") as raised:
        SimulationSettings.from_config({"out": "run", "epslion": 4})
    assert "epslion" in str(raised.value)


def test_empty_epsilon_option_is_rejected(capsys):
    with pytest.raises(SystemExit) as raised:
        main(["compare", "store", "--out", "run", "--epsilon", ""])
    assert raised.value.code == 2
    assert "argument --epsilon" in capsys.readouterr().err
