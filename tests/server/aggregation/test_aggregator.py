import pickle

import numpy as np
import pytest

from local_federation import expect_error, partition_store
from patchid_client.feature_store.reader import Store
from patchid_client.training.dataset import FeatureDataset
from patchid_common.errors import CommunicationRoundError
from patchid_common.model.head import compute_logits
from patchid_common.protocol import messages
from patchid_server.aggregation.aggregator import Aggregator
from patchid_server.orchestration.run import run_training
from patchid_server.orchestration.settings import TrainingSettings
from patchid_simulations.runtime.in_process import train_federated
from patchid_simulations.runtime.simulated_sites import ROSTER_FINGERPRINT, LocalGrid
from stores import RECIPE, create_gaussian_store, create_training_config


@pytest.fixture
def dataset(tmp_path):
    store = create_gaussian_store(tmp_path / "secret-branch", cardholder_count=12)
    return FeatureDataset(store, store.photos)


class FaultyGrid(LocalGrid):
    """Two sites. `transform` modifies the second site's reply, and None drops it."""

    def __init__(self, dataset, transform):
        super().__init__([dataset, dataset])
        self._transform = transform

    def send_and_receive(self, outgoing, *, timeout=None):
        first, second = super().send_and_receive(outgoing)
        if self._transform is None:
            return [first]
        modified = self._transform(messages.unpack_reply(second.content))
        payload = modified if isinstance(modified, bytes) else messages.serialize_arrays(modified)
        second.content = messages.pack_reply(payload)
        return [first, second]


def train_expect_error(grid, dataset, code, **aggregator_options):
    """Run a training that must fail with `code`, and return the error's message."""
    aggregator = Aggregator(grid, 2, **aggregator_options)
    with expect_error(code, CommunicationRoundError) as raised:
        run_training(aggregator, create_training_config(dataset.store), TrainingSettings())
    return str(raised.value)


def train_with_and_without_masking(datasets, **options):
    config = create_training_config(datasets[0].store)
    return [
        train_federated(datasets, config, TrainingSettings(secure_aggregation=enabled, **options))
        for enabled in (True, False)
    ]


@pytest.mark.parametrize(
    "transform",
    [
        lambda arrays: {name: values * np.nan for name, values in arrays.items()},
        lambda arrays: {name: values[:1] for name, values in arrays.items()},
        lambda arrays: {name: values.astype(np.float32) for name, values in arrays.items()},
        lambda arrays: {**arrays, "extra": np.zeros(1)},
        lambda arrays: {},
        pickle.dumps,
    ],
    ids=["nan", "shape", "dtype", "extra-array", "empty", "pickle"],
)
def test_malformed_reply_aborts_training(dataset, transform):
    message = train_expect_error(FaultyGrid(dataset, transform), dataset, "malformed-reply")
    assert "Site 2" in message


def test_uncancelled_masks_abort_training(dataset):
    grid = FaultyGrid(dataset, lambda arrays: {name: ~values for name, values in arrays.items()})
    train_expect_error(grid, dataset, "invalid-aggregate", roster_fingerprint=ROSTER_FINGERPRINT)


def test_missing_reply_aborts_training(dataset):
    assert "Site 2" in train_expect_error(FaultyGrid(dataset, None), dataset, "round-timeout")


def test_aggregator_times_out_waiting_for_sites(dataset):
    with expect_error("connection-timeout") as raised:
        Aggregator(LocalGrid([dataset]), 2, timeout_seconds=0)
    assert "1 of 2" in str(raised.value)


def test_recipe_mismatch_names_site_and_field(dataset, tmp_path):
    recipe = RECIPE.model_copy(update={"patch_size": 32})
    other_store = create_gaussian_store(tmp_path / "other", cardholder_count=3, recipe=recipe)
    grid = LocalGrid([dataset, FeatureDataset.from_store(other_store)])
    message = train_expect_error(grid, dataset, "recipe-mismatch")
    assert all(value in message for value in ("Site 2", "patch_size", "32", "64"))


def test_site_error_details_are_logged_locally_only(dataset, caplog):
    (dataset.store.directory / "store.sqlite").write_bytes(b"corrupt" * 100)
    message = train_expect_error(LocalGrid([dataset, dataset]), dataset, "site-error")
    assert "Site 1" in message
    assert "secret-branch" not in message
    assert "secret-branch" in caplog.text


@pytest.mark.parametrize("strategy", ["fedavg", "fedavg-lbfgs", "newton", "fedavg-adam"])
def test_secure_aggregation_preserves_logits_and_round_count(tmp_path, strategy):
    store = create_gaussian_store(tmp_path / "store", cardholder_count=24)
    datasets = partition_store(store, "by-attack", 3)
    masked, unmasked = train_with_and_without_masking(datasets, strategy=strategy, rounds=7)
    features = np.concatenate(list(store.read_features(store.photos)), dtype=float)
    heads = np.stack([masked.trained.model.head, unmasked.trained.model.head])
    assert not np.array_equal(*heads)
    assert np.ptp(compute_logits(heads, features), axis=0).max() < 1e-6
    assert masked.round_count == unmasked.round_count
    assert masked.test.document == unmasked.test.document


def test_newton_converges_under_secure_aggregation_on_specimen_features(specimen_store):
    datasets = partition_store(Store(specimen_store), "iid", 2)
    masked, unmasked = train_with_and_without_masking(datasets, strategy="newton")
    assert masked.round_count <= unmasked.round_count + 1 < 20
    assert masked.test.patch.eer == pytest.approx(unmasked.test.patch.eer, abs=1e-4)
