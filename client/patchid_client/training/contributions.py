"""One cardholder's contribution to each differentially private reply.

Each function sees only that cardholder's photos and the request. The Gaussian mechanism clips the
result, so an error here can reduce accuracy but not privacy.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from patchid_client.feature_store.reader import Store, StoredPhoto
from patchid_client.training.batch import PhotoBatch
from patchid_client.training.dataset import (
    compute_view_scores,
    get_group_indices,
    split_into_chunks,
)
from patchid_client.training.evaluation import count_augmented_errors
from patchid_client.training.statistics import count_by_quality, count_missing_traits
from patchid_common.arrays import FloatArray
from patchid_common.metrics.histograms import COARSE_BIN_COUNT, COARSE_BIN_EDGES, compute_histogram
from patchid_common.metrics.scores import sigmoid
from patchid_common.model import head
from patchid_common.model.limits import WIDTH_AXIS
from patchid_common.protocol import replies, requests
from patchid_common.protocol.config import TrainingConfig

CLIPPING_NORM = 0.01
"""The maximum norm of a cardholder's gradient, as in DP-SGD (Abadi et al., CCS 2016). Nearly every
gradient exceeds it, so the noise is not calibrated to an unused range."""
LOCAL_PENALTY = 0.01
"""The L2 penalty of a cardholder's Newton step, relative to the trace of their second moments."""
MIN_MOMENTS_TRACE = 1e-100

type Photos = Sequence[StoredPhoto]


def compute_contribution(
    store: Store, photos: Photos, config: TrainingConfig, request: requests.Request[Any]
) -> replies.Reply:
    """Return a reply that has at least the arrays of `request.reply_class`."""
    match request:
        case requests.NoisyStatisticsRequest() | requests.NoisyClassCountsRequest():
            return _compute_statistics(photos, config)
        case requests.NoisyMomentsRequest():
            return _compute_moments(store, photos, config, request.basis)
        case requests.NoisyLocalStepRequest():
            return _compute_local_step(store, photos, config, request.basis)
        case requests.NoisyStepRequest():
            return _compute_gradient(store, photos, config, request)
        case requests.NoisyValidationRequest():
            return _compute_histograms(store, photos, config, request.heads)
        case requests.NoisyEvaluationRequest():
            scores = _compute_histograms(store, photos, config, request.heads)
            counts = count_augmented_errors(store, photos, config, request.get_model(config))
            fractions = counts / counts.sum(axis=2, keepdims=True).clip(1)
            return replies.NoisyEvaluationScores(
                patches=scores.patches,
                documents=scores.documents,
                augmentation_errors=requests.AUGMENTATION_WEIGHT * fractions,
            )
    raise TypeError(f"{type(request).__name__} has no per-cardholder contribution")


def _compute_statistics(photos: Photos, config: TrainingConfig) -> replies.NoisyStatistics:
    groups = get_group_indices(photos, config)
    has_group = np.bincount(groups, minlength=len(config.species_and_other) + 1) > 0
    has_bona_fide, has_species = has_group[0], has_group[1:]
    category = 2 if has_bona_fide and has_species.any() else int(has_species.any())
    return replies.NoisyStatistics(
        cardholders=requests.CARDHOLDER_WEIGHT * np.eye(3)[category],
        species=has_species / np.sqrt(max(int(has_species.sum()), 1)),
        widths=count_by_quality(photos)[WIDTH_AXIS] / len(photos),
        missing_traits=count_missing_traits(photos) / len(photos),
    )


def _compute_moments(
    store: Store, photos: Photos, config: TrainingConfig, axes: FloatArray
) -> replies.NoisyMoments:
    """Compute the second moments along `axes`, normalized to a Frobenius norm of 1."""
    total = np.zeros((len(axes), len(axes)))
    for chunk in split_into_chunks(photos):
        batch = PhotoBatch(store, chunk, [1] * len(chunk), include_augmentations=config.copies)
        coordinates = batch.compute_logits(axes)
        total += coordinates * batch.stored.weights @ coordinates.T
    return replies.NoisyMoments(moments=total / np.linalg.norm(total))


