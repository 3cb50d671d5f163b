"""One cardholder's Newton step, which is the warm start of a private training."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge

from patchid_client.training.contributions import LOCAL_PENALTY, compute_contribution
from patchid_client.training.dataset import FeatureDataset
from patchid_client.training.dispatch import _compute_noisy_reply
from patchid_common.protocol.requests import NoisyLocalStepRequest
from stores import RECIPE, create_gaussian_store, create_training_config

AXES = np.random.default_rng(0).normal(size=(9, RECIPE.feature_dim + 1))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return create_gaussian_store(tmp_path_factory.mktemp("step") / "store", cardholder_count=6)


def compute_step(store, photos):
    request = NoisyLocalStepRequest(basis=AXES)
    return compute_contribution(store, photos, create_training_config(store), request).step[0]


def test_step_is_normalized_class_balanced_ridge_solution(store):
    photos = [photo for photo in store.photos if photo.labels.cardholder == "holder-0"]
    patch_counts = np.array([photo.patch_count for photo in photos])
    is_attack = np.array([photo.labels.is_attack for photo in photos])
    weights = (np.where(is_attack, 1 / 2, 1) / patch_counts).repeat(patch_counts)
    coordinates = np.concatenate(list(store.read_features(photos))) @ AXES[:, :-1].T + AXES[:, -1]
    penalty = LOCAL_PENALTY * weights @ np.square(coordinates).sum(axis=1)
    targets = np.where(is_attack, 1, -1).repeat(patch_counts)
    expected = Ridge(penalty, fit_intercept=False).fit(coordinates, targets, weights).coef_
    assert compute_step(store, photos) == pytest.approx(expected / np.linalg.norm(expected))


def test_cardholder_with_one_class_contributes_zero(store):
    assert not compute_step(store, store.photos[:1]).any()


@pytest.mark.parametrize("scale", [0, 1e-300, 1e-163, 1, 1e150, 1e300])
def test_singular_basis_gives_finite_reply(store, scale):
    """An error would reveal to the server that the site has a cardholder with both classes."""
    request = NoisyLocalStepRequest(basis=scale * AXES[[0, 0, 0]])
    dataset, config = FeatureDataset.from_store(store), create_training_config(store)
    assert _compute_noisy_reply(dataset, config, request, 1).is_finite()
