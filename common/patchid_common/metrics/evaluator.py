"""Computes every reported error rate and its 95% interval, from scores or from histograms."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from patchid_common.arrays import FloatArray, IntArray
from patchid_common.errors import PatchIDError
from patchid_common.metrics.curves import (
    compute_apcer_curve,
    compute_bpcer_at_apcer,
    compute_bpcer_curve,
    compute_eer,
    find_eer_edge,
)
from patchid_common.metrics.intervals import (
    ClusterBootstrap,
    Rate,
    compute_bootstrap_interval,
    compute_hoeffding_interval,
    compute_percentile_interval,
    count_effective_cardholders,
)
from patchid_common.metrics.scores import Scores

APCER_LIMITS = {"10%": 0.10, "5%": 0.05, "1%": 0.01}

type _MetricKey = tuple[str, str]
"""A metric's name, and its species or APCER limit if it has one."""
_EER, _BPCER, _WORST_APCER = ("eer", ""), ("bpcer", ""), ("apcer_worst", "")


@dataclass(frozen=True)
class ErrorMetrics:
    """Error rates of patches or of documents, as fractions."""

    eer: float
    eer_interval: tuple[float, float]
    threshold: float
    bpcer: Rate
    apcer: dict[str, Rate]
    """By attack species."""
    apcer_worst: Rate
    bpcer_at_apcer: dict[str, Rate]
    """By APCER limit. The limits apply to the worst species, as ISO/IEC 30107-3 requires."""
    bona_fide: int
    attacks: int
    cardholders: int

    @property
    def eer_rate(self) -> Rate:
        """The EER as a `Rate`. It has the same effective sample size as `bpcer_at_apcer`."""
        return replace(self.bpcer_at_apcer["10%"], value=self.eer, interval=self.eer_interval)


@dataclass(frozen=True)
class CardholderCounts:
    """The effective number of cardholders per class and per species, and the unweighted total."""

    bona_fide: float
    attack: float
    species: Mapping[str, float]
    total: int


@dataclass(frozen=True)
class Evaluation:
    """Error rates per patch and per document. `patch` is None without patch scores."""

    patch: ErrorMetrics | None
    document: ErrorMetrics


def evaluate_scores(scores: Scores, threshold: float | None = None) -> Evaluation:
    """Compute error rates with bootstrap intervals.

    Args:
        threshold: The threshold for APCER and BPCER. If None, patches and documents each use their
            equal-error threshold.

    Raises:
        PatchIDError: If one class has no scores.
    """
    if scores.groups.all() or not scores.groups.any():
        missing_class = "bona fide" if scores.groups.any() else "attack"
        raise PatchIDError(
            f"There are no {missing_class} scores. Error rates require both classes.",
            code="class-missing",
        )
    patch_metrics = None
    if scores.documents is not None:
        patch_metrics = BootstrapEvaluator([(scores, threshold)]).compute_metrics()
    document_metrics = BootstrapEvaluator([(scores.fuse_patches(), threshold)]).compute_metrics()
    return Evaluation(patch_metrics, document_metrics)


def evaluate_histograms(
    counts: FloatArray,
    edges: FloatArray,
    cardholders: CardholderCounts,
    threshold: float,
    noise_std: float = 0,
) -> ErrorMetrics:
    """Compute error rates from histograms that were summed over sites.

    Sums cannot be resampled, so the intervals are conservative Hoeffding bounds.

    Args:
        counts: Shape [group, bin], with bona fide first and then each of `cardholders.species`.
        noise_std: The standard deviation that differential privacy adds to a rate.
    """
    species_counts = [
        (species, histogram)
        for species, histogram in zip(cardholders.species, counts[1:], strict=True)
        if histogram.any()
    ]
    values = _compute_rates(counts[0], species_counts, int(np.searchsorted(edges, threshold)))
    sample_sizes = _get_sample_sizes(cardholders)
    rates = {
        key: compute_hoeffding_interval(float(value), sample_sizes[key], noise_std)
        for key, value in values.items()
    }
    return _create_metrics(
        rates, threshold, round(counts[0].sum()), round(counts[1:].sum()), cardholders.total
    )


