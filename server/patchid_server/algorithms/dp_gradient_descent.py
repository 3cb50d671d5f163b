"""Differentially private gradient descent, which `--epsilon` selects.

It is full-batch DP-SGD (Abadi et al., CCS 2016) with the cardholder as the privacy unit and tail
averaging, in the coordinates of public axes. The noisy cardholder counts select the variant:

- With few cardholders, noise dominates the second moments. If most cardholders have both classes,
  the head starts at the mean of their own Newton steps, and a few gradient steps refine it.
- Otherwise it starts at zero, with noisy second moments as a preconditioner, and uses momentum.

The server only post-processes noisy sums, so privacy does not depend on this module.

The training split's budget goes to the statistics, the start or the moments, and the gradients. The
validation and test splits are disjoint from it, so each has the whole budget.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from patchid_common.arrays import FloatArray
from patchid_common.config.splits import CLASS_NAMES, SPLIT_NAMES, TRAIN
from patchid_common.errors import PatchIDError
from patchid_common.metrics import curves
from patchid_common.metrics.augmentations import compute_augmentation_rates
from patchid_common.metrics.evaluator import CardholderCounts, ErrorMetrics, evaluate_histograms
from patchid_common.metrics.histograms import COARSE_BIN_COUNT, COARSE_BIN_EDGES
from patchid_common.model import calibration
from patchid_common.model.limits import QUALITY_AXES, QUALITY_BIN_COUNT, WIDTH_AXIS
from patchid_common.model.metadata import PRIVATE_STRATEGY
from patchid_common.model.model_file import Model
from patchid_common.privacy.accounting import DPGuarantee
from patchid_common.protocol import requests
from patchid_common.protocol.config import TrainingConfig
from patchid_common.protocol.replies import NoisyScores, Reply
from patchid_common.protocol.requests import (
    AUGMENTATION_WEIGHT,
    CARDHOLDER_WEIGHT,
    PATCH_WEIGHT,
    RequestType,
)
from patchid_common.protocol.schedule import Schedule
from patchid_server.aggregation.aggregator import Aggregator
from patchid_server.algorithms.base import Algorithm, configure_augmentations
from patchid_server.algorithms.lbfgs import CENTRALIZED_LBFGS
from patchid_server.algorithms.public_axes import load_public_axes, load_public_probes
from patchid_server.algorithms.results import (
    DataSummary,
    HeadSnapshot,
    ModelEvaluation,
    SelectedHead,
    TrainedModel,
    select_required_traits,
)

# These were tuned on specimens and public photos, and never on a federation's data.
DEFAULT_ROUNDS = 20
STATISTICS_BUDGET_FRACTION, MOMENTS_BUDGET_FRACTION = 0.08, 0.22
RECOUNT_BUDGET_FRACTIONS = (0.2, 0.35)
LEARNING_RATE, MOMENTUM = 10.0, 0.8
NOISE_DAMPING, MEAN_DAMPING = 0.3, 0.05
WARM_START_ROUNDS, WARM_START_SCALE, WARM_START_LEARNING_RATE = 6, 25.0, 3.0
WARM_START_BUDGET_FRACTION = 0.65
"""The warm start's fraction of the budget that remains after the statistics."""
WARM_START_MAX_SIGNAL_TO_NOISE = 65
"""The cardholder count over the noise of a count that spends the whole budget. Above it, the
preconditioner gives lower error rates than the warm start."""

_SUBDIVISION_COUNT = 8
_FINE_EDGES = np.linspace(0, COARSE_BIN_EDGES[-1], _SUBDIVISION_COUNT * COARSE_BIN_COUNT + 1)
"""Each coarse bin's count is spread evenly over its subdivisions."""


