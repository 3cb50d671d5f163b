"""APCER and BPCER curves (ISO/IEC 30107-3), and the metrics derived from them.

A sample is classified as an attack if its score is at or above the threshold. Inputs are counts
per score bin, in ascending order along the last axis. Exact scores (one bin per distinct score),
aggregated histograms and batches of bootstrap counts therefore use the same code. A curve has one
value per bin edge, and is NaN if its class has no samples.
"""

import numpy as np

from patchid_common.arrays import FloatArray


def compute_apcer_curve(attack_counts: FloatArray) -> FloatArray:
    """Return the fraction of attacks accepted at each bin edge."""
    cumulative = np.cumsum(attack_counts, axis=-1)
    cumulative = np.concatenate([np.zeros_like(cumulative[..., :1]), cumulative], axis=-1)
    with np.errstate(invalid="ignore"):
        return cumulative / cumulative[..., -1:]


def compute_bpcer_curve(bona_fide_counts: FloatArray) -> FloatArray:
    """Return the fraction of bona fide samples rejected at each bin edge."""
    return compute_apcer_curve(bona_fide_counts[..., ::-1])[..., ::-1]


def compute_error_curves(counts: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the APCER and BPCER curves of counts with shape [..., class, bin]."""
    return compute_apcer_curve(counts[..., 1, :]), compute_bpcer_curve(counts[..., 0, :])


def compute_eer(apcer: FloatArray, bpcer: FloatArray) -> FloatArray:
    """Return the equal error rate of the linearly interpolated ROC curve.

    Tied scores form one linear segment, so constant scores give 0.5.
    """
    difference = apcer - bpcer
    crossing_index = np.argmax(difference >= 0, axis=-1, keepdims=True)
    difference_before, difference_after, apcer_before, apcer_after = (
        np.take_along_axis(curve, edge_index, axis=-1)[..., 0]
        for curve in (difference, apcer)
        for edge_index in (crossing_index - 1, crossing_index)
    )
    return apcer_after - (apcer_after - apcer_before) * difference_after / (
        difference_after - difference_before
    )


def find_eer_edge(apcer: FloatArray, bpcer: FloatArray) -> int:
    """Return the index of the edge that minimizes |APCER - BPCER|, or the median of tied edges."""
    distance = np.abs(apcer - bpcer)
    closest_indices = np.flatnonzero(np.isclose(distance, distance.min(), rtol=0, atol=1e-12))
    return int(closest_indices[len(closest_indices) // 2])


def compute_bpcer_at_apcer(apcer: FloatArray, bpcer: FloatArray, max_apcer: float) -> FloatArray:
    """Return the lowest BPCER among the thresholds whose APCER is at most `max_apcer`."""
    min_bpcer: FloatArray = np.where(apcer <= max_apcer + 1e-12, bpcer, np.inf).min(axis=-1)
    return min_bpcer


def compute_auc(apcer: FloatArray, bpcer: FloatArray) -> FloatArray:
    """Return the area under the ROC curve. Ties between the classes count as one half."""
    return np.asarray(1 - np.trapezoid(bpcer, apcer, axis=-1))
