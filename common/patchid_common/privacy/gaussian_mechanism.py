"""The Gaussian mechanism: clip each cardholder's contribution, sum, and add noise.

The guarantee depends on this module alone, for any request and any contribution, provided that each
contribution is a function of one cardholder's data.
"""

import os
from collections.abc import Iterable, Mapping

import numpy as np

from patchid_common.arrays import FloatArray

OUTPUT_RESOLUTION = 2.0**-16
"""Releases are rounded to it, since the low bits of floating-point noise can leak the input
(Mironov, CCS 2012). Rounding is post-processing, so it costs no privacy."""
SUMMED_SAMPLE_COUNT = 4


def compute_noisy_sum(
    contributions: Iterable[Mapping[str, FloatArray]],
    shapes: Mapping[str, tuple[int, ...]],
    *,
    sensitivity: float,
    noise_multiplier: float,
) -> dict[str, FloatArray]:
    """Clip each contribution to an L2 norm of `sensitivity` over all arrays, sum, and add noise."""
    totals = {name: np.zeros(shape) for name, shape in shapes.items()}
    with np.errstate(all="ignore"):
        for contribution in contributions:
            norm = float(np.linalg.norm([np.linalg.norm(contribution[name]) for name in totals]))
            # A contribution that overflows is skipped. An error would reveal that it exists.
            if np.isfinite(norm):
                for name in totals:
                    totals[name] += contribution[name] * (sensitivity / max(norm, sensitivity))
    for values in totals.values():
        values += noise_multiplier * sensitivity * sample_secure_normal(values.shape)
    return {
        name: np.round(values / OUTPUT_RESOLUTION) * OUTPUT_RESOLUTION
        for name, values in totals.items()
    }


def sample_secure_normal(shape: tuple[int, ...]) -> FloatArray:
    """Sample standard normal noise by the Box-Muller transform of `os.urandom`.

    A single floating-point sample takes so few values that an attacker can test which input gave a
    release. A scaled sum of several makes that search infeasible (Holohan and Braghin, ESORICS
    2021).
    """
    size = 2, SUMMED_SAMPLE_COUNT, *shape
    bits = np.frombuffer(os.urandom(8 * int(np.prod(size))), np.uint64) >> np.uint64(64 - 53)
    radius, angle = ((bits + 1) * 2.0**-53).reshape(size)  # Uniform on (0, 1].
    samples = np.sqrt(-2 * np.log(radius)) * np.cos(2 * np.pi * angle)
    return np.asarray(samples.sum(axis=0) / np.sqrt(SUMMED_SAMPLE_COUNT))