class BootstrapEvaluator:
    """Error rates averaged over folds, each fold with its own threshold, and their resamples.

    Evaluators of the same cardholders use the same resamples, so their differences are paired.
    """

    def __init__(self, folds: Sequence[tuple[Scores, float | None]]) -> None:
        results = [_bootstrap_fold(*fold, seed) for seed, fold in enumerate(folds)]
        self._threshold = float(np.mean([threshold for threshold, _ in results]))
        # Element 0 of each array is the point estimate, and the others are resamples.
        self._rates: dict[_MetricKey, FloatArray] = {}
        for key in sorted({key for _, rates in results for key in rates}):
            values = np.array([rates[key] for _, rates in results if key in rates])
            with np.errstate(invalid="ignore"):
                self._rates[key] = np.nansum(values, axis=0) / np.isfinite(values).sum(axis=0)
        species_names = [species for metric, species in self._rates if metric == "apcer"]
        self._rates[_WORST_APCER] = np.fmax.reduce(
            [self._rates["apcer", species] for species in species_names]
        )

        # Folds have disjoint cardholders, so their counts can be summed.
        def count_cardholders(species: Sequence[str] | None) -> float:
            return sum(_count_species_cardholders(scores, species) for scores, _ in folds)

        self._cardholder_count = sum(len(np.unique(scores.cardholders)) for scores, _ in folds)
        self._sample_sizes = _get_sample_sizes(
            CardholderCounts(
                bona_fide=count_cardholders(None),
                attack=count_cardholders(species_names),
                species={species: count_cardholders([species]) for species in species_names},
                total=self._cardholder_count,
            )
        )
        self._attack_count = sum(int(np.count_nonzero(scores.groups)) for scores, _ in folds)
        self._bona_fide_count = sum(len(scores.groups) for scores, _ in folds) - self._attack_count

    def compute_metrics(self) -> ErrorMetrics:
        """Return every error rate with its interval."""
        rates = {key: self._compute_interval(key) for key in self._rates}
        return _create_metrics(
            rates,
            self._threshold,
            self._bona_fide_count,
            self._attack_count,
            self._cardholder_count,
        )

    def compute_eer(self) -> Rate:
        """Return the EER with its interval."""
        return self._compute_interval(_EER)

    def compute_eer_difference(self, other: "BootstrapEvaluator") -> Rate:
        """Return this EER minus that of `other`, which must have the same cardholders."""
        differences = self._rates[_EER] - other._rates[_EER]
        return compute_percentile_interval(
            float(differences[0]), differences[1:], self._sample_sizes[_EER], (-1.0, 1.0)
        )

    def _compute_interval(self, key: _MetricKey) -> Rate:
        values = self._rates[key]
        return compute_bootstrap_interval(float(values[0]), values[1:], self._sample_sizes[key])


def count_cardholders_by_class(scores: Scores) -> FloatArray:
    """Return the effective number of cardholders with bona fide scores and with attack scores."""
    is_attack = scores.groups > 0
    return np.array(
        [count_effective_cardholders(scores.cardholders[mask]) for mask in (~is_attack, is_attack)]
    )


def compute_pooled_curves(scores: Scores) -> tuple[FloatArray, FloatArray]:
    """Return the APCER of all species pooled, and the BPCER, at every distinct threshold."""
    bin_indices = np.unique(scores.values, return_inverse=True)[1]
    attack_counts: FloatArray = np.bincount(bin_indices, scores.groups > 0).astype(np.float64)
    bona_fide_counts = np.bincount(bin_indices) - attack_counts
    return compute_apcer_curve(attack_counts), compute_bpcer_curve(bona_fide_counts)


def compute_worst_species_curves(scores: Scores) -> tuple[FloatArray, FloatArray]:
    """Return the maximum APCER over species, and the BPCER, at every distinct threshold."""
    distinct_scores, bin_indices = np.unique(scores.values, return_inverse=True)
    bin_count = len(distinct_scores)
    flat_counts = np.bincount(
        scores.groups * bin_count + bin_indices, minlength=(scores.groups.max() + 1) * bin_count
    )
    counts = flat_counts.reshape(-1, bin_count).astype(np.float64)
    return np.fmax.reduce(compute_apcer_curve(counts[1:])), compute_bpcer_curve(counts[0])


def compute_pooled_eer(scores: Scores) -> float:
    """Return the EER of all species pooled, without an interval."""
    return float(compute_eer(*compute_pooled_curves(scores)))


def choose_round_threshold(lower: float, upper: float) -> float:
    """Return a value in (`lower`, `upper`] that is near the midpoint and has few digits."""
    midpoint = lower / 2 + upper / 2
    candidates = (float(f"{midpoint:.{digit_count}g}") for digit_count in range(4, 18))
    return next((candidate for candidate in candidates if lower < candidate <= upper), upper)


