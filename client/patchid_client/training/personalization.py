"""Adapts a federated model to one site's cameras, and trains the site's local baseline.

Both use only the site's photos, and nothing is sent.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from patchid_client.feature_store.reader import Store, StoredPhoto
from patchid_client.training.batch import compute_view_weights
from patchid_client.training.dataset import FeatureDataset
from patchid_client.training.dispatch import compute_reply
from patchid_client.training.evaluation import compute_validation_scores
from patchid_client.training.state import ClientState
from patchid_common.arrays import FeatureArray, FloatArray
from patchid_common.config.splits import TRAIN, VALIDATION
from patchid_common.metrics import curves
from patchid_common.metrics.histograms import BIN_EDGES, compute_histogram
from patchid_common.metrics.intervals import compute_effective_sample_size
from patchid_common.metrics.scores import sigmoid
from patchid_common.model import calibration, head
from patchid_common.model.metadata import Personalization
from patchid_common.model.model_file import Model
from patchid_common.model.optimizers import WhitenedLBFGS
from patchid_common.protocol.config import TrainingConfig
from patchid_common.protocol.replies import ValidationScores
from patchid_common.protocol.requests import MomentsRequest, WhitenedStepRequest

BASELINE_ROUNDS = 30
MIN_CARDHOLDERS = 5
"""The training cardholders that a site needs for a class or a species to count as present."""
ERROR_TOLERANCE = 0.05
"""The largest increase of the APCER on augmented or synthesized attacks, and of the BPCER."""
PENALTY, MAX_ITERATIONS = 0.01, 150
MAX_PHOTOS_PER_CLASS, MAX_PATCHES_PER_CLASS = 2000, 30_000
"""They bound the memory of the local head for any store size."""
SYNTHESIZED_ATTACK_WEIGHT = 0.5
"""The fraction of the attack weight that goes to the species that the site lacks."""
_REASONS = {
    "personalized": "its validation split supports that",
    "too-few-cardholders": "it has too few cardholders of a class to train and validate on",
    "missing-species": "it lacks a species, and this model has no species shifts to preserve it",
    "no-improvement": "a personalized head did no better on its validation split",
    "attack-regression": "a personalized head accepted more augmented attacks or missing species",
}


@dataclass(frozen=True)
class PersonalizationResult:
    model: Model
    """The federated model itself, unless `code` is "personalized"."""
    code: str

    @property
    def reason(self) -> str:
        return _REASONS[self.code]


def train_local_baseline(dataset: FeatureDataset, config: TrainingConfig) -> FloatArray | None:
    """Train a logistic head on this site alone, with the best penalty on its validation split.

    Returns None if the site's training split lacks a class.
    """
    config = config.set_class_counts(dataset.count_photos(config.split)).allow_float32()
    if not all(config.photos[TRAIN]):
        return None
    moments = compute_reply(dataset, config, MomentsRequest(), ClientState())
    optimizer = WhitenedLBFGS(moments.moments, moments.gradient, uses_float32=config.uses_float32)
    for _ in range(BASELINE_ROUNDS):
        heads = optimizer.heads @ optimizer.whitening.basis
        request = WhitenedStepRequest.from_optimizer(optimizer)
        reply = compute_reply(dataset, config, request, ClientState())
        optimizer.update_heads(reply.heads / reply.aggregation_weight, reply.loss, reply.curvature)
        if optimizer.has_converged:
            break
    aucs = curves.compute_auc(*curves.compute_error_curves(reply.patches))
    return np.asarray(heads[len(heads) // 2 if np.isnan(aucs).any() else np.argmax(aucs)])


def personalize_model(
    dataset: FeatureDataset, config: TrainingConfig, model: Model, site_name: str
) -> PersonalizationResult:
    """Average the federated head with a local head, if the site's validation supports that."""
    config = config.set_class_counts(dataset.count_photos(config.split))
    photos, cardholders = dataset.get_split_photos(TRAIN, config.split), defaultdict(set)
    for photo in photos:
        cardholders[photo.labels.species].add(photo.labels.cardholder)
    present = {species for species, ids in cardholders.items() if len(ids) >= MIN_CARDHOLDERS}
    if "" not in present or not present - {""} or not all(config.photos[VALIDATION]):
        return PersonalizationResult(model, "too-few-cardholders")
    metadata = model.description
    if "species_shifts" not in model.probes and set(metadata.species) - present:
        return PersonalizationResult(model, "missing-species")
    missing = [row for row, species in enumerate(metadata.told_species) if species not in present]
    shifts = model.probes.get("species_shifts", np.empty((0, len(model.head))))[missing]

    local_head = fit_local_head(dataset.store, photos, shifts, include_augmentations=config.copies)
    heads = np.stack([model.head, (model.head + local_head) / 2])
    scores = compute_validation_scores(dataset, config, heads).scores
    augmented = scores.augmented if scores.augmented.any(axis=2).all() else scores.documents
    threshold = calibration.estimate_regularized_threshold(
        scores.documents[1, 0], augmented[1, 1], BIN_EDGES, scores.cardholders.min()
    )

    error_curves = curves.compute_error_curves(np.stack([scores.patches, augmented]))
    federated_auc, personalized_auc = curves.compute_auc(*error_curves).sum(axis=0)
    if personalized_auc < federated_auc:
        return PersonalizationResult(model, "no-improvement")
    # Lower the threshold until the APCER matches the federated model's, if the BPCER allows it.
    attacks = [augmented[:, 1], *_synthesize_attack_scores(dataset, config, heads, shifts)]
    federated_edge, edge = np.searchsorted(BIN_EDGES, [metadata.threshold, threshold])
    for federated, personalized in map(curves.compute_apcer_curve, attacks):
        max_apcer = federated[federated_edge] + ERROR_TOLERANCE
        edge = min(edge, np.flatnonzero(personalized <= max_apcer)[-1])
    bpcer = curves.compute_bpcer_curve(scores.documents[:, 0])
    if BIN_EDGES[edge] < threshold and bpcer[1, edge] > bpcer[0, federated_edge] + ERROR_TOLERANCE:
        return PersonalizationResult(model, "attack-regression")
    threshold = min(threshold, float(BIN_EDGES[edge]))
    local_model = _create_local_model(model, heads, scores, threshold, dataset.store, site_name)
    return PersonalizationResult(local_model, "personalized")


