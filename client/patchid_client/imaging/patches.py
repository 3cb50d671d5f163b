"""Extracts patches from a card in random order. No store or export records their positions."""

from pathlib import Path

import cv2
import numpy as np

from patchid_client.datasets.entries import ImageMetadata
from patchid_client.datasets.layouts import list_photos
from patchid_client.imaging.card_crop import CardCrop, compute_digest, compute_seed
from patchid_client.imaging.decoding import read_photo
from patchid_client.imaging.errors import UnusablePhotoError
from patchid_common.arrays import BoolArray, IntArray, PixelArray
from patchid_common.config.recipe import Recipe
from patchid_common.model.limits import MIN_PATCH_COUNT
from patchid_common.model.quality_checks import ImageQuality

KEEP_PROBABILITY = 0.8
MAX_MASKED_FRACTION = 0.9
PACKING_STRIDE_PIXELS = 4
TARGET_PATCH_COUNT = 32
"""Accuracy saturates at about this many patches per photo."""


def select_patch_positions(crop: CardCrop, recipe: Recipe, *, oversample: bool = False) -> IntArray:
    """Sample the patch positions of a card.

    Args:
        oversample: If the card yields fewer than `TARGET_PATCH_COUNT` patches, add the dropped
            positions and then overlapping ones. It is used together with augmentation, for cards
            that a messaging app has downscaled.

    Returns:
        [patch, (top, left)], in random order.

    Raises:
        UnusablePhotoError: If no patch remains.
    """
    patch_size = recipe.patch_size
    if recipe.placement == "whole":
        return np.zeros((1, 2), np.int64)
    find_positions = find_grid_positions if recipe.placement == "grid" else find_packed_positions
    positions = find_positions(crop.visible, patch_size)
    generator = np.random.default_rng(crop.seed)
    selected = positions[generator.random(len(positions)) < KEEP_PROBABILITY]
    if not len(selected):
        raise UnusablePhotoError(
            "too-few-patches",
            f"The unmasked area is too small for a {patch_size} px patch. "
            "Retake the photo from closer.",
            "Alternatively, use a smaller --patch-size.",
        )
    selected = generator.permutation(selected)
    if oversample and MIN_PATCH_COUNT <= len(selected) < TARGET_PATCH_COUNT:
        packings = _compute_packings(crop.visible, patch_size)
        overlapping = generator.permutation(np.concatenate(packings))
        distinct = dict.fromkeys(map(tuple, np.concatenate([selected, positions, overlapping])))
        selected = np.array(list(distinct)[:TARGET_PATCH_COUNT])
    return selected[: recipe.max_patches]


def extract_patches(crop: CardCrop, positions: IntArray, recipe: Recipe) -> PixelArray:
    """Extract the patches at `positions` as [patch, row, column, RGB], with masked pixels black."""
    patch_size = recipe.patch_size
    if recipe.placement == "whole":
        card = cv2.resize(crop.apply_mask(), (patch_size, patch_size), interpolation=cv2.INTER_AREA)
        return np.asarray(card, dtype=np.uint8)[None]
    windows = [np.s_[top : top + patch_size, left : left + patch_size] for top, left in positions]
    quarter_turns = count_quarter_turns(crop, recipe)
    return np.stack([np.rot90(crop.apply_mask(window), quarter_turns) for window in windows])


def count_quarter_turns(crop: CardCrop, recipe: Recipe) -> int:
    """Count the 90-degree rotations that bring the card's patches to the recipe's orientation."""
    return int(crop.is_portrait_orientation and recipe.orientation == "landscape")


def find_grid_positions(visible: BoolArray, patch_size: int) -> IntArray:
    """Find the (top, left) of each grid cell that is at most 90% masked, as the paper does."""
    row_count, column_count = visible.shape[0] // patch_size, visible.shape[1] // patch_size
    grid = visible[: row_count * patch_size, : column_count * patch_size]
    cells = grid.reshape(row_count, patch_size, column_count, patch_size)
    masked_counts = patch_size**2 - cells.sum(axis=(1, 3))
    return np.argwhere(masked_counts <= MAX_MASKED_FRACTION * patch_size**2) * patch_size


