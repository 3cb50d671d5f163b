"""A site's counts, feature moments and closed-form local step."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from patchid_client.feature_store.reader import StoredPhoto
from patchid_client.training.batch import PhotoBatch
from patchid_client.training.dataset import FeatureDataset, get_group_indices
from patchid_client.training.state import ClientState
from patchid_common.arrays import FloatArray
from patchid_common.config.splits import TRAIN
from patchid_common.model import head
from patchid_common.model.closed_form import SUM_FRACTIONAL_BITS, multiply_modular
from patchid_common.model.limits import QUALITY_AXES, QUALITY_BIN_COUNT, find_quality_bins
from patchid_common.model.metadata import TRAITS
from patchid_common.protocol.config import MIN_GROUP_SIZE, TrainingConfig
from patchid_common.protocol.messages import MalformedRequestError
from patchid_common.protocol.replies import (
    DatasetStatistics,
    FeatureMoments,
    GroupMoments,
    LocalStep,
    StoreFlags,
)
from patchid_common.protocol.requests import LocalStepRequest

MIN_PATCHES_PER_FEATURE = 8


def compute_store_flags(dataset: FeatureDataset) -> StoreFlags:
    return StoreFlags(
        synthetic=np.array([dataset.synthetic], float),
        unaugmented=np.array([not dataset.has_augmentations], float),
    )


def compute_statistics(dataset: FeatureDataset, config: TrainingConfig) -> DatasetStatistics:
    groups = get_group_indices(dataset.photos, config)
    return DatasetStatistics(
        photos=dataset.count_photos(config.split),
        species=np.bincount(groups, minlength=len(config.species) + 2)[1:].astype(np.float64),
        quality=count_by_quality(dataset.photos),
        missing_traits=count_missing_traits(dataset.photos),
        **compute_store_flags(dataset).to_arrays(),
    )


def count_by_quality(photos: Sequence[StoredPhoto]) -> FloatArray:
    """Return counts [quality axis, bin]. Pre-cut patches have no card width and are skipped."""
    measurements = [
        (metadata.card_width, metadata.quality.blur, metadata.quality.brightness)
        for photo in photos
        if (metadata := photo.metadata).card_width
    ]
    bins = find_quality_bins(np.array(measurements, float).reshape(-1, len(QUALITY_AXES)))
    return np.array([np.bincount(axis, minlength=QUALITY_BIN_COUNT) for axis in bins.T], float)


def count_missing_traits(photos: Sequence[StoredPhoto]) -> FloatArray:
    qualities = [photo.metadata.quality for photo in photos]
    counts = [sum(not getattr(quality, trait) for quality in qualities) for trait in TRAITS]
    return np.array(counts, float)


def compute_group_moments(
    dataset: FeatureDataset, config: TrainingConfig, state: ClientState
) -> GroupMoments:
    """Sum the training features and their products, with weight 1 per photo."""
    if not dataset.has_cohorts:
        dataset = _exclude_small_groups(dataset, config)
    parameter_count = config.recipe.feature_dim + 1
    groups = np.arange(len(config.species_and_other) + 1)
    dtype = np.float64 if dataset.store.is_cached else np.float32

    def compute_chunk_sums(photos: Sequence[StoredPhoto]) -> tuple[FloatArray, FloatArray]:
        batch = PhotoBatch(
            dataset.store,
            photos,
            [1] * len(photos),
            include_augmentations=config.copies,
            dtype=dtype,
        )
        patches = batch.get_shrunk_patches()
        is_in_group = get_group_indices(photos, config)[batch.photo_of_patch] == groups[:, None]
        return (
            head.compute_second_moments(patches.features, patches.weights),
            head.compute_weighted_sums(patches.weights * is_in_group, patches.features),
        )

    products, group_sums = (
        np.zeros((parameter_count, parameter_count)),
        np.zeros((len(groups), parameter_count)),
    )
    for chunk_products, chunk_sums in dataset.map_chunks(TRAIN, config, compute_chunk_sums):
        products += chunk_products
        group_sums += chunk_sums
    # The local step must be computed from exactly the values that are sent.
    resolution = 2.0**-SUM_FRACTIONAL_BITS
    reply = GroupMoments(
        products=head.pack_upper_triangle(products),
        group_sums=np.rint(group_sums / resolution) * resolution,
        species_counts=_count_species(dataset, config),
    )
    state.class_sums = reply.class_sums
    return reply


def compute_local_step(request: LocalStepRequest, state: ClientState) -> LocalStep:
    if state.class_sums is None:
        raise MalformedRequestError
    steps = multiply_modular(request.inverse_hessian, state.class_sums)
    return LocalStep(steps=steps, photo_counts=state.class_sums[:, -1])


def compute_moments(dataset: FeatureDataset, config: TrainingConfig) -> FeatureMoments:
    """Compute the class-balanced second moments, the gradient at zero and the species sums."""
    parameter_count = config.recipe.feature_dim + 1
    patch_count = sum(photo.patch_count for photo in dataset.get_split_photos(TRAIN, config.split))
    # The server sets the stride, and the moments of a few patches would reveal those patches.
    max_stride = patch_count // math.ceil(MIN_PATCHES_PER_FEATURE * parameter_count)
    stride = max(min(config.sampling_stride, max_stride), 1)
    species = np.arange(1, len(config.species_and_other) + 1)

    moments, gradient = np.zeros((parameter_count, parameter_count)), np.zeros((1, parameter_count))
    species_sums = np.zeros((len(species), parameter_count))

    def compute_batch_sums(batch: PhotoBatch) -> tuple[FloatArray, FloatArray, FloatArray]:
        sample, weights = batch.get_shrunk_patches(stride), batch.stored.weights
        groups = get_group_indices(batch.photos, config)[batch.photo_of_patch]
        return (
            head.compute_second_moments(sample.features, sample.weights),
            batch.compute_gradient(np.zeros((1, len(weights)))),
            # The attacks have half of the objective's weight, and all of it here.
            batch.compute_weighted_sums(2 * weights * (groups == species[:, None])),
        )

    for batch_sums in dataset.map_batches(TRAIN, config, compute_batch_sums):
        for total, values in zip((moments, gradient, species_sums), batch_sums, strict=True):
            total += values
    return FeatureMoments(
        moments=head.pack_upper_triangle(moments),
        gradient=gradient,
        species_sums=species_sums,
        species_counts=_count_species(dataset, config),
    )


def _count_species(dataset: FeatureDataset, config: TrainingConfig) -> FloatArray:
    """Return [species, training photo count or sum of squared counts per cardholder]."""
    counts = np.zeros((len(config.species_and_other) + 1, 2))
    for (group, _), photo_count in _count_training_photos(dataset, config).items():
        counts[group] += photo_count, photo_count**2
    return counts[1:]


def _count_training_photos(
    dataset: FeatureDataset, config: TrainingConfig
) -> Counter[tuple[int, str]]:
    """Count by group index and cardholder."""
    photos = dataset.get_split_photos(TRAIN, config.split)
    cardholders = (photo.labels.cardholder for photo in photos)
    return Counter(zip(get_group_indices(photos, config).tolist(), cardholders, strict=True))


def _exclude_small_groups(dataset: FeatureDataset, config: TrainingConfig) -> FeatureDataset:
    """Exclude the groups that are small in the whole store, for a simulated site.

    One process holds all the data, so only the model file needs protection, and the result stays
    independent of the partition. The limit is lower for a store of under 20 training cardholders.
    """
    counts = _count_training_photos(FeatureDataset.from_store(dataset.store), config)
    min_size = min(MIN_GROUP_SIZE, len({cardholder for _, cardholder in counts}) // 4)
    group_sizes = Counter(group for group, _ in counts)
    photos = dataset.get_split_photos(TRAIN, config.split)
    is_included = [group_sizes[group] >= min_size for group in get_group_indices(photos, config)]
    return replace(dataset, photos=list(compress(photos, is_included)))
