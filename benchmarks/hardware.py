"""Measure a model's sensitivity to the floating-point precision of feature extraction.

    python -m benchmarks.hardware INPUT [--whole-image --anonymization none --max-patches N]

INPUT is prepared once in bfloat16 and once in float32. The last two rows are the worst case: the
precision correlates with the class in training, and the correlation is reversed in the test.
"""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.accuracy import train_centralized_folds
from patchid_client.backbones import vit
from patchid_client.backbones.recipes import resolve_recipe
from patchid_client.feature_store.reader import Store, StoredPhoto, ViewFeatures
from patchid_client.preprocessing.prepare import prepare_store
from patchid_client.training.dataset import FeatureDataset
from patchid_common.config.recipe import RecipeOptions
from patchid_common.io.console import format_table
from patchid_simulations.experiments.evaluation import PooledEvaluation


@contextmanager
def override_matmul_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Make the backbones that are loaded in this context compute in `dtype`."""
    vit.load_truncated_vit.cache_clear()
    with patch.object(vit, "select_matmul_dtype", return_value=dtype):
        yield
    vit.load_truncated_vit.cache_clear()


class MixedStore(Store):
    """A store with the bona fide photos of one store and the attacks of another."""

    def __init__(self, bona_fide_store: Store, attack_store: Store) -> None:
        super().__init__(bona_fide_store.directory)
        self._stores = bona_fide_store, attack_store
        photos = [photo for photo in bona_fide_store.photos if not photo.labels.is_attack]
        photos += [photo for photo in attack_store.photos if photo.labels.is_attack]
        self.photos = sorted(photos, key=lambda photo: photo.key)

    def read_views(
        self, photos: Sequence[StoredPhoto], *, include_augmentations: bool
    ) -> Iterator[list[ViewFeatures]]:
        for photo in photos:
            store = self._stores[photo.labels.is_attack]
            yield from store.read_views([photo], include_augmentations=include_augmentations)


def measure_precision_shift(training_store: Store, shifted_store: Store) -> list[str]:
    """Train on `training_store`, test on both stores, and return the cells of one table row."""
    datasets = [FeatureDataset(store, store.photos) for store in (training_store, shifted_store)]
    fold_models = train_centralized_folds(datasets[0], datasets[0])
    evaluations = [PooledEvaluation(fold_models, dataset) for dataset in datasets]
    matched_eer, shifted_eer = (
        evaluation.evaluators["patch"].compute_eer().value for evaluation in evaluations
    )
    matched_scores, shifted_scores = (
        np.hstack([fold.values for fold in evaluation.scores["document"]])
        for evaluation in evaluations
    )
    score_changes = np.abs(matched_scores - shifted_scores)
    return [
        f"{matched_eer:.2%}",
        f"{shifted_eer:.2%}",
        f"{100 * (shifted_eer - matched_eer):+.2f}",
        f"mean {score_changes.mean():.3f}, max {score_changes.max():.3f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", type=Path)
    RecipeOptions.add_arguments(parser)
    options = parser.parse_args()
    recipe = resolve_recipe(RecipeOptions.from_options(vars(options)))

    table = [["Trained on", "Patch EER", "Other precision", "Difference", "Photo score change"]]
    with tempfile.TemporaryDirectory() as temporary_directory:
        stores = []
        for dtype in (torch.bfloat16, torch.float32):
            store_directory = Path(temporary_directory, str(dtype))
            with override_matmul_dtype(dtype):
                prepare_store(options.input, store_directory, recipe)
            stores.append(Store(store_directory))
        bfloat16, float32 = stores
        mixed, reversed_mixed = MixedStore(bfloat16, float32), MixedStore(float32, bfloat16)
        cases = {
            "bfloat16": (bfloat16, float32),
            "float32": (float32, bfloat16),
            "bona fide bfloat16, attacks float32": (mixed, reversed_mixed),
            "bona fide float32, attacks bfloat16": (reversed_mixed, mixed),
        }
        for name, (training_store, shifted_store) in cases.items():
            table.append([name, *measure_precision_shift(training_store, shifted_store)])
    print(format_table(table))


if __name__ == "__main__":
    main()
