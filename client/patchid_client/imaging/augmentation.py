"""Data augmentation that simulates upload pipelines, capture conditions and deliberate edits.

Each augmented patch comes from a window that contains no masked pixel, and is transformed
independently. So no masked pixel can leak into it, and the cost does not depend on the photo's
size. The random draws are seeded by the photo's pixels, and are independent of its label.
"""

import io
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image

from patchid_client.datasets.entries import ImageMetadata
from patchid_client.feature_store.reader import ViewFeatures
from patchid_client.imaging.card_crop import CardCrop
from patchid_client.imaging.geometry import RECTIFIED_WIDTH_PIXELS
from patchid_client.imaging.patches import PACKING_STRIDE_PIXELS, count_quarter_turns
from patchid_common.arrays import FeatureArray, IntArray, PixelArray
from patchid_common.config.labels import AUGMENTATION_TYPES
from patchid_common.config.recipe import Recipe

MAX_PATCHES_PER_VIEW = 6
"""With a mild and a strong view per augmentation type, this about doubles a photo's patches."""
PADDING_PIXELS = 8
"""Reflection padding during augmentation: one JPEG block, which also exceeds the blur radius."""


@dataclass(frozen=True)
class AugmentationParams:
    """The transformations, in the order of application. The defaults only re-encode the patch."""

    scale: float = 1
    resampling_factor: float = 1
    """The patch is downsampled by this factor and upsampled again."""
    blur_sigma: float = 0
    sharpening_amount: float = 0
    gamma: float = 1
    haze: float = 0
    channel_gains: tuple[float, ...] = (1, 1, 1)
    noise_sigma: float = 0
    codec: str = "JPEG"
    codec_quality: int = 90


@dataclass(frozen=True)
class AugmentedView:
    """Patches of one photo under one set of augmentation parameters."""

    augmentation_index: int
    """An index into `AUGMENTATION_TYPES`."""
    params: AugmentationParams
    patches: PixelArray

    def to_view_features(self, features: FeatureArray, metadata: ImageMetadata) -> ViewFeatures:
        """Add the estimated card width, blur and brightness of the whole augmented photo."""
        params, quality = self.params, metadata.quality
        # Downsampling and upsampling again approximates a Gaussian blur with this sigma.
        added_sigma = params.blur_sigma or 0.5 * math.sqrt(params.resampling_factor**-2 - 1)
        card_width = metadata.card_width * params.scale
        blur = math.hypot(quality.blur, added_sigma * RECTIFIED_WIDTH_PIXELS / max(card_width, 1))
        brightness = min(quality.brightness**params.gamma * params.channel_gains[1], 1)
        return ViewFeatures(self.augmentation_index, features, card_width, blur, brightness)


def generate_augmented_views(
    crop: CardCrop, recipe: Recipe, stride_pixels: int = PACKING_STRIDE_PIXELS
) -> Iterator[AugmentedView]:
    """Yield a mild and a strong view for each augmentation type.

    Windows start at multiples of `stride_pixels`. A view is skipped if no unmasked window is large
    enough for its scale.
    """
    generator, patch_size = np.random.default_rng([crop.seed, 1]), recipe.patch_size
    view_count = 2 * len(AUGMENTATION_TYPES)
    patch_count = min(math.ceil((recipe.max_patches or 64) / view_count), MAX_PATCHES_PER_VIEW)
    mask_integral = np.asarray(cv2.integral((~crop.visible).view(np.uint8)))
    quarter_turns = count_quarter_turns(crop, recipe)
    for augmentation_index, augmentation_type in enumerate(AUGMENTATION_TYPES):
        for min_strength in (0, 0.5):
            strength = generator.uniform(min_strength, min_strength + 0.5)
            params = sample_augmentation(augmentation_type, strength, generator)
            window_size = round(patch_size / params.scale)
            candidates = _find_unmasked_windows(mask_integral, window_size, stride_pixels)
            if not len(candidates):
                continue
            positions = generator.choice(candidates, patch_count)
            windows = [
                crop.pixels[top : top + window_size, left : left + window_size]
                for top, left in positions
            ]
            block_offsets = positions % PADDING_PIXELS
            patches = _augment_windows(windows, block_offsets, patch_size, params, generator)
            patches = np.rot90(patches, quarter_turns, axes=(1, 2))
            yield AugmentedView(augmentation_index, params, patches)


