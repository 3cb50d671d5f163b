"""Quality checks that reject a photo whose score would be unreliable.

They use measurements and features, never pixels, so evaluation on a feature store rejects the same
photos as inference. Their messages are shown to reviewers, and are therefore non-technical.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np

from patchid_common.arrays import FeatureArray
from patchid_common.model.metadata import ModelMetadata
from patchid_common.model.model_file import Model
from patchid_common.model.probes import compute_ood_score

ReasonCode = Literal[
    "no-copy-detected",
    "copy-detected",
    "unreadable",
    "too-large",
    "not-an-id",
    "several-cards",
    "no-portrait",
    "partly-in-view",
    "illegible",
    "glare",
    "too-dark",
    "blurred",
    "too-small",
    "too-few-patches",
    "unfamiliar",
    "not-prepared",
]
"""The machine-readable reason for a verdict. These are public API, so their meanings are fixed."""

NOT_AN_ID_MESSAGE = "No ID was found in the photo. Photograph the front of one whole document."
MAX_GLARE_FRACTION = 0.2
LOW_RESOLUTION_WIDTH_RATIO = 0.75
"""A card is low-resolution below this fraction of the training photos' typical card width."""
LOW_RESOLUTION_THRESHOLD_RATIO = 0.5
"""A low-resolution card is accepted only if its score is below this fraction of the threshold."""
_TOO_SMALL_REMEDY = "Retake it from closer, or send the camera's original file."


@dataclass(frozen=True)
class ImageQuality:
    """Quality measurements of a card. The defaults mean "not measured", and pass every check.

    The field names and their order are the feature store's SQL columns.
    """

    blur: float = 0
    """Width of the sharpest edges in the blurriest direction, in pixels of the rectified card."""
    glare: float = 0
    """Fraction of the card's area that is saturated."""
    brightness: float = 1
    """Intensity of the card's brighter pixels, from 0 to 1."""
    document: bool = True
    """Whether the card has a document's shape and lines of text."""
    portrait: bool = True
    """Whether a portrait was detected."""


class CaptureMeasurements(Protocol):
    """The measurements of a photo that a verdict uses or reports."""

    @property
    def card_width(self) -> int:
        """The card's width in pixels, or 0 if unknown."""

    @property
    def jpeg_quality(self) -> float: ...

    @property
    def masked_share(self) -> float: ...

    @property
    def quality(self) -> ImageQuality: ...


class RejectionReason(NamedTuple):
    """Why a photo gets the verdict `cannot-assess`."""

    code: ReasonCode
    message: str


def check_image_quality(
    capture: CaptureMeasurements, metadata: ModelMetadata
) -> RejectionReason | None:
    """Return the first of the model's quality limits that the photo violates, if any."""
    quality, limits = capture.quality, metadata.limits
    is_document_missing = "document" in metadata.needs and not quality.document
    # Text lines are also undetectable in a low-quality photo of an ID. If it has a portrait, the
    # more specific quality checks therefore run first.
    if is_document_missing and not quality.portrait:
        return RejectionReason("not-an-id", NOT_AN_ID_MESSAGE)
    if quality.glare > MAX_GLARE_FRACTION:
        return RejectionReason(
            "glare",
            f"Glare or blank white covers {quality.glare:.0%} of the card. Retake the photo in "
            "softer light.",
        )
    if quality.brightness < limits.min_brightness:
        return RejectionReason("too-dark", "The photo is too dark. Retake it in more light.")
    # Width precedes blur: blur is measured at a fixed size, and upscaling blurs a small card.
    if 0 < capture.card_width < limits.min_width:
        return RejectionReason(
            "too-small",
            f"The card in the photo is {capture.card_width} px wide, and the model requires "
            f"{limits.min_width:.0f} px. {_TOO_SMALL_REMEDY}",
        )
    if quality.blur > limits.max_blur:
        return RejectionReason(
            "blurred", "The photo is blurred or blank. Retake it in focus, and hold still."
        )
    if is_document_missing:
        return RejectionReason("not-an-id", NOT_AN_ID_MESSAGE)
    if "portrait" in metadata.needs and not quality.portrait:
        return RejectionReason(
            "no-portrait", "The card shows no portrait. Photograph the front of the ID."
        )
    return None


def check_low_resolution_margin(
    card_width: int, score: float, threshold: float, metadata: ModelMetadata
) -> RejectionReason | None:
    """Reject a low-resolution card whose score is below `threshold` by too small a margin.

    Downscaling removes attack artifacts, so it lowers the scores of attacks.
    """
    typical_width = math.sqrt(math.prod(metadata.card_widths or (0,)))
    is_low_resolution = 0 < card_width < LOW_RESOLUTION_WIDTH_RATIO * typical_width
    is_within_margin = LOW_RESOLUTION_THRESHOLD_RATIO * threshold <= score < threshold
    if metadata.copies and is_low_resolution and is_within_margin:
        return RejectionReason(
            "too-small",
            f"The card in the photo is {card_width} px wide, which is too small for a reliable "
            f"verdict. {_TOO_SMALL_REMEDY}",
        )
    return None


def check_patch_features(features: FeatureArray, model: Model) -> RejectionReason | None:
    """Reject a photo that has too few patches, or whose median patch is out of distribution."""
    recipe, min_count = model.description.recipe, model.description.limits.min_patches
    min_count = (
        1 if recipe.placement == "whole" else min(min_count, recipe.max_patches or min_count)
    )
    if len(features) < min_count:
        return RejectionReason(
            "too-few-patches",
            f"The photo has {len(features)} clean patches, and the model requires {min_count}. "
            "Retake it from closer.",
        )
    ood_axes = model.probes.get("novelty_axes")
    if ood_axes is not None and np.median(compute_ood_score(ood_axes, features)) > 1:
        return RejectionReason(
            "unfamiliar",
            "The card's surface is unlike any that the model was trained on. Send the camera's "
            "original file, without filters.",
        )
    return None
