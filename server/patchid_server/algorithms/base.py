"""The interface of a training algorithm, with the steps that all non-private algorithms share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, starmap
from typing import ClassVar

import numpy as np

from patchid_common.arrays import FloatArray
from patchid_common.config.recipe import Recipe
from patchid_common.config.splits import CLASS_NAMES, SPLIT_NAMES, TEST
from patchid_common.errors import PatchIDError
from patchid_common.io.console import logger
from patchid_common.metrics.augmentations import compute_augmentation_rates
from patchid_common.metrics.evaluator import CardholderCounts, evaluate_histograms
from patchid_common.metrics.histograms import insert_threshold_edge
from patchid_common.metrics.intervals import PairedComparison, compute_effective_sample_size
from patchid_common.model.calibration import estimate_quality_limits
from patchid_common.model.limits import WIDTH_AXIS, QualityLimits, compute_typical_widths
from patchid_common.model.metadata import ModelMetadata
from patchid_common.model.model_file import Model
from patchid_common.model.whitening import Whitening
from patchid_common.privacy.accounting import DPGuarantee
from patchid_common.protocol import requests
from patchid_common.protocol.config import TrainingConfig
from patchid_common.protocol.replies import StoreFlags
from patchid_common.protocol.requests import RequestType
from patchid_common.protocol.schedule import Schedule
from patchid_server.aggregation.aggregator import Aggregator
from patchid_server.algorithms.results import (
    DataSummary,
    ModelEvaluation,
    SelectedHead,
    TrainedModel,
    select_required_traits,
)


@dataclass(frozen=True, kw_only=True)
class Algorithm(ABC):
    """Trains and evaluates a head through an aggregator.

    To add an algorithm, subclass this or `NonPrivateAlgorithm`, and list an instance in
    `registry.ALGORITHMS`.
    """

    step: ClassVar[RequestType]
    """The request that each training round sends."""
    name: str
    description: str
    """The method in standard terms, for model files and reports."""
    rounds: int
    """The maximum number of training rounds."""

    @property
    @abstractmethod
    def centralized(self) -> Algorithm:
        """The non-private baseline that this algorithm approximates, to run with one site."""

    @property
    def relays_flower_messages(self) -> bool:
        """Whether the sites receive a Flower strategy's messages unchanged."""
        return False

    @property
    def schedule(self) -> Schedule:
        return Schedule(step=self.step, rounds=self.rounds)

    @abstractmethod
    def train(self, aggregator: Aggregator, config: TrainingConfig) -> TrainedModel:
        """Run every round before the test. `aggregator.schedule` must be set."""

    @abstractmethod
    def train_on_fixed_split(
        self, aggregator: Aggregator, config: TrainingConfig, summary: DataSummary
    ) -> TrainedModel:
        """Train in a simulation, where `config` already has its split and class counts."""

    @abstractmethod
    def evaluate_trained(
        self, aggregator: Aggregator, trained: TrainedModel, previous: Model | None
    ) -> tuple[ModelEvaluation, ModelEvaluation | None]:
        """Evaluate `previous`, then deliver and evaluate the new model. Return (new, previous)."""

    @classmethod
    @abstractmethod
    def evaluate_models(
        cls, aggregator: Aggregator, config: TrainingConfig, models: Sequence[Model]
    ) -> list[ModelEvaluation]:
        """Evaluate existing models on the sites' test splits, as a separate job."""

    def _build_model(
        self,
        aggregator: Aggregator,
        config: TrainingConfig,
        selected: SelectedHead,
        summary: DataSummary,
        privacy: DPGuarantee | None = None,
    ) -> TrainedModel:
        widths = compute_typical_widths(summary.quality_counts[WIDTH_AXIS])
        limits = QualityLimits.create_default(widths, "document" in summary.required_traits)
        if config.copies:
            limits = estimate_quality_limits(
                limits, summary.quality_counts, selected.by_quality, selected.threshold
            )
        metadata = ModelMetadata(
            recipe=config.recipe,
            threshold=selected.threshold,
            validation=selected.rates,
            strategy=self.name,
            algorithm=self.description,
            penalty=selected.penalty,
            species=summary.species,
            photos=dict(zip(SPLIT_NAMES, config.photos, strict=False)),
            cardholders=summary.cardholders,
            synthetic=summary.synthetic,
            card_widths=widths,
            needs=summary.required_traits,
            limits=limits,
            copies=config.copies,
            told_species=selected.probe_species,
            privacy=privacy,
            origin=aggregator.create_provenance(config),
        )
        model = Model(selected.snapshots[-1].head, metadata, selected.probes)
        return TrainedModel(model, config, selected.snapshots)


