"""The decision rule from patch features to a verdict, and its early stopping test.

Inference on photos, scoring of a feature store and test evaluation all use this rule.
"""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy.special import rel_entr

from patchid_common.arrays import FeatureArray, FloatArray, PixelArray
from patchid_common.config.labels import OTHER_SPECIES, UNSPECIFIED_SPECIES
from patchid_common.metrics.scores import Verdict, fuse_patch_scores, sigmoid
from patchid_common.model.calibration import select_operating_threshold
from patchid_common.model.head import compute_logits
from patchid_common.model.model_file import Model
from patchid_common.model.probes import compute_ood_score
from patchid_common.model.quality_checks import (
    LOW_RESOLUTION_THRESHOLD_RATIO,
    CaptureMeasurements,
    ReasonCode,
    RejectionReason,
    check_image_quality,
    check_low_resolution_margin,
    check_patch_features,
)

if TYPE_CHECKING:
    from PIL import Image

INITIAL_PATCH_COUNT = 16
"""Sample size of the first early stopping test. Each further test doubles it."""
ERROR_PROBABILITY = 1e-3
"""Bound, per test, on the probability of stopping on the wrong side of a threshold."""
_BONA_FIDE_MESSAGE = "No copy was detected. Edits to the portrait or the text are not checked."


@dataclass(frozen=True)
class CaptureSummary:
    """A photo's quality measurements, rounded to three decimals."""

    card_width: int
    """The card's width in pixels."""
    blur: float
    """Width of the sharpest edges, in pixels of the rectified card."""
    glare: float
    """Fraction of the card's area that is saturated."""
    brightness: float
    """Intensity of the card's brighter pixels, from 0 to 1."""
    jpeg_quality: float
    masked_share: float
    """Fraction of the card's area that anonymization masked."""

    @classmethod
    def from_measurements(cls, capture: CaptureMeasurements) -> Self:
        return cls(
            card_width=capture.card_width,
            blur=round(capture.quality.blur, 3),
            glare=round(capture.quality.glare, 3),
            brightness=round(capture.quality.brightness, 3),
            jpeg_quality=round(capture.jpeg_quality, 3),
            masked_share=round(capture.masked_share, 3),
        )


