"""A site's photos, as the batches and scores that training and evaluation need."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import compress, pairwise
from typing import Any, Self, cast

import numpy as np
from threadpoolctl import threadpool_limits

from patchid_client.datasets.entries import Labels
from patchid_client.feature_store.reader import Store, StoredPhoto, ViewFeatures
from patchid_client.training.batch import PhotoBatch
from patchid_common.arrays import FloatArray, IntArray
from patchid_common.config.splits import SPLIT_NAMES, TRAIN, SplitRule
from patchid_common.metrics.scores import Scores, sigmoid
from patchid_common.model import head
from patchid_common.protocol.config import TrainingConfig
from patchid_common.resources import get_cpu_count

MIN_AUGMENTED_FRACTION = 0.9
BATCH_PATCH_COUNT = 2048
READER_THREAD_COUNT = min(get_cpu_count(), 8)
"""The threads that read a large store. Each holds a batch, and more only add contention."""


@dataclass(frozen=True)
class FeatureDataset:
    store: Store
    photos: Sequence[StoredPhoto]
    """All photos of the store, or a simulated site's partition."""
    rejected: Sequence[Labels] = ()
    """Photos that gave no patch. They only count as cannot-assess."""
    has_cohorts: bool = False
    """Whether `photos` already excludes small groups, as at a deployed site."""
    _splits: dict[SplitRule, list[list[StoredPhoto]]] = field(
        default_factory=dict, init=False, compare=False
    )
    _cache: dict[Hashable, tuple[object, Any]] = field(
        default_factory=dict, init=False, compare=False
    )

    @classmethod
    def from_store(cls, store: Store) -> Self:
        return cls(store, store.photos, store.rejected)

    @property
    def cardholders(self) -> set[str]:
        return {photo.labels.cardholder for photo in self.photos}

    @property
    def synthetic(self) -> bool:
        return any(photo.metadata.synthetic for photo in self.photos)

    @property
    def has_augmentations(self) -> bool:
        """Whether `MIN_AUGMENTED_FRACTION` of each class is augmented. Deleted files cannot be."""
        flags_by_class = (
            [photo.has_augmentations for photo in self.photos if photo.labels.is_attack == label]
            for label in (False, True)
        )
        return all(sum(flags) >= MIN_AUGMENTED_FRACTION * len(flags) for flags in flags_by_class)

    def restrict_to_revision(self, revision: int) -> Self:
        """Exclude the photos that were added after that revision of the store."""
        return self.filter_photos(lambda photo: photo.first_revision <= revision)

    def select_cohorts(self, photos: list[StoredPhoto]) -> Self:
        """Restrict to released `photos`. The same photos give the same object, with its cache."""
        if "cohorts" not in self._cache or self._cache["cohorts"][0] != photos:
            self._cache["cohorts"] = photos, replace(self, photos=photos, has_cohorts=True)
        return cast(Self, self._cache["cohorts"][1])

    def filter_photos(self, predicate: Callable[[StoredPhoto], bool]) -> Self:
        return replace(self, photos=list(filter(predicate, self.photos)))

    def get_split_photos(self, split: int, rule: SplitRule) -> list[StoredPhoto]:
        if rule not in self._splits:
            splits = assign_splits([photo.labels for photo in self.photos], rule)
            self._splits[rule] = [
                list(compress(self.photos, splits == index)) for index in range(len(SPLIT_NAMES))
            ]
        return list(self._splits[rule][split])

    def count_photos(self, rule: SplitRule) -> FloatArray:
        """Count the photos under every candidate split: [draw, fold, split, class]."""
        labels = [photo.labels for photo in self.photos]
        splits = rule.assign_candidate_splits(
            [label.cardholder for label in labels], [label.split for label in labels]
        )
        cells = 2 * splits + np.array([label.is_attack for label in labels], dtype=bool)
        counts = [(cells == cell).sum(axis=-1) for cell in range(6)]
        return np.stack(counts, axis=-1).reshape(*splits.shape[:2], 3, 2).astype(np.float64)

    def map_batches[T](
        self,
        split: int,
        config: TrainingConfig,
        function: Callable[[PhotoBatch], T],
        *,
        force_float64: bool = False,
    ) -> Iterator[T]:
        """Apply `function` to the split's class-balanced batches, in store order."""
        dtype = np.float32 if config.uses_float32 and not force_float64 else np.float64

        def load_batch(photos: Sequence[StoredPhoto]) -> PhotoBatch:
            weights = [config.get_photo_weight(split, photo.labels.is_attack) for photo in photos]
            return PhotoBatch(
                self.store, photos, weights, include_augmentations=config.copies, dtype=dtype
            )

        if not self.store.is_cached:
            return self.map_chunks(split, config, lambda photos: function(load_batch(photos)))
        batches = self._get_cached(
            (split, dtype), config, lambda: list(self.map_chunks(split, config, load_batch))
        )
        return map(function, batches)

    def map_chunks[T](
        self, split: int, config: TrainingConfig, function: Callable[[Sequence[StoredPhoto]], T]
    ) -> Iterator[T]:
        """Apply `function` to chunks of the split's photos, in order. Large stores use threads."""
        chunks = split_into_chunks(self.get_split_photos(split, config.split))
        if self.store.is_cached:
            yield from map(function, chunks)
            return
        with threadpool_limits(1), ThreadPoolExecutor(READER_THREAD_COUNT) as pool:
            yield from pool.map(function, chunks, buffersize=2 * READER_THREAD_COUNT)

    def load_training_patches(self, config: TrainingConfig) -> head.WeightedBatch | None:
        """Load all training patches in float32, as a full shuffle requires. None if empty."""

        def convert_to_float32(batch: PhotoBatch) -> head.WeightedBatch:
            patches = batch.get_shrunk_patches()
            return replace(patches, features=cast(FloatArray, patches.features.astype(np.float32)))

        def load_all() -> head.WeightedBatch | None:
            batches = list(self.map_batches(TRAIN, config, convert_to_float32))
            return head.WeightedBatch.concatenate(batches) if batches else None

        return self._get_cached("patches", config, load_all) if self.store.is_cached else load_all()

    def compute_scores(self, split: int, config: TrainingConfig, heads: FloatArray) -> list[Scores]:
        """Return each head's patch scores on the split's original views."""

        def compute_logits(photos: Sequence[StoredPhoto]) -> FloatArray:
            features = self.store.read_features(photos)
            return np.hstack([head.compute_logits(heads, patches) for patches in features])

        photos = self.get_split_photos(split, config.split)
        chunks = self.map_chunks(split, config, compute_logits)
        logits = np.hstack([np.empty((len(heads), 0)), *chunks])
        patch_counts = np.array([photo.patch_count for photo in photos], int)
        documents = np.arange(len(photos)).repeat(patch_counts)
        groups = get_group_indices(photos, config)[documents]
        cardholders = get_cardholder_indices(photos)[documents]
        return [
            Scores(values, groups, config.species_and_other, cardholders, documents)
            for values in sigmoid(logits)
        ]

    def _get_cached[T](self, key: Hashable, config: TrainingConfig, load: Callable[[], T]) -> T:
        """Reuse a value across the rounds of one training."""
        version = config.split, config.photos, config.copies
        if key not in self._cache or self._cache[key][0] != version:
            self._cache.pop(key, None)
            self._cache[key] = version, load()
        return cast(T, self._cache[key][1])


