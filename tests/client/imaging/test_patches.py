from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from patchid_client.imaging.card_crop import CardCrop, compute_seed
from patchid_client.imaging.errors import UnusablePhotoError
from patchid_client.imaging.patches import (
    extract_patches,
    find_grid_positions,
    find_packed_positions,
    select_patch_positions,
)
from patchid_common.config.recipe import RecipeOptions
from patchid_common.model.quality_checks import ImageQuality

PAPER_RECIPE, FAST_RECIPE = (
    RecipeOptions(recipe=name, patch_size=32, max_patches="all").resolve()
    for name in ("paper", "fast")
)


def create_unmasked_crop(pixels):
    return CardCrop.from_unmasked(pixels, compute_seed(pixels), ImageQuality())


def create_indexed_crop(grid_size=40):
    """Create a crop in which each 32 px cell has the colour (row index, column index, 1)."""
    shape = grid_size, grid_size
    pixels = np.stack([*np.indices(shape), np.ones(shape)], -1).astype(np.uint8)
    return create_unmasked_crop(pixels.repeat(32, 0).repeat(32, 1))


def sample_patches(crop, recipe):
    return extract_patches(crop, select_patch_positions(crop, recipe), recipe)


@pytest.mark.parametrize("recipe", [PAPER_RECIPE, FAST_RECIPE])
def test_sampling_keeps_80_percent_of_cells_in_reproducible_random_order(recipe):
    patches = sample_patches(create_indexed_crop(), recipe)
    assert (patches == patches[:, :1, :1]).all()
    cells = [tuple(patch[0, 0]) for patch in patches]
    assert len(set(cells)) == len(cells) == pytest.approx(0.8 * 1600, abs=50)
    assert cells != sorted(cells)
    assert np.array_equal(patches, sample_patches(create_indexed_crop(), recipe))


def test_max_patches_selects_prefix_of_sample():
    limited = sample_patches(
        create_indexed_crop(), FAST_RECIPE.model_copy(update={"max_patches": 10})
    )
    assert np.array_equal(limited, sample_patches(create_indexed_crop(), FAST_RECIPE)[:10])


def test_sampled_positions_depend_on_pixels():
    crop = create_indexed_crop()
    recoloured_crop = create_unmasked_crop(crop.pixels * np.array([1, 1, 2], np.uint8))
    assert not np.array_equal(
        sample_patches(recoloured_crop, FAST_RECIPE)[:10, ..., :2],
        sample_patches(crop, FAST_RECIPE)[:10, ..., :2],
    )


@pytest.mark.parametrize(("visible_count", "expected_count"), [(102, 0), (103, 1)])
def test_grid_drops_cells_over_90_percent_masked(visible_count, expected_count):
    visible = (np.arange(1024) < visible_count).reshape(32, 32)
    assert len(find_grid_positions(visible, 32)) == expected_count


def test_black_pixels_are_not_treated_as_masked():
    black_crop = create_unmasked_crop(np.zeros((320, 320, 3), np.uint8))
    assert len(sample_patches(black_crop, PAPER_RECIPE)) > 60


def test_patches_exclude_values_of_masked_pixels():
    crop = create_indexed_crop(10)
    visible = np.broadcast_to(np.arange(320) % 80 < 50, (320, 320)).copy()
    pixels = np.where(visible[..., None], crop.pixels, 255).astype(np.uint8)
    masked_crop = replace(crop, pixels=pixels, visible=visible)
    assert set(np.unique(sample_patches(masked_crop, PAPER_RECIPE)[..., 2])) == {0, 1}
    assert set(np.unique(sample_patches(masked_crop, FAST_RECIPE)[..., 2])) == {1}


@given(st.lists(st.tuples(*[st.integers(0, 200)] * 2, *[st.integers(1, 60)] * 2), max_size=8))
def test_packing_is_unmasked_disjoint_and_maximal(masked_boxes):
    visible = np.ones((190, 230), bool)
    for top, left, height, width in masked_boxes:
        visible[top : top + height, left : left + width] = False
    available = visible.copy()
    for top, left in find_packed_positions(visible, 32):
        assert available[top : top + 32, left : left + 32].sum() == 32 * 32
        available[top : top + 32, left : left + 32] = False
    assert not len(find_packed_positions(available, 32))


@pytest.mark.parametrize("recipe", [PAPER_RECIPE, FAST_RECIPE])
def test_photo_smaller_than_patch_is_rejected(recipe):
    with pytest.raises(UnusablePhotoError) as raised:
        sample_patches(create_unmasked_crop(np.zeros((20, 99, 3), np.uint8)), recipe)
    assert raised.value.code == "too-few-patches"
