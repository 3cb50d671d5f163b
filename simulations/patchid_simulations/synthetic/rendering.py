"""Render a card as a photo: attack artifacts, scene composition and the camera model.

Only `simulate_surface` depends on the class, so the scene and the camera cannot leak the label.
"""

import io
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image

from patchid_client.imaging.raster import SYNTHETIC_MARK
from patchid_common.arrays import FloatArray

type FloatImage = NDArray[np.float32]
"""An image or an additive field, of shape (height, width, channels), on a scale of 0 to 255."""

PRINT_SPECIES = ("print-colour", "print-grey", "print-glossy")
SCREEN_SPECIES = "screen"
_BACKGROUND_MATERIALS = (
    # RGB colour, noise grain size in pixels, noise amplitude
    ((150, 104, 62), (160, 5), 0.12),  # Wood
    ((70, 78, 92), (3, 3), 0.2),  # Cloth
    ((236, 235, 230), (4, 4), 0.01),  # Paper
)


def generate_noise(
    generator: Generator, shape: tuple[int, ...], grain_size: tuple[float, float]
) -> FloatImage:
    """Generate standard normal noise at a lower resolution, and upsample it.

    Args:
        generator: The source of randomness.
        shape: The output's (height, width, channels).
        grain_size: The (horizontal, vertical) upsampling factor, in pixels per sample.
    """
    height, width, channel_count = shape
    coarse_shape = (int(height / grain_size[1]) + 2, int(width / grain_size[0]) + 2, channel_count)
    noise = generator.standard_normal(coarse_shape, dtype=np.float32)
    return np.asarray(cv2.resize(noise, (width, height)), dtype=np.float32).reshape(shape)


def generate_sinusoid(
    shape: tuple[int, ...], period: float, angle: float, phase: float = 0
) -> FloatImage:
    """Generate a single-channel sinusoidal grating of amplitude 1.

    `period` is in pixels, and `angle` and `phase` are in radians.
    """
    x_projection = np.arange(shape[1], dtype=np.float32) * np.float32(np.cos(angle))
    y_projection = np.arange(shape[0], dtype=np.float32) * np.float32(np.sin(angle))
    distances = x_projection + y_projection[:, None]
    phases = distances * np.float32(2 * np.pi / period) + np.float32(phase)
    return np.asarray(np.sin(phases)[..., None], dtype=np.float32)


def convert_gray_to_rgb(image: FloatImage) -> FloatImage:
    """Replicate one channel to three. NumPy's broadcasting is several times slower."""
    return np.asarray(cv2.cvtColor(image, cv2.COLOR_GRAY2RGB), dtype=np.float32)


def apply_channel_gains(image: FloatImage, gains: FloatImage) -> None:
    """Multiply each channel by its gain, in place. Tiling avoids a slow per-pixel broadcast."""
    image *= np.tile(gains, (image.shape[1], 1))


def blur_image(image: FloatImage, sigma: float) -> FloatImage:
    return np.asarray(cv2.GaussianBlur(image, (0, 0), sigma), dtype=np.float32)


def simulate_surface(card: FloatImage, species: str, generator: Generator) -> FloatImage:
    """Add wear, and the artifacts of the attack `species`, which is empty for bona fide.

    Bona fide cards also get blur and noise, so texture alone does not identify an attack.
    """
    gray_shape = (*card.shape[:2], 1)
    card = blur_image(card, generator.uniform(0.3, 0.8))
    card += generate_noise(generator, gray_shape, (2, 2)) * generator.uniform(0, 2.5)
    if not species:
        return card
    strength = generator.uniform(0.7, 1.5)
    card = blur_image(card, 0.3 + 0.4 * strength)
    if species == SCREEN_SPECIES:
        return _simulate_screen(card, strength, generator)
    return _simulate_print(card, species, strength, generator)


def _simulate_print(
    card: FloatImage, species: str, strength: float, generator: Generator
) -> FloatImage:
    gray_shape = (*card.shape[:2], 1)
    luminance = card @ np.full((3, 1), 1 / 3, dtype=np.float32)
    saturation = 0 if species == "print-grey" else generator.uniform(0.75, 1.05)
    card = luminance + (card - luminance) * saturation
    if species == "print-glossy":
        strength *= 0.75
    else:
        card += generate_noise(generator, gray_shape, (5, 2.5)) * 2.5 * strength
    # Halftone noise is strongest in the mid-tones.
    halftone_shape = gray_shape if species == "print-grey" else card.shape
    halftone = generate_noise(generator, halftone_shape, (1.7, 1.7))
    card += halftone * np.sqrt((luminance * (255 - luminance)).clip(0)) * (0.07 * strength)
    # Printer ink has a higher black level than engraving.
    return np.asarray(card * (1 - 0.06 * strength) + 12 * strength)