def sample_augmentation(
    augmentation_type: str, strength: float, generator: Generator
) -> AugmentationParams:
    """Sample the parameters of one augmentation.

    The ranges slightly exceed what messaging apps and phone cameras produce.

    Args:
        augmentation_type: One of `AUGMENTATION_TYPES`. "mixed" combines random transformations
            at random strengths.
        strength: From 0 (mildest) to 1 (strongest).
    """
    is_mixed = augmentation_type == "mixed"

    def interpolate_log_scale(mild: float, strong: float) -> float:
        return float(mild * (strong / mild) ** (generator.random() if is_mixed else strength))

    def is_selected(name: str, mixed_probability: float) -> bool:
        return augmentation_type == name or (is_mixed and generator.random() < mixed_probability)

    params = AugmentationParams(codec_quality=int(generator.integers(80, 96)))
    if is_selected("resized", 0.5):
        params = replace(params, scale=interpolate_log_scale(0.95, 0.55))
    if is_selected("blurred", 0.3):
        if generator.random() < 0.4:
            params = replace(params, resampling_factor=interpolate_log_scale(0.85, 0.45))
        else:
            params = replace(params, blur_sigma=interpolate_log_scale(0.5, 1.6))
    if is_selected("relit", 0.7):
        # The mild view is the brighter one. Warm and cool colour casts are equally likely.
        warmth = generator.uniform(-0.25, 0.25)
        exposure = interpolate_log_scale(1.35, 0.45)
        gains = exposure * np.exp([warmth, generator.normal(0, 0.03), -warmth])
        gamma = float(np.exp(generator.uniform(-0.17, 0.17)))
        haze = max(generator.uniform(-0.25, 0.25), 0)
        params = replace(params, channel_gains=tuple(gains.tolist()), gamma=gamma, haze=haze)
    if is_selected("recompressed", 0.5):
        codec = str(generator.choice(["JPEG", "WEBP"]))
        params = replace(params, codec=codec, codec_quality=round(interpolate_log_scale(85, 50)))
    if is_selected("noisy", 0.3):
        params = replace(params, noise_sigma=interpolate_log_scale(1, 4))
    if is_selected("sharpened", 0.3):
        params = replace(params, sharpening_amount=interpolate_log_scale(0.3, 1.2))
    return params


def _find_unmasked_windows(
    mask_integral: np.ndarray, window_size: int, stride_pixels: int
) -> IntArray:
    """Find the (top, left) of each fully visible window, from the mask's summed-area table."""
    start, end = np.s_[:-window_size:stride_pixels], np.s_[window_size::stride_pixels]
    masked_counts = (
        mask_integral[end, end]
        - mask_integral[start, end]
        - mask_integral[end, start]
        + mask_integral[start, start]
    )
    return np.argwhere(masked_counts == 0) * stride_pixels


def _augment_windows(
    windows: list[PixelArray],
    block_offsets: IntArray,
    patch_size: int,
    params: AugmentationParams,
    generator: Generator,
) -> PixelArray:
    """Resize the windows to `patch_size`, and transform them as one vertically stacked image.

    `block_offsets` is [window, (row, column)], and preserves each window's alignment to the JPEG
    block grid.
    """
    tiles = []
    for window, offsets in zip(windows, block_offsets, strict=True):
        image = Image.fromarray(window)
        if params.resampling_factor < 1:
            reduced_size = round(patch_size * params.resampling_factor)
            image = image.resize((reduced_size, reduced_size), Image.Resampling.LANCZOS)
        image = image.resize((patch_size, patch_size), Image.Resampling.LANCZOS)
        padding = [(PADDING_PIXELS + offset, PADDING_PIXELS - offset) for offset in offsets]
        tiles.append(np.pad(np.asarray(image), [*padding, (0, 0)], "reflect"))
    values: np.ndarray = np.vstack(tiles).astype(np.float32)
    if params.blur_sigma:
        values = cv2.GaussianBlur(values, (0, 0), params.blur_sigma)
    if params.sharpening_amount:
        high_pass = values - cv2.GaussianBlur(values, (0, 0), 1.2)
        values = values + params.sharpening_amount * high_pass
    values = 255 * (values.clip(0, 255) / 255) ** params.gamma
    values = (values + (200 - values) * params.haze) * np.array(params.channel_gains, np.float32)
    if params.noise_sigma:
        values = values + generator.normal(0, params.noise_sigma, (*values.shape[:2], 1))
    stacked = Image.fromarray(values.round().clip(0, 255).astype(np.uint8))
    stacked.save(buffer := io.BytesIO(), params.codec, quality=params.codec_quality)
    decoded_tiles = np.split(np.asarray(Image.open(buffer)), len(tiles))
    return np.stack(
        [
            tile[top : top + patch_size, left : left + patch_size]
            for tile, (top, left) in zip(decoded_tiles, block_offsets + PADDING_PIXELS, strict=True)
        ]
    )
