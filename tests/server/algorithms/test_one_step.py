"""The default algorithm, compared with its closed form on pooled data."""

from dataclasses import replace

import numpy as np
import pytest

from local_federation import expect_error, partition_store
from patchid_client.training.batch import PhotoBatch
from patchid_client.training.dataset import FeatureDataset
from patchid_common.config.splits import TRAIN
from patchid_common.model.closed_form import PENALTY
from patchid_common.model.head import compute_logits
from patchid_server.orchestration.settings import TrainingSettings
from patchid_simulations.runtime.in_process import train_federated
from stores import create_gaussian_store, create_subset_store, create_training_config


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return create_gaussian_store(tmp_path_factory.mktemp("step") / "store", cardholder_count=40)


def train_model(store, partition="iid", **options):
    config, datasets = create_training_config(store, draws=1), partition_store(store, partition, 3)
    return train_federated(datasets, config, TrainingSettings(**options)).trained


def list_training_photos(store):
    split = create_training_config(store, draws=1).split
    return FeatureDataset.from_store(store).get_split_photos(TRAIN, split)


@pytest.mark.parametrize("secure_aggregation", [False, True])
@pytest.mark.parametrize("partition", ["iid", "by-attack"])
def test_head_is_regularized_linear_discriminant(store, partition, secure_aggregation):
    photos = list_training_photos(store)
    batch = PhotoBatch(store, photos, [1] * len(photos), include_augmentations=False).stored
    means = np.array(
        [
            np.average(batch.features[mask], axis=0, weights=batch.weights[mask])
            for mask in (~batch.attack, batch.attack)
        ]
    )
    residuals, difference = batch.features - means[batch.attack.astype(int)], means[1] - means[0]
    covariance = np.cov(residuals.T, aweights=batch.weights, bias=True)
    ridge = PENALTY * np.diag(np.diag(covariance) + difference**2 / 4)
    expected = (batch.features - means.mean(axis=0)) @ np.linalg.solve(
        covariance + ridge, difference
    )
    head = train_model(store, partition, secure_aggregation=secure_aggregation).model.head
    assert compute_logits(head[None], batch.features)[0] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("strategy", ["fedavg", "fedavg-lbfgs"])
def test_model_has_no_probe_for_species_of_one_cardholder(store, tmp_path, strategy):
    fraud_case = next(photo for photo in list_training_photos(store) if photo.labels.is_attack)
    others = [photo for photo in store.photos if photo.key != fraud_case.key]
    fraud_case = replace(fraud_case, labels=replace(fraud_case.labels, species="mask"))
    with_case = create_subset_store([*others, fraud_case], store, tmp_path / "with")
    model = train_model(with_case, strategy=strategy).model
    assert model.description.told_species == ("print", "screen")
    assert len(model.probes["species_shifts"]) == 2
    if strategy == "fedavg":
        without_case = create_subset_store(others, store, tmp_path / "without")
        assert model.head == pytest.approx(train_model(without_case).model.head, abs=1e-9)


def test_training_fails_if_every_attack_group_is_small(store, tmp_path):
    attacks = [photo for photo in list_training_photos(store) if photo.labels.is_attack]
    dropped = {photo.key for photo in attacks[3:]}
    photos = [photo for photo in store.photos if photo.key not in dropped]
    with expect_error("groups-too-small"):
        train_model(create_subset_store(photos, store, tmp_path / "store"))
