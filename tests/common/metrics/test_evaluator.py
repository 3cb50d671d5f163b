from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq
from scipy.stats import beta
from sklearn.metrics import roc_auc_score, roc_curve

from patchid_common.errors import PatchIDError
from patchid_common.metrics.curves import (
    compute_auc,
    compute_eer,
    compute_error_curves,
    find_eer_edge,
)
from patchid_common.metrics.evaluator import BootstrapEvaluator, evaluate_scores
from patchid_common.metrics.histograms import compute_histogram, insert_threshold_edge
from patchid_common.metrics.intervals import compute_hoeffding_interval
from patchid_common.metrics.scores import Scores

TIED_SCORES = st.sampled_from([0.0, 0.25, 0.5, 1.0])
SCORE_LISTS = st.lists(TIED_SCORES | st.floats(0, 1), min_size=1, max_size=25)


def create_document_scores(bona_fide_scores, *species_scores):
    """Create one document and one cardholder per score. The species are named a, b and c."""
    group_scores = [bona_fide_scores, *species_scores]
    groups = np.repeat(np.arange(len(group_scores)), [len(values) for values in group_scores])
    species = tuple("abc"[: len(species_scores)])
    values = np.concatenate(group_scores).astype(float)
    return Scores(values, groups, species, np.arange(len(groups)), None)


def compute_reference_eer(labels, values):
    false_positive_rates, true_positive_rates, _ = roc_curve(
        labels, values, drop_intermediate=False
    )
    positions = np.arange(len(true_positive_rates))
    differences = false_positive_rates + true_positive_rates - 1
    crossing = brentq(np.interp, 0, positions[-1], args=(positions, differences))
    return np.interp(crossing, positions, false_positive_rates)


@given(SCORE_LISTS, SCORE_LISTS)
def test_eer_matches_scikit_learn_on_tied_and_saturated_scores(bona_fide_scores, attack_scores):
    scores = create_document_scores(bona_fide_scores, attack_scores)
    metrics = evaluate_scores(scores).document
    expected_eer = compute_reference_eer(scores.groups, scores.values)
    assert metrics.eer == pytest.approx(expected_eer, abs=1e-9)
    assert metrics.eer_interval[0] <= metrics.eer <= metrics.eer_interval[1]


@given(SCORE_LISTS, SCORE_LISTS)
def test_rates_match_reported_threshold(bona_fide_scores, attack_scores):
    metrics = evaluate_scores(create_document_scores(bona_fide_scores, attack_scores)).document
    expected_bpcer = np.mean(np.array(bona_fide_scores) >= metrics.threshold)
    expected_apcer = np.mean(np.array(attack_scores) < metrics.threshold)
    assert metrics.bpcer.value == pytest.approx(expected_bpcer)
    assert metrics.apcer_worst.value == pytest.approx(expected_apcer)


def test_metrics_match_worked_example():
    scores = create_document_scores([0.1, 0.2, 0.3, 0.7], [0.25, 0.8], [0.6, 0.9])
    metrics = evaluate_scores(scores, threshold=0.5).document
    assert (metrics.eer, metrics.bpcer.value) == (0.25, 0.25)
    assert {species: rate.value for species, rate in metrics.apcer.items()} == {"a": 0.5, "b": 0}
    assert metrics.apcer_worst.value == 0.5
    assert metrics.bpcer_at_apcer["10%"].value == 0.5


@pytest.mark.parametrize(
    ("bona_fide_scores", "attack_scores", "expected_eer"),
    [([0.5] * 3, [0.5] * 7, 0.5), ([0, 0], [1, 1], 0), ([1, 1], [0, 0], 1), ([1], [1], 0.5)],
)
def test_eer_handles_constant_perfect_and_inverted_scores(
    bona_fide_scores, attack_scores, expected_eer
):
    scores = create_document_scores(bona_fide_scores, attack_scores)
    assert evaluate_scores(scores).document.eer == expected_eer


def test_threshold_is_midpoint_for_separable_classes():
    assert evaluate_scores(create_document_scores([0.1, 0.2], [0.8, 0.9])).document.threshold == 0.5


