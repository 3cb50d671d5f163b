import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq
from scipy.stats import norm

from patchid_common.metrics.histograms import BIN_EDGES, compute_histogram
from patchid_common.model.calibration import PRIOR_THRESHOLD, estimate_regularized_threshold

SCORE_LISTS = st.lists(st.floats(0, 1), min_size=1, max_size=20)
CARDHOLDER_COUNTS = st.floats(1, 1000)
ROUNDING_TOLERANCE = 1.5e-3


def estimate_threshold(bona_fide_scores, attack_scores, cardholder_count):
    bona_fide_counts, attack_counts = (
        compute_histogram(np.array(scores), np.zeros(len(scores), int), 1)[0]
        for scores in (bona_fide_scores, attack_scores)
    )
    return estimate_regularized_threshold(
        bona_fide_counts, attack_counts, BIN_EDGES, cardholder_count
    )


@pytest.mark.parametrize(
    ("cardholder_count", "expected"),
    # The equal-error threshold is 0.6. The prior of 0.4 has the weight of 15 cardholders.
    [(1, 0.4125), (5, 0.45), (15, 0.5), (45, 0.55), (285, 0.59)],
)
def test_threshold_is_weighted_mean_of_eer_threshold_and_prior(cardholder_count, expected):
    threshold = estimate_threshold([0.5], [0.7], cardholder_count)
    assert threshold == pytest.approx(expected, abs=ROUNDING_TOLERANCE)


def test_threshold_matches_reference_kde():
    bona_fide_scores, attack_scores = np.array([0.1, 0.3, 0.62]), np.array([0.55, 0.7, 0.8, 0.95])
    cardholder_count, bandwidth = 32, 0.12 / 2

    def compute_rate_difference(threshold):
        apcer = norm.cdf(threshold, attack_scores, bandwidth).mean()
        return apcer - norm.sf(threshold, bona_fide_scores, bandwidth).mean()

    expected = (32 * brentq(compute_rate_difference, 0, 1) + 15 * 0.4) / 47
    threshold = estimate_threshold(bona_fide_scores, attack_scores, cardholder_count)
    assert threshold == pytest.approx(expected, abs=ROUNDING_TOLERANCE)


@pytest.mark.parametrize(
    ("bona_fide_scores", "attack_scores", "expected"),
    [([0.3], [0.9], 0.6), ([0.0], [1.0], 0.5), ([0.7], [0.7], 0.7), ([0.8], [0.4], 0.6)],
    ids=["separable", "saturated", "constant", "inverted"],
)
def test_threshold_converges_to_midpoint_for_many_cardholders(
    bona_fide_scores, attack_scores, expected
):
    threshold = estimate_threshold(bona_fide_scores, attack_scores, 10**5)
    assert threshold == pytest.approx(expected, abs=ROUNDING_TOLERANCE)


@given(SCORE_LISTS, SCORE_LISTS, CARDHOLDER_COUNTS)
def test_threshold_is_invariant_to_class_imbalance(
    bona_fide_scores, attack_scores, cardholder_count
):
    expected = estimate_threshold(bona_fide_scores, attack_scores, cardholder_count)
    assert estimate_threshold(bona_fide_scores * 8, attack_scores * 2, cardholder_count) == expected


@given(SCORE_LISTS, SCORE_LISTS, CARDHOLDER_COUNTS)
def test_distance_from_prior_is_bounded_by_data_weight(
    bona_fide_scores, attack_scores, cardholder_count
):
    threshold = estimate_threshold(bona_fide_scores, attack_scores, cardholder_count)
    max_distance = (1 - PRIOR_THRESHOLD) * cardholder_count / (cardholder_count + 15)
    assert 0 < threshold < 1
    assert abs(threshold - PRIOR_THRESHOLD) <= max_distance + ROUNDING_TOLERANCE


@pytest.mark.parametrize("shift", [-0.1, 0.05, 0.2])
def test_score_shift_moves_threshold_by_data_weight(shift):
    bona_fide_scores, attack_scores = np.array([0.2, 0.3, 0.5]), np.array([0.45, 0.6, 0.7])
    expected = estimate_threshold(bona_fide_scores, attack_scores, 45) + 0.75 * shift
    threshold = estimate_threshold(bona_fide_scores + shift, attack_scores + shift, 45)
    assert threshold == pytest.approx(expected, abs=2 * ROUNDING_TOLERANCE)
