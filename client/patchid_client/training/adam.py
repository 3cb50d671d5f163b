"""A site's local epochs of Adam (Kingma and Ba, ICLR 2015), in NumPy, with the paper's settings."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from patchid_client.training.dataset import FeatureDataset
from patchid_client.training.state import ClientState
from patchid_common.arrays import FloatArray
from patchid_common.model import head
from patchid_common.protocol.config import LocalTrainingConfig, TrainingConfig

BETAS = (0.9, 0.999)
EPSILON = 1e-8
BATCH_SIZE = 32  # The paper does not state one.


class Adam:
    """Keeps its moments in `state` across rounds, so a single site reproduces the paper."""

    def __init__(self, state: ClientState, shape: tuple[int, ...]) -> None:
        self._state = state
        self._first_moment, self._second_moment = (
            np.zeros(shape) if moment is None else moment.copy()
            for moment in (state.adam_first_moment, state.adam_second_moment)
        )
        state.adam_first_moment, state.adam_second_moment = self._first_moment, self._second_moment
        self._step_count = state.adam_step_count

    def take_step(
        self, heads: FloatArray, gradient: FloatArray, learning_rate: float
    ) -> FloatArray:
        self._step_count += 1
        self._first_moment += (1 - BETAS[0]) * (gradient - self._first_moment)
        self._second_moment += (1 - BETAS[1]) * (gradient * gradient - self._second_moment)
        # The bias corrections are folded into the step size (Kingma and Ba, section 2).
        scale = math.sqrt(1 - BETAS[1] ** self._step_count)
        step_size = learning_rate * scale / (1 - BETAS[0] ** self._step_count)
        denominator = np.sqrt(self._second_moment) + EPSILON * scale
        return heads - step_size * self._first_moment / denominator

    def train_epochs(
        self,
        heads: FloatArray,
        data: head.WeightedBatch,
        generator: np.random.Generator,
        local_config: LocalTrainingConfig = LocalTrainingConfig(),
    ) -> FloatArray:
        """Each epoch passes once over all patches, in random order."""
        weights, initial_heads, ridge = data.weights / data.weights.mean(), heads, self._state.ridge
        for _ in range(local_config.epochs):
            order = generator.permutation(len(weights))
            for start in range(0, len(order), BATCH_SIZE):
                rows = order[start : start + BATCH_SIZE]
                features = data.features.take(rows, axis=0)
                batch = head.WeightedBatch(features, data.attack[rows], weights[rows] / len(rows))
                logits = head.compute_logits(heads.astype(features.dtype), features)
                gradient = head.compute_gradient(logits, batch)
                if local_config.proximal_mu:
                    gradient += local_config.proximal_mu * (heads - initial_heads)
                if ridge is not None:
                    gradient += ridge * heads
                heads = self.take_step(heads, gradient, local_config.learning_rate)
        self._state.adam_step_count = self._step_count
        return heads


class LocalUpdate(NamedTuple):
    heads: FloatArray
    aggregation_weight: float
    initial_loss: float


def train_locally(
    dataset: FeatureDataset,
    config: TrainingConfig,
    heads: FloatArray,
    local_config: LocalTrainingConfig,
    state: ClientState,
) -> LocalUpdate:
    """Run Adam on the features, or in the whitened coordinates that `state` holds."""
    if not local_config.epochs or (data := dataset.load_training_patches(config)) is None:
        return LocalUpdate(heads, 0.0, 0.0)
    if state.whitening_axes is not None:
        axes = state.whitening_axes.astype(np.float32)
        data = replace(data, features=data.features @ axes[:-1, :-1].T)
        data.features[:] += axes[:-1, -1]

    weight = float(data.weights.sum())
    logits = head.compute_logits(heads.astype(np.float32), data.features)
    loss = head.compute_loss(logits, data).item() / weight
    generator = np.random.default_rng([config.split.seed, state.adam_step_count])
    heads = Adam(state, heads.shape).train_epochs(heads, data, generator, local_config)
    return LocalUpdate(heads, weight, loss)
