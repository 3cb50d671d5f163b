"""Measures how well image metadata alone predicts the label, a shortcut that a model can learn."""

from collections.abc import Sequence

import numpy as np

from patchid_client.feature_store.reader import StoredPhoto
from patchid_common.arrays import BoolArray, FloatArray, IntArray
from patchid_common.metrics.evaluator import BootstrapEvaluator
from patchid_common.metrics.scores import Scores
from patchid_server.reporting.results import ShortcutResult

MAX_BIN_COUNT = 8
FOLD_COUNT = 5
LEAKAGE_EER_LIMIT = 0.35
"""An attribute leaks the label if its EER is below this, and its whole interval is below 0.5."""


def check_shortcuts(
    photos: Sequence[StoredPhoto], photo_sites: Sequence[str], *, simulated_sites: bool = False
) -> dict[str, ShortcutResult]:
    """Evaluate each attribute, and their naive Bayes combination, cross-validated by cardholder.

    Args:
        photos: The photos whose metadata and labels are used.
        photo_sites: The site name of each photo.
        simulated_sites: Whether the sites come from a simulated partition. Such a site leaves no
            trace in the pixels, so it is excluded from the combination.

    Returns:
        The result for each attribute, by its key in `results.json`.
    """
    is_attack = np.array([photo.labels.is_attack for photo in photos])
    cardholders = np.unique([photo.labels.cardholder for photo in photos], return_inverse=True)[1]

    def score_bins(bin_indices: IntArray) -> FloatArray:
        return _compute_log_likelihood_ratios(bin_indices, is_attack, cardholders % FOLD_COUNT)

    metadata = [photo.metadata for photo in photos]
    attribute_scores = {
        "resolution": score_bins(_bin_values([image.pixels for image in metadata]))
        + score_bins(_bin_values([image.card_width for image in metadata])),
        "JPEG quality": score_bins(_bin_values([image.jpeg_quality for image in metadata])),
        "masked share": score_bins(_bin_values([image.masked_share for image in metadata])),
        "site": score_bins(np.unique(photo_sites, return_inverse=True)[1]),
    }
    combined_scores = [
        values for name, values in attribute_scores.items() if name != "site" or not simulated_sites
    ]
    attribute_scores["these together"] = np.sum(combined_scores, axis=0)

    def evaluate_attribute(values: FloatArray) -> ShortcutResult:
        scores = Scores(values.round(9), is_attack.astype(np.int64), ("attack",), cardholders, None)
        eer = BootstrapEvaluator([(scores, None)]).compute_eer()
        leaks_label = eer.value == 0 or (eer.value < LEAKAGE_EER_LIMIT and eer.interval[1] < 0.5)
        return ShortcutResult(eer=eer, gives_label_away=leaks_label)

    results = {name: evaluate_attribute(values) for name, values in attribute_scores.items()}
    results["site"].simulated = simulated_sites
    return results


def _bin_values(values: Sequence[float]) -> IntArray:
    """Use one bin per distinct value, or quantile bins if there are more than `MAX_BIN_COUNT`."""
    edges = np.unique(values)
    if len(edges) > MAX_BIN_COUNT:
        edges = np.unique(np.quantile(values, np.arange(1, MAX_BIN_COUNT) / MAX_BIN_COUNT))
    return np.searchsorted(edges, values, side="right")


def _compute_log_likelihood_ratios(
    bin_indices: IntArray, is_attack: BoolArray, fold_indices: IntArray
) -> FloatArray:
    """Estimate log P(bin | attack) / P(bin | bona fide) for each photo from the other folds."""
    occupied_bins, bin_indices = np.unique(bin_indices, return_inverse=True)
    counts = np.zeros((FOLD_COUNT, 2, len(occupied_bins)))
    np.add.at(counts, (fold_indices, is_attack.astype(int), bin_indices), 1)
    out_of_fold_counts = counts.sum(axis=0) - counts
    # Additive smoothing, with 1% of the mean class size per bin.
    smoothed = out_of_fold_counts + 0.01 * len(bin_indices) / 2
    log_likelihoods = np.log(smoothed / smoothed.sum(axis=2, keepdims=True))
    # The ratio is zero where the other folds lack a class.
    has_both_classes = out_of_fold_counts.any(axis=2).all(axis=1, keepdims=True)
    ratios = (log_likelihoods[:, 1] - log_likelihoods[:, 0]) * has_both_classes
    return np.asarray(ratios[fold_indices, bin_indices])