def split_into_chunks(photos: Sequence[StoredPhoto]) -> list[Sequence[StoredPhoto]]:
    """Return chunks of about `BATCH_PATCH_COUNT` original patches."""
    chunk_indices = np.cumsum([photo.patch_count for photo in photos]) // BATCH_PATCH_COUNT
    bounds = [0, *(np.flatnonzero(np.diff(chunk_indices)) + 1).tolist(), len(photos)]
    return [photos[start:end] for start, end in pairwise(bounds) if end > start]


def get_cardholder_indices(photos: Sequence[StoredPhoto]) -> IntArray:
    return np.unique([photo.labels.cardholder for photo in photos], return_inverse=True)[1]


def get_group_indices(photos: Sequence[StoredPhoto], config: TrainingConfig) -> IntArray:
    """Return 0 for bona fide, and otherwise 1 + the index in `config.species_and_other`."""
    indices = {name: index for index, name in enumerate(config.species, 1)} | {"": 0}
    other_index = len(config.species) + 1
    return np.array([indices.get(photo.labels.species, other_index) for photo in photos], int)


def compute_view_scores(heads: FloatArray, views: Sequence[ViewFeatures]) -> FloatArray:
    """Return the mean patch score: [view, head]."""
    scores = [sigmoid(head.compute_logits(heads, view.features)).mean(axis=1) for view in views]
    return np.array(scores).reshape(-1, len(heads))


def assign_splits(labels: Sequence[Labels], rule: SplitRule) -> IntArray:
    return rule.assign_splits(
        [label.cardholder for label in labels], [label.split for label in labels]
    )