def set_local_threshold(
    dataset: FeatureDataset, config: TrainingConfig, model: Model, site_name: str, max_bpcer: float
) -> Model:
    """Set the threshold from the site's bona fide validation photos. It needs no attack photo."""
    config = config.set_class_counts(dataset.count_photos(config.split))
    heads, store = model.head[None], dataset.store
    scores = compute_validation_scores(dataset, config, heads).scores
    threshold = model.description.threshold
    measured = _create_local_model(model, heads, scores, threshold, store, site_name)
    threshold = calibration.select_operating_threshold(measured.description, max_bpcer, None)
    return _create_local_model(model, heads, scores, threshold, store, site_name)


def fit_local_head(
    store: Store, photos: Sequence[StoredPhoto], shifts: FloatArray, *, include_augmentations: bool
) -> FloatArray:
    """Fit a logistic head on a sample of the site's patches.

    Each row of `shifts` belongs to a species that the site lacks. Its attacks are synthesized by
    adding that shift to bona fide patches.
    """
    from scipy.optimize import minimize  # Imported lazily: most requests do not need it.

    (bona_fide, bona_fide_weights), (attacks, attack_weights) = (
        _sample_patches(
            store,
            [photo for photo in photos if photo.labels.is_attack == label],
            include_augmentations,
        )
        for label in (False, True)
    )
    blocks, block_weights = [bona_fide, attacks], [bona_fide_weights, attack_weights]
    if len(shifts):
        shift_indices = np.arange(len(bona_fide)) % len(shifts)
        blocks.append(bona_fide + shifts[:, :-1].astype(np.float32)[shift_indices])
        block_weights[1] = (1 - SYNTHESIZED_ATTACK_WEIGHT) * attack_weights
        block_weights.append(SYNTHESIZED_ATTACK_WEIGHT * bona_fide_weights)
    features, weights = np.concatenate(blocks), np.concatenate(block_weights).astype(np.float32) / 2
    features -= (mean := weights @ features)
    features /= (scale := np.sqrt(np.einsum("i,ij,ij->j", weights, features, features) + 1e-12))
    is_attack = np.arange(len(features)) >= len(bona_fide)
    batch = head.WeightedBatch(cast(FloatArray, features), is_attack, cast(FloatArray, weights))

    def compute_objective(point: FloatArray) -> tuple[float, FloatArray]:
        logits = head.compute_logits(point[None].astype(np.float32), features)
        ridge = PENALTY * np.append(point[:-1], 0)
        (loss,) = head.compute_loss(logits, batch)
        return loss + ridge @ point / 2, head.compute_gradient(logits, batch)[0] + ridge

    initial, options = np.zeros(features.shape[1] + 1), {"maxiter": MAX_ITERATIONS}
    point = minimize(compute_objective, initial, jac=True, method="L-BFGS-B", options=options).x
    return np.append(slopes := point[:-1] / scale, point[-1] - slopes @ mean)