def _count_species_cardholders(scores: Scores, species: Sequence[str] | None) -> float:
    """Return the effective number of cardholders with any of `species`. None selects bona fide."""
    groups = [0]
    if species is not None:
        groups = [group for group, name in enumerate(scores.species, 1) if name in species]
    return count_effective_cardholders(scores.cardholders[np.isin(scores.groups, groups)])


def _bootstrap_fold(
    scores: Scores, threshold: float | None, seed: int
) -> tuple[float, dict[_MetricKey, FloatArray]]:
    """Return the threshold used, and each metric's point estimate followed by its resamples."""
    distinct_scores, bin_indices = np.unique(scores.values, return_inverse=True)
    if threshold is None:
        edge_index = find_eer_edge(*compute_pooled_curves(scores))
        padded_scores = np.concatenate(
            [
                distinct_scores[:1] - 1,
                distinct_scores,
                np.nextafter(distinct_scores[-1:] + 1, np.inf),
            ]
        )
        threshold = choose_round_threshold(*padded_scores[edge_index : edge_index + 2].tolist())
    groups = np.flatnonzero(np.bincount(scores.groups)).tolist()
    bona_fide_rows, *species_rows = (np.flatnonzero(scores.groups == group) for group in groups)
    species_names = [scores.species[group - 1] for group in groups[1:]]

    def compute_exact_histogram(rows: IntArray) -> FloatArray:
        return np.bincount(bin_indices[rows], minlength=len(distinct_scores)).astype(np.float64)

    bootstrap = ClusterBootstrap(scores, threshold, seed)
    estimates, resamples = (
        _compute_rates(
            count_rows(bona_fide_rows),
            zip(species_names, map(count_rows, species_rows), strict=True),
            threshold_index,
        )
        for count_rows, threshold_index in (
            (compute_exact_histogram, int(np.searchsorted(distinct_scores, threshold))),
            (bootstrap.compute_histograms, bootstrap.threshold_index),
        )
    )
    return threshold, {key: np.append(estimates[key], resamples[key]) for key in estimates}


def _compute_rates(
    bona_fide_counts: FloatArray,
    species_counts: Iterable[tuple[str, FloatArray]],
    threshold_index: int,
) -> dict[_MetricKey, FloatArray]:
    """Compute every metric from histograms with shape [..., bin]. Undefined rates are NaN."""
    bpcer = compute_bpcer_curve(bona_fide_counts)
    attack_counts, worst_apcer = np.zeros_like(bona_fide_counts), np.full_like(bpcer, np.nan)
    rates = {_BPCER: bpcer[..., threshold_index]}
    for species, counts in species_counts:
        apcer = compute_apcer_curve(counts)
        attack_counts, worst_apcer = attack_counts + counts, np.fmax(worst_apcer, apcer)
        rates["apcer", species] = apcer[..., threshold_index].copy()
    for limit_name, max_apcer in APCER_LIMITS.items():
        rates["bpcer_at_apcer", limit_name] = compute_bpcer_at_apcer(worst_apcer, bpcer, max_apcer)
    rates[_WORST_APCER] = worst_apcer[..., threshold_index]
    rates[_EER] = compute_eer(compute_apcer_curve(attack_counts), bpcer)
    return rates


def _get_sample_sizes(cardholders: CardholderCounts) -> dict[_MetricKey, float]:
    """Return the effective sample size of each metric."""
    smaller_class_size = min(cardholders.bona_fide, cardholders.attack)
    return {
        _EER: smaller_class_size,
        _BPCER: cardholders.bona_fide,
        _WORST_APCER: min(filter(None, cardholders.species.values())),
        **{("apcer", species): count for species, count in cardholders.species.items()},
        **{("bpcer_at_apcer", limit_name): smaller_class_size for limit_name in APCER_LIMITS},
    }


def _create_metrics(
    rates: Mapping[_MetricKey, Rate],
    threshold: float,
    bona_fide_count: int,
    attack_count: int,
    cardholder_count: int,
) -> ErrorMetrics:
    return ErrorMetrics(
        eer=rates[_EER].value,
        eer_interval=rates[_EER].interval,
        threshold=threshold,
        bpcer=rates[_BPCER],
        apcer={species: rate for (metric, species), rate in rates.items() if metric == "apcer"},
        apcer_worst=rates[_WORST_APCER],
        bpcer_at_apcer={name: rates["bpcer_at_apcer", name] for name in APCER_LIMITS},
        bona_fide=bona_fide_count,
        attacks=attack_count,
        cardholders=cardholder_count,
    )
