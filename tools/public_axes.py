"""Compute the public axes for differentially private training from a store of public photos.

python -m tools.public_axes STORE
"""

import argparse
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from patchid_client.feature_store.reader import Store
from patchid_common.arrays import FloatArray
from patchid_server.algorithms.public_axes import PUBLIC_AXES_FILE, get_axes_key

AXIS_COUNT = 256
VARIANCE_FLOOR_FRACTION = 0.1
"""Relative to the mean variance. It bounds the gain of an axis with low public variance."""


def compute_public_axes(features: FloatArray) -> FloatArray:
    """Return the whitened principal axes of `features`, scaled to a total variance of 1.

    Returns:
        An array of shape (AXIS_COUNT, feature_dim + 1). The last column is the centering bias.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(np.cov(features.T))
    variances, axes = eigenvalues[-AXIS_COUNT:], eigenvectors[:, -AXIS_COUNT:]
    gains = (variances + VARIANCE_FLOOR_FRACTION * variances.mean()) ** -0.5
    axes = axes * gains / np.sqrt(variances @ gains**2)
    return np.column_stack([axes.T, -features.mean(axis=0) @ axes])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path, help="a feature store of public photos")
    store = Store(parser.parse_args().store)
    features = np.concatenate(list(store.read_features(store.photos)), dtype=np.float64)
    axes = np.ascontiguousarray(compute_public_axes(features), dtype=np.float16)
    save_file(load_file(PUBLIC_AXES_FILE) | {get_axes_key(store.recipe): axes}, PUBLIC_AXES_FILE)


if __name__ == "__main__":
    main()