def _sample_patches(
    store: Store, photos: Sequence[StoredPhoto], include_augmentations: bool
) -> tuple[FeatureArray, FloatArray]:
    """Sample one class, with weights that sum to 1. Store order is hash order, so it is random."""
    photos, blocks, block_weights = photos[:MAX_PHOTOS_PER_CLASS], [], []
    for views in store.read_views(photos, include_augmentations=include_augmentations):
        fraction = MAX_PATCHES_PER_CLASS / len(photos) / sum(len(view.features) for view in views)
        for view, view_weight in zip(views, compute_view_weights(views), strict=True):
            blocks.append(view.features[:: math.ceil(1 / fraction)].copy())
            block_weights.append(np.full(len(blocks[-1]), view_weight / len(blocks[-1])))
    weights = np.concatenate(block_weights)
    return np.concatenate(blocks), weights / weights.sum()


def _synthesize_attack_scores(
    dataset: FeatureDataset, config: TrainingConfig, heads: FloatArray, shifts: FloatArray
) -> list[FloatArray]:
    """Per species, return histograms [head, bin] of the shifted bona fide validation photos."""
    validation_photos = dataset.get_split_photos(VALIDATION, config.split)
    photos = [photo for photo in validation_photos if not photo.labels.is_attack]
    logits = [
        head.compute_logits(heads, patches) for patches in dataset.store.read_features(photos)
    ]
    head_indices = np.tile(np.arange(len(heads)), len(photos))

    def count_shifted_scores(offsets: FloatArray) -> FloatArray:
        scores = [sigmoid(values + offsets[:, None]).mean(axis=1) for values in logits]
        return compute_histogram(np.concatenate(scores), head_indices, len(heads))

    return list(map(count_shifted_scores, shifts @ heads.T))


def _create_local_model(
    base: Model,
    heads: FloatArray,
    scores: ValidationScores,
    threshold: float,
    store: Store,
    site_name: str,
) -> Model:
    """Give the last of `heads` the site's validation rates. The first is the head of `base`.

    The result depends on the site's data without noise, so it claims no epsilon.
    """
    metadata = base.description
    documents, patches = scores.documents[-1].copy(), scores.patches[-1].copy()
    rows = zip(documents.sum(axis=1), scores.squared_counts, strict=True)
    cardholders = np.array([compute_effective_sample_size(*row) for row in rows])
    # A class that the site lacks keeps the federation's error curve.
    edges, apcer, bpcer = np.array(metadata.validation.curve).T
    for label, cumulative in enumerate((1 - bpcer, apcer)):
        if not documents[label].any():
            documents[label] = patches[label] = np.diff(np.interp(BIN_EDGES, edges, cumulative))
    previous = metadata.tuning
    personalization = Personalization(
        base=previous.base if previous else base.id,
        site=site_name,
        head=previous.head if previous else len(heads) > 1,
        base_is_private=previous.base_is_private if previous else bool(metadata.privacy),
        edition=store.revision,
    )
    rates = calibration.compute_validation_rates(
        patches, documents, cardholders, BIN_EDGES, threshold
    )
    updates = {"threshold": threshold, "validation": rates, "tuning": personalization}
    metadata = metadata.model_copy(update=updates | {"privacy": None})
    return replace(base, head=heads[-1], description=metadata)
