"""PCA whitening: coordinates in which the Hessian of the objective is nearly diagonal."""

from dataclasses import dataclass

import numpy as np

from patchid_common.arrays import FloatArray
from patchid_common.model.head import unpack_upper_triangle

MIN_VARIANCE = 1e-12
"""Prevents division by zero for a constant feature, such as a dead unit."""


def compute_standard_deviations(moments: FloatArray) -> FloatArray:
    """Return each feature's standard deviation, from the output of `compute_second_moments`."""
    total_weight = moments[-1, -1]
    variances = np.diag(moments) / total_weight - (moments[-1] / total_weight) ** 2
    return np.asarray(np.sqrt(np.maximum(variances[:-1], MIN_VARIANCE)))


@dataclass(frozen=True)
class Whitening:
    """The principal axes of the standardized training features, followed by the bias."""

    basis: FloatArray
    """Row i is the head whose logit is coordinate i, so a head is `coordinates @ basis`."""
    variances: FloatArray
    """The variance of each coordinate, and 1 for the bias."""

    @classmethod
    def from_moments(cls, packed_moments: FloatArray) -> "Whitening":
        """Fit to the upper triangle of `compute_second_moments`, summed over all sites."""
        moments = unpack_upper_triangle(packed_moments)
        moments = moments / moments[-1, -1]
        mean = moments[-1, :-1]
        covariance = moments[:-1, :-1] - np.outer(mean, mean)
        scale = compute_standard_deviations(moments)
        variances, axes = np.linalg.eigh(covariance / np.outer(scale, scale))
        basis = np.eye(len(moments))
        basis[:-1, :-1] = axes.T / scale
        basis[:-1, -1] = -basis[:-1, :-1] @ mean
        return cls(basis, np.append(np.maximum(variances, 0), 1))

    def compute_ridge_penalties(self, penalties: FloatArray) -> FloatArray:
        """Return the L2 penalties with shape [candidate, coordinate]. The bias is not penalized."""
        return np.outer(penalties, np.arange(len(self.basis)) < len(self.basis) - 1)

    def compute_hessian_diagonal(self, curvatures: FloatArray, penalties: FloatArray) -> FloatArray:
        """Approximate each candidate's Hessian, with shape [candidate, coordinate].

        The Hessian is diagonal in these coordinates if every patch has the mean curvature.
        """
        return np.outer(curvatures, self.variances) + self.compute_ridge_penalties(penalties)