def _simulate_screen(card: FloatImage, strength: float, generator: Generator) -> FloatImage:
    pixel_pitch, angle = generator.uniform(2.6, 4.2), generator.normal(0, 0.02)
    subpixels = [
        generate_sinusoid(card.shape, pixel_pitch, angle, 2 * np.pi * channel / 3)
        for channel in range(3)
    ]
    scanlines = generate_sinusoid(card.shape, pixel_pitch, angle + np.pi / 2)
    moire = generate_sinusoid(card.shape, generator.uniform(14, 70), generator.uniform(0, np.pi))
    pattern = 0.05 * np.concatenate(subpixels, axis=2) + 0.03 * scanlines + 0.008 * moire
    backlight_gains = 1 + strength * np.array([-0.015, 0, 0.02], dtype=np.float32)
    return np.asarray(card * (backlight_gains + strength * pattern), dtype=np.float32)


def compose_scene(
    card: FloatImage, scene_size: tuple[int, int], generator: Generator
) -> tuple[FloatImage, FloatArray]:
    """Warp the card onto a random background of `scene_size` (width, height).

    Returns:
        The scene, and the 3x3 homography from card to scene coordinates.
    """
    height, width = card.shape[:2]
    corners = np.array([[0, 0], [width, 0], [width, height], [0, height]], dtype=np.float32)
    angle = generator.normal(0, 0.035)
    scale = generator.uniform(0.7, 0.82) * scene_size[0] / width
    similarity = scale * np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    centre = np.array(scene_size) * generator.uniform(0.47, 0.53, 2)
    corner_jitter = generator.normal(0, 9, (4, 2))
    scene_corners = (corners - corners.mean(axis=0)) @ similarity + centre + corner_jitter
    homography = cv2.getPerspectiveTransform(corners, scene_corners.astype(np.float32))

    scene = _generate_background(scene_size, generator)
    cv2.warpPerspective(card, homography, scene_size, scene, borderMode=cv2.BORDER_TRANSPARENT)
    return scene, np.asarray(homography, dtype=np.float64)


def _generate_background(scene_size: tuple[int, int], generator: Generator) -> FloatImage:
    width, height = scene_size
    material_index = generator.integers(len(_BACKGROUND_MATERIALS))
    colour, grain_size, amplitude = _BACKGROUND_MATERIALS[material_index]
    gains = (np.array(colour) * generator.uniform(0.85, 1.05, 3)).astype(np.float32)
    noise = generate_noise(generator, (height, width, 1), grain_size)
    background = convert_gray_to_rgb(1 + amplitude * noise)
    apply_channel_gains(background, gains)
    return background


@dataclass(frozen=True)
class Camera:
    """A model of a camera's optics, sensor and image processing."""

    resolution: tuple[int, int]
    """Width and height in pixels."""
    blur_sigma: float
    noise_sigma: float
    sharpening_gain: float
    jpeg_quality: int

    def capture_jpeg(self, scene: FloatImage, generator: Generator) -> bytes:
        """Photograph `scene`. The JPEG comment marks the file as synthetic."""
        gray_shape = (*scene.shape[:2], 1)
        exposure = generator.uniform(0.78, 1)
        channel_gains = (exposure * generator.uniform(0.94, 1.06, 3)).astype(np.float32)
        image = blur_image(scene, self.blur_sigma * generator.uniform(0.75, 1.35))
        illumination = 1 + 0.04 * generate_noise(generator, gray_shape, (900, 900))
        image *= convert_gray_to_rgb(illumination)
        apply_channel_gains(image, channel_gains)
        sensor_noise = generate_noise(generator, gray_shape, (1.2, 1.2))
        sensor_noise *= self.noise_sigma * generator.uniform(0.6, 1.5)
        image += convert_gray_to_rgb(sensor_noise)
        image += (image - blur_image(image, 1.2)) * self.sharpening_gain
        buffer = io.BytesIO()
        photo = Image.fromarray(image.clip(0, 255).astype(np.uint8))
        photo.save(buffer, "JPEG", quality=self.jpeg_quality, comment=SYNTHETIC_MARK)
        return buffer.getvalue()


CAMERAS = {
    "flagship": Camera(
        (1760, 1320), blur_sigma=0.65, noise_sigma=1.6, sharpening_gain=0.5, jpeg_quality=93
    ),
    "midrange": Camera(
        (1600, 1200), blur_sigma=0.75, noise_sigma=2.4, sharpening_gain=0.8, jpeg_quality=89
    ),
    "budget": Camera(
        (1520, 1140), blur_sigma=0.85, noise_sigma=3.4, sharpening_gain=1.0, jpeg_quality=85
    ),
    "kiosk": Camera(
        (1680, 1120), blur_sigma=0.8, noise_sigma=2.0, sharpening_gain=0.2, jpeg_quality=90
    ),
}
