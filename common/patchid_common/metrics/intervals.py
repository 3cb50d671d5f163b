"""95% confidence intervals for error rates, and a paired test of two models.

The sampling unit is the cardholder, because the patches and photos of one card are correlated.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from patchid_common.arrays import FloatArray, IntArray
from patchid_common.metrics.scores import Scores

RESAMPLE_COUNT = 1000
MIN_EFFECTIVE_CARDHOLDERS = 2.5
"""No interval is printed for a rate that is estimated from one or two cardholders."""
MAX_RATE_NOISE_STD = 0.1
"""No rate is printed if privacy noise alone has a larger standard deviation (20 points at 95%)."""
# These two limits make the cost of the bootstrap independent of the number of rows.
MAX_CLUSTER_COUNT = 512
QUANTILE_COUNT = 512


@dataclass(frozen=True)
class Rate:
    """An error rate, or a difference of rates, as a fraction with its 95% interval."""

    value: float
    interval: tuple[float, float]
    cardholders: float | None = None
    """The effective sample size. The results of earlier releases do not record it."""
    noise: float = 0
    """The standard deviation that differential privacy adds to `value`."""

    @property
    def is_noise_dominated(self) -> bool:
        return self.noise > MAX_RATE_NOISE_STD

    @property
    def has_too_few_cardholders(self) -> bool:
        return self.cardholders is not None and self.cardholders < MIN_EFFECTIVE_CARDHOLDERS


class ClusterBootstrap:
    """Resamples cardholders with replacement. Equal seeds and cardholders give equal resamples.

    Attributes:
        threshold_index: The index of the bin edge that equals the threshold.
    """

    def __init__(self, scores: Scores, threshold: float, seed: int) -> None:
        generator = np.random.default_rng(seed)
        cardholders, cardholder_indices = np.unique(scores.cardholders, return_inverse=True)
        # Above the limit, cardholders are merged into random clusters, which remain independent.
        cluster_count = self._cluster_count = min(len(cardholders), MAX_CLUSTER_COUNT)
        self._clusters = generator.permutation(len(cardholders))[cardholder_indices] % cluster_count
        probabilities = np.full(cluster_count, 1 / cluster_count)
        multiplicities = generator.multinomial(cluster_count, probabilities, RESAMPLE_COUNT)
        self._multiplicities = multiplicities.astype(np.float64)

        edges = _compute_quantile_edges(scores, threshold)
        self._bin_indices = np.searchsorted(edges, scores.values, side="right") - 1
        self._bin_count = len(edges)
        self.threshold_index = int(np.searchsorted(edges, threshold))

    def compute_histograms(self, rows: IntArray) -> FloatArray:
        """Return the histogram of `rows` in each resample, with shape [resample, bin]."""
        flat_indices = self._clusters[rows] * self._bin_count + self._bin_indices[rows]
        counts = np.bincount(flat_indices, minlength=self._cluster_count * self._bin_count)
        return self._multiplicities @ counts.reshape(self._cluster_count, -1).astype(np.float64)


def _compute_quantile_edges(scores: Scores, threshold: float) -> FloatArray:
    """Return bin edges at `threshold` and at the quantiles of each class."""
    is_attack = scores.groups > 0
    class_quantiles = [
        values[np.linspace(0, len(values) - 1, QUANTILE_COUNT, dtype=int)]
        for values in (np.sort(scores.values[~is_attack]), np.sort(scores.values[is_attack]))
    ]
    # An extra edge at the next distinct score puts each tied quantile in a separate bin.
    quantiles, repeat_counts = np.unique(class_quantiles, return_counts=True)
    distinct_scores = np.unique(scores.values)
    next_indices = np.searchsorted(distinct_scores, quantiles[repeat_counts > 1], side="right")
    next_scores = distinct_scores[next_indices.clip(max=len(distinct_scores) - 1)]
    return np.unique(np.hstack([quantiles, next_scores, threshold]))


def compute_effective_sample_size(
    total: float, sum_of_squares: float, sites_per_cardholder: int = 1
) -> float:
    """Return Kish's effective sample size, which is lower if cardholders' counts are unequal.

    Args:
        total: The sum of the per-cardholder sample counts.
        sum_of_squares: The sum of their squares.
        sites_per_cardholder: If each site squared its local counts, the true sum of squares is at
            most this many times larger (Cauchy-Schwarz).
    """
    if not sum_of_squares:
        return 0
    return max(float(total**2 / (sites_per_cardholder * sum_of_squares)), 1)


def count_effective_cardholders(cardholders: IntArray) -> float:
    """Return the effective sample size, given the cardholder index of each sample."""
    sum_of_squares = float(np.square(np.bincount(cardholders)).sum())
    return compute_effective_sample_size(len(cardholders), sum_of_squares)


def compute_unseen_fraction_bound(cardholder_count: float) -> float:
    """Return the one-sided 95% Clopper-Pearson upper bound for an event that was never observed."""
    return float(1 - 0.05 ** (1 / max(cardholder_count, 1)))


def compute_bootstrap_interval(
    rate: float, resampled_rates: FloatArray, cardholder_count: float
) -> Rate:
    """Return a percentile interval, widened to cover subpopulations that the sample missed.

    The bootstrap only repeats observed cardholders. The interval therefore also allows for the
    largest plausible unobserved subpopulation, with an error rate of either 0 or 1.
    """
    percentile = compute_percentile_interval(rate, resampled_rates, cardholder_count, (0.0, 1.0))
    lower, upper = percentile.interval
    unseen_fraction = compute_unseen_fraction_bound(cardholder_count)
    lower = min(lower, rate * (1 - unseen_fraction))
    upper = max(upper, rate + (1 - rate) * unseen_fraction)
    return Rate(rate, (lower, upper), cardholder_count)


def compute_percentile_interval(
    value: float,
    resampled_values: FloatArray,
    cardholder_count: float,
    value_range: tuple[float, float],
) -> Rate:
    """Return the expanded percentile interval (Hesterberg, The American Statistician, 2015).

    The plain percentile interval is too narrow for small samples, so the tail probability is
    adjusted for Student's t and for the bootstrap's downward bias in variance. With fewer than two
    cardholders, the interval is `value_range`.
    """
    if cardholder_count < 2:
        return Rate(value, value_range, cardholder_count)
    degrees_of_freedom = cardholder_count - 1
    tail_probability = special.ndtr(
        special.stdtrit(degrees_of_freedom, 0.025) * (cardholder_count / degrees_of_freedom) ** 0.5
    )
    finite_values = resampled_values[np.isfinite(resampled_values)]
    lower, upper = np.quantile(finite_values, [tail_probability, 1 - tail_probability])
    return Rate(value, (min(float(lower), value), max(float(upper), value)), cardholder_count)


def compute_hoeffding_interval(rate: float, cardholder_count: float, noise_std: float = 0) -> Rate:
    """Return the interval from Hoeffding's bound (JASA, 1963, Theorem 1).

    It is valid for any correlation between the samples of one cardholder.

    Args:
        noise_std: The standard deviation that differential privacy adds to `rate`.
    """
    if noise_std:
        endpoints = np.clip([rate - 1.96 * noise_std, rate + 1.96 * noise_std], 0, 1).tolist()
        lower, upper = (compute_hoeffding_interval(end, cardholder_count) for end in endpoints)
        return Rate(rate, (lower.interval[0], upper.interval[1]), cardholder_count, noise_std)
    if rate in (0, 1):
        bound = compute_unseen_fraction_bound(cardholder_count)
        return Rate(rate, (1 - bound, 1.0) if rate else (0.0, bound), cardholder_count)
    from scipy.optimize import brentq  # Slow to import, and `patchid evaluate` does not need it.

    def compute_excess_divergence(true_rate: float) -> float:
        divergence = special.rel_entr(rate, true_rate) + special.rel_entr(1 - rate, 1 - true_rate)
        return float(min(cardholder_count * divergence + np.log(0.025), 1))

    return Rate(
        rate,
        (brentq(compute_excess_divergence, 0, rate), brentq(compute_excess_divergence, rate, 1)),
        cardholder_count,
    )


def average_rates(rates: Sequence[Rate], sites_per_cardholder: int) -> Rate:
    """Average per-site rates, with the MOVER interval (Zou and Donner, 2008).

    Cardholders at several sites correlate the rates, so `sites_per_cardholder` widens the interval.
    """
    values = np.array([rate.value for rate in rates])
    intervals = np.array([rate.interval for rate in rates])
    overlap = min(sites_per_cardholder, len(rates))
    squared_margins = np.square(intervals - values[:, None]).sum(axis=0) * overlap
    lower_margin, upper_margin = (np.sqrt(squared_margins) / len(rates)).tolist()
    mean = float(values.mean())
    cardholder_count = sum(rate.cardholders or 0 for rate in rates) / overlap
    return Rate(mean, (mean - lower_margin, mean + upper_margin), cardholder_count)


@dataclass(frozen=True)
class PairedComparison:
    """A sign test of two models on the same cardholders, each model at its own threshold."""

    better: int
    """The number of cardholders for whom the model misclassifies fewer photos than the baseline."""
    worse: int
    p_value: float

    @classmethod
    def from_counts(cls, better: int, worse: int, sites_per_cardholder: int) -> "PairedComparison":
        """Run the two-sided test on counts that were summed over sites.

        It assumes conservatively that each cardholder was counted `sites_per_cardholder` times.
        """
        smaller, larger = sorted(count / sites_per_cardholder for count in (better, worse))
        p_value = min(2 * float(special.betainc(larger, smaller + 1, 0.5)), 1) if larger else 1
        return cls(better, worse, p_value)

    def describe(self, model_name: str, baseline_name: str) -> str:
        """Summarize the counts and the conclusion at the 5% significance level."""
        conclusion = "The difference is not significant"
        if self.p_value < 0.05:
            conclusion = f"{model_name} is {'better' if self.better > self.worse else 'worse'}"
        return (
            f"Compared with {baseline_name}, {model_name} makes fewer errors for {self.better} "
            f"test cardholders and more for {self.worse}. "
            f"{conclusion} (sign test, p = {self.p_value:.2g})."
        )
