"""Score histograms with bins common to all sites.

Error rates cannot be averaged across sites, but counts in common bins can be summed.
"""

import numpy as np

from patchid_common.arrays import FloatArray, IntArray
from patchid_common.metrics.scores import sigmoid

BIN_COUNT = 4096
COARSE_BIN_COUNT = 10

# Uniform steps in asinh(logit) resolve scores that are concentrated near 0.5 and saturated scores.
BIN_EDGES: FloatArray = sigmoid(np.sinh(np.linspace(-5.5, 5.5, BIN_COUNT + 1)) / 4)
BIN_EDGES[0], BIN_EDGES[-1] = 0, np.nextafter(1, 2)

COARSE_BIN_EDGES: FloatArray = np.linspace(0, BIN_EDGES[-1], COARSE_BIN_COUNT + 1)
"""The bins for differential privacy, where every bin adds independent noise."""


def insert_threshold_edge(threshold: float) -> FloatArray:
    """Return `BIN_EDGES` with one more edge, so that rates at `threshold` are exact."""
    return np.sort(np.append(BIN_EDGES, threshold))


def find_bin_indices(scores: FloatArray, edges: FloatArray) -> IntArray:
    """Return the bin index of each score. NaN is assigned to the last bin."""
    return np.searchsorted(edges[1:-1], scores, side="right")


def compute_histogram(
    scores: FloatArray, groups: IntArray, group_count: int, edges: FloatArray = BIN_EDGES
) -> FloatArray:
    """Count the scores of each group.

    Args:
        groups: The group index of each score, below `group_count`.

    Returns:
        Counts with shape [group, bin].
    """
    bin_count = len(edges) - 1
    flat_indices = groups * bin_count + find_bin_indices(scores, edges)
    counts = np.bincount(flat_indices, minlength=group_count * bin_count)
    return counts.reshape(-1, bin_count).astype(np.float64)
