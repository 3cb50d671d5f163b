"""Creates stores of Gaussian features, for tests that need no images."""

import numpy as np

from patchid_client.datasets.entries import ImageMetadata, Labels
from patchid_client.feature_store.reader import PhotoRecord, Store
from patchid_client.feature_store.writer import open_store_writer
from patchid_common.config.recipe import RecipeOptions
from patchid_common.config.splits import SplitRule
from patchid_common.protocol.config import TrainingConfig

RECIPE = RecipeOptions(recipe="paper").resolve().model_copy(update={"name": "fast"})
LATENT_DIM = 24


def create_gaussian_store(
    directory, *, cardholder_count=30, species=("", "print", "screen"), recipe=RECIPE
):
    """Create a store with one photo per cardholder and species. Each species shifts the mean."""
    generator = np.random.default_rng(0)
    mixing_matrix = generator.normal(size=(LATENT_DIM, recipe.feature_dim))
    mean_shifts = {name: generator.normal(size=LATENT_DIM) * 0.6 * bool(name) for name in species}
    records = []
    with open_store_writer(directory, recipe, directory) as writer:
        for cardholder_index in range(cardholder_count):
            for name in species:
                patch_count = int(generator.integers(20, 60))
                latent = generator.normal(size=(patch_count, LATENT_DIM))
                latent += generator.normal(size=LATENT_DIM) * 0.2
                noise = generator.normal(size=(patch_count, recipe.feature_dim))
                features = (latent + mean_shifts[name]) @ mixing_matrix + noise + 3
                key = f"{cardholder_index}-{name}"
                writer.add_features(key, features, ImageMetadata(1, 1, 90, 0, False, key))
                labels = Labels(
                    name, f"holder-{cardholder_index}", f"branch-{cardholder_index % 3}"
                )
                records.append(PhotoRecord(key, key, labels))
        writer.commit_index(directory, records)
    return Store(directory)


def create_training_config(store, **split):
    """Create the default configuration for `store`. The keywords are `SplitRule` fields."""
    return TrainingConfig(recipe=store.recipe, species=store.species, split=SplitRule(**split))


def create_subset_store(photos, store, directory, rename=str):
    """Copy `photos` from `store` to a new store. `rename` maps a photo's key to its name."""
    photo_views = store.read_views(photos, include_augmentations=True)
    with open_store_writer(directory, store.recipe, directory) as writer:
        for photo, (original, *augmented_views) in zip(photos, photo_views, strict=True):
            writer.add_features(photo.key, original.features, photo.metadata, augmented_views)
        records = [PhotoRecord(rename(photo.key), photo.key, photo.labels) for photo in photos]
        writer.commit_index(directory, records)
    return Store(directory)
