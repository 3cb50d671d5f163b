"""PatchID's non-private algorithms, compared with centralized training and with scikit-learn."""

import sqlite3

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from local_federation import expect_error, partition_store
from patchid_client.feature_store.reader import Store
from patchid_client.training.batch import PhotoBatch
from patchid_client.training.dataset import FeatureDataset
from patchid_common.config.splits import TEST, TRAIN, VALIDATION
from patchid_common.metrics.evaluator import compute_pooled_eer, evaluate_scores
from patchid_common.model.head import WeightedBatch, compute_logits
from patchid_common.model.model_file import Model
from patchid_common.protocol.requests import NewtonRequest
from patchid_server.aggregation.aggregator import Aggregator
from patchid_server.algorithms.local_adam import PATIENCE
from patchid_server.algorithms.registry import ALGORITHMS
from patchid_server.orchestration.settings import TrainingSettings
from patchid_simulations.runtime.in_process import train_federated, train_pooled
from stores import create_gaussian_store, create_training_config


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return create_gaussian_store(tmp_path_factory.mktemp("algorithms") / "store")


@pytest.fixture(scope="module")
def centralized(store):
    return train_pooled(store, TrainingSettings(), simulate_training(store).trained.config)


def simulate_training(store, partition="iid", site_count=3, **options):
    datasets = partition_store(store, partition, site_count)
    return train_federated(datasets, create_training_config(store), TrainingSettings(**options))


def score_split(store, split, trained):
    dataset = FeatureDataset.from_store(store)
    return dataset.compute_scores(split, trained.config, trained.model.head[None])[0]


def load_patches(store, split, config):
    dataset = FeatureDataset.from_store(store)
    batches = dataset.map_batches(split, config, PhotoBatch.get_shrunk_patches)
    return WeightedBatch.concatenate(list(batches))


def test_centralized_model_matches_scikit_learn(store, centralized):
    batch = load_patches(store, TRAIN, centralized.config)
    centered = batch.features - batch.weights @ batch.features
    standardized = centered / np.sqrt(batch.weights @ centered**2)
    penalty = centralized.model.description.penalty
    reference = LogisticRegression(alpha=penalty, solver="newton-cholesky", tol=1e-12)
    reference.fit(standardized, batch.attack, sample_weight=batch.weights)
    logits = compute_logits(centralized.model.head[None], batch.features)[0]
    assert logits == pytest.approx(reference.decision_function(standardized), abs=1e-6)


def test_weights_balance_classes_and_photos_within_class(store, centralized):
    batch = load_patches(store, TRAIN, centralized.config)
    assert batch.weights[batch.attack].sum() == pytest.approx(0.5)
    photos = FeatureDataset.from_store(store).get_split_photos(TRAIN, centralized.config.split)
    photo_indices = np.arange(len(photos)).repeat([photo.patch_count for photo in photos])
    photo_weights = np.bincount(photo_indices, batch.weights)
    assert np.ptp(photo_weights[[photo.labels.is_attack for photo in photos]]) < 1e-12


@pytest.mark.parametrize("partition", ["iid", "dirichlet", "by-attack", "by-site"])
@pytest.mark.parametrize(
    ("strategy", "max_round_count", "tolerance"), [("fedavg", 5, 1e-4), ("fedavg-lbfgs", 10, 1e-8)]
)
def test_federated_model_matches_centralized_for_any_partition(
    store, centralized, partition, strategy, max_round_count, tolerance
):
    federated = simulate_training(store, partition, strategy=strategy)
    expected_head = simulate_training(store, site_count=1, strategy=strategy).trained.model.head
    assert federated.round_count <= max_round_count
    assert federated.trained.model.head == pytest.approx(expected_head, abs=tolerance)
    centralized_eer = compute_pooled_eer(score_split(store, TEST, centralized))
    assert centralized_eer < 0.35
    assert federated.test.patch.eer == pytest.approx(centralized_eer, abs=0.01)


def test_newton_matches_centralized_logits(store, centralized):
    newton = simulate_training(store, "by-attack", strategy="newton").trained
    heads = np.stack([newton.model.head, centralized.model.head])
    logits, expected = compute_logits(heads, load_patches(store, TEST, newton.config).features)
    assert logits == pytest.approx(expected, abs=1e-6)


def test_newton_stops_requesting_hessians_of_converged_heads(store, monkeypatch):
    head_counts, broadcast_and_aggregate = [], Aggregator.broadcast_and_aggregate

    def record_and_broadcast(aggregator, request, config):
        if isinstance(request, NewtonRequest):
            head_counts.append(len(request.heads))
        return broadcast_and_aggregate(aggregator, request, config)

    monkeypatch.setattr(Aggregator, "broadcast_and_aggregate", record_and_broadcast)
    simulate_training(store, strategy="newton")
    assert head_counts[:2] == [1, 6]
    assert head_counts[-1] < 6


def test_aggregated_histograms_match_pooled_rates_with_wider_intervals(store):
    result = simulate_training(store, "by-attack")
    threshold = result.trained.model.description.threshold
    exact = evaluate_scores(score_split(store, TEST, result.trained), threshold)
    levels = (result.test.patch, exact.patch), (result.test.document, exact.document)
    for actual, expected in levels:
        assert actual.eer == pytest.approx(expected.eer, abs=1e-3)
        assert (actual.bpcer.value, actual.attacks) == (expected.bpcer.value, expected.attacks)
        assert actual.apcer["print"].value == expected.apcer["print"].value
    assert result.test.patch.bpcer.interval[1] > exact.patch.bpcer.interval[1]