class _Accountant:
    """Requests noisy sums, and tracks the fraction of each split's budget that they spend."""

    def __init__(self, aggregator: Aggregator, config: TrainingConfig) -> None:
        assert config.privacy
        self.aggregator, self._privacy = aggregator, config.privacy
        self.spent_fractions = np.zeros(len(SPLIT_NAMES))

    def release_sum[ReplyT: Reply](
        self, request: requests.Request[ReplyT], config: TrainingConfig, budget_fraction: float = 1
    ) -> tuple[ReplyT, float]:
        """Return the aggregate, and the standard deviation of the noise on each of its values."""
        multiplier = (budget_fraction * self._privacy.site_budget_mu_squared) ** -0.5
        self.spent_fractions[request.split] += budget_fraction
        reply = self.aggregator.broadcast_and_aggregate(request, config, multiplier)
        return reply, request.sensitivity * self.min_noise_std / budget_fraction**0.5

    @property
    def min_noise_std(self) -> float:
        """The noise on a sum with a sensitivity of 1 that spends the whole budget."""
        return float(np.sqrt(self.aggregator.site_count / self._privacy.site_budget_mu_squared))

    def compute_guarantee(self, site_overlap: int) -> DPGuarantee:
        """Return the guarantee after the test release, at the larger of both site counts."""
        mu_squared = max(self.spent_fractions.max(), 1) * self._privacy.site_budget_mu_squared
        site_count = max(site_overlap, self._privacy.sites_per_cardholder)
        return self._privacy.compose(mu_squared, site_count)


class _CardholderEstimate(NamedTuple):
    """Noisy counts of training cardholders, each with independent noise of `noise_std`."""

    counts: FloatArray
    """The number of cardholders with only bona fide photos, with only attacks, and with both."""
    noise_std: float

    @property
    def class_counts(self) -> FloatArray:
        return np.asarray(self.counts[:2] + self.counts[2])

    @property
    def class_noise_std(self) -> float:
        return float(np.sqrt(2) * self.noise_std)

    @property
    def total(self) -> float:
        """The sum of `counts`, at least twice its noise's standard deviation, for safe division."""
        return float(max(self.counts.sum(), 2 * np.sqrt(3) * self.noise_std))

    def compute_class_balance(self) -> tuple[FloatArray, float]:
        """Return the class weights and the total weight. Insignificant imbalance is ignored."""
        sizes = np.maximum(self.class_counts, 2 * self.class_noise_std)
        if np.ptp(sizes) < 2 * self.class_noise_std:
            sizes = np.full(2, sizes.mean())
        return sizes.min() / sizes, min(self.total, 2 * sizes.min())

    def prefers_warm_start(self, min_noise_std: float) -> bool:
        """Return whether the smaller class is small, and two thirds of it have both classes."""
        is_paired = self.counts[2] > max(2 * self.counts[:2].min(), self.noise_std)
        max_count = WARM_START_MAX_SIGNAL_TO_NOISE * min_noise_std
        return bool(is_paired and self.class_counts.min() < max_count)


class _DescentConfig(NamedTuple):
    basis: FloatArray
    initial_heads: FloatArray
    rounds: int
    learning_rate: float
    momentum: float


