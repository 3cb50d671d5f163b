"""Every request that a site handles: its input arrays, its reply type and its privacy cost."""

import math
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any, ClassVar, Self

import numpy as np

from patchid_common.arrays import FloatArray
from patchid_common.config.labels import AUGMENTATION_TYPES, MAX_SPECIES
from patchid_common.config.splits import SPLIT_NAMES, TEST, TRAIN, VALIDATION
from patchid_common.model.closed_form import MAX_EXACT_INTEGER
from patchid_common.model.metadata import TRAITS
from patchid_common.model.model_file import Model
from patchid_common.model.optimizers import PENALTIES, WhitenedLBFGS
from patchid_common.protocol import replies
from patchid_common.protocol.config import TrainingConfig
from patchid_common.protocol.payload import ArraySpec, Payload

MAX_HEAD_COUNT = 6
PATCH_WEIGHT, AUGMENTATION_WEIGHT = 1 / 2, 1 / 3
"""Scale factors of the noisy patch and augmentation counts. They leave most of the privacy budget
to the document counts."""
CARDHOLDER_WEIGHT = math.sqrt(3)
"""The scale factor of the noisy cardholder counts, which determine the step size."""
# Per class, a cardholder adds a document histogram that sums to 1 and a patch histogram that sums
# to PATCH_WEIGHT. The norm is largest when each falls into a single bin.
_SQUARED_SCORE_SENSITIVITY = 2 * (1 + PATCH_WEIGHT**2)


class RequestType(StrEnum):
    """The values are Flower message types. Ledgers store them, and audit logs print the names."""

    CENSUS = "query.census"
    GROUP_MOMENTS = "query.group_moments"
    LOCAL_STEP = "train.local_step"
    VALIDATION = "evaluate.validation"
    MOMENTS = "query.moments"
    SETUP = "query.setup"
    WHITENED_STEP = "train.whitened"
    ADAM_EPOCH = "train.adam"
    NEWTON_TERMS = "train.newton"
    TEST = "evaluate.test"
    GIVEN_MODEL = "evaluate.given"
    CONSENT = "query.consent"
    NOISY_CENSUS = "query.noisy_census"
    NOISY_CLASSES = "query.noisy_classes"
    NOISY_MOMENTS = "query.noisy_moments"
    NOISY_LOCAL_STEP = "train.noisy_local_step"
    NOISY_STEP = "train.noisy"
    NOISY_VALIDATION = "evaluate.noisy_validation"
    NOISY_TEST = "evaluate.noisy_test"
    NOISY_GIVEN_MODEL = "evaluate.noisy_given"

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", " ")


REQUEST_CLASSES: dict[RequestType, "type[Request[Any]]"] = {}


@dataclass(frozen=True, kw_only=True, eq=False)
class Request[ReplyT: replies.Reply](Payload):
    """The inputs of one communication round. A subclass with a `request_type` registers itself."""

    request_type: ClassVar[RequestType]
    reply_class: ClassVar[type[Any]]
    is_private: ClassVar[bool] = False
    """A differentially private training sends only these requests."""
    sensitivity: ClassVar[float] = 0
    """The L2 bound on one cardholder's contribution to a noisy reply, over all its arrays."""
    split: ClassVar[int] = TRAIN
    """The split that the reply mainly describes, and whose privacy budget it spends."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "request_type" in vars(cls):
            REQUEST_CLASSES[cls.request_type] = cls

    def is_consistent(self, config: TrainingConfig) -> bool:
        """Check what shapes cannot, so that no later failure depends on the site's data."""
        return True

    def resolve_reply_shapes(self, config: TrainingConfig) -> dict[str, tuple[int, ...]]:
        """Validate the input shapes, and return the shape of each reply array.

        Raises:
            ValueError: If an input's shape does not match its declaration.
        """
        parameter_count = config.recipe.feature_dim + 1
        species_count = len(config.species_and_other)
        dimensions = {
            "parameters": parameter_count,
            "triangle": parameter_count * (parameter_count + 1) // 2,
        }
        dimensions |= {"draws": config.split.draws, "folds": config.split.folds}
        dimensions |= {"species": species_count, "groups": species_count + 1}
        dimensions |= {"tallies": species_count + 2}
        allowed_sizes = {
            "heads": range(1, MAX_HEAD_COUNT + 1),
            "axes": range(1, parameter_count + 1),
            "previous": range(2),
            "previous_ood_axes": range(parameter_count + 1),
            "ood_axes": range(parameter_count + 1),
            "whitened": range(parameter_count + 1),
            "model_species": range(MAX_SPECIES + 2),
        }
        for name, values in self.to_arrays().items():
            for declared, size in zip(self.get_specs()[name].shape, values.shape, strict=True):
                if isinstance(declared, str) and size in allowed_sizes.get(declared, ()):
                    dimensions.setdefault(declared, size)
                if size != (dimensions.get(declared) if isinstance(declared, str) else declared):
                    raise ValueError(f"array {name} cannot have shape {values.shape}")
        defaults = {"heads": 1, "models": 1 + dimensions.get("previous", 0)}
        reply_class: type[ReplyT] = self.reply_class
        return reply_class.resolve_shapes(defaults | dimensions)


