"""Evaluates trained models on the pooled test split, which only a simulation can access."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Self

import numpy as np

from patchid_client.training.dataset import FeatureDataset
from patchid_client.training.evaluation import count_augmented_test_errors
from patchid_common.config.splits import TEST, SplitRule
from patchid_common.io.tables import escape_formula
from patchid_common.metrics.augmentations import AugmentationRates, compute_augmentation_rates
from patchid_common.metrics.curves import compute_bpcer_at_apcer
from patchid_common.metrics.evaluator import (
    APCER_LIMITS,
    BootstrapEvaluator,
    compute_pooled_eer,
    compute_worst_species_curves,
    count_cardholders_by_class,
)
from patchid_common.metrics.scores import Scores, sigmoid
from patchid_common.model.model_file import Model
from patchid_common.protocol.config import TrainingConfig
from patchid_server.algorithms.results import RunResult, TrainedModel
from patchid_server.reporting.results import AblationResult, MethodResult, ProgressPoint

EER_MATCH_TOLERANCE = 0.005
"""A method matches the centralized baseline if its patch EER is at most this much higher."""
_DET_APCERS = np.union1d(sigmoid(np.linspace(-5.3, 1.4, 60)), list(APCER_LIMITS.values()))


def has_both_test_classes(dataset: FeatureDataset, split_rule: SplitRule) -> bool:
    """Return whether the test split contains both bona fide and attack photos."""
    test_photos = dataset.get_split_photos(TEST, split_rule)
    return len({photo.labels.is_attack for photo in test_photos}) == 2


def compute_test_scores(dataset: FeatureDataset, config: TrainingConfig, model: Model) -> Scores:
    """Score the patches of the test split with the head of `model`."""
    return dataset.compute_scores(TEST, config, model.head[None])[0]


@dataclass(frozen=True)
class PooledEvaluation:
    """Evaluates each fold's model on that fold's test split of `test_dataset`."""

    fold_models: Sequence[TrainedModel]
    test_dataset: FeatureDataset

    @cached_property
    def scores(self) -> dict[str, list[Scores]]:
        """The scores of each fold, for the levels "patch" and "document"."""
        all_species = {"species": self.test_dataset.store.species}
        patch_scores = [
            compute_test_scores(
                self.test_dataset, trained.config.model_copy(update=all_species), trained.model
            )
            for trained in self.fold_models
        ]
        document_scores = [scores.fuse_patches() for scores in patch_scores]
        return {"patch": patch_scores, "document": document_scores}

    @cached_property
    def evaluators(self) -> dict[str, BootstrapEvaluator]:
        """An evaluator over all folds, for the levels "patch" and "document"."""
        thresholds = [trained.model.description.threshold for trained in self.fold_models]
        return {
            level: BootstrapEvaluator(list(zip(fold_scores, thresholds, strict=True)))
            for level, fold_scores in self.scores.items()
        }

    def summarize(self) -> MethodResult:
        """Compute the error rates and DET curves, without communication costs."""
        metadata = self.fold_models[0].model.description
        return MethodResult(
            patch=self.evaluators["patch"].compute_metrics(),
            document=self.evaluators["document"].compute_metrics(),
            exchanges=0,
            bytes=0,
            strategy=metadata.strategy,
            algorithm=metadata.algorithm,
            penalty=metadata.penalty,
            det={level: _compute_det_curve(scores) for level, scores in self.scores.items()},
        )

    def summarize_federated(
        self, fold_results: Sequence[RunResult], centralized: Self | None
    ) -> MethodResult:
        """Extend `summarize` with communication costs and the EER gap to `centralized`."""
        method = self.summarize()
        method.exchanges = max(result.round_count for result in fold_results)
        method.bytes = max(result.byte_count for result in fold_results)
        method.histogram_eer = {
            "patch": float(np.mean([result.test.patch.eer for result in fold_results])),
            "document": float(np.mean([result.test.document.eer for result in fold_results])),
        }
        method.progress = self._compute_learning_curve()
        if centralized:
            method.above_centralized = {
                level: evaluator.compute_eer_difference(centralized.evaluators[level])
                for level, evaluator in self.evaluators.items()
            }
            centralized_eer = method.patch.eer - method.above_centralized["patch"].value
            target_eer = centralized_eer + EER_MATCH_TOLERANCE
            # Only the final run of points counts, since the EER can pass the target by chance.
            matching_points = takewhile(
                lambda point: point.patch_eer <= target_eer, reversed(method.progress)
            )
            method.exchanges_to_match = min(
                (point.exchanges for point in matching_points), default=None
            )
        method.progress.append(
            ProgressPoint(
                exchanges=method.exchanges, bytes=method.bytes, patch_eer=method.patch.eer
            )
        )
        return method

    def compute_augmented_rates(self) -> dict[str, AugmentationRates]:
        """Compute the error rates on augmented test photos, by augmentation type."""
        error_counts = [
            count_augmented_test_errors(self.test_dataset, trained.config, trained.model)
            for trained in self.fold_models
        ]
        cardholder_counts = list(map(count_cardholders_by_class, self.scores["document"]))
        return compute_augmentation_rates(
            np.sum(error_counts, axis=0), np.sum(cardholder_counts, axis=0)
        )

    def compare_with_federated(self, federated: Self) -> AblationResult:
        """Compare the EERs with those of `federated`, which must use the same test photos."""
        patch, document = self.evaluators["patch"], self.evaluators["document"]
        return AblationResult(
            patch_eer=patch.compute_eer(),
            document_eer=document.compute_eer(),
            federated_document_eer=federated.evaluators["document"].compute_eer(),
            patch_difference=patch.compute_eer_difference(federated.evaluators["patch"]),
        )

    def serialize_scores(self) -> bytes:
        """Return a score file for `patchid evaluate`, with one row per patch and numeric ids."""
        buffer = io.StringIO()
        writer = csv.writer(buffer, lineterminator="\n")
        writer.writerow(["label", "score", "attack", "document", "cardholder", "fold", "threshold"])
        first_document_id = first_cardholder_id = 1
        for fold_index, scores in enumerate(self.scores["patch"]):
            assert scores.documents is not None
            threshold = self.fold_models[fold_index].model.description.threshold
            species_names = ["", *map(escape_formula, scores.species)]
            document_ids = (scores.documents + first_document_id).tolist()
            cardholder_ids = (scores.cardholders + first_cardholder_id).tolist()
            columns = scores.values.tolist(), scores.groups.tolist(), document_ids, cardholder_ids
            for score, group, *ids in zip(*columns, strict=True):
                label, species = "fake" if group else "real", species_names[group]
                writer.writerow([label, score, species, *ids, fold_index + 1, threshold])
            first_document_id = max(document_ids) + 1
            first_cardholder_id = max(cardholder_ids) + 1
        return buffer.getvalue().encode()

    def _compute_learning_curve(self) -> list[ProgressPoint]:
        """Compute the mean test patch EER that stopping after each round would have given.

        It runs after model selection, so it influences no choice. Each point includes one more
        round for the test.
        """
        fold_curves, bytes_by_round = [], {}
        for trained in self.fold_models:
            heads = np.stack([snapshot.head for snapshot in trained.snapshots])
            head_scores = self.test_dataset.compute_scores(TEST, trained.config, heads)
            round_counts = [snapshot.round_count for snapshot in trained.snapshots]
            fold_curves.append((round_counts, np.array(list(map(compute_pooled_eer, head_scores)))))
            for snapshot in trained.snapshots:
                bytes_by_round[snapshot.round_count] = snapshot.byte_count

        def compute_mean_eer(round_count: int) -> float:
            fold_eers = [
                eers[np.searchsorted(round_counts, round_count, "right") - 1]
                for round_counts, eers in fold_curves
            ]
            return float(np.mean(fold_eers))

        return [
            ProgressPoint(
                exchanges=round_count + 1, bytes=byte_count, patch_eer=compute_mean_eer(round_count)
            )
            for round_count, byte_count in sorted(bytes_by_round.items())
        ]


def _compute_det_curve(fold_scores: Sequence[Scores]) -> list[tuple[float, float]]:
    """Return (APCER, BPCER) points at fixed APCERs of the worst species, averaged over folds."""
    fold_curves = [compute_worst_species_curves(scores) for scores in fold_scores]
    bpcers = [
        np.mean([compute_bpcer_at_apcer(*curves, apcer) for curves in fold_curves])
        for apcer in _DET_APCERS
    ]
    return [
        (round(apcer, 4), round(float(bpcer), 4))
        for apcer, bpcer in zip(_DET_APCERS.tolist(), bpcers, strict=True)
    ]
