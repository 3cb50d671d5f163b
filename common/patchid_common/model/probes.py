"""Auxiliary linear heads for out-of-distribution (OOD) detection and species attribution.

They are computed from the aggregated feature moments alone.
"""

import numpy as np

from patchid_common.arrays import BoolArray, FeatureArray, FloatArray
from patchid_common.model.head import compute_logits, unpack_upper_triangle
from patchid_common.model.whitening import Whitening

OOD_AXIS_COUNT = 128
OOD_LIMIT = 6.0
"""The limit on the mean squared whitened coordinate, which is about 1 for in-distribution data."""
VARIANCE_DAMPING = 0.05
"""Added to each variance, because a small training set underestimates the smallest ones."""


def compute_ood_axes(whitening: Whitening) -> FloatArray:
    """Return heads whose squared logits sum to a squared Mahalanobis distance, scaled by its limit.

    They are an evenly spaced subset of the principal axes, which keeps the model file small.
    """
    axis_indices = np.linspace(0, len(whitening.basis) - 2, OOD_AXIS_COUNT).round().astype(int)
    axes = _compute_whitened_axes(whitening)[axis_indices]
    return np.asarray(axes / np.sqrt(OOD_AXIS_COUNT * OOD_LIMIT))


def compute_ood_score(ood_axes: FloatArray, features: FeatureArray) -> FloatArray:
    """Return each patch's OOD score. A value above 1 is out of distribution."""
    return np.asarray(np.square(compute_logits(ood_axes.astype(np.float32), features)).sum(axis=0))


def compute_species_heads(whitening: Whitening, species_sums: FloatArray) -> FloatArray:
    """Return one linear discriminant per species. The nearest species mean has the largest logit.

    Args:
        species_sums: One row per species: its weighted feature sum, followed by its total weight.
    """
    axes = _compute_whitened_axes(whitening)
    whitened_means = (species_sums / species_sums[:, -1:]) @ axes.T
    heads = whitened_means @ axes
    heads[:, -1] -= np.square(whitened_means).sum(axis=1) / 2
    return np.asarray(heads)


def compute_species_shifts(
    packed_moments: FloatArray, species_sums: FloatArray, is_included: BoolArray
) -> FloatArray:
    """Return each included species' mean feature minus the bona fide mean feature."""
    # The last row of the moments sums both classes. Attacks have a total weight of 0.5 there, and
    # of 1 in `species_sums`.
    bona_fide_sum = unpack_upper_triangle(packed_moments)[-1] - species_sums.sum(axis=0) / 2
    sums = species_sums[is_included]
    return np.asarray(sums / sums[:, -1:] - bona_fide_sum / bona_fide_sum[-1])


def _compute_whitened_axes(whitening: Whitening) -> FloatArray:
    return whitening.basis[:-1] / np.sqrt(whitening.variances[:-1, None] + VARIANCE_DAMPING)
