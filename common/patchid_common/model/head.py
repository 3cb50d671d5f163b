"""The logistic regression head and its objective.

A head is a vector with one weight per feature, followed by the bias. Functions take a matrix with
one head per row, so that all candidates share one pass over the data. The objective is binary
cross-entropy. Each class has a total weight of 0.5 over the federation, divided equally among its
photos.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from patchid_common.arrays import BoolArray, FeatureArray, FloatArray, IntArray
from patchid_common.metrics.scores import sigmoid


@dataclass(frozen=True)
class WeightedBatch:
    """Patch features with their labels and their weights in the federated objective."""

    features: FloatArray
    attack: BoolArray
    weights: FloatArray

    @classmethod
    def concatenate(cls, batches: Sequence["WeightedBatch"]) -> "WeightedBatch":
        columns = zip(*(vars(batch).values() for batch in batches), strict=True)
        return cls(*map(np.concatenate, columns))


def compute_logits(heads: FloatArray, features: FloatArray | FeatureArray) -> FloatArray:
    """Return logits with shape [head, patch]."""
    # BLAS is about 25% faster with the taller matrix as the left operand.
    return np.ascontiguousarray((features @ heads[:, :-1].T).T) + heads[:, -1:]


def compute_loss(logits: FloatArray, batch: WeightedBatch) -> FloatArray:
    """Return each head's weighted cross-entropy."""
    negative_margins = np.where(batch.attack, -logits, logits)
    losses = negative_margins.clip(0) + np.log1p(np.exp(-np.abs(negative_margins)))
    return np.asarray(losses @ batch.weights)


def compute_gradient(logits: FloatArray, batch: WeightedBatch) -> FloatArray:
    """Return the gradient of the loss with respect to each head."""
    return compute_weighted_sums(compute_residuals(logits, batch), batch.features)


def compute_residuals(logits: FloatArray, batch: WeightedBatch) -> FloatArray:
    """Return the first derivative of the loss with respect to each logit: [head, patch]."""
    return (sigmoid(logits) - batch.attack) * batch.weights


def compute_curvature(logits: FloatArray, batch: WeightedBatch) -> FloatArray:
    """Return the second derivative of the loss with respect to each logit: [head, patch]."""
    scores = sigmoid(logits)
    return scores * (1 - scores) * batch.weights


def compute_weighted_sums(weights: FloatArray, features: FloatArray) -> FloatArray:
    """Return, for each row of `weights`, the weighted sum of the vectors `[feature, 1]`."""
    sums = np.empty((len(weights), features.shape[1] + 1))
    sums[:, :-1], sums[:, -1] = weights.astype(features.dtype) @ features, weights.sum(axis=1)
    return sums


def compute_second_moments(features: FloatArray | FeatureArray, weights: FloatArray) -> FloatArray:
    """Return the weighted sum of the outer products of the vectors `[feature, 1]`.

    The products use the dtype of `features`. They are computed on centered features, so that a
    large mean does not cause catastrophic cancellation in a small variance.
    """
    total_weight = weights.sum()
    mean = np.dot((weights / (total_weight or 1)).astype(features.dtype), features)
    deviations = features - mean
    deviations *= np.sqrt(weights).astype(features.dtype)[:, None]
    extended_mean = np.append(mean.astype(np.float64), 1.0)
    moments = np.outer(total_weight * extended_mean, extended_mean)
    moments[:-1, :-1] += deviations.T @ deviations
    return moments


def pack_upper_triangle(matrices: FloatArray) -> FloatArray:
    """Flatten the upper triangle of each symmetric matrix, which halves the bytes to send."""
    pack_indices, _ = _compute_triangle_indices(matrices.shape[-1])
    return matrices.reshape(*matrices.shape[:-2], -1).take(pack_indices, axis=-1)


def unpack_upper_triangle(triangle: FloatArray) -> FloatArray:
    """Restore one symmetric matrix from the output of `pack_upper_triangle`."""
    size = math.isqrt(2 * len(triangle))
    _, unpack_indices = _compute_triangle_indices(size)
    return triangle.take(unpack_indices).reshape(size, size)


@lru_cache(maxsize=2)
def _compute_triangle_indices(size: int) -> tuple[IntArray, IntArray]:
    """Return the flat indices that map a matrix to its upper triangle, and those that map back."""
    rows, columns = np.triu_indices(size)
    unpack_indices = np.empty((size, size), np.int64)
    unpack_indices[rows, columns] = unpack_indices[columns, rows] = np.arange(len(rows))
    return rows * size + columns, unpack_indices.ravel()
