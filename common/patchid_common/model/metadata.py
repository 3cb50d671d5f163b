"""The metadata in a model file. The field names are keys of the stored JSON."""

import datetime
from typing import Annotated, Literal, get_args

from pydantic import Field

from patchid_common.config.recipe import Recipe
from patchid_common.config.settings import Settings
from patchid_common.config.splits import SplitRule
from patchid_common.installation import get_release
from patchid_common.model.limits import QualityLimits
from patchid_common.privacy.accounting import DPGuarantee

PRIVATE_STRATEGY = "dp-gradient-descent"
SYNTHETIC_NOTICE = (
    "Synthetic: this model was trained on specimens. Its results do not apply to real IDs."
)
NO_AUGMENTATION_NOTICE = (
    "This model was trained without data augmentation, so it may accept a resized or darkened "
    "attack. Prepare the photos again and retrain."
)

Trait = Literal["document", "portrait"]
"""Content that preprocessing can detect in a photo."""
TRAITS: tuple[Trait, ...] = get_args(Trait)


def get_utc_date() -> datetime.date:
    return datetime.datetime.now(datetime.UTC).date()


_Width = Annotated[int, Field(ge=0, le=10**6)]


class ValidationRates(Settings):
    """Error rates on the validation split. APCER and BPCER are per document, at the threshold."""

    patch_eer: float
    document_eer: float
    apcer: float
    bpcer: float
    cardholders: tuple[int, int]
    """Lower bounds on the effective number of bona fide and of attack cardholders."""
    curve: tuple[tuple[float, float, float], ...]
    """Points (threshold, APCER, BPCER), by ascending threshold."""
    noise: float
    """The standard deviation that differential privacy adds to these rates."""


class Provenance(Settings):
    """The date, participants, release and data split of a training run."""

    date: datetime.date = Field(default_factory=get_utc_date)
    roster: tuple[str, ...] = ()
    """The names of the participating sites."""
    release: str = Field(default_factory=get_release)
    split: SplitRule


class Personalization(Settings):
    """How a site adapted a federated model to its local photos."""

    base: str
    """The id of the federated model."""
    site: str
    head: bool
    """False if only the threshold was personalized."""
    base_is_private: bool
    edition: int
    """The revision of the site's feature store, which identifies the training photos."""

    def get_notice(self) -> str:
        """Name the base model and the site, and warn if the privacy guarantee no longer applies."""
        adapted_part = "head" if self.head else "threshold"
        notice = (
            f"This model is derived from {self.base}. "
            f"Its {adapted_part} was personalized on the photos of {self.site}."
        )
        if self.base_is_private:
            notice += " The base model's epsilon does not cover it, so keep it at that site."
        return notice


class ModelMetadata(Settings):
    """Everything in a model file other than the tensors."""

    recipe: Recipe
    threshold: float = Field(ge=0, le=1.001)
    validation: ValidationRates
    strategy: str
    algorithm: str = ""
    """A description of the strategy. Empty in format 1."""
    penalty: float
    species: tuple[str, ...]
    photos: dict[str, tuple[int, int]]
    """Bona fide and attack photo counts by split. Empty with differential privacy."""
    cardholders: tuple[int, int] | None
    """With differential privacy, the estimated number of training cardholders per class."""
    synthetic: bool
    card_widths: tuple[_Width, _Width] | None
    """The typical range of card widths in pixels, if known."""
    needs: tuple[Trait, ...]
    """The traits of nearly all training photos. A photo is assessed only if it has them."""
    limits: QualityLimits
    copies: bool
    """Whether the model was trained with data augmentation."""
    told_species: tuple[str, ...]
    """The species of each row of the probes `species_heads` and `species_shifts`."""
    privacy: DPGuarantee | None
    origin: Provenance | None = None
    """None in format 1."""
    tuning: Personalization | None = None

    def get_notices(self) -> list[str]:
        """Return the warnings to display wherever the model is used."""
        notices = [SYNTHETIC_NOTICE] if self.synthetic else []
        if self.tuning:
            notices.append(self.tuning.get_notice())
        if self.recipe.has_augmentations and not self.copies:
            notices.append(NO_AUGMENTATION_NOTICE)
        return notices
