"""The default head: one Newton step from zero on the class-balanced logistic loss.

At zero the Hessian is a quarter of the features' second moments, so the step is the ridge solution
on the pooled data (Fanì et al., "Accelerating Heterogeneous Federated Learning with Closed-form
Classifiers", ICML 2024). The step is linear in each site's class sums, so the average of the sites'
steps equals the pooled step for any partition.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from patchid_common.arrays import FloatArray, IntArray
from patchid_common.model.head import pack_upper_triangle, unpack_upper_triangle
from patchid_common.model.whitening import Whitening

PENALTY = 0.1
"""The L2 penalty, relative to the second moments of standardized features."""
SUM_FRACTIONAL_BITS = 16
"""The fixed-point resolution of the feature sums."""
MAX_EXACT_INTEGER = 2.0**52
MIN_RELATIVE_VARIANCE = 1e-4
"""A feature's minimum variance, relative to the mean. It bounds the inverse Hessian's entries."""


def multiply_modular(packed_matrix: FloatArray, class_sums: FloatArray) -> IntArray:
    """Multiply each fixed-point row of `class_sums` by a symmetric integer matrix, modulo 2**64.

    This is a site's local step. It involves no rounding and cannot fail, so the total over the
    sites is exactly the same function of the total class sums, which the server already has. No
    matrix, however chosen, reveals anything more.
    """
    matrix = unpack_upper_triangle(packed_matrix).astype(np.int64)
    return np.asarray(np.rint(class_sums * 2.0**SUM_FRACTIONAL_BITS).astype(np.int64) @ matrix)


@dataclass(frozen=True)
class NewtonStep:
    """The server's side of the step. Vectors have one entry per feature, then a 1 for the bias."""

    moments: FloatArray
    """The packed second moments, with each class weighted one half."""
    whitening: Whitening
    class_sums: FloatArray
    """[class, feature], summed over all sites. The last column holds the photo counts."""
    scaled_inverse_hessian: FloatArray
    """Packed, multiplied by `scale` and rounded to integers."""
    scale: float

    @classmethod
    def from_aggregates(cls, packed_products: FloatArray, class_sums: FloatArray) -> Self:
        """Balance the classes, assuming that both have the same covariance about their means."""
        photo_counts = class_sums[:, -1:]
        means, photo_count = class_sums / photo_counts, float(photo_counts.sum())
        within = (unpack_upper_triangle(packed_products) - means.T @ class_sums) / photo_count
        variances = np.einsum("ii->i", within)[:-1]
        np.maximum(variances, MIN_RELATIVE_VARIANCE * variances.mean(), out=variances)
        moments = pack_upper_triangle(within + means.T @ means / 2)

        whitening = Whitening.from_moments(moments)
        (diagonal,) = whitening.compute_hessian_diagonal(np.ones(1), np.array([PENALTY]))
        root = whitening.basis / np.sqrt(diagonal)[:, None]
        inverse = root.T @ root
        # By the Cauchy-Schwarz inequality, no site's product exceeds `bound`. So each site's step,
        # and not only the total, can be decoded.
        max_entry = float(inverse.diagonal().max())
        bound = photo_count * math.sqrt(2 * max_entry) * 2.0**SUM_FRACTIONAL_BITS
        scale = 2.0 ** math.floor(math.log2(min(2.0**62 / bound, MAX_EXACT_INTEGER / max_entry)))
        scaled_inverse = np.rint(scale * pack_upper_triangle(inverse))
        return cls(moments, whitening, class_sums, scaled_inverse, scale)

    def decode_update(
        self, products: IntArray, photo_counts: FloatArray
    ) -> tuple[FloatArray, float]:
        """Return a site's head times its aggregation weight, and that weight.

        Args:
            products: The site's result of `multiply_modular`: [class, feature].
            photo_counts: The site's photo count per class.
        """
        totals = self.class_sums[:, -1]
        bona_fide, attack = products / (self.scale * 2.0**SUM_FRACTIONAL_BITS * totals[:, None])
        return attack - bona_fide, float((photo_counts / totals).mean())

    def calibrate_head(self, head: FloatArray) -> FloatArray:
        """Scale the step to the linear discriminant, whose logits are log likelihood ratios."""
        bona_fide_mean, attack_mean = self.class_sums / self.class_sums[:, -1:]
        # By the Sherman-Morrison formula, this removes the between-class part of the moments.
        explained_fraction = head @ (attack_mean - bona_fide_mean) / 4
        return np.asarray(head / (1 - explained_fraction))
