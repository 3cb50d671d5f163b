"""The sensitivity and the noise of each differentially private reply, for arbitrary inputs."""

from itertools import product

import numpy as np
import pytest
from scipy import stats

from local_federation import add_privacy, partition_store
from patchid_client.feature_store.reader import Store
from patchid_client.training import dispatch
from patchid_client.training.dataset import FeatureDataset
from patchid_client.training.state import ClientState
from patchid_common.errors import RequestRejectedError
from patchid_common.model.model_file import PROBE_NAMES
from patchid_common.privacy import gaussian_mechanism
from patchid_common.protocol.messages import RequestHeader, SerializedRequest
from patchid_common.protocol.requests import REQUEST_CLASSES, ModelRequest, RequestType
from patchid_common.protocol.schedule import Schedule
from patchid_server.orchestration.settings import TrainingSettings
from patchid_simulations.runtime.in_process import train_federated
from stores import create_training_config

NOISY_REQUEST_CLASSES = [cls for cls in REQUEST_CLASSES.values() if cls.sensitivity]


@pytest.fixture(scope="module")
def store(specimen_store):
    return Store(specimen_store)


@pytest.fixture(scope="module")
def config(store):
    """The config of a training's last request, which has augmentations and a model."""
    datasets, settings = partition_store(store, "iid", 2), TrainingSettings()
    trained = train_federated(datasets, create_training_config(store), settings).trained
    assert trained.config.copies
    # Like a private model, and like these tests' requests, it has no species probes.
    metadata = trained.model.description.model_copy(update={"told_species": ()})
    return trained.config.attach_model(metadata)


def create_random_request(request_class, feature_dim, scale):
    generator = np.random.default_rng(0)
    dimensions = {"axes": 9, "parameters": feature_dim + 1, "ood_axes": 0, "model_species": 0}
    arrays = {
        name: scale * generator.normal(size=[dimensions.get(size, size) for size in spec.shape])
        for name, spec in request_class.get_specs().items()
    }
    return request_class(**arrays)


def compute_flat_reply(dataset, config, request, noise_multiplier):
    reply = dispatch._compute_noisy_reply(dataset, config, request, noise_multiplier)
    return np.concatenate([values.ravel() for values in reply.to_arrays().values()])


def test_every_private_request_except_preflight_has_sensitivity():
    private_classes = {cls for cls in REQUEST_CLASSES.values() if cls.is_private}
    assert set(NOISY_REQUEST_CLASSES) == private_classes - {REQUEST_CLASSES[RequestType.CONSENT]}


@pytest.mark.parametrize("scale", [1e-3, 1, 1e4, 1e300])
@pytest.mark.parametrize("request_class", NOISY_REQUEST_CLASSES)
def test_removing_cardholder_changes_reply_by_at_most_sensitivity(
    store, config, monkeypatch, request_class, scale
):
    monkeypatch.setattr(gaussian_mechanism, "sample_secure_normal", np.zeros)
    monkeypatch.setattr(gaussian_mechanism, "OUTPUT_RESOLUTION", 2.0**-60)
    request = create_random_request(request_class, store.recipe.feature_dim, scale)

    def compute_noiseless_reply(photos):
        with np.errstate(all="ignore"):
            return compute_flat_reply(FeatureDataset(store, photos), config, request, 1)

    # The first cardholder of each split has ten times as many photos as the others.
    pooled = FeatureDataset(store, store.photos)
    oversampled = {
        pooled.get_split_photos(split, config.split)[0].labels.cardholder for split in range(3)
    }
    photos = [
        photo
        for photo in store.photos
        for _ in range(10 if photo.labels.cardholder in oversampled else 1)
    ]
    full_reply, distances = compute_noiseless_reply(photos), {}
    for cardholder in {*oversampled, *sorted(pooled.cardholders)[:2]}:
        remaining = [photo for photo in photos if photo.labels.cardholder != cardholder]
        distances[cardholder] = np.linalg.norm(full_reply - compute_noiseless_reply(remaining))
    assert all(distance <= request.sensitivity * (1 + 1e-9) for distance in distances.values())
    assert scale != 1 or max(distances.values()) > 0.4 * request.sensitivity
    split_photos = pooled.get_split_photos(request.split, config.split)
    charged = {photo.labels.cardholder for photo in split_photos}
    assert all(distances[cardholder] == 0 for cardholder in distances.keys() - charged)


@pytest.mark.parametrize("request_class", NOISY_REQUEST_CLASSES)
def test_noise_is_independent_gaussian_and_ignores_numpy_seed(store, config, request_class):
    request, replies = create_random_request(request_class, store.recipe.feature_dim, 1), []
    for _ in range(1000):
        np.random.seed(0)  # noqa: NPY002
        replies.append(compute_flat_reply(FeatureDataset(store, []), config, request, 3))
    noise = np.array(replies) / (3 * request.sensitivity)
    assert noise.std(axis=0) == pytest.approx(1, abs=0.17)
    assert stats.kstest(noise.ravel(), "norm").pvalue > 1e-9
    assert np.abs(np.corrcoef(noise.T) - np.eye(noise.shape[1])).max() < 0.23


@pytest.mark.parametrize("request_class", NOISY_REQUEST_CLASSES)
def test_shape_validation_is_independent_of_site_data(store, config, request_class):
    if not issubclass(request_class, ModelRequest):
        config = config.model_copy(update={"model": None})
    header = RequestHeader(
        request_type=request_class.request_type,
        training_id="a" * 32,
        round=1,
        roster_fingerprint=None,
        schedule=Schedule(step=RequestType.NOISY_STEP, rounds=1),
        config=add_privacy(config, 1),
        noise_multiplier=1,
    )

    def is_rejected(photos, arrays):
        request = SerializedRequest.create(header, arrays)
        try:
            dispatch.handle_request(FeatureDataset(store, photos), request, ClientState(), None)
        except RequestRejectedError:
            return True
        return False

    width, outcomes = store.recipe.feature_dim + 1, set()
    basis_shapes = [(2,), (2, 3), (2, width)]
    head_shapes = [(1, 2), (1, width), (1, width, 2), (width,), (0, width), (2, 2)]
    for basis, heads, class_weights in product(basis_shapes, head_shapes, [(1,), (2,)]):
        shapes = {"basis": basis, "heads": heads, "class_weights": class_weights}
        shapes |= dict.fromkeys(PROBE_NAMES, (0, width))
        arrays = {name: np.ones(shapes[name]) for name in request_class.get_specs()}
        outcomes.add(outcome := is_rejected([], arrays))
        assert is_rejected(store.photos, arrays) == outcome
    assert outcomes == ({False, True} if request_class.get_specs() else {False})