class StatisticsRequest(Request[replies.DatasetStatistics]):
    request_type, reply_class = RequestType.CENSUS, replies.DatasetStatistics


class GroupMomentsRequest(Request[replies.GroupMoments]):
    request_type, reply_class = RequestType.GROUP_MOMENTS, replies.GroupMoments


@dataclass(frozen=True, kw_only=True, eq=False)
class LocalStepRequest(Request[replies.LocalStep]):
    request_type, reply_class = RequestType.LOCAL_STEP, replies.LocalStep
    inverse_hessian: Annotated[FloatArray, ArraySpec(("triangle",))]
    """Packed, and scaled to integers."""

    def is_consistent(self, config: TrainingConfig) -> bool:
        return bool(np.abs(self.inverse_hessian).max() <= MAX_EXACT_INTEGER)


@dataclass(frozen=True, kw_only=True, eq=False)
class ValidationRequest(Request[replies.ValidationScores]):
    request_type, reply_class, split = RequestType.VALIDATION, replies.ValidationScores, VALIDATION
    heads: Annotated[FloatArray, ArraySpec((1, "parameters"))]

    def is_consistent(self, config: TrainingConfig) -> bool:
        return len(config.photos) == len(SPLIT_NAMES)


class MomentsRequest(Request[replies.FeatureMoments]):
    request_type, reply_class = RequestType.MOMENTS, replies.FeatureMoments


@dataclass(frozen=True, kw_only=True, eq=False)
class SetupRequest(Request[replies.SetupAcknowledgement]):
    """Sends what Flower's standard messages omit. No schedule has it: it is for simulations."""

    request_type, reply_class = RequestType.SETUP, replies.SetupAcknowledgement
    local_config: Annotated[FloatArray, ArraySpec((3,))]
    axes: Annotated[FloatArray, ArraySpec(("whitened", "parameters"))]
    ridge: Annotated[FloatArray, ArraySpec(("whitened",))]


