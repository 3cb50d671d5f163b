"""Error rates on augmented photos, which measure robustness to each augmentation type."""

from dataclasses import dataclass

import numpy as np

from patchid_common.arrays import FloatArray
from patchid_common.config.labels import AUGMENTATION_TYPES
from patchid_common.metrics.intervals import compute_hoeffding_interval


@dataclass(frozen=True)
class AugmentationRates:
    """Error rates for one augmentation type at the model's threshold, with all species pooled.

    A rate is None if its class has no augmented photo of this type.
    """

    apcer: float | None
    apcer_interval: tuple[float, float] | None
    bpcer: float | None
    bpcer_interval: tuple[float, float] | None
    attack_cardholders: float | None = None
    bona_fide_cardholders: float | None = None
    noise: tuple[float, float] = (0, 0)
    """The standard deviations that differential privacy adds to `apcer` and to `bpcer`."""


def compute_augmentation_rates(
    counts: FloatArray, cardholder_counts: FloatArray, noise_std: float = 0
) -> dict[str, AugmentationRates]:
    """Compute the error rates of each augmentation type that has any photos.

    Args:
        counts: Shape [augmentation type, class, (correct, incorrect)].
        cardholder_counts: The effective number of cardholders per class.
        noise_std: The standard deviation that differential privacy adds to each count.
    """

    def compute_rate_noise(outcome_counts: FloatArray) -> float:
        return float(noise_std / max(outcome_counts.sum(), 1))

    def compute_rate(
        outcome_counts: FloatArray, cardholder_count: float
    ) -> tuple[float | None, tuple[float, float] | None]:
        if not outcome_counts.any():
            return None, None
        error_rate = float(np.clip(outcome_counts[1] / max(outcome_counts.sum(), 1), 0, 1))
        rate_noise = compute_rate_noise(outcome_counts)
        rate = compute_hoeffding_interval(error_rate, cardholder_count, rate_noise)
        return rate.value, rate.interval

    bona_fide_cardholders, attack_cardholders = cardholder_counts.tolist()
    return {
        augmentation_type: AugmentationRates(
            *compute_rate(attack_counts, attack_cardholders),
            *compute_rate(bona_fide_counts, bona_fide_cardholders),
            attack_cardholders,
            bona_fide_cardholders,
            (compute_rate_noise(attack_counts), compute_rate_noise(bona_fide_counts)),
        )
        for augmentation_type, (bona_fide_counts, attack_counts) in zip(
            AUGMENTATION_TYPES, counts, strict=True
        )
        if attack_counts.any() or bona_fide_counts.any()
    }