def test_sites_without_training_photos_do_not_change_head(store):
    head, expected = (
        simulate_training(store, site_count=site_count).trained.model.head for site_count in (30, 3)
    )
    # Each site rounds its feature sums to 16 fractional bits.
    assert head == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("strategy", ["fedavg", "fedavg-lbfgs", "fedavg-adam", "newton"])
def test_model_is_independent_of_test_split(tmp_path, strategy):
    store = create_gaussian_store(tmp_path / "store")
    original = simulate_training(store, strategy=strategy, rounds=3)
    photos = FeatureDataset.from_store(store).get_split_photos(TEST, original.trained.config.split)
    constant_rows = [
        (b"\1" * 4 * photo.patch_count * store.recipe.feature_dim, photo.key) for photo in photos
    ]
    with sqlite3.connect(store.directory / "store.sqlite") as database:
        database.executemany("UPDATE features SET vectors = ? WHERE key = ?", constant_rows)
        database.execute("DELETE FROM checksums")
    modified = simulate_training(Store(store.directory), strategy=strategy, rounds=3)
    assert original.test.patch.eer < modified.test.patch.eer == 0.5
    assert np.array_equal(modified.trained.model.head, original.trained.model.head)
    assert modified.trained.model.description == original.trained.model.description


def test_fedprox_shrinks_update_and_fedadam_rescales_it(store):
    fedavg, fedprox, fedadam = (
        simulate_training(store, strategy=name, rounds=1).trained.model.head
        for name in ("fedavg-adam", "fedprox", "fedadam")
    )
    assert 0.5 * np.linalg.norm(fedavg) < np.linalg.norm(fedprox) < np.linalg.norm(fedavg)
    assert np.array_equal(np.sign(fedadam), np.sign(fedavg))
    assert not np.allclose(fedadam, fedavg)


def test_threshold_equalizes_validation_document_error_rates(store, centralized):
    metadata = centralized.model.description
    scores = score_split(store, VALIDATION, centralized).fuse_patches()
    is_flagged, is_attack = scores.values >= metadata.threshold, scores.groups > 0
    rates = metadata.validation
    assert rates.apcer == (~is_flagged[is_attack]).mean()
    assert rates.bpcer == is_flagged[~is_attack].mean()
    assert abs(rates.apcer - rates.bpcer) <= 1 / (~is_attack).sum()


def test_early_stopping_returns_best_head_after_patience(store):
    stopped = simulate_training(store, strategy="fedavg-adam")
    # The other three rounds are the statistics, the last epoch's validation and the test.
    epoch_count = stopped.round_count - 3
    assert PATIENCE == 12 < epoch_count < ALGORITHMS["fedavg-adam"].rounds == 150
    best = simulate_training(store, strategy="fedavg-adam", rounds=epoch_count - PATIENCE)
    assert np.array_equal(best.trained.model.head, stopped.trained.model.head)
    assert stopped.test.patch.eer < 0.35


@pytest.mark.parametrize("strategy", ["fedavg", "fedavg-lbfgs"])
def test_sampled_float32_training_matches_exact_eer_for_any_partition(store, monkeypatch, strategy):
    expected_eer = simulate_training(store, strategy=strategy).test.patch.eer
    monkeypatch.setattr("patchid_common.protocol.config.MAX_FLOAT64_PHOTO_COUNT", 30)
    monkeypatch.setattr("patchid_client.feature_store.reader.MAX_CACHED_STORE_BYTES", 0)
    monkeypatch.setattr("patchid_client.training.dataset.BATCH_PATCH_COUNT", 100)
    monkeypatch.setattr("patchid_client.training.statistics.MIN_PATCHES_PER_FEATURE", 0.01)
    streamed_store = Store(store.directory)
    for partition in ("by-attack", "iid"):
        result = simulate_training(streamed_store, partition, strategy=strategy)
        assert result.trained.config.sampling_stride == 2
        assert result.test.patch.eer == pytest.approx(expected_eer, abs=0.01)
    optimum = train_pooled(streamed_store, TrainingSettings(), result.trained.config)
    assert optimum.snapshots[-1].round_count < 100


def test_trained_model_round_trips_through_file(centralized, tmp_path):
    (path := tmp_path / "model.safetensors").write_bytes(centralized.model.to_bytes())
    loaded = Model.load(path)
    assert np.array_equal(loaded.head, centralized.model.head)
    assert loaded.description == centralized.model.description


@pytest.mark.parametrize(
    ("modify", "expected_code"),
    [
        (lambda data: data.replace(b"patchid-model 2", b"patchid-model 9"), "format-too-new"),
        (lambda data: data[:-8] + bytes(8), "model-corrupt"),
        (lambda data: data.replace(b'"fast', b'"past'), "model-corrupt"),
        (lambda data: data[:-9], "model-invalid"),
        (lambda data: b"not a model at all", "model-invalid"),
    ],
    ids=["newer-format", "modified-tensor", "modified-metadata", "truncated", "other-format"],
)
def test_load_rejects_modified_model_file(centralized, tmp_path, modify, expected_code):
    (path := tmp_path / "model.safetensors").write_bytes(modify(centralized.model.to_bytes()))
    with expect_error(expected_code):
        Model.load(path)