class NonPrivateAlgorithm(Algorithm):
    """Works on exact aggregates. A subclass implements `fit_head` and `centralized`."""

    @abstractmethod
    def fit_head(self, aggregator: Aggregator, config: TrainingConfig) -> SelectedHead:
        """Run the training rounds, and select a head and a threshold on the validation split."""

    def train(self, aggregator: Aggregator, config: TrainingConfig) -> TrainedModel:
        """Collect the dataset statistics, fix the split, and fit the model."""
        statistics = aggregator.broadcast_and_aggregate(requests.StatisticsRequest(), config)
        photo_count = max(statistics.photos[0, 0].sum(), 1)
        summary = DataSummary(
            species=tuple(compress(config.species_and_other, statistics.species)),
            synthetic=bool(statistics.synthetic[0]),
            quality_counts=statistics.quality,
            required_traits=select_required_traits(statistics.missing_traits / photo_count),
        )
        try:
            config = config.select_split(statistics.photos)
        except PatchIDError as error:
            hint = "Deployed sites withhold small groups, which `patchid client status` reports."
            raise PatchIDError(f"{error} {hint}", code=error.code) from None
        config = configure_augmentations(aggregator, config, statistics)
        selected = self.fit_head(aggregator, config)
        if config.copies and not selected.probes:
            moments = aggregator.broadcast_and_aggregate(requests.MomentsRequest(), config)
            selected = selected.add_probes_from_moments(
                config, moments, Whitening.from_moments(moments.moments)
            )
        return self._build_model(aggregator, config, selected, summary)

    def train_on_fixed_split(
        self, aggregator: Aggregator, config: TrainingConfig, summary: DataSummary
    ) -> TrainedModel:
        aggregator.schedule = self.schedule
        return self._build_model(aggregator, config, self.fit_head(aggregator, config), summary)

    def evaluate_trained(
        self, aggregator: Aggregator, trained: TrainedModel, previous: Model | None
    ) -> tuple[ModelEvaluation, ModelEvaluation | None]:
        *baseline, evaluation = _evaluate_in_one_round(
            aggregator, trained.config, trained.model, previous, requests.DeliveryRequest
        )
        return evaluation, next(iter(baseline), None)

    @classmethod
    def evaluate_models(
        cls, aggregator: Aggregator, config: TrainingConfig, models: Sequence[Model]
    ) -> list[ModelEvaluation]:
        aggregator.schedule = Schedule(step=RequestType.GIVEN_MODEL, rounds=len(models))
        statistics = aggregator.broadcast_and_aggregate(requests.StatisticsRequest(), config)
        config = configure_augmentations(aggregator, config, statistics)
        config = config.set_class_counts(statistics.photos)
        for class_name, count in zip(CLASS_NAMES, config.photos[TEST], strict=True):
            if not count:
                raise PatchIDError(
                    f"The test split has no {class_name} photo. Error rates need both classes.",
                    code="class-missing",
                )
        return [_evaluate_in_one_round(aggregator, config, model)[0] for model in models]


def configure_augmentations(
    aggregator: Aggregator, config: TrainingConfig, flags: StoreFlags
) -> TrainingConfig:
    """Enable augmentations if every site has them."""
    site_count = round(flags.unaugmented[0])
    if aggregator.log_progress:
        warn_missing_augmentations(config.recipe, site_count)
    return config.model_copy(update={"copies": not site_count})


def warn_missing_augmentations(recipe: Recipe, site_count: int) -> None:
    if site_count and recipe.has_augmentations:
        logger.warning(
            f"Training without augmentations, which the stores of {site_count} site(s) lack. "
            "Prepare those stores again, or the model may accept resized or dimmed attacks."
        )


def _evaluate_in_one_round(
    aggregator: Aggregator,
    config: TrainingConfig,
    model: Model,
    previous: Model | None = None,
    request_class: type[requests.EvaluationRequest] = requests.EvaluationRequest,
) -> list[ModelEvaluation]:
    """Return the evaluation of `previous`, if any, and then that of `model`."""
    scores = aggregator.broadcast_and_aggregate(
        request_class.from_models(model, previous),
        config.attach_model(model.description, previous.description if previous else None),
    )

    def count_cardholders(histograms: FloatArray, squares: FloatArray) -> CardholderCounts:
        """Return lower bounds, since one cardholder may be counted at several sites."""
        totals, overlap, size = (
            histograms.sum(axis=1),
            config.overlap,
            compute_effective_sample_size,
        )
        species = zip(config.species_and_other, totals[1:], squares[1:-1], strict=True)
        return CardholderCounts(
            bona_fide=size(totals[0], squares[0], overlap.bona_fide),
            attack=size(totals[1:].sum(), squares[-1], overlap.attack),
            species={name: size(total, square, overlap.attack) for name, total, square in species},
            total=math.ceil(scores.cardholder_count[0] / overlap.any),
        )

    patch_counts = count_cardholders(scores.patches[0], scores.squared_counts[0])
    document_counts = count_cardholders(scores.documents[0], scores.squared_counts[1])
    class_counts = np.array([document_counts.bona_fide, document_counts.attack])

    def evaluate_row(row: int, row_model: Model) -> ModelEvaluation:
        edges = insert_threshold_edge(threshold := row_model.description.threshold)
        better_count, worse_count = map(round, scores.paired_counts[row].tolist())
        return ModelEvaluation(
            row_model,
            evaluate_histograms(scores.patches[row], edges, patch_counts, threshold),
            evaluate_histograms(scores.documents[row], edges, document_counts, threshold),
            compute_augmentation_rates(scores.augmentation_errors[row], class_counts),
            scores.unassessed[row],
            PairedComparison.from_counts(better_count, worse_count, config.overlap.any),
        )

    return list(starmap(evaluate_row, enumerate([previous, model] if previous else [model])))