@dataclass(frozen=True, kw_only=True, eq=False)
class WhitenedStepRequest(Request[replies.WhitenedStepUpdate]):
    request_type, reply_class = RequestType.WHITENED_STEP, replies.WhitenedStepUpdate
    heads: Annotated[FloatArray, ArraySpec(("heads", "parameters"))]
    penalties: Annotated[FloatArray, ArraySpec(("heads",))]
    curvatures: Annotated[FloatArray, ArraySpec(("heads",))]
    basis: Annotated[FloatArray, ArraySpec(("parameters", "parameters"), is_persistent=True)]
    variances: Annotated[FloatArray, ArraySpec(("parameters",), is_persistent=True)]

    @classmethod
    def from_optimizer(cls, optimizer: WhitenedLBFGS) -> Self:
        return cls(
            heads=optimizer.heads,
            penalties=PENALTIES,
            curvatures=optimizer.curvatures,
            basis=optimizer.whitening.basis,
            variances=optimizer.whitening.variances,
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class AdamEpochRequest(Request[replies.AdamUpdate]):
    request_type, reply_class = RequestType.ADAM_EPOCH, replies.AdamUpdate
    heads: Annotated[FloatArray, ArraySpec((1, "parameters"))]
    local_config: Annotated[FloatArray, ArraySpec((3,))]


@dataclass(frozen=True, kw_only=True, eq=False)
class NewtonRequest(Request[replies.NewtonTerms]):
    request_type, reply_class = RequestType.NEWTON_TERMS, replies.NewtonTerms
    heads: Annotated[FloatArray, ArraySpec(("heads", "parameters"))]


@dataclass(frozen=True, kw_only=True, eq=False)
class ModelRequest[ReplyT: replies.Reply](Request[ReplyT]):
    """Carries a model's tensors, under the names of `Model.to_arrays`, for the test split."""

    split = TEST
    is_delivery: ClassVar[bool] = False
    """Whether sites save the model as the result of the training."""
    heads: Annotated[FloatArray, ArraySpec((1, "parameters"))]
    novelty_axes: Annotated[FloatArray, ArraySpec(("ood_axes", "parameters"))]
    species_heads: Annotated[FloatArray, ArraySpec(("model_species", "parameters"))]
    species_shifts: Annotated[FloatArray, ArraySpec(("model_species", "parameters"))]

    def is_consistent(self, config: TrainingConfig) -> bool:
        metadata = config.model
        return bool(
            metadata
            and metadata.recipe == config.recipe
            and len(metadata.told_species) == len(self.species_heads)
        )

    def get_model(self, config: TrainingConfig) -> Model:
        assert config.model
        return Model.from_arrays(self.to_arrays(), config.model)


@dataclass(frozen=True, kw_only=True, eq=False)
class EvaluationRequest(ModelRequest[replies.EvaluationScores]):
    request_type, reply_class = RequestType.GIVEN_MODEL, replies.EvaluationScores
    previous_heads: Annotated[FloatArray, ArraySpec(("previous", "parameters"))]
    """Empty, or the head of a model that is evaluated first, in the same round."""
    previous_novelty_axes: Annotated[FloatArray, ArraySpec(("previous_ood_axes", "parameters"))]

    @classmethod
    def from_models(cls, model: Model, previous: Model | None) -> Self:
        arrays, empty = previous.to_arrays() if previous else {}, np.empty((0, len(model.head)))
        return cls(
            **model.to_arrays(),
            previous_heads=arrays.get("heads", empty),
            previous_novelty_axes=arrays.get("novelty_axes", empty),
        )

    def is_consistent(self, config: TrainingConfig) -> bool:
        previous_recipes = [config.previous_model.recipe] if config.previous_model else []
        has_previous_metadata = previous_recipes == [config.recipe] * len(self.previous_heads)
        return has_previous_metadata and ModelRequest.is_consistent(self, config)

    def list_models(self, config: TrainingConfig) -> list[Model]:
        """List the previous model, if any, and then the request's model."""
        if not config.previous_model:
            return [self.get_model(config)]
        axes = self.previous_novelty_axes
        probes = {"novelty_axes": axes} if len(axes) else {}
        return [
            Model(self.previous_heads[0], config.previous_model, probes),
            self.get_model(config),
        ]


class DeliveryRequest(EvaluationRequest):
    request_type, is_delivery = RequestType.TEST, True


class PreflightRequest(Request[replies.StoreFlags]):
    """Opens a private training, so that any site can reject it before another spends budget."""

    request_type, reply_class, is_private = RequestType.CONSENT, replies.StoreFlags, True


class NoisyStatisticsRequest(Request[replies.NoisyStatistics]):
    request_type, reply_class, is_private = RequestType.NOISY_CENSUS, replies.NoisyStatistics, True
    # The squared norm is at most 1 over the species, 1 over the widths, and 1 per trait.
    sensitivity = math.sqrt(CARDHOLDER_WEIGHT**2 + 1 + 1 + len(TRAITS))


class NoisyClassCountsRequest(Request[replies.NoisyClassCounts]):
    request_type, reply_class = RequestType.NOISY_CLASSES, replies.NoisyClassCounts
    is_private, sensitivity = True, CARDHOLDER_WEIGHT


@dataclass(frozen=True, kw_only=True, eq=False)
class NoisyMomentsRequest(Request[replies.NoisyMoments]):
    request_type, reply_class = RequestType.NOISY_MOMENTS, replies.NoisyMoments
    is_private, sensitivity = True, 1
    basis: Annotated[FloatArray, ArraySpec(("axes", "parameters"))]


@dataclass(frozen=True, kw_only=True, eq=False)
class NoisyLocalStepRequest(Request[replies.NoisyLocalStep]):
    request_type, reply_class = RequestType.NOISY_LOCAL_STEP, replies.NoisyLocalStep
    is_private, sensitivity = True, 1
    basis: Annotated[FloatArray, ArraySpec(("axes", "parameters"))]


@dataclass(frozen=True, kw_only=True, eq=False)
class NoisyStepRequest(Request[replies.NoisyGradient]):
    request_type, reply_class = RequestType.NOISY_STEP, replies.NoisyGradient
    is_private, sensitivity = True, 1
    heads: Annotated[FloatArray, ArraySpec((1, "axes"))]
    class_weights: Annotated[FloatArray, ArraySpec((2,))]
    basis: Annotated[FloatArray, ArraySpec(("axes", "parameters"), is_persistent=True)]


@dataclass(frozen=True, kw_only=True, eq=False)
class NoisyValidationRequest(Request[replies.NoisyValidationScores]):
    request_type, reply_class = RequestType.NOISY_VALIDATION, replies.NoisyValidationScores
    is_private, sensitivity, split = True, math.sqrt(_SQUARED_SCORE_SENSITIVITY + 1), VALIDATION
    heads: Annotated[FloatArray, ArraySpec((1, "parameters"))]


class NoisyEvaluationRequest(ModelRequest[replies.NoisyEvaluationScores]):
    request_type, reply_class = RequestType.NOISY_GIVEN_MODEL, replies.NoisyEvaluationScores
    is_private = True
    sensitivity = math.sqrt(
        _SQUARED_SCORE_SENSITIVITY + 2 * len(AUGMENTATION_TYPES) * AUGMENTATION_WEIGHT**2
    )


class NoisyDeliveryRequest(NoisyEvaluationRequest):
    request_type, is_delivery = RequestType.NOISY_TEST, True
