"""A site's score histograms on its validation and test splits."""

from collections.abc import Sequence
from itertools import chain, compress
from typing import NamedTuple

import numpy as np

from patchid_client.feature_store.reader import Store, StoredPhoto
from patchid_client.feature_store.verdicts import classify_stored_photos
from patchid_client.training.batch import PhotoBatch
from patchid_client.training.dataset import (
    FeatureDataset,
    assign_splits,
    compute_view_scores,
    get_cardholder_indices,
)
from patchid_client.training.state import ClientState
from patchid_common.arrays import BoolArray, FloatArray, IntArray
from patchid_common.config.labels import AUGMENTATION_TYPES
from patchid_common.config.splits import TEST, VALIDATION
from patchid_common.metrics.histograms import (
    BIN_COUNT,
    BIN_EDGES,
    COARSE_BIN_COUNT,
    COARSE_BIN_EDGES,
    compute_histogram,
    insert_threshold_edge,
)
from patchid_common.metrics.scores import Scores, Verdict, fuse_patch_scores, sigmoid
from patchid_common.model import head
from patchid_common.model.limits import QUALITY_AXES, QUALITY_BIN_COUNT, WIDTH_AXIS
from patchid_common.model.model_file import Model
from patchid_common.model.verdict import VerdictClassifier
from patchid_common.protocol.config import TrainingConfig
from patchid_common.protocol.replies import EvaluationScores, ValidationScores
from patchid_common.protocol.requests import EvaluationRequest


class ValidationResult(NamedTuple):
    scores: ValidationScores
    loss: FloatArray
    """The loss per head, on the original views."""


def compute_validation_scores(
    dataset: FeatureDataset, config: TrainingConfig, heads: FloatArray
) -> ValidationResult:
    head_count = len(heads)
    quality_shape = head_count, len(QUALITY_AXES), QUALITY_BIN_COUNT, 2, COARSE_BIN_COUNT

    def score_batch(batch: PhotoBatch) -> list[FloatArray]:
        stored, is_augmented = batch.stored, batch.is_augmented
        is_original_patch = ~is_augmented[batch.view_of_patch]
        features = stored.features
        logits = head.compute_logits(heads.astype(features.dtype), features).astype(float)
        patch_scores = sigmoid(logits)
        view_scores = np.stack([fuse_patch_scores(s, batch.view_of_patch) for s in patch_scores])

        classes = np.array([photo.labels.is_attack for photo in batch.photos], int)
        patch_weights = [
            config.get_photo_weight(VALIDATION, photo.labels.is_attack) / photo.patch_count
            for photo in batch.photos
        ]
        photo_indices = batch.photo_of_patch[is_original_patch]
        view_classes = classes[batch.photo_of_view]
        originals = head.WeightedBatch(
            np.empty(0), stored.attack[is_original_patch], np.array(patch_weights)[photo_indices]
        )
        # Pre-cut patches have no card width.
        is_measured = (batch.view_quality[:, WIDTH_AXIS] > 0) & config.copies
        cells = 2 * batch.quality_bins[is_measured] + view_classes[is_measured, None]
        by_quality = [
            _count_scores(
                view_scores[:, is_measured], axis, 2 * QUALITY_BIN_COUNT, COARSE_BIN_EDGES
            )
            for axis in cells.T
        ]
        return [
            head.compute_loss(logits[:, is_original_patch], originals),
            _count_scores(patch_scores[:, is_original_patch], classes[photo_indices]),
            _count_scores(view_scores[:, ~is_augmented], classes),
            _count_scores(view_scores[:, is_augmented], view_classes[is_augmented]),
            np.stack(by_quality, axis=1).reshape(quality_shape),
        ]

    loss, by_quality = np.zeros(head_count), np.zeros(quality_shape)
    patches, documents, augmented = np.zeros((3, head_count, 2, BIN_COUNT))
    totals = loss, patches, documents, augmented, by_quality
    for batch_arrays in dataset.map_batches(VALIDATION, config, score_batch):
        for total, values in zip(totals, batch_arrays, strict=True):
            total += values

    photos = dataset.get_split_photos(VALIDATION, config.split)
    is_attack = np.array([photo.labels.is_attack for photo in photos], bool)
    cardholders, class_masks = get_cardholder_indices(photos), [~is_attack, is_attack]
    scores = ValidationScores(
        cardholders=np.array([len(set(cardholders[mask])) for mask in class_masks], float),
        squared_counts=_sum_squared_counts(cardholders, class_masks),
        patches=patches,
        documents=documents,
        augmented=augmented,
        by_quality=by_quality,
    )
    return ValidationResult(scores, loss)


