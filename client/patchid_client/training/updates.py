"""A site's replies in the rounds of the iterative algorithms.

Each reply also scores the request's heads on the validation split, which saves a round.
"""

from dataclasses import dataclass
from itertools import chain

import numpy as np

from patchid_client.training.adam import train_locally
from patchid_client.training.batch import PhotoBatch
from patchid_client.training.dataset import FeatureDataset
from patchid_client.training.evaluation import compute_validation_scores
from patchid_client.training.state import ClientState
from patchid_common.arrays import FloatArray
from patchid_common.config.splits import TRAIN
from patchid_common.model import head
from patchid_common.model.whitening import Whitening
from patchid_common.protocol import replies, requests
from patchid_common.protocol.config import LocalTrainingConfig, TrainingConfig
from patchid_common.protocol.payload import Payload


@dataclass(frozen=True, kw_only=True, eq=False)
class _LossDerivatives(Payload):
    weight: FloatArray
    loss: FloatArray
    gradient: FloatArray
    curvature: FloatArray
    hessians: FloatArray
    """Packed upper triangles. Empty unless they were requested."""


def compute_whitened_step(
    dataset: FeatureDataset, config: TrainingConfig, request: requests.WhitenedStepRequest
) -> replies.WhitenedStepUpdate:
    """Take one full-batch step on the site's local objective, for each candidate penalty."""
    whitening = Whitening(request.basis, request.variances)
    heads = request.heads @ whitening.basis
    derivatives = _compute_derivatives(dataset, config, heads, include_hessians=False)

    # The local gradient is this one divided by the aggregation weight, and the reply is multiplied
    # by that weight. With both expanded, a site without training photos needs no special case.
    weight = derivatives.weight
    gradient = derivatives.gradient @ whitening.basis.T
    gradient += weight * whitening.compute_ridge_penalties(request.penalties) * request.heads
    diagonal = whitening.compute_hessian_diagonal(request.curvatures, request.penalties)
    return replies.WhitenedStepUpdate(
        heads=weight * request.heads - gradient / diagonal,
        aggregation_weight=weight,
        loss=derivatives.loss,
        curvature=derivatives.curvature,
        **compute_validation_scores(dataset, config, heads).scores.to_arrays(),
    )


def compute_newton_terms(
    dataset: FeatureDataset, config: TrainingConfig, request: requests.NewtonRequest
) -> replies.NewtonTerms:
    derivatives = _compute_derivatives(dataset, config, request.heads, include_hessians=True)
    return replies.NewtonTerms(
        loss=derivatives.loss,
        gradient=derivatives.gradient,
        hessians=derivatives.hessians,
        **compute_validation_scores(dataset, config, request.heads).scores.to_arrays(),
    )


def apply_setup(
    config: TrainingConfig, request: requests.SetupRequest, state: ClientState
) -> replies.SetupAcknowledgement:
    """Store what Flower's standard messages omit, since they carry only a head."""
    state.config = config
    state.local_config = LocalTrainingConfig.from_array(request.local_config)
    if request.axes.size:
        state.whitening_axes, state.ridge = request.axes, request.ridge
    return replies.SetupAcknowledgement(sites=np.ones(1))


def compute_adam_update(
    dataset: FeatureDataset,
    config: TrainingConfig,
    request: requests.AdamEpochRequest,
    state: ClientState,
) -> replies.AdamUpdate:
    local_config = LocalTrainingConfig.from_array(request.local_config)
    update = train_locally(dataset, config, request.heads, local_config, state)
    initial_heads = state.convert_to_feature_space(request.heads)
    validation = compute_validation_scores(dataset, config, initial_heads)
    return replies.AdamUpdate(
        heads=update.aggregation_weight * update.heads,
        aggregation_weight=np.array([update.aggregation_weight]),
        validation_loss=validation.loss,
        **validation.scores.to_arrays(),
    )


def _compute_derivatives(
    dataset: FeatureDataset, config: TrainingConfig, heads: FloatArray, *, include_hessians: bool
) -> _LossDerivatives:
    head_count, parameter_count = heads.shape
    triangle_size = parameter_count * (parameter_count + 1) // 2 if include_hessians else 0
    zero = _LossDerivatives(
        weight=np.zeros(1),
        loss=np.zeros(head_count),
        gradient=np.zeros_like(heads),
        curvature=np.zeros(head_count),
        hessians=np.zeros((head_count, triangle_size)),
    )

    def compute_batch_derivatives(batch: PhotoBatch) -> _LossDerivatives:
        stored, hessians = batch.stored, zero.hessians
        logits = batch.compute_logits(heads.astype(stored.features.dtype))
        curvature = head.compute_curvature(logits, stored)
        if include_hessians:
            # A Hessian only affects the step direction, but the one at zero also sets the penalty.
            shrunk = batch.get_shrunk_patches().features
            features = shrunk.astype(np.float32 if heads.any() else float)
            matrices = (head.compute_second_moments(features, weights) for weights in curvature)
            hessians = np.array(list(map(head.pack_upper_triangle, matrices)))
        return _LossDerivatives(
            weight=stored.weights.sum(keepdims=True),
            loss=head.compute_loss(logits, stored),
            gradient=batch.compute_gradient(logits),
            curvature=curvature.sum(axis=1),
            hessians=hessians,
        )

    # Newton's method converges to the optimum, which float32 cannot resolve.
    batches = dataset.map_batches(
        TRAIN, config, compute_batch_derivatives, force_float64=include_hessians
    )
    return _LossDerivatives.sum_all(chain([zero], batches))
