"""Every reply that a site sends. Each field is a sum over photos, so replies add across sites."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from patchid_common.arrays import FloatArray, IntArray
from patchid_common.config.labels import AUGMENTATION_TYPES
from patchid_common.metrics.histograms import BIN_COUNT, COARSE_BIN_COUNT
from patchid_common.model.closed_form import SUM_FRACTIONAL_BITS
from patchid_common.model.limits import QUALITY_AXES, QUALITY_BIN_COUNT
from patchid_common.model.metadata import TRAITS
from patchid_common.protocol.payload import ArraySpec, Payload, Shape


def _describe_counts(shape: Shape, description: str) -> ArraySpec:
    return ArraySpec(shape, description, fractional_bits=16)


_CARDHOLDERS = _describe_counts((2,), "cardholder counts by class")
_SPECIES = _describe_counts(("species",), "counts by attack species")
_MISSING_TRAITS = _describe_counts((len(TRAITS),), "counts without a document or a portrait")
_AUGMENTATION_ERRORS = _describe_counts(
    (len(AUGMENTATION_TYPES), 2, 2), "correct and incorrect decisions on augmentations"
)
_SPECIES_COUNTS = _describe_counts(
    ("species", 2), "photo counts by species, and sums of squared counts per cardholder"
)
_LOSS = ArraySpec(("heads",), "training losses")
_WEIGHTED_HEADS = ArraySpec(("heads", "parameters"), "updated heads times the aggregation weight")
_AGGREGATION_WEIGHT = ArraySpec((1,), "the site's fraction of the training weight")
_PATCH_HISTOGRAMS, _DOCUMENT_HISTOGRAMS = "patch score histograms", "photo score histograms"


@dataclass(frozen=True, kw_only=True, eq=False)
class Reply(Payload):
    """One site's reply, or the aggregate of all sites' replies."""


@dataclass(frozen=True, kw_only=True, eq=False)
class StoreFlags(Reply):
    synthetic: Annotated[FloatArray, _describe_counts((1,), "whether any photo is a specimen")]
    unaugmented: Annotated[FloatArray, _describe_counts((1,), "whether augmentations are missing")]


@dataclass(frozen=True, kw_only=True, eq=False)
class DatasetStatistics(StoreFlags):
    photos: Annotated[
        FloatArray, _describe_counts(("draws", "folds", 3, 2), "photo counts by split and class")
    ]
    quality: Annotated[
        FloatArray,
        _describe_counts(
            (len(QUALITY_AXES), QUALITY_BIN_COUNT), "counts by width, sharpness and brightness"
        ),
    ]
    species: Annotated[FloatArray, _SPECIES]
    missing_traits: Annotated[FloatArray, _MISSING_TRAITS]


@dataclass(frozen=True, kw_only=True, eq=False)
class GroupMoments(Reply):
    """The training photos, each with weight 1. The groups are bona fide, then each species."""

    products: Annotated[FloatArray, ArraySpec(("triangle",), "sums of products of features", 24)]
    group_sums: Annotated[
        FloatArray,
        ArraySpec(("groups", "parameters"), "sums of features by group", SUM_FRACTIONAL_BITS),
    ]
    species_counts: Annotated[FloatArray, _SPECIES_COUNTS]

    @property
    def class_sums(self) -> FloatArray:
        return np.stack([self.group_sums[0], self.group_sums[1:].sum(axis=0)])


@dataclass(frozen=True, kw_only=True, eq=False)
class LocalStep(Reply):
    steps: Annotated[
        IntArray, ArraySpec((2, "parameters"), "the local Newton step by class", dtype=np.int64)
    ]
    photo_counts: Annotated[FloatArray, _describe_counts((2,), "training photo counts by class")]


@dataclass(frozen=True, kw_only=True, eq=False)
class FeatureMoments(Reply):
    """The training photos, with the class weights that the server sent."""

    species_counts: Annotated[FloatArray, _SPECIES_COUNTS]
    moments: Annotated[FloatArray, ArraySpec(("triangle",), "sums of products of features")]
    gradient: Annotated[FloatArray, ArraySpec((1, "parameters"), "the loss gradient at zero")]
    species_sums: Annotated[
        FloatArray, ArraySpec(("species", "parameters"), "sums of features by attack species")
    ]


@dataclass(frozen=True, kw_only=True, eq=False)
class SetupAcknowledgement(Reply):
    sites: Annotated[FloatArray, _describe_counts((1,), "the site count")]


@dataclass(frozen=True, kw_only=True, eq=False)
class ValidationScores(Reply):
    """The request's heads on the validation split. Histograms are [head, class, bin]."""

    cardholders: Annotated[FloatArray, _CARDHOLDERS]
    squared_counts: Annotated[
        FloatArray, _describe_counts((2,), "sums of squared photo counts per cardholder")
    ]
    patches: Annotated[FloatArray, _describe_counts(("heads", 2, BIN_COUNT), _PATCH_HISTOGRAMS)]
    documents: Annotated[
        FloatArray, _describe_counts(("heads", 2, BIN_COUNT), _DOCUMENT_HISTOGRAMS)
    ]
    augmented: Annotated[
        FloatArray, _describe_counts(("heads", 2, BIN_COUNT), "augmentation score histograms")
    ]
    by_quality: Annotated[
        FloatArray,
        _describe_counts(
            ("heads", len(QUALITY_AXES), QUALITY_BIN_COUNT, 2, COARSE_BIN_COUNT),
            "score histograms by width, sharpness and brightness",
        ),
    ]