@dataclass(frozen=True)
class Result:
    """The verdict for one photo. The command line, Python and HTTP report the same fields.

    Attributes:
        verdict: `real`, `fake` or `cannot-assess`.
        score: The mean patch score, from 0 (real) to 1 (fake). `cannot-assess` may have one too.
        reason: An explanation for reviewers. For `cannot-assess`, the cause and the remedy.
        threshold: A score at or above this value is classified as fake.
        patches: The number of patches that were scored.
        synthetic: Whether the model was trained on specimens, and so is not valid for real IDs.
        code: The reason as a stable, machine-readable identifier.
        model: The model's id.
        attack: The most likely attack species of a fake, if the model has a species classifier.
        corners: The card's corners as (x, y) in the upright photo, clockwise.
        capture: The photo's quality measurements, if a card was detected.
        heatmap: The patch scores drawn on the anonymized card, if requested. It is a Pillow image
            in Python, and a base64-encoded PNG over HTTP.
    """

    verdict: Verdict
    score: float | None
    reason: str
    threshold: float
    patches: int
    synthetic: bool
    code: ReasonCode
    model: str
    attack: str | None = None
    corners: tuple[tuple[int, int], ...] | None = None
    capture: CaptureSummary | None = None
    heatmap: "Image.Image | None" = field(default=None, compare=False, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Return every field except `heatmap`, as JSON-compatible values."""
        values = asdict(replace(self, heatmap=None))
        del values["heatmap"]
        return values | {"corners": self.corners and list(map(list, self.corners))}


@dataclass(frozen=True)
class VerdictClassifier:
    """Applies a model's head, its quality checks and a threshold to a photo's patch features."""

    model: Model
    threshold: float
    early: bool = False
    """Whether callers should stop extracting features once `can_stop_early` is true."""

    @classmethod
    def from_operating_point(
        cls,
        model: Model,
        *,
        max_bpcer: float | None = None,
        threshold: float | None = None,
        early: bool = False,
    ) -> Self:
        """Create a classifier at `threshold`, at `max_bpcer`, or else at the model's threshold.

        Raises:
            PatchIDError: If both are set, either is out of range, or the model's validation data
                cannot support `max_bpcer`.
        """
        threshold = select_operating_threshold(model.description, max_bpcer, threshold)
        return cls(model, threshold, early)

    def classify(
        self, features: FeatureArray, capture: CaptureMeasurements | None
    ) -> tuple[Result, FloatArray]:
        """Classify one photo from its `features`, of shape (patch_count, feature_dim).

        Returns:
            The result, and the patch scores, of shape (patch_count,).
        """
        metadata = self.model.description
        patch_scores = self._compute_patch_scores(features)
        score = float(fuse_patch_scores(patch_scores, np.zeros(len(patch_scores), int))[0])
        card_width = capture.card_width if capture else 0
        rejection = (
            (capture and check_image_quality(capture, metadata))
            or check_patch_features(features, self.model)
            or check_low_resolution_margin(card_width, score, self.threshold, metadata)
        )
        if rejection:
            result = self._create_result("cannot-assess", *rejection, capture)
        elif score < self.threshold:
            result = self._create_result("real", "no-copy-detected", _BONA_FIDE_MESSAGE, capture)
        else:
            species = self._predict_species(features)
            message = f"It looks like a copy{f', most likely {species}' if species else ''}."
            result = self._create_result("fake", "copy-detected", message, capture)
            result = replace(result, attack=species)
        return replace(result, score=score, patches=len(patch_scores)), patch_scores

    def reject(
        self, code: ReasonCode, message: str, capture: CaptureMeasurements | None = None
    ) -> Result:
        """Return `cannot-assess` for a photo without patches.

        A failed image quality check is the more likely cause, so it overrides `code` and `message`.
        """
        rejection = capture and check_image_quality(capture, self.model.description)
        code, message = rejection or RejectionReason(code, message)
        return self._create_result("cannot-assess", code, message, capture)

    def can_stop_early(
        self, features: FeatureArray, total_patch_count: int, capture: CaptureMeasurements | None
    ) -> bool:
        """Return whether `features`, a random sample of a photo's patches, decide its verdict."""
        metadata, ood_axes = self.model.description, self.model.probes.get("novelty_axes")
        if capture and check_image_quality(capture, metadata):
            return True
        if ood_axes is not None and compute_ood_score(ood_axes, features).max() > 1:
            return False
        thresholds = [self.threshold]
        margin_threshold = LOW_RESOLUTION_THRESHOLD_RATIO * self.threshold
        if capture and check_low_resolution_margin(
            capture.card_width, margin_threshold, self.threshold, metadata
        ):
            thresholds.append(margin_threshold)
        patch_scores = self._compute_patch_scores(features)
        return all(
            is_separated_from_threshold(threshold, patch_scores, total_patch_count)
            for threshold in thresholds
        )

    def _create_result(
        self, verdict: Verdict, code: ReasonCode, message: str, capture: CaptureMeasurements | None
    ) -> Result:
        return Result(
            verdict=verdict,
            score=None,
            reason=message,
            threshold=self.threshold,
            patches=0,
            synthetic=self.model.description.synthetic,
            code=code,
            model=self.model.id,
            capture=CaptureSummary.from_measurements(capture) if capture else None,
        )

    def _compute_patch_scores(self, features: FeatureArray) -> FloatArray:
        return sigmoid(compute_logits(self.model.head[None], features)[0])

    def _predict_species(self, features: FeatureArray) -> str | None:
        if (species_heads := self.model.probes.get("species_heads")) is None:
            return None
        species_index = compute_logits(species_heads, features).mean(axis=1).argmax()
        species = self.model.description.told_species[species_index]
        return None if species in (UNSPECIFIED_SPECIES, OTHER_SPECIES) else species


def extract_until_decided(
    is_decided: Callable[[FeatureArray], bool],
    extract_features: Callable[[PixelArray], FeatureArray],
    patches: PixelArray,
) -> FeatureArray:
    """Extract the features of a doubling prefix of `patches` until `is_decided` accepts them.

    `patches` must be in random order, so that each prefix is a random sample.
    """
    features = extract_features(patches[:INITIAL_PATCH_COUNT])
    while (sample_size := len(features)) < len(patches) and not is_decided(features):
        next_features = extract_features(patches[sample_size : 2 * sample_size])
        features = np.concatenate([features, next_features])
    return features


def is_separated_from_threshold(threshold: float, sample: FloatArray, population_size: int) -> bool:
    """Test whether the population's mean score is on the same side of `threshold` as `sample`'s.

    A partial attack has bimodal patch scores, and a sample can miss one mode, so a t-test is not
    valid. This uses the tighter of two distribution-free bounds for values in [0, 1] sampled
    without replacement: Hoeffding's (JASA, 1963, Theorems 1 and 4) and Serfling's (Ann. Statist.,
    1974).
    """
    sample_size, mean, threshold = len(sample), sample.mean(), min(threshold, 1)
    kl_divergence = rel_entr(mean, threshold) + rel_entr(1 - mean, 1 - threshold)
    finite_population_factor = 1 - (sample_size - 1) / population_size
    hoeffding_exponent = sample_size * kl_divergence
    serfling_exponent = 2 * sample_size * (mean - threshold) ** 2 / finite_population_factor
    return bool(max(hoeffding_exponent, serfling_exponent) > -math.log(ERROR_PROBABILITY))