def test_zero_error_bound_uses_cardholder_count():
    documents = np.arange(12).repeat(100)
    labels = (documents >= 6).astype(int)
    result = evaluate_scores(Scores(labels * 0.9, labels, ("print",), documents % 6, documents))
    assert result.patch.eer_interval == (0, pytest.approx(beta.ppf(0.95, 1, 6)))
    assert result.document.bpcer.interval[1] == pytest.approx(0.393, abs=1e-3)


def test_fusion_preserves_ties_across_patch_counts():
    documents = np.arange(8).repeat([3, 7, 10, 49, 1, 6, 30, 11])
    scores = Scores(np.full(len(documents), 0.1), documents % 2, ("print",), documents, documents)
    assert evaluate_scores(scores).document.eer == 0.5


def test_eer_interval_covers_true_rate_with_correlated_patches():
    generator = np.random.default_rng(0)
    documents = np.arange(24).repeat(30)
    labels, true_eer, covered_count = documents % 2, 0.1587, 0
    for _ in range(100):
        values = 2 * labels + 0.8 * generator.normal(size=24)[documents]
        values += 0.6 * generator.normal(size=len(documents))
        scores = Scores(values, labels, ("a",), documents // 2, None)
        lower, upper = evaluate_scores(scores).document.eer_interval
        covered_count += lower <= true_eer <= upper
    assert 88 <= covered_count < 100


def test_interval_has_binomial_width_for_many_cardholders():
    generator = np.random.default_rng(0)
    scores = create_document_scores(generator.normal(-1, 1, 5000), generator.normal(1, 1, 5000))
    rate = evaluate_scores(scores, threshold=0).document.bpcer
    expected_width = 2 * 1.96 * np.sqrt(rate.value * (1 - rate.value) / 5000)
    assert np.ptp(rate.interval) == pytest.approx(expected_width, rel=0.2)


def test_bootstrap_averages_folds_and_pairs_differences():
    generator = np.random.default_rng(0)
    folds = [
        create_document_scores(generator.normal(size=40), generator.normal(1.5, size=40))
        for _ in range(3)
    ]
    evaluator = BootstrapEvaluator([(fold, 0.7) for fold in folds])
    expected_eer = np.mean([evaluate_scores(fold).document.eer for fold in folds])
    assert evaluator.compute_eer().value == pytest.approx(expected_eer)
    assert evaluator.compute_metrics().cardholders == 240
    rescaled = BootstrapEvaluator([(replace(fold, values=3 * fold.values), 2.1) for fold in folds])
    assert np.ptp(evaluator.compute_eer().interval) > 0.05
    assert evaluator.compute_eer_difference(rescaled).interval == pytest.approx((0, 0))


@pytest.mark.parametrize(("error_count", "trial_count"), [(1, 10), (5, 20), (30, 1000)])
def test_hoeffding_interval_contains_clopper_pearson_interval(error_count, trial_count):
    lower, upper = compute_hoeffding_interval(error_count / trial_count, trial_count).interval
    assert 0 < lower < beta.ppf(0.025, error_count, trial_count - error_count + 1)
    assert 1 < upper / beta.ppf(0.975, error_count + 1, trial_count - error_count) < 1.3


def test_evaluation_rejects_single_class():
    with pytest.raises(PatchIDError) as raised:
        evaluate_scores(create_document_scores([0.1, 0.2], []))
    assert raised.value.code == "class-missing"


@pytest.mark.parametrize("logit_scale", [0.02, 1, 8])
def test_histogram_metrics_match_exact_metrics(logit_scale):
    labels = np.arange(4000) % 2
    logits = logit_scale * (np.random.default_rng(0).normal(size=4000) + 2 * labels - 1)
    values = np.append(1 / (1 + np.exp(-logits[:-2])), [0, 1])
    edges = insert_threshold_edge(0.5)
    apcer, bpcer = compute_error_curves(compute_histogram(values, labels, 2, edges))
    expected_eer = compute_reference_eer(labels, values)
    assert compute_eer(apcer, bpcer) == pytest.approx(expected_eer, abs=2e-3)
    assert compute_auc(apcer, bpcer) == pytest.approx(roc_auc_score(labels, values), abs=1e-3)
    edge_index = find_eer_edge(apcer, bpcer)
    assert bpcer[edge_index] == np.mean(values[labels == 0] >= edges[edge_index])