@dataclass(frozen=True, kw_only=True, eq=False)
class HeadUpdate(ValidationScores):
    """The result of local training. It also validates the request's heads, to save a round."""

    heads: Annotated[FloatArray, _WEIGHTED_HEADS]
    aggregation_weight: Annotated[FloatArray, _AGGREGATION_WEIGHT]


@dataclass(frozen=True, kw_only=True, eq=False)
class WhitenedStepUpdate(HeadUpdate):
    loss: Annotated[FloatArray, _LOSS]
    curvature: Annotated[FloatArray, ArraySpec(("heads",), "mean curvatures of the training loss")]


@dataclass(frozen=True, kw_only=True, eq=False)
class AdamUpdate(HeadUpdate):
    validation_loss: Annotated[FloatArray, ArraySpec(("heads",), "validation losses")]


@dataclass(frozen=True, kw_only=True, eq=False)
class NewtonTerms(ValidationScores):
    loss: Annotated[FloatArray, _LOSS]
    gradient: Annotated[FloatArray, ArraySpec(("heads", "parameters"), "training loss gradients")]
    hessians: Annotated[FloatArray, ArraySpec(("heads", "triangle"), "training loss Hessians")]


@dataclass(frozen=True, kw_only=True, eq=False)
class EvaluationScores(Reply):
    """One row per model on the test split. The groups are bona fide, then each species.

    The bins are the fixed ones, with one more edge at the model's threshold.
    """

    patches: Annotated[
        FloatArray, _describe_counts(("models", "groups", BIN_COUNT + 1), _PATCH_HISTOGRAMS)
    ]
    documents: Annotated[
        FloatArray, _describe_counts(("models", "groups", BIN_COUNT + 1), _DOCUMENT_HISTOGRAMS)
    ]
    augmentation_errors: Annotated[
        FloatArray, _AUGMENTATION_ERRORS._replace(shape=("models", *_AUGMENTATION_ERRORS.shape))
    ]
    unassessed: Annotated[
        FloatArray, _describe_counts(("models", 2, 2), "unassessed and total photo counts by class")
    ]
    paired_counts: Annotated[
        FloatArray,
        _describe_counts(("models", 2), "cardholders with fewer and more errors than model 1"),
    ]
    squared_counts: Annotated[
        FloatArray, _describe_counts((2, "tallies"), "sums of squared counts per cardholder")
    ]
    """[patches or documents, each group and then all attacks together]"""
    cardholder_count: Annotated[FloatArray, _describe_counts((1,), "the test cardholder count")]


@dataclass(frozen=True, kw_only=True, eq=False)
class NoisyClassCounts(Reply):
    cardholders: Annotated[FloatArray, _CARDHOLDERS._replace(shape=(3,))]
    """The number of cardholders with only bona fide photos, with only attacks, and with both."""


@dataclass(frozen=True, kw_only=True, eq=False)
class NoisyStatistics(NoisyClassCounts):
    widths: Annotated[FloatArray, _describe_counts((QUALITY_BIN_COUNT,), "counts by card width")]
    species: Annotated[FloatArray, _SPECIES]
    missing_traits: Annotated[FloatArray, _MISSING_TRAITS]


@dataclass(frozen=True, kw_only=True, eq=False)
class NoisyMoments(Reply):
    moments: Annotated[FloatArray, ArraySpec(("axes", "axes"), "sums of products of features")]


@dataclass(frozen=True, kw_only=True, eq=False)
class NoisyLocalStep(Reply):
    step: Annotated[FloatArray, ArraySpec((1, "axes"), "the sum of normalized Newton steps")]


@dataclass(frozen=True, kw_only=True, eq=False)
class NoisyGradient(Reply):
    gradient: Annotated[FloatArray, ArraySpec((1, "axes"), "the sum of clipped gradients")]


@dataclass(frozen=True, kw_only=True, eq=False)
class NoisyScores(Reply):
    patches: Annotated[FloatArray, _describe_counts((2, COARSE_BIN_COUNT), _PATCH_HISTOGRAMS)]
    documents: Annotated[FloatArray, _describe_counts((2, COARSE_BIN_COUNT), _DOCUMENT_HISTOGRAMS)]


@dataclass(frozen=True, kw_only=True, eq=False)
class NoisyValidationScores(NoisyScores):
    augmented_attacks: Annotated[
        FloatArray, _describe_counts((1, COARSE_BIN_COUNT), "the augmented attack score histogram")
    ]


@dataclass(frozen=True, kw_only=True, eq=False)
class NoisyEvaluationScores(NoisyScores):
    augmentation_errors: Annotated[FloatArray, _AUGMENTATION_ERRORS]
