"""Principal axes of the features of public photos. Using them costs no privacy budget."""

from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from patchid_common.arrays import FloatArray
from patchid_common.config.recipe import Recipe

PUBLIC_AXES_FILE = Path(__file__).with_suffix(".safetensors")
BIAS_SCALE = 0.25
OOD_LIMIT = 10
"""The maximum squared norm of a patch's coordinates. Other documents and cameras give about 2-7."""


def get_axes_key(recipe: Recipe) -> str:
    return f"{recipe.backbone} {list(recipe.layers)} {recipe.patch_size}"


def load_public_axes(recipe: Recipe) -> FloatArray:
    """Return one head per axis, then one for the bias. A patch's coordinates have norm about 1.

    A recipe without public axes gets the scaled identity.
    """
    feature_dim = recipe.feature_dim
    identity = np.eye(feature_dim, feature_dim + 1) / np.sqrt(feature_dim)
    axes = load_file(PUBLIC_AXES_FILE).get(get_axes_key(recipe), identity)
    return np.vstack([axes, BIAS_SCALE * np.eye(1, feature_dim + 1, feature_dim)])


def load_public_probes(recipe: Recipe) -> dict[str, FloatArray]:
    """Use the public axes for out-of-distribution detection, as noisy moments are too imprecise."""
    axes = load_file(PUBLIC_AXES_FILE).get(get_axes_key(recipe))
    return {} if axes is None else {"novelty_axes": axes.astype(float) / np.sqrt(OOD_LIMIT)}