@dataclass(frozen=True, kw_only=True)
class DPGradientDescent(Algorithm):
    step = RequestType.NOISY_STEP
    name: str = PRIVATE_STRATEGY
    description: str = (
        "full-batch DP-SGD, clipped for each cardholder, with either a one-shot warm start or a "
        "noisy preconditioner and momentum"
    )
    rounds: int = DEFAULT_ROUNDS
    has_both_classes: bool = False
    """Whether both classes are known to be present before training, as in a simulation."""

    @property
    def centralized(self) -> Algorithm:
        return CENTRALIZED_LBFGS

    def train(self, aggregator: Aggregator, config: TrainingConfig) -> TrainedModel:
        accountant = _Accountant(aggregator, config)
        flags = aggregator.broadcast_and_aggregate(requests.PreflightRequest(), config)
        config = configure_augmentations(aggregator, config, flags)
        summary, estimate = self._release_statistics(accountant, config, bool(flags.synthetic[0]))
        if estimate.prefers_warm_start(accountant.min_noise_std):
            descent = _release_warm_start(accountant, config, estimate, self.rounds)
        else:
            descent = _release_preconditioner(accountant, config, self.rounds)
        head = _run_gradient_descent(accountant, config, estimate, descent)
        selected = _validate_head(accountant, config, head)
        guarantee = accountant.compute_guarantee(config.overlap.any)
        return self._build_model(aggregator, config, selected, summary, guarantee)

    def train_on_fixed_split(
        self, aggregator: Aggregator, config: TrainingConfig, summary: DataSummary
    ) -> TrainedModel:
        aggregator.schedule = self.schedule
        return replace(self, has_both_classes=True).train(aggregator, config)

    def evaluate_trained(
        self, aggregator: Aggregator, trained: TrainedModel, previous: Model | None
    ) -> tuple[ModelEvaluation, ModelEvaluation | None]:
        """A previous model takes half of the test split's budget."""
        config, fraction = trained.config, 0.5 if previous else 1
        baseline = _evaluate_model(aggregator, config, previous, fraction) if previous else None
        delivery = requests.NoisyDeliveryRequest
        return _evaluate_model(aggregator, config, trained.model, fraction, delivery), baseline

    @classmethod
    def evaluate_models(
        cls, aggregator: Aggregator, config: TrainingConfig, models: Sequence[Model]
    ) -> list[ModelEvaluation]:
        """The models divide the test split's budget equally."""
        aggregator.schedule = Schedule(step=RequestType.NOISY_GIVEN_MODEL, rounds=len(models))
        flags = aggregator.broadcast_and_aggregate(requests.PreflightRequest(), config)
        config = configure_augmentations(aggregator, config, flags)
        return [_evaluate_model(aggregator, config, model, 1 / len(models)) for model in models]

    def _release_statistics(
        self, accountant: _Accountant, config: TrainingConfig, is_synthetic: bool
    ) -> tuple[DataSummary, _CardholderEstimate]:
        statistics, noise_std = accountant.release_sum(
            requests.NoisyStatisticsRequest(), config, STATISTICS_BUDGET_FRACTION
        )
        estimate = _CardholderEstimate(
            statistics.cardholders / CARDHOLDER_WEIGHT, noise_std / CARDHOLDER_WEIGHT
        )
        if not self.has_both_classes:
            estimate = _require_both_classes(accountant, config, estimate)
        counts = estimate.class_counts
        # Noise exceeds 3 standard deviations in 1 count of 740. The many width bins need 3.5.
        quality_counts = np.zeros((len(QUALITY_AXES), QUALITY_BIN_COUNT))
        quality_counts[WIDTH_AXIS] = statistics.widths * (statistics.widths > 3.5 * noise_std)
        missing_fractions = (statistics.missing_traits - 2 * noise_std) / estimate.total
        summary = DataSummary(
            species=tuple(compress(config.species_and_other, statistics.species > 3 * noise_std)),
            synthetic=is_synthetic,
            quality_counts=quality_counts,
            required_traits=select_required_traits(missing_fractions),
            cardholders=(max(round(counts[0]), 0), max(round(counts[1]), 0)),
        )
        return summary, estimate


def _release_warm_start(
    accountant: _Accountant, config: TrainingConfig, estimate: _CardholderEstimate, max_rounds: int
) -> _DescentConfig:
    axes = load_public_axes(config.recipe)
    budget_fraction = WARM_START_BUDGET_FRACTION * (1 - accountant.spent_fractions[TRAIN])
    request = requests.NoisyLocalStepRequest(basis=axes)
    reply, _ = accountant.release_sum(request, config, budget_fraction)
    heads = WARM_START_SCALE * reply.step / max(estimate.counts[2], 2 * estimate.noise_std)
    rounds = min(WARM_START_ROUNDS, max_rounds)
    return _DescentConfig(axes, heads, rounds, WARM_START_LEARNING_RATE, momentum=0)


def _release_preconditioner(
    accountant: _Accountant, config: TrainingConfig, rounds: int
) -> _DescentConfig:
    axes = load_public_axes(config.recipe)
    moments, noise_std = accountant.release_sum(
        requests.NoisyMomentsRequest(basis=axes), config, MOMENTS_BUDGET_FRACTION
    )
    basis = _compute_preconditioner(moments.moments, noise_std) @ axes
    return _DescentConfig(basis, np.zeros((1, len(basis))), rounds, LEARNING_RATE, MOMENTUM)


