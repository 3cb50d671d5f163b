"""The first blocks of a frozen vision transformer, with hardware-independent rounding.

The forward pass is implemented directly on timm's weights, because importing timm takes as long as
processing eight photos.
"""

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn import functional

from patchid_client.backbones.weights import locate_weights
from patchid_common.config.recipe import BACKBONES, BackboneWeights

type Parameters = dict[str, Tensor]

ATTENTION_HEAD_DIM = 64
MAX_FLOAT32_ATTENTION_TOKENS = 128
"""Patches have at most this many tokens. Only the segmenter's inputs have more."""


def select_matmul_dtype(device: torch.device) -> torch.dtype:
    """Select bfloat16 if `device` supports it natively. Emulation is slower than float32."""
    # int8 is not an option: it changes the features by 6%, where these two differ by under 0.5%,
    # and its kernels saturate without VNNI, so the features would depend on the site's hardware.
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if is_native else torch.float32


def normalize_images(images: Tensor, weights: BackboneWeights) -> Tensor:
    """Standardize [..., RGB] values in [0, 255] with the backbone's channel statistics."""
    mean, std = (255 * torch.tensor(values, device=images.device) for values in weights.colours)
    return (images - mean).div_(std)


class TruncatedViT:
    """Computes the tokens of selected blocks, nearly identically on all hardware.

    Sites often have a single class each, so a head would learn any rounding that only some sites
    apply. Every machine therefore rounds the same values to bfloat16 (the attention and MLP
    parameters, inputs and outputs), and keeps all others in float32.

    Args:
        layers: The 1-based numbers of the blocks whose tokens are returned.
        matmul_dtype: The dtype in which the already rounded values are multiplied.
    """

    def __init__(
        self,
        weights: BackboneWeights,
        weights_path: Path,
        layers: Sequence[int],
        device: torch.device,
        matmul_dtype: torch.dtype,
    ) -> None:
        self.device = device
        self._weights, self._layers, self._matmul_dtype = weights, layers, matmul_dtype
        with safe_open(weights_path, framework="pt") as checkpoint:
            names = checkpoint.keys()

            def load_parameters(prefix: str) -> Parameters:
                return {
                    name.removeprefix(prefix): checkpoint.get_tensor(name).to(device)
                    for name in names
                    if name.startswith(prefix)
                }

            self._class_token = checkpoint.get_tensor("cls_token").to(device)
            self._position_embedding = checkpoint.get_tensor("pos_embed").to(device)
            self._patch_embedding = load_parameters("patch_embed.")
            self._blocks = [load_parameters(f"blocks.{index}.") for index in range(max(layers))]
        self._patch_embedding["proj.weight"] = self._patch_embedding["proj.weight"].flatten(1)
        for block in self._blocks:
            for name in block:
                if name.startswith(("attn.", "mlp.")):
                    block[name] = block[name].bfloat16().to(matmul_dtype)
        self._get_position_embedding = lru_cache(maxsize=32)(self._resize_position_embedding)

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        """Map [image, row, column, RGB] in [0, 255] to layer-normalized tokens.

        Returns:
            [image, token row, token column, feature], with the layers' features concatenated.
        """
        token_size, embedding_dim = self._weights.token_size or 1, self._weights.width
        pixels = normalize_images(images.to(self.device), self._weights)
        # The patch embedding is a matrix product, because CUDA would run a convolution in TF32.
        cells = pixels.unfold(1, token_size, token_size).unfold(2, token_size, token_size)
        image_count, row_count, column_count = cells.shape[:3]
        cells = cells.reshape(image_count, row_count * column_count, -1)
        embedded = _apply_linear(cells, self._patch_embedding, "proj")
        tokens = torch.cat([self._class_token.expand(image_count, -1, -1), embedded], dim=1)
        tokens += self._get_position_embedding(row_count, column_count)
        outputs = []
        for layer, block in enumerate(self._blocks, 1):
            qkv = _apply_linear(_apply_layer_norm(tokens, block, "norm1"), block, "attn.qkv")
            attended = _apply_attention(qkv, self._matmul_dtype)
            _add_residual(tokens, _apply_linear(attended, block, "attn.proj"), block, "ls1")
            hidden = functional.gelu(
                _apply_linear(_apply_layer_norm(tokens, block, "norm2"), block, "mlp.fc1")
            )
            _add_residual(tokens, _apply_linear(hidden, block, "mlp.fc2"), block, "ls2")
            if layer in self._layers:
                outputs.append(functional.layer_norm(tokens, (embedding_dim,))[:, 1:])
        return torch.cat(outputs, dim=2).reshape(image_count, row_count, column_count, -1)

    def _resize_position_embedding(self, row_count: int, column_count: int) -> Tensor:
        class_position, grid = self._position_embedding[:, :1], self._position_embedding[:, 1:]
        grid = torch.unflatten(grid.mT, 2, (math.isqrt(grid.shape[1]), -1))
        grid = functional.interpolate(
            grid, (row_count, column_count), mode="bicubic", antialias=True
        )
        return torch.cat([class_position, grid.flatten(2).mT], dim=1)