def _compute_local_step(
    store: Store, photos: Photos, config: TrainingConfig, axes: FloatArray
) -> replies.NoisyLocalStep:
    """Compute the ridge solution on this cardholder's patches, along `axes`, with a norm of 1.

    It is one Newton step from zero on the class-balanced logistic loss. Its Hessian suppresses the
    variation between patches and augmentations, and costs no budget because it is never released.
    A cardholder with only one class contributes zero.
    """
    if len({photo.labels.is_attack for photo in photos}) < 2:
        return replies.NoisyLocalStep(step=np.zeros((1, len(axes))))
    moments, class_difference = np.zeros((len(axes), len(axes))), np.zeros(len(axes))
    for batch in _iterate_batches(store, photos, config, np.ones(2)):
        coordinates = batch.compute_logits(axes)
        weighted = coordinates * batch.stored.weights
        moments += weighted @ coordinates.T
        class_difference += weighted @ np.where(batch.stored.attack, 1.0, -1.0)
    # `solve` raises an error for a singular matrix, which would reveal this cardholder. With a
    # trace of 1 and no underflow or overflow, the penalty bounds the condition number.
    trace = np.trace(moments)
    if not MIN_MOMENTS_TRACE < trace < 1 / MIN_MOMENTS_TRACE:
        return replies.NoisyLocalStep(step=np.zeros((1, len(axes))))
    step = np.linalg.solve(moments / trace + LOCAL_PENALTY * np.eye(len(axes)), class_difference)
    return replies.NoisyLocalStep(step=step[None] / np.linalg.norm(step))


def _compute_gradient(
    store: Store, photos: Photos, config: TrainingConfig, request: requests.NoisyStepRequest
) -> replies.NoisyGradient:
    """Compute the clipped gradient over the clipping norm, in the request's coordinates."""
    basis, class_weights = request.basis, request.class_weights
    heads, gradient = request.heads @ basis, np.zeros((1, basis.shape[1]))
    for batch in _iterate_batches(store, photos, config, class_weights):
        gradient += batch.compute_gradient(batch.compute_logits(heads))
    gradient = gradient @ basis.T
    # Clipping would cancel the class weights, so the cardholder's largest is applied afterwards.
    weight = max(class_weights[int(photo.labels.is_attack)] for photo in photos)
    norm = max(float(np.linalg.norm(gradient)), CLIPPING_NORM)
    return replies.NoisyGradient(gradient=weight * gradient / norm)


def _compute_histograms(
    store: Store, photos: Photos, config: TrainingConfig, heads: FloatArray
) -> replies.NoisyValidationScores:
    """Compute histograms [class, bin] in which the cardholder weighs 1 in each of their classes."""
    totals = np.zeros((3, 2, COARSE_BIN_COUNT))
    views_by_photo = store.read_views(photos, include_augmentations=config.copies)
    weighted_photos = _iterate_weighted_photos(photos)
    for (_, label, weight), (original, *views) in zip(weighted_photos, views_by_photo, strict=True):
        scores = sigmoid(head.compute_logits(heads, original.features)[0])
        levels = scores, scores.mean(keepdims=True), compute_view_scores(heads, views)[:, 0]
        for total, values in zip(totals, levels, strict=True):
            counts = compute_histogram(values, np.full(len(values), label), 2, COARSE_BIN_EDGES)
            total += weight * counts / max(len(values), 1)
    patches, documents, augmented = totals
    return replies.NoisyValidationScores(
        patches=requests.PATCH_WEIGHT * patches,
        documents=documents,
        augmented_attacks=augmented[1:],
    )


def _iterate_batches(
    store: Store, photos: Photos, config: TrainingConfig, class_weights: FloatArray
) -> Iterator[PhotoBatch]:
    """Yield the cardholder's patches. The weights of each class sum to its `class_weights`."""
    weights = {
        photo.key: class_weights[label] * fraction
        for photo, label, fraction in _iterate_weighted_photos(photos)
    }
    for chunk in split_into_chunks(photos):
        chunk_weights = [weights[photo.key] for photo in chunk]
        yield PhotoBatch(store, chunk, chunk_weights, include_augmentations=config.copies)


def _iterate_weighted_photos(photos: Photos) -> Iterator[tuple[StoredPhoto, int, float]]:
    """Yield each photo, its class, and its fraction of the cardholder's photos of that class."""
    labels = [int(photo.labels.is_attack) for photo in photos]
    counts = np.bincount(labels)
    for photo, label in zip(photos, labels, strict=True):
        yield photo, label, 1 / counts[label]
