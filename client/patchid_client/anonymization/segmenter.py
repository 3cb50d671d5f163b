"""Semantic segmentation of a photo into card, personal mark and face.

A small convolutional decoder runs on the tokens of the frozen DINOv2 backbone. `tools/segmenter`
trains its weights.
"""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file
from torch import Tensor, nn

from patchid_client.backbones.vit import TruncatedViT
from patchid_client.imaging.geometry import downsample_image
from patchid_common.arrays import PixelArray

BACKBONE = "dinov2"
LAYERS = (2, 4, 6)
TOKEN_SIZE_PIXELS = 14
UPSCALE_FACTOR = 4
"""Number of output cells along each side of a token."""
TARGET_CONTRAST = 150
"""Range between the 1st and the 99th percentile of the grey levels."""
MAX_CONTRAST_GAIN = 4
DECODER_WEIGHTS_PATH = Path(__file__).with_name("segmenter.safetensors")


@dataclass(frozen=True)
class ProbabilityMaps:
    """Class probabilities on a grid that spans the input image.

    Attributes:
        card: Any part of a card.
        mark: Personal data, such as text, a signature, a code or a portrait.
        face: A portrait or a ghost portrait.
        interior: A card without its border. It separates cards that touch.
    """

    card: NDArray[np.float32]
    mark: NDArray[np.float32]
    face: NDArray[np.float32]
    interior: NDArray[np.float32]


class SegmentationDecoder(nn.Module):
    """Dilated residual convolutions over the token grid, followed by sub-pixel upsampling.

    The attribute names are keys of the weights file.
    """

    def __init__(self, channel_count: int = 96) -> None:
        super().__init__()
        self.input_projection = nn.Sequential(
            nn.Conv2d(384 * len(LAYERS), channel_count, 1), nn.GELU()
        )
        self.global_context = nn.Conv2d(channel_count, channel_count, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(
                    channel_count, channel_count // 2, 3, padding=dilation, dilation=dilation
                ),
                nn.GELU(),
                nn.Conv2d(channel_count // 2, channel_count, 1),
            )
            for dilation in (1, 2, 4, 2, 1)
        )
        self.output_projection = nn.Sequential(
            nn.Conv2d(channel_count, 4 * UPSCALE_FACTOR**2, 3, padding=1),
            nn.PixelShuffle(UPSCALE_FACTOR),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        """Return logits of shape (image, class, row, column), in the order of `ProbabilityMaps`."""
        hidden = self.input_projection(tokens.permute(0, 3, 1, 2))
        hidden = hidden + self.global_context(hidden.mean(dim=(2, 3), keepdim=True))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        logits: Tensor = self.output_projection(hidden)
        return logits


def load_decoder(
    device: torch.device, weights_path: Path = DECODER_WEIGHTS_PATH
) -> SegmentationDecoder:
    """Load the decoder's weights onto `device`."""
    decoder = SegmentationDecoder()
    decoder.load_state_dict(load_file(weights_path))
    return decoder.to(device)


class Segmenter:
    """The backbone and the decoder, with their preprocessing."""

    def __init__(self, backbone: TruncatedViT, weights_path: Path = DECODER_WEIGHTS_PATH) -> None:
        self.device = backbone.device
        self._backbone = backbone
        self._decoder = load_decoder(backbone.device, weights_path)

    @torch.inference_mode()
    def segment_image(self, image: PixelArray, token_count: int) -> ProbabilityMaps:
        """Resize `image` to approximately `token_count` tokens, and segment it."""
        height, width = image.shape[:2]
        row_count = int(np.clip(round((token_count * height / width) ** 0.5), 4, token_count // 4))
        column_count = round(token_count / row_count)
        size = column_count * TOKEN_SIZE_PIXELS, row_count * TOKEN_SIZE_PIXELS
        batch = torch.from_numpy(stretch_contrast(downsample_image(image, size)))[None]
        logits = self._decoder(self._backbone(batch))
        return ProbabilityMaps(*logits[0].sigmoid().cpu().numpy())


def stretch_contrast(image: PixelArray) -> PixelArray:
    """Raise the contrast towards `TARGET_CONTRAST`, so that the detectors find faint marks."""
    low, high = np.quantile(image[::4, ::4].mean(axis=2), [0.01, 0.99])
    gain = float(np.clip(TARGET_CONTRAST / max(high - low, 1), 1, MAX_CONTRAST_GAIN))
    if gain == 1:
        return image
    lookup_table = (np.arange(256) - high) * gain + max(high, 220)
    return np.asarray(cv2.LUT(image, lookup_table.clip(0, 255).astype(np.uint8)), np.uint8)