def find_packed_positions(visible: BoolArray, patch_size: int) -> IntArray:
    """Find the (top, left) of non-overlapping patches that contain no masked pixel.

    The shape of the mask therefore cannot leak the label into a patch.
    """
    return max(_compute_packings(visible, patch_size), key=len)


def _compute_packings(visible: BoolArray, patch_size: int) -> list[IntArray]:
    """Pack greedily from each of the four corners, because the result depends on the start."""
    eroded = cv2.erode(
        visible.view(np.uint8),
        np.ones((patch_size, patch_size), np.uint8),
        anchor=(0, 0),
        borderType=cv2.BORDER_CONSTANT,
        borderValue=(0,),
    )
    stride = PACKING_STRIDE_PIXELS
    available, patch_span = eroded[::stride, ::stride].astype(bool), patch_size // stride
    indices = np.indices(available.shape).transpose(1, 2, 0)
    packings = []
    for quarter_turns in range(4):
        selected = _pack_greedily(np.rot90(available, quarter_turns).copy(), patch_span)
        packings.append(np.rot90(indices, quarter_turns)[selected] * stride)
    return packings


def _pack_greedily(available: BoolArray, patch_span: int) -> BoolArray:
    """Select non-overlapping positions in row-major order. Modifies `available` in place."""
    selected = np.zeros_like(available)
    for row in np.flatnonzero(available.any(axis=1)).tolist():
        while available[row, (column := int(available[row].argmax()))]:
            selected[row, column] = True
            first_column = max(column - patch_span + 1, 0)
            available[row : row + patch_span, first_column : column + patch_span] = False
    return selected


def read_patch_directory(directory: Path, recipe: Recipe) -> tuple[PixelArray, ImageMetadata]:
    """Read the pre-extracted patches of one photo, as in FakeIDet-db or an export, unmodified.

    Raises:
        UnusablePhotoError: If there is no patch, or one is unreadable or has the wrong size.
    """
    images, patch_size = [], recipe.patch_size
    for path in list_photos(directory)[0]:
        try:
            images.append(image := read_photo(path))
        except UnusablePhotoError as error:
            raise UnusablePhotoError(error.code, f"Patch {path.name}: {error}") from None
        height, width = image.pixels.shape[:2]
        if (width, height) != (patch_size, patch_size):
            raise UnusablePhotoError(
                "unreadable",
                f"Patch {path.name} is {width}x{height} px, but the patch size is {patch_size}. "
                "Set --patch-size to match, or list one whole photo per manifest row.",
            )
    if not images:
        raise UnusablePhotoError(
            "unreadable", "The directory contains no patches. Remove its manifest row."
        )
    # Sorting by content makes the selection independent of the file names.
    images.sort(key=lambda image: image.pixels.tobytes())
    patches = np.stack([image.pixels for image in images])
    seed = compute_seed(patches.reshape(-1, patch_size, 3))
    selected = np.random.default_rng(seed).permutation(len(patches))[: recipe.max_patches]
    return patches[selected], ImageMetadata(
        pixels=0,
        card_width=0,
        jpeg_quality=images[0].jpeg_quality,
        masked_share=float((patches.max(axis=3) == 0).mean()),
        synthetic=any(image.synthetic for image in images),
        digest=compute_digest(seed),
    )


def tile_patches(patches: PixelArray) -> CardCrop:
    """Tile patches into one square image, so that a downscaled window can span several of them."""
    grid_size, patch_size = max(int(np.ceil(np.sqrt(len(patches)))), 2), patches.shape[1]
    rows = np.resize(patches, (grid_size, grid_size, patch_size, patch_size, 3)).swapaxes(1, 2)
    mosaic = rows.reshape(grid_size * patch_size, grid_size * patch_size, 3)
    return CardCrop.from_unmasked(mosaic, compute_seed(mosaic), ImageQuality())
