"""The weighted patches of a group of photos and their augmentations."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from patchid_client.feature_store.reader import Store, StoredPhoto, ViewFeatures
from patchid_common.arrays import BoolArray, FloatArray, IntArray
from patchid_common.model import head
from patchid_common.model.limits import find_quality_bins

ORIGINAL_VIEW_WEIGHT = 0.4
"""The fraction of a photo's training weight on the original. Its augmentations divide the rest."""
SHRINKAGE_FACTOR = 0.6
"""With augmentations, each training patch is shrunk to this fraction of its distance from its
view's mean. A verdict averages over patches, so variation between views matters more than variation
within one."""


def compute_view_weights(views: Sequence[ViewFeatures]) -> list[float]:
    """Return each view's fraction of the photo's weight. The original comes first."""
    if not (count := len(views) - 1):
        return [1]
    return [ORIGINAL_VIEW_WEIGHT, *[(1 - ORIGINAL_VIEW_WEIGHT) / count] * count]


class PhotoBatch:
    """One row per patch, ordered by view.

    Shrinkage is linear and symmetric, so it is applied to logits or weights where possible, which
    is much cheaper than applying it to features.

    Attributes:
        stored: The patches before shrinkage.
        view_quality: [view, card width / blur / brightness].
    """

    def __init__(
        self,
        store: Store,
        photos: Sequence[StoredPhoto],
        photo_weights: Sequence[float],
        *,
        include_augmentations: bool,
        dtype: type[np.floating[Any]] = np.float64,
    ) -> None:
        views_by_photo = list(store.read_views(photos, include_augmentations=include_augmentations))
        views = [view for photo_views in views_by_photo for view in photo_views]
        view_counts = np.array(list(map(len, views_by_photo)))
        self.photos = photos
        self.photo_of_view: IntArray = np.arange(len(photos)).repeat(view_counts)
        self.is_augmented: BoolArray = np.array(
            [view.augmentation_index is not None for view in views]
        )
        self.view_quality: FloatArray = np.array(
            [(view.card_width, view.blur, view.brightness) for view in views]
        )

        self._patch_counts = np.array([len(view.features) for view in views])
        self.view_of_patch: IntArray = np.arange(len(views)).repeat(self._patch_counts)
        self.photo_of_patch: IntArray = self.photo_of_view[self.view_of_patch]
        self._shrinkage = ((1 - SHRINKAGE_FACTOR) * (view_counts > 1))[self.photo_of_patch, None]

        view_weights = np.concatenate(list(map(compute_view_weights, views_by_photo)))
        patch_weights = np.repeat(photo_weights, view_counts) * view_weights / self._patch_counts
        features: Any = np.concatenate([view.features for view in views], dtype=dtype)
        self.stored = head.WeightedBatch(
            features,
            np.array([photo.labels.is_attack for photo in photos])[self.photo_of_patch],
            patch_weights[self.view_of_patch],
        )

    @cached_property
    def quality_bins(self) -> IntArray:
        """[view, quality axis]"""
        return find_quality_bins(self.view_quality)

    def compute_logits(self, heads: FloatArray) -> FloatArray:
        """Return the logits [head, patch] of the shrunk patches."""
        logits = head.compute_logits(heads, self.stored.features).astype(float, copy=False)
        return self._shrink_to_view_mean(logits.T).T

    def compute_weighted_sums(self, weights: FloatArray) -> FloatArray:
        """For each row of `weights`, sum the shrunk patches with a 1 appended."""
        shrunk_weights = self._shrink_to_view_mean(weights.T).T
        return head.compute_weighted_sums(shrunk_weights, self.stored.features)

    def compute_gradient(self, logits: FloatArray) -> FloatArray:
        return self.compute_weighted_sums(head.compute_residuals(logits, self.stored))

    def get_shrunk_patches(self, stride: int = 1) -> head.WeightedBatch:
        """Return every `stride`-th shrunk patch, with its weight multiplied by `stride`."""
        rows, stored = np.s_[::stride], self.stored
        features = self._shrink_to_view_mean(stored.features, rows)
        return head.WeightedBatch(features, stored.attack[rows], stride * stored.weights[rows])

    def _shrink_to_view_mean(self, values: FloatArray, rows: slice = np.s_[:]) -> FloatArray:
        """`values` has one row per patch."""
        if not self._shrinkage.any():
            return values[rows]
        means = np.add.reduceat(values, np.cumsum(self._patch_counts) - self._patch_counts)
        means /= self._patch_counts[:, None]
        shrunk: FloatArray = means[self.view_of_patch[rows]]
        shrunk -= values[rows]
        shrunk *= self._shrinkage[rows].astype(values.dtype)
        shrunk += values[rows]
        return shrunk
