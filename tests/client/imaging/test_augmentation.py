from dataclasses import replace

import numpy as np
import pytest

from patchid_client.imaging.augmentation import generate_augmented_views, sample_augmentation
from patchid_client.imaging.card_crop import CardCrop
from patchid_common.config.labels import AUGMENTATION_TYPES
from patchid_common.config.recipe import RecipeOptions
from patchid_common.model.quality_checks import ImageQuality

RECIPE = RecipeOptions().resolve()


def create_crop(seed, masked_value=0):
    """Create a crop whose mask is a grid of lines, with `masked_value` in the masked pixels."""
    pixels = np.random.default_rng(0).integers(90, 160, (500, 800, 3), np.uint8)
    visible = np.ones(pixels.shape[:2], bool)
    visible[130::170], visible[:, 141::190] = False, False
    pixels[~visible] = masked_value
    return replace(CardCrop.from_unmasked(pixels, seed, ImageQuality()), visible=visible)


def generate_patches(crop):
    return np.concatenate([view.patches for view in generate_augmented_views(crop, RECIPE)])


@pytest.mark.parametrize("seed", range(5))
def test_augmented_patches_are_independent_of_masked_pixels(seed):
    crops = create_crop(seed, masked_value=0), create_crop(seed, masked_value=255)
    assert len(generate_patches(crops[0])) == 60
    assert np.array_equal(*map(generate_patches, crops))
    # Control: without the mask, the same pixels do change the patches.
    unmasked_crops = (replace(crop, visible=np.ones((500, 800), bool)) for crop in crops)
    assert not np.array_equal(*map(generate_patches, unmasked_crops))


def test_downscaled_crop_is_independent_of_masked_pixels():
    dark_crop, bright_crop = (create_crop(0, value).downscale(333) for value in (0, 255))
    assert np.array_equal(dark_crop.pixels, bright_crop.pixels)
    assert dark_crop.pixels[dark_crop.visible].min() >= 90


def test_views_cover_every_augmentation_type_with_per_photo_parameters():
    first_views, second_views = (
        list(generate_augmented_views(create_crop(seed), RECIPE)) for seed in (1, 2)
    )
    types = [AUGMENTATION_TYPES[view.augmentation_index] for view in first_views[::2]]
    assert types == list(AUGMENTATION_TYPES)
    assert [view.params for view in first_views] != [view.params for view in second_views]


def test_relighting_brightens_and_darkens_with_balanced_colour_casts():
    generator = np.random.default_rng(0)
    samples = [sample_augmentation("relit", index / 500, generator) for index in range(500)]
    gains = np.array([params.channel_gains for params in samples])
    assert gains[:, 1].min() < 0.5 < 1.25 < gains[:, 1].max()
    assert (gains[:, 0] > gains[:, 2]).mean() == pytest.approx(0.5, abs=0.07)