@cache
def load_truncated_vit(
    backbone: str, layers: tuple[int, ...], weights_directory: Path | None, device: torch.device
) -> TruncatedViT:
    """Load a built-in backbone. Cached, because the segmenter and the fast recipe use the same."""
    weights = BACKBONES[backbone]
    weights_path = locate_weights(weights, weights_directory)
    return TruncatedViT(weights, weights_path, layers, device, select_matmul_dtype(device))


def _apply_layer_norm(tokens: Tensor, parameters: Parameters, name: str) -> Tensor:
    weight, bias = parameters[f"{name}.weight"], parameters[f"{name}.bias"]
    return functional.layer_norm(tokens, weight.shape, weight, bias, 1e-6).bfloat16()


def _apply_linear(tokens: Tensor, parameters: Parameters, name: str) -> Tensor:
    weight, bias = parameters[f"{name}.weight"], parameters[f"{name}.bias"]
    if tokens.is_cuda or weight.dtype == torch.bfloat16:
        return functional.linear(tokens.to(weight.dtype), weight, bias).to(tokens.dtype)
    # A 1x1 convolution dispatches to oneDNN, which is twice as fast as MKL on non-Intel CPUs.
    # Dilation does not affect the result, but forces that dispatch in single-threaded mode too.
    # Packing the weights in advance is slower.
    feature_map = tokens.float()[None].permute(0, 3, 1, 2)
    product = functional.conv2d(feature_map, weight[..., None, None], bias, dilation=2)
    return product[0].permute(1, 2, 0).to(tokens.dtype)


def _apply_attention(qkv: Tensor, matmul_dtype: torch.dtype) -> Tensor:
    """Apply multi-head self-attention: for a patch, in float32 on all hardware."""
    is_patch, contiguous = qkv.shape[1] <= MAX_FLOAT32_ATTENTION_TOKENS, torch.contiguous_format
    heads = torch.unflatten(qkv, 2, (3, -1, ATTENTION_HEAD_DIM)).permute(2, 0, 3, 1, 4)
    dtype = torch.float32 if is_patch else matmul_dtype
    query, key, value = heads.to(dtype, memory_format=contiguous, copy=True)
    if is_patch or (dtype == torch.bfloat16 and not qkv.is_cuda):
        # Explicit products are faster than the fused kernel here. Centring the keys leaves the
        # softmax unchanged and reduces the rounding error.
        key = key if is_patch else key - key.mean(dim=2, keepdim=True)
        attended: Tensor = (query * ATTENTION_HEAD_DIM**-0.5 @ key.mT).softmax(-1) @ value
    else:
        attended = functional.scaled_dot_product_attention(query, key, value)
    return attended.transpose(1, 2).to(qkv.dtype, memory_format=contiguous).flatten(2)


def _add_residual(tokens: Tensor, residual: Tensor, parameters: Parameters, name: str) -> None:
    """Add `residual` to `tokens` in place, through the LayerScale `name` if the block has one."""
    if (layer_scale := parameters.get(f"{name}.gamma")) is None:
        tokens += residual
    else:
        tokens.addcmul_(residual, layer_scale)
