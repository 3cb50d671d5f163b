import numpy as np
import pytest

from patchid_client.feature_store.reader import Store
from patchid_client.training.batch import ORIGINAL_VIEW_WEIGHT, SHRINKAGE_FACTOR, PhotoBatch
from patchid_common.model import head


def test_batch_matches_explicit_shrinkage_of_each_view(specimen_store):
    store = Store(specimen_store)
    photos, photo_weights = store.photos[:3], [1, 2, 4]
    batch = PhotoBatch(store, photos, photo_weights, include_augmentations=True)
    blocks, patch_weights = [], []
    views_by_photo = store.read_views(photos, include_augmentations=True)
    for photo_weight, views in zip(photo_weights, views_by_photo, strict=True):
        augmentation_weight = (1 - ORIGINAL_VIEW_WEIGHT) / len(views[1:])
        for view in views:
            mean, patch_count = view.features.mean(axis=0, dtype=float), len(view.features)
            blocks.append(mean + SHRINKAGE_FACTOR * (view.features - mean))
            is_original = view.augmentation_index is None
            view_weight = ORIGINAL_VIEW_WEIGHT if is_original else augmentation_weight
            patch_weights += [photo_weight * view_weight / patch_count] * patch_count
    expected = head.WeightedBatch(
        np.concatenate(blocks), batch.stored.attack, np.array(patch_weights)
    )

    heads = np.random.default_rng(0).normal(size=(2, store.recipe.feature_dim + 1)) / 30
    logits = head.compute_logits(heads, expected.features)
    expected_gradient = head.compute_gradient(logits, expected)
    np.testing.assert_allclose(batch.compute_logits(heads), logits, atol=1e-12)
    np.testing.assert_allclose(batch.compute_gradient(logits), expected_gradient, atol=1e-12)
    sample = batch.get_shrunk_patches(stride=3)
    np.testing.assert_allclose(sample.features, expected.features[::3], atol=1e-12)
    assert sample.weights == pytest.approx(3 * expected.weights[::3])
