"""A model's threshold, quality limits and error curve, estimated from validation scores.

A validation split often has few cardholders, so the threshold and the limits are computed from a
Gaussian kernel density estimate (KDE) of the scores.
"""

import math
from bisect import bisect_left

import numpy as np
from scipy.special import ndtr

from patchid_common.arrays import FloatArray
from patchid_common.errors import PatchIDError
from patchid_common.metrics.curves import compute_eer, compute_error_curves
from patchid_common.metrics.histograms import COARSE_BIN_EDGES
from patchid_common.metrics.intervals import compute_hoeffding_interval
from patchid_common.model.limits import (
    BRIGHTNESS_AXIS,
    MIN_PATCH_COUNT,
    QUALITY_AXES,
    QUALITY_BIN_EDGES,
    SHARPNESS_AXIS,
    WIDTH_AXIS,
    QualityLimits,
    compute_typical_range,
)
from patchid_common.model.metadata import ModelMetadata, ValidationRates

KDE_BANDWIDTH = 0.12
"""The kernel's standard deviation for one cardholder. It scales with their count to the -1/5."""
PRIOR_THRESHOLD = 0.4
"""Below 0.5, because image degradation removes attack artifacts more often than it creates them."""
PRIOR_CARDHOLDER_COUNT = 15
"""The weight of `PRIOR_THRESHOLD`, as a number of cardholders."""

ACCEPTED_QUALITY_FRACTIONS = (0.78, 0.9, 0.55)
"""Per quality axis: photos down to this fraction of the typical minimum are always assessed."""
MAX_DEGRADED_APCER, MAX_DEGRADED_BPCER = 0.1, 0.2
MIN_SCORES_PER_BIN = 5
MIN_BRIGHTNESS = 0.1

_CANDIDATE_THRESHOLDS = np.arange(1, 1000) / 1000


def estimate_regularized_threshold(
    bona_fide_counts: FloatArray,
    attack_counts: FloatArray,
    edges: FloatArray,
    cardholder_count: float,
) -> float:
    """Estimate the equal-error threshold with a KDE, and shrink it towards `PRIOR_THRESHOLD`.

    Args:
        bona_fide_counts: The score histogram of the original bona fide photos.
        attack_counts: The score histogram of the augmented attacks. The classes differ because an
            attacker can choose how to degrade a photo, and most bona fide users do not.
        edges: The bin edges of both histograms.
        cardholder_count: The effective number of validation cardholders.
    """
    bandwidth = KDE_BANDWIDTH * cardholder_count**-0.2
    apcer = _compute_smoothed_cdf(_CANDIDATE_THRESHOLDS, attack_counts, edges, bandwidth)
    bpcer = 1 - _compute_smoothed_cdf(_CANDIDATE_THRESHOLDS, bona_fide_counts, edges, bandwidth)
    distance = np.abs(apcer - bpcer)
    eer_threshold = float(np.median(_CANDIDATE_THRESHOLDS[distance <= distance.min() + 1e-4]))
    threshold = np.average(
        [eer_threshold, PRIOR_THRESHOLD], weights=[cardholder_count, PRIOR_CARDHOLDER_COUNT]
    )
    return round(float(threshold), 3)


def estimate_quality_limits(
    default_limits: QualityLimits,
    quality_counts: FloatArray,
    score_counts: FloatArray,
    threshold: float,
) -> QualityLimits:
    """Lower each quality limit, one bin at a time, while the validation errors remain acceptable.

    Args:
        quality_counts: The quality histograms of the original photos: [axis, quality bin].
        score_counts: Validation score histograms: [axis, quality bin, class, coarse score bin].
    """
    minimums = np.array(
        [default_limits.min_width, 1 / default_limits.max_blur, default_limits.min_brightness]
    )
    for axis in QUALITY_AXES:
        if (typical_range := compute_typical_range(quality_counts[axis], axis)) is None:
            continue
        minimums[axis] = typical_range[0] * ACCEPTED_QUALITY_FRACTIONS[axis]
        for bin_index in np.flatnonzero(QUALITY_BIN_EDGES[axis, :-1] < minimums[axis])[::-1]:
            if not _has_acceptable_errors(score_counts[axis, bin_index], threshold):
                break
            minimums[axis] = QUALITY_BIN_EDGES[axis, bin_index]
    brightness = np.clip(minimums[BRIGHTNESS_AXIS], MIN_BRIGHTNESS, default_limits.min_brightness)
    return QualityLimits(
        min_width=round(minimums[WIDTH_AXIS]),
        max_width=default_limits.max_width,
        max_blur=round(min(1 / minimums[SHARPNESS_AXIS], default_limits.max_blur), 2),
        min_brightness=round(float(brightness), 2),
        min_patches=MIN_PATCH_COUNT,
    )


