"""The configuration that all sites must share for their replies to be summed."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from pydantic import Field

from patchid_common.arrays import FloatArray
from patchid_common.config.labels import MAX_SPECIES, OTHER_SPECIES
from patchid_common.config.recipe import Recipe
from patchid_common.config.settings import Settings
from patchid_common.config.splits import TRAIN, SplitRule
from patchid_common.model.metadata import ModelMetadata
from patchid_common.privacy.accounting import DPGuarantee

MAX_FLOAT64_PHOTO_COUNT = 1500
"""Training photos, which is about 100,000 patches."""
MIN_GROUP_SIZE = 5
"""The training cardholders that bona fide photos, or a species, need to be included in a sum."""
LEARNING_RATE, WHITENED_LEARNING_RATE = 1.5e-4, 0.01
"""The paper's learning rate, and the learning rate in whitened coordinates."""
MAX_EPOCHS = 20
WEIGHT_KEY = "num-examples"
"""Flower's metric key for the aggregation weight of a reply."""

_PhotoCount = Annotated[int, Field(ge=0, le=2**53)]


class SiteOverlap(NamedTuple):
    """The maximum number of sites that hold one cardholder's bona fide, attack or any photos."""

    bona_fide: int = 1
    attack: int = 1
    any: int = 1


class TrainingConfig(Settings):
    """Sent with every request. Sites store it as `plan.json`, so its field names are fixed."""

    recipe: Recipe
    species: tuple[str, ...] = Field(max_length=MAX_SPECIES)
    split: SplitRule
    privacy: DPGuarantee | None = None
    overlap: SiteOverlap = SiteOverlap()
    """Aggregates count a cardholder once per site. Intervals and epsilon correct for that."""
    copies: bool = False
    """Whether to use augmentations. If only some sites had them, they would leak the label."""
    photos: tuple[tuple[_PhotoCount, _PhotoCount], ...] = ()
    """The federation's bona fide and attack photo counts per split, once they are known."""
    exact: bool = True
    """Whether to compute in float64, up to `MAX_FLOAT64_PHOTO_COUNT`."""
    model: ModelMetadata | None = None
    """The metadata of the model whose tensors an evaluation request carries."""
    previous_model: ModelMetadata | None = None
    """The same for the previous model, which a delivery evaluates beside the new one."""

    @property
    def species_and_other(self) -> tuple[str, ...]:
        """Sites never send species names. Unlisted species are counted under the last entry."""
        return (*self.species, OTHER_SPECIES)

    @property
    def uses_float32(self) -> bool:
        """Whether sites process patches in float32, which halves the time."""
        return not self.exact or self.sampling_stride > 1

    @property
    def sampling_stride(self) -> int:
        """The patch stride of the moments, which only determine coordinates and scales."""
        photo_count = sum(self.photos[TRAIN]) if self.photos else 0
        return max(math.ceil(photo_count / MAX_FLOAT64_PHOTO_COUNT), 1)

    def allow_float32(self) -> Self:
        """Return a config for a head whose error rates matter, but not its last digits."""
        return self.model_copy(update={"exact": False})

    def get_photo_weight(self, split: int, is_attack: bool) -> float:
        """Return one photo's weight in the objective, in which each class weighs one half."""
        return 0.5 / max(self.photos[split][is_attack], 1)

    def attach_model(self, metadata: ModelMetadata, previous: ModelMetadata | None = None) -> Self:
        return self.model_copy(update={"model": metadata, "previous_model": previous})

    def select_split(self, photo_counts: FloatArray) -> Self:
        """Fix the best balanced draw and its class counts, from [draw, fold, split, class]."""
        split = self.split.select_balanced_draw(photo_counts)
        return self.model_copy(update={"split": split}).set_class_counts(photo_counts)

    def set_class_counts(self, photo_counts: FloatArray) -> Self:
        """Record the class counts of the current draw, from [draw, fold, split, class]."""
        counts = photo_counts[self.split.draw, self.split.fold]
        photos = tuple((int(bona_fide), int(attack)) for bona_fide, attack in counts)
        return self.model_copy(update={"photos": photos})


class LocalTrainingConfig(NamedTuple):
    """The hyperparameters of a site's Adam between two aggregations."""

    learning_rate: float = LEARNING_RATE
    epochs: int = 1
    """With 0, a site only validates the head."""
    proximal_mu: float = 0

    def to_array(self) -> FloatArray:
        return np.array(self, dtype=float)

    @classmethod
    def from_array(cls, array: FloatArray) -> Self:
        learning_rate, epochs, proximal_mu = array.tolist()
        return cls(learning_rate, int(np.clip(epochs, 0, MAX_EPOCHS)), proximal_mu)

    def apply_overrides(self, config: Mapping[str, Any]) -> "LocalTrainingConfig":
        """Apply the values that a Flower strategy put in a message's config."""
        return LocalTrainingConfig(
            float(config.get("lr", config.get("learning-rate", self.learning_rate))),
            int(config.get("local-epochs", self.epochs)),
            float(config.get("proximal-mu", self.proximal_mu)),
        )