def _run_gradient_descent(
    accountant: _Accountant,
    config: TrainingConfig,
    estimate: _CardholderEstimate,
    descent: _DescentConfig,
) -> FloatArray:
    """Spend the rest of the training budget on gradient steps, and return the head."""
    class_weights, total_weight = estimate.compute_class_balance()
    budget_fraction = (1 - accountant.spent_fractions[TRAIN]) / descent.rounds
    heads, velocity, iterates = descent.initial_heads, np.zeros_like(descent.initial_heads), []
    for _ in range(descent.rounds):
        request = requests.NoisyStepRequest(
            heads=heads, class_weights=class_weights, basis=descent.basis
        )
        reply, _ = accountant.release_sum(request, config, budget_fraction)
        velocity = descent.momentum * velocity + reply.gradient / total_weight
        iterates.append(heads := heads - descent.learning_rate * velocity)
    # Tail averaging: the mean of the later iterates has less noise than the last one.
    return np.asarray(np.mean(iterates[descent.rounds // 2 :], axis=0)[0] @ descent.basis)


def _validate_head(
    accountant: _Accountant, config: TrainingConfig, head: FloatArray
) -> SelectedHead:
    request = requests.NoisyValidationRequest(heads=head[None])
    scores, noise_std = accountant.release_sum(request, config)
    patches, _ = _denoise_histograms(scores.patches / PATCH_WEIGHT, noise_std / PATCH_WEIGHT)
    documents, rate_std = _denoise_histograms(scores.documents, noise_std)
    threshold = _select_threshold(documents, rate_std)
    if config.copies:
        # The sample size that would measure a rate of 0.1 as precisely without noise.
        equivalent_size = 1 / (1 / documents.sum(axis=1).min() + rate_std**2 / (0.1 * 0.9))
        (attacks,), _ = _denoise_histograms(scores.augmented_attacks, noise_std)
        threshold = calibration.estimate_regularized_threshold(
            documents[0], attacks, _FINE_EDGES, max(equivalent_size, 1)
        )
    cardholders = _bound_cardholder_counts(scores, noise_std, config)
    rates = calibration.compute_validation_rates(
        patches, documents, cardholders, _FINE_EDGES, threshold, rate_std
    )
    aggregator, probes = accountant.aggregator, load_public_probes(config.recipe)
    snapshot = HeadSnapshot(head, aggregator.round_count, aggregator.byte_count)
    return SelectedHead([snapshot], 0, threshold, rates, probes=probes)


def _evaluate_model(
    aggregator: Aggregator,
    config: TrainingConfig,
    model: Model,
    budget_fraction: float,
    request_class: type[requests.NoisyEvaluationRequest] = requests.NoisyEvaluationRequest,
) -> ModelEvaluation:
    scores, noise_std = _Accountant(aggregator, config).release_sum(
        request_class(**model.to_arrays()), config.attach_model(model.description), budget_fraction
    )
    bona_fide, attack = class_counts = _bound_cardholder_counts(scores, noise_std, config)
    total = round(max(bona_fide, attack))
    cardholders = CardholderCounts(bona_fide, attack, {"any species": attack}, total)

    def evaluate_level(histograms: FloatArray, weight: float) -> ErrorMetrics:
        counts, rate_std = _denoise_histograms(histograms / weight, noise_std / weight)
        threshold = model.description.threshold
        return evaluate_histograms(counts, _FINE_EDGES, cardholders, threshold, rate_std)

    augmented = compute_augmentation_rates(
        scores.augmentation_errors / AUGMENTATION_WEIGHT,
        class_counts,
        noise_std / AUGMENTATION_WEIGHT,
    )
    patch = evaluate_level(scores.patches, PATCH_WEIGHT)
    document = evaluate_level(scores.documents, 1)
    return ModelEvaluation(model, patch, document, augmented if config.copies else {})


def _require_both_classes(
    accountant: _Accountant, config: TrainingConfig, estimate: _CardholderEstimate
) -> _CardholderEstimate:
    """Count the classes again, with more budget, while one is indistinguishable from zero.

    Gaussian releases also compose when their noise is chosen adaptively. Under 1% of the trainings
    that lack a class pass these thresholds.
    """
    for budget_fraction in RECOUNT_BUDGET_FRACTIONS:
        if estimate.class_counts.min() > 3 * estimate.class_noise_std:
            break
        request = requests.NoisyClassCountsRequest()
        recount, recount_std = accountant.release_sum(request, config, budget_fraction)
        precisions = np.array([estimate.noise_std, recount_std / CARDHOLDER_WEIGHT]) ** -2
        counts = [estimate.counts, recount.cardholders / CARDHOLDER_WEIGHT]
        estimate = _CardholderEstimate(
            np.average(counts, axis=0, weights=precisions), float(precisions.sum() ** -0.5)
        )
    if estimate.class_counts.min() <= 2.5 * estimate.class_noise_std:
        raise PatchIDError(
            f"The noisy count of cardholders with {CLASS_NAMES[estimate.class_counts.argmin()]} "
            "photos is not significantly above zero. A detector needs both classes. Add such "
            "cardholders, or train with a larger --epsilon.",
            code="class-missing",
        )
    return estimate


def _bound_cardholder_counts(
    scores: NoisyScores, noise_std: float, config: TrainingConfig
) -> FloatArray:
    """Per class, subtract two standard deviations from the count and divide by the site overlap."""
    counts = scores.documents.sum(axis=1) - 2 * noise_std * np.sqrt(COARSE_BIN_COUNT)
    return np.asarray(np.maximum(counts / (config.overlap.bona_fide, config.overlap.attack), 1))


def _compute_preconditioner(moments: FloatArray, noise_std: float) -> FloatArray:
    """Compute a damped whitening, which shrinks only directions with variance above the noise."""
    variances, axes = np.linalg.eigh((moments + moments.T) / 2)
    variances = variances.clip(0)
    # Symmetrizing halves the noise variance. By Wigner's semicircle law, the eigenvalues of such a
    # matrix reach 2 * sqrt(size) times the standard deviation of an entry.
    max_noise_eigenvalue = noise_std * np.sqrt(2 * len(moments))
    damping = NOISE_DAMPING * max_noise_eigenvalue + MEAN_DAMPING * variances.mean()
    gains = (variances + damping) ** -0.5
    # Normalizing preserves the mean squared norm of a patch's coordinates, and so the step size.
    return np.asarray((axes * gains).T / np.sqrt(np.average(gains**2, weights=variances)))


def _select_threshold(documents: FloatArray, rate_std: float) -> float:
    """Return the threshold nearest to 0.5 at which APCER and BPCER are equal within their noise."""
    gap = np.abs(np.subtract(*curves.compute_error_curves(documents)))
    candidates = _FINE_EDGES[gap <= gap.min() + 2 * rate_std]
    return float(candidates[np.argmin(np.abs(candidates - 0.5))])


def _denoise_histograms(noisy: FloatArray, noise_std: float) -> tuple[FloatArray, float]:
    """Return histograms [class, fine bin], and the standard deviation of a rate read from them.

    Each is the Euclidean projection onto the simplex: the nearest non-negative histogram with the
    same total.
    """
    totals = np.maximum(noisy.sum(axis=1, keepdims=True), 1)
    partial_sums = np.cumsum(-np.sort(-noisy), axis=1)
    offsets = (partial_sums - totals) / np.arange(1, COARSE_BIN_COUNT + 1)
    projected = (noisy - offsets.max(axis=1, keepdims=True)).clip(0)
    counts = np.repeat(projected / _SUBDIVISION_COUNT, _SUBDIVISION_COUNT, axis=1)
    # A rate is a sum over about half of the bins.
    return counts, float(noise_std * np.sqrt(COARSE_BIN_COUNT / 2) / totals.min())
