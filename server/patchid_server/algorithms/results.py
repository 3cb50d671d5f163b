"""The values that the steps of a training return: the selected head, the model and its test."""

from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Self

import numpy as np

from patchid_common.arrays import FloatArray
from patchid_common.metrics.augmentations import AugmentationRates
from patchid_common.metrics.evaluator import ErrorMetrics
from patchid_common.metrics.intervals import PairedComparison
from patchid_common.model import probes
from patchid_common.model.limits import QUALITY_AXES, QUALITY_BIN_COUNT
from patchid_common.model.metadata import TRAITS, Trait, ValidationRates
from patchid_common.model.model_file import Model
from patchid_common.model.whitening import Whitening
from patchid_common.protocol.config import TrainingConfig
from patchid_common.protocol.replies import FeatureMoments

MAX_MISSING_TRAIT_FRACTION = 0.2
MIN_EFFECTIVE_CARDHOLDERS = 4


@dataclass(frozen=True)
class HeadSnapshot:
    """A head that was the best so far, and the communication up to that point."""

    head: FloatArray
    round_count: int
    byte_count: int


@dataclass(frozen=True)
class SelectedHead:
    snapshots: list[HeadSnapshot]
    """The last one is the selected head."""
    penalty: float
    threshold: float
    rates: ValidationRates
    by_quality: FloatArray = field(
        default_factory=lambda: np.zeros((len(QUALITY_AXES), QUALITY_BIN_COUNT, 2, 1))
    )
    """Validation histograms [quality axis, quality bin, class, score bin]."""
    probes: dict[str, FloatArray] = field(default_factory=dict)
    probe_species: tuple[str, ...] = ()

    def add_probes(
        self,
        config: TrainingConfig,
        whitening: Whitening,
        moments: FloatArray,
        species_sums: FloatArray,
        species_counts: FloatArray,
    ) -> Self:
        """Add the out-of-distribution axes, and probes for each species of enough cardholders.

        Args:
            config: Names the species.
            whitening: Fitted to `moments`.
            moments: Packed second moments, with each class weighted one half.
            species_sums: [species, feature], with a total weight of 1.
            species_counts: [species, photo count or sum of squared counts per cardholder].
        """
        photo_counts, squared_counts = species_counts.T
        # A probe contains the species' mean feature, which must not describe a few people.
        is_included = photo_counts**2 >= MIN_EFFECTIVE_CARDHOLDERS * squared_counts.clip(1)
        tensors = {"novelty_axes": probes.compute_ood_axes(whitening)}
        if is_included.any():
            sums = species_sums[is_included]
            tensors["species_heads"] = probes.compute_species_heads(whitening, sums)
            tensors["species_shifts"] = probes.compute_species_shifts(
                moments, species_sums, is_included
            )
        species = tuple(compress(config.species_and_other, is_included))
        return replace(self, probes=tensors, probe_species=species)

    def add_probes_from_moments(
        self, config: TrainingConfig, moments: FeatureMoments, whitening: Whitening
    ) -> Self:
        return self.add_probes(
            config, whitening, moments.moments, moments.species_sums, moments.species_counts
        )


@dataclass(frozen=True)
class DataSummary:
    """The properties of the training data that a model file records."""

    species: tuple[str, ...]
    synthetic: bool
    quality_counts: FloatArray = field(
        default_factory=lambda: np.zeros((len(QUALITY_AXES), QUALITY_BIN_COUNT))
    )
    """Original photos: [quality axis, bin]."""
    cardholders: tuple[int, int] | None = None
    required_traits: tuple[Trait, ...] = TRAITS


def select_required_traits(missing_fractions: FloatArray) -> tuple[Trait, ...]:
    """Select the traits that nearly all training photos have."""
    return tuple(compress(TRAITS, missing_fractions < MAX_MISSING_TRAIT_FRACTION))


@dataclass(frozen=True)
class TrainedModel:
    model: Model
    config: TrainingConfig
    snapshots: list[HeadSnapshot]
    """The heads that stopping earlier would have given."""


@dataclass(frozen=True)
class ModelEvaluation:
    """A model on the sites' test splits, from their summed histograms."""

    model: Model
    patch: ErrorMetrics
    document: ErrorMetrics
    augmented: dict[str, AugmentationRates]
    unassessed: FloatArray | None = None
    """Test photos: [class, unassessed or all]. A private training does not release them."""
    paired_comparison: PairedComparison | None = None
    """With the first model of the same job."""


@dataclass(frozen=True)
class RunResult:
    trained: TrainedModel
    test: ModelEvaluation
    round_count: int
    byte_count: int
    previous: ModelEvaluation | None = None