def compute_evaluation_scores(
    dataset: FeatureDataset, config: TrainingConfig, request: EvaluationRequest, state: ClientState
) -> EvaluationScores:
    """Score the request's models on the test split."""
    models, group_count = request.list_models(config), len(config.species_and_other) + 1
    patches = dataset.compute_scores(TEST, config, np.stack([model.head for model in models]))
    documents = [scores.fuse_patches() for scores in patches]
    thresholds = [model.description.threshold for model in models]

    def compute_histograms(level: Sequence[Scores]) -> FloatArray:
        return np.stack(
            [
                compute_histogram(
                    scores.values, scores.groups, group_count, insert_threshold_edge(threshold)
                )
                for scores, threshold in zip(level, thresholds, strict=True)
            ]
        )

    def sum_squared_counts(scores: Scores) -> FloatArray:
        masks = [*(scores.groups == group for group in range(group_count)), scores.groups > 0]
        return _sum_squared_counts(scores.cardholders, masks)

    pairs = zip(documents, thresholds, strict=True)
    return EvaluationScores(
        patches=compute_histograms(patches),
        documents=compute_histograms(documents),
        augmentation_errors=np.stack(
            [count_augmented_test_errors(dataset, config, model) for model in models]
        ),
        unassessed=np.stack([_count_unassessed(dataset, config, model) for model in models]),
        paired_counts=np.stack([_compare_with_baseline(*pair, state) for pair in pairs]),
        squared_counts=np.stack([sum_squared_counts(patches[0]), sum_squared_counts(documents[0])]),
        cardholder_count=np.array([len(np.unique(patches[0].cardholders))], dtype=float),
    )


def count_augmented_test_errors(
    dataset: FeatureDataset, config: TrainingConfig, model: Model
) -> FloatArray:
    def count_chunk(photos: Sequence[StoredPhoto]) -> FloatArray:
        return count_augmented_errors(dataset.store, photos, config, model)

    return sum(dataset.map_chunks(TEST, config, count_chunk), count_chunk([]))


def count_augmented_errors(
    store: Store, photos: Sequence[StoredPhoto], config: TrainingConfig, model: Model
) -> FloatArray:
    """Count decisions at the model's threshold: [augmentation type, class, correct or wrong]."""
    counts = np.zeros((len(AUGMENTATION_TYPES), 2, 2))
    photos = [photo for photo in photos if photo.has_augmentations and config.copies]
    views_by_photo = store.read_views(photos, include_augmentations=True)
    for photo, (_, *views) in zip(photos, views_by_photo, strict=True):
        scores = compute_view_scores(model.head[None], views)[:, 0]
        errors = (scores >= model.description.threshold) != photo.labels.is_attack
        for view, is_error in zip(views, errors, strict=True):
            counts[view.augmentation_index, int(photo.labels.is_attack), int(is_error)] += 1
    return counts


def _compare_with_baseline(documents: Scores, threshold: float, state: ClientState) -> FloatArray:
    """Count the cardholders with fewer, and with more, errors than under the first model."""
    is_error = (documents.values >= threshold) != (documents.groups > 0)
    error_counts = np.bincount(documents.cardholders, is_error).astype(float)
    if state.baseline_error_counts is None:
        state.baseline_error_counts = error_counts
    baseline = state.baseline_error_counts
    return np.array([(error_counts < baseline).sum(), (error_counts > baseline).sum()], float)


def _count_unassessed(dataset: FeatureDataset, config: TrainingConfig, model: Model) -> FloatArray:
    """Count the test photos: [class, cannot-assess or all]."""
    counts, photos = np.zeros((2, 2)), dataset.get_split_photos(TEST, config.split)
    classifier = VerdictClassifier(model, model.description.threshold)

    def classify_chunk(chunk: Sequence[StoredPhoto]) -> list[Verdict]:
        return [r.verdict for r in classify_stored_photos(classifier, dataset.store, chunk)]

    verdicts = chain.from_iterable(dataset.map_chunks(TEST, config, classify_chunk))
    for photo, verdict in zip(photos, verdicts, strict=True):
        counts[int(photo.labels.is_attack)] += verdict == "cannot-assess", 1
    for labels in compress(dataset.rejected, assign_splits(dataset.rejected, config.split) == TEST):
        counts[int(labels.is_attack)] += 1
    return counts


def _sum_squared_counts(cardholders: IntArray, masks: Sequence[BoolArray]) -> FloatArray:
    """Sum each cardholder's squared sample count, which gives the effective sample size."""
    return np.array([np.square(np.bincount(cardholders[mask])).sum() for mask in masks], float)


def _count_scores(
    scores: FloatArray, groups: IntArray, group_count: int = 2, edges: FloatArray = BIN_EDGES
) -> FloatArray:
    """Convert scores [head, sample] to histograms [head, group, bin]."""
    head_count = len(scores)
    cells = group_count * np.arange(head_count)[:, None] + groups
    counts = compute_histogram(scores.ravel(), cells.ravel(), head_count * group_count, edges)
    return counts.reshape(head_count, group_count, -1)
