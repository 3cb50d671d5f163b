"""Trains with the production ClientApp and server code in the current process."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from patchid_client.feature_store.reader import Store
from patchid_client.training.dataset import FeatureDataset
from patchid_common.config.splits import TRAIN, VALIDATION
from patchid_common.protocol.config import SiteOverlap, TrainingConfig
from patchid_server.aggregation.aggregator import Aggregator
from patchid_server.algorithms.base import Algorithm
from patchid_server.algorithms.results import DataSummary, RunResult, TrainedModel
from patchid_server.orchestration.run import run_training
from patchid_server.orchestration.settings import TrainingSettings
from patchid_simulations.runtime.simulated_sites import ROSTER_FINGERPRINT, LocalGrid


def train_federated(
    datasets: Sequence[FeatureDataset], config: TrainingConfig, settings: TrainingSettings
) -> RunResult:
    """Run the full protocol, from dataset statistics to the test, with one site per dataset."""
    return run_training(_create_aggregator(datasets, settings), config, settings)


def train_centralized(
    dataset: FeatureDataset, config: TrainingConfig, settings: TrainingSettings
) -> TrainedModel | None:
    """Train on a single site and the split selected in `config`, without differential privacy.

    Returns:
        None if the training or validation split lacks a class.
    """
    algorithm = settings.create_algorithm().centralized
    config = config.model_copy(update={"privacy": None, "overlap": SiteOverlap()})
    return train_on_fixed_split([dataset], config, TrainingSettings(), algorithm)


def train_pooled(store: Store, settings: TrainingSettings, config: TrainingConfig) -> TrainedModel:
    """Train the centralized baseline on all photos of `store`."""
    trained = train_centralized(FeatureDataset(store, store.photos), config, settings)
    assert trained, "a selected split contains both classes"
    return trained


def train_on_fixed_split(
    datasets: Sequence[FeatureDataset],
    config: TrainingConfig,
    settings: TrainingSettings,
    algorithm: Algorithm | None = None,
) -> TrainedModel | None:
    """Train on the split selected in `config`, without evaluating on the test split.

    Returns:
        None if `datasets` is empty, or the training or validation split lacks a class.
    """
    if not datasets:
        return None
    photo_counts = np.sum([dataset.count_photos(config.split) for dataset in datasets], axis=0)
    config = config.set_class_counts(photo_counts)
    if not all((*config.photos[TRAIN], *config.photos[VALIDATION])):
        return None
    aggregator = _create_aggregator(datasets, settings)
    algorithm = algorithm or settings.create_algorithm()
    summary = DataSummary(config.species, datasets[0].store.synthetic)
    return algorithm.train_on_fixed_split(aggregator, config, summary)


def _create_aggregator(
    datasets: Sequence[FeatureDataset], settings: TrainingSettings
) -> Aggregator:
    # A dataset caches the batches of one run only, so each run gets new instances.
    grid = LocalGrid([replace(dataset) for dataset in datasets])
    fingerprint = ROSTER_FINGERPRINT if settings.secure_aggregation else None
    return Aggregator(grid, len(datasets), roster_fingerprint=fingerprint, log_progress=False)
