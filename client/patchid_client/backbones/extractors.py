"""Feature extractors, which run batches of patches through the recipe's frozen backbone."""

from abc import ABC, abstractmethod
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from patchid_client.backbones.vit import TruncatedViT, load_truncated_vit, normalize_images
from patchid_client.backbones.weights import locate_weights
from patchid_common.arrays import FeatureArray, PixelArray
from patchid_common.config.recipe import BackboneWeights, Recipe
from patchid_common.errors import PatchIDError

CPU = torch.device("cpu")

# Input pixels per batch: small enough for the CPU cache, and large enough to saturate a GPU.
_BATCH_PIXELS = {"cpu": 32 * 70**2, "cuda": 2048 * 70**2}


class FeatureExtractor(ABC):
    """Maps patches to feature vectors. Subclasses implement the forward pass of one batch."""

    def __init__(self, input_size: int, device: torch.device) -> None:
        self._input_size, self._device = input_size, device

    @torch.inference_mode()
    def __call__(self, patches: PixelArray) -> FeatureArray:
        """Map [patch, row, column, RGB] to [patch, feature]."""
        batch_size = max(_BATCH_PIXELS[self._device.type] // self._input_size**2, 1)
        features = [
            self._extract_batch(batch.to(self._device).permute(0, 3, 1, 2).float())
            for batch in torch.split(torch.from_numpy(patches), batch_size)
        ]
        return torch.cat(features).cpu().numpy()

    @abstractmethod
    def _extract_batch(self, images: Tensor) -> Tensor:
        """Map [patch, RGB, row, column] in [0, 255] to [patch, feature]."""


class MeanTokenExtractor(FeatureExtractor):
    """Averages the tokens of a truncated ViT.

    Patches are reflection-padded to whole tokens, because resampling would blur their texture.
    """

    def __init__(self, backbone: TruncatedViT, input_size: int) -> None:
        super().__init__(input_size, backbone.device)
        self._backbone = backbone

    def _extract_batch(self, images: Tensor) -> Tensor:
        padding = (self._input_size - images.shape[-1]) // 2
        padded = functional.pad(images, [padding] * 4, mode="reflect")
        return self._backbone(padded.permute(0, 2, 3, 1)).mean(dim=(1, 2))


class TimmExtractor(FeatureExtractor):
    """Resizes each patch and takes the pooled output of a complete timm model, in float32."""

    def __init__(
        self, recipe: Recipe, weights_directory: Path | None, device: torch.device
    ) -> None:
        super().__init__(recipe.input_size, device)
        self._weights = recipe.weights
        self._model = _load_timm_model(recipe.weights, recipe.input_size, weights_directory, device)

    def _extract_batch(self, images: Tensor) -> Tensor:
        resized = functional.interpolate(images, self._input_size, mode="bicubic", antialias=True)
        pixels = normalize_images(resized.clamp(0, 255).permute(0, 2, 3, 1), self._weights)
        features: Tensor = self._model(pixels.permute(0, 3, 1, 2))
        return features


def create_extractor(
    recipe: Recipe, device: torch.device = CPU, weights_directory: Path | None = None
) -> FeatureExtractor:
    """Create the recipe's extractor. Obtain a GPU from `select_device`, which disables TF32."""
    if recipe.layers:
        backbone = load_truncated_vit(recipe.backbone, recipe.layers, weights_directory, device)
        return MeanTokenExtractor(backbone, recipe.input_size)
    return TimmExtractor(recipe, weights_directory, device)


def create_timm_model(timm_name: str, input_size: int, weights_path: Path | None) -> Any:
    """Create a timm model without its classifier, with random weights if `weights_path` is None.

    A fixed-size model, such as DINOv2 at 518 px, is adapted to `input_size`.
    """
    import timm  # Deferred, because the import is slow.

    config: Any = timm.get_pretrained_cfg(timm_name)
    if not config:
        raise PatchIDError(
            f"timm {timm.__version__} has no backbone {timm_name}. Upgrade timm.",
            code="backbone-unknown",
        )
    options: dict[str, Any] = {}
    if weights_path:
        options["pretrained_cfg_overlay"] = {"file": str(weights_path)}
    if config.fixed_input_size and config.input_size[-1] != input_size:
        options["img_size"] = input_size
    model = timm.create_model(timm_name, pretrained=bool(weights_path), num_classes=0, **options)
    return model.eval()


@cache
def _load_timm_model(
    weights: BackboneWeights, input_size: int, weights_directory: Path | None, device: torch.device
) -> Any:
    weights_path = locate_weights(weights, weights_directory)
    return create_timm_model(weights.timm_name, input_size, weights_path).to(device)