def _has_acceptable_errors(class_histograms: FloatArray, threshold: float) -> bool:
    if class_histograms.sum(axis=1).min() < MIN_SCORES_PER_BIN:
        return False
    acceptance_rate, apcer = (
        _compute_smoothed_cdf(np.array([threshold]), counts, COARSE_BIN_EDGES, KDE_BANDWIDTH)[0]
        for counts in class_histograms
    )
    return bool(apcer <= MAX_DEGRADED_APCER and 1 - acceptance_rate <= MAX_DEGRADED_BPCER)


def _compute_smoothed_cdf(
    thresholds: FloatArray, counts: FloatArray, edges: FloatArray, bandwidth: float
) -> FloatArray:
    """Evaluate the CDF of a histogram's Gaussian KDE at each threshold."""
    occupied_bins = np.flatnonzero(counts)
    bin_centers = (edges[occupied_bins] + edges[occupied_bins + 1]) / 2
    kernel_cdfs = ndtr((thresholds[:, None] - bin_centers) / bandwidth)
    return np.asarray(kernel_cdfs @ counts[occupied_bins] / counts.sum())


def compute_validation_rates(
    patch_counts: FloatArray,
    document_counts: FloatArray,
    cardholder_counts: FloatArray,
    edges: FloatArray,
    threshold: float,
    noise_std: float = 0,
) -> ValidationRates:
    """Summarize validation score histograms with shape [class, bin].

    Args:
        cardholder_counts: The effective number of cardholders per class.
        noise_std: The standard deviation that differential privacy adds to a rate.
    """
    apcer, bpcer = compute_error_curves(document_counts)
    # The rates are constant between two occupied bins, so the curve keeps only the middle edge.
    occupied_bins = np.flatnonzero(document_counts.any(axis=0))
    edge_indices = (np.append(0, occupied_bins + 1) + np.append(occupied_bins, len(edges) - 1)) // 2
    return ValidationRates(
        patch_eer=float(compute_eer(*compute_error_curves(patch_counts))),
        document_eer=float(compute_eer(apcer, bpcer)),
        apcer=float(np.interp(threshold, edges, apcer)),
        bpcer=float(np.interp(threshold, edges, bpcer)),
        cardholders=(int(cardholder_counts[0] + 1e-6), int(cardholder_counts[1] + 1e-6)),
        curve=np.column_stack([edges, apcer, bpcer])[edge_indices].tolist(),
        noise=noise_std,
    )


def select_operating_threshold(
    metadata: ModelMetadata, max_bpcer: float | None, threshold: float | None
) -> float:
    """Return `threshold`, or the threshold that satisfies `max_bpcer`, or else the model's.

    Raises:
        PatchIDError: If both are given, one is out of range, or validation cannot support
            `max_bpcer`.
    """
    if max_bpcer is not None and threshold is not None:
        raise PatchIDError(
            "threshold and max-bpcer are mutually exclusive. Pass only one of them.",
            code="conflicting-options",
        )
    if max_bpcer is not None:
        return _find_threshold_for_bpcer(max_bpcer, metadata.validation)
    if threshold is not None and not 0 <= threshold <= math.nextafter(1, 2):
        raise PatchIDError(
            f"threshold must be between 0 and 1, got {threshold}.", code="threshold-invalid"
        )
    return metadata.threshold if threshold is None else threshold


def _find_threshold_for_bpcer(max_bpcer: float, rates: ValidationRates) -> float:
    """Return the lowest threshold whose 95% upper bound on the BPCER is at most `max_bpcer`."""
    if not 0 < max_bpcer < 1:
        raise PatchIDError(
            f"max-bpcer must be a fraction above 0 and below 1 (1% is 0.01), got {max_bpcer:g}.",
            code="max-bpcer-invalid",
        )
    cardholder_count = rates.cardholders[0]

    def compute_upper_bound(bpcer: float) -> float:
        if not cardholder_count:
            return 1.0
        return compute_hoeffding_interval(bpcer, cardholder_count, rates.noise).interval[1]

    index = bisect_left(
        rates.curve, True, key=lambda point: compute_upper_bound(point[2]) <= max_bpcer
    )
    if index == len(rates.curve):
        required_count = math.ceil(math.log(0.05) / math.log1p(-max_bpcer))
        min_percent = math.ceil(1000 * compute_upper_bound(0)) / 10
        raise PatchIDError(
            f"The validation split is too small for max-bpcer {100 * max_bpcer:g}%: it requires at "
            f"least {required_count} bona fide cardholders, and the model had {cardholder_count}"
            f"{' (a noisy estimate)' if rates.noise else ''}. "
            f"Use {min_percent:g}% or more, or set a threshold.",
            code="validation-too-small",
        )
    threshold, apcer, _ = rates.curve[index]
    if apcer == 1:
        raise PatchIDError(
            f"At max-bpcer {100 * max_bpcer:g}%, this model accepts every validation attack. "
            "Increase max-bpcer, or train a more accurate model.",
            code="max-bpcer-unattainable",
        )
    return threshold
