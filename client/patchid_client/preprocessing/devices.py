"""Selects the torch device. A GPU is used only if its outputs match the CPU's."""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from patchid_client.anonymization.segmenter import BACKBONE, LAYERS, load_decoder
from patchid_client.backbones.extractors import CPU
from patchid_client.backbones.vit import load_truncated_vit
from patchid_common.errors import PatchIDError
from patchid_common.io.console import logger

TOKEN_TOLERANCE = 0.02
"""The maximum relative error of the backbone's tokens. bfloat16 rounding causes less than 0.01."""
DECODER_TOLERANCE = 1e-4
"""The maximum relative error of the segmentation logits. TF32 convolutions cause about 0.001."""


@cache
def select_device(name: str, weights_directory: Path | None) -> torch.device:
    """Resolve a `--device` value. "auto" falls back to the CPU if the GPU fails the parity check.

    Raises:
        PatchIDError: If an explicitly named GPU fails the parity check.
    """
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return CPU
    device = torch.device("cuda" if name == "auto" else name)
    if (failure := check_device_parity(device, weights_directory)) is None:
        return device
    if name != "auto":
        raise PatchIDError(
            f"Device {name} cannot be used: {failure}. Use --device cpu.", code="device-unusable"
        )
    logger.warning(f"Falling back to the CPU, because the GPU cannot be used: {failure}.")
    return CPU


@torch.inference_mode()
def check_device_parity(device: torch.device, weights_directory: Path | None) -> str | None:
    """Compare the backbone's and the segmentation decoder's outputs on `device` with the CPU's.

    This also disables TF32 and reduced-precision reductions for the process: they round differently
    from a CPU, and a head could learn the difference.

    Returns:
        A description of the failure, or None if the device passes.
    """
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    noise = torch.rand(4, 3, 18, 18, generator=torch.Generator().manual_seed(0))
    patches = 255 * functional.interpolate(noise, 70, mode="bilinear").permute(0, 2, 3, 1)

    def compute_tokens(target_device: torch.device) -> Tensor:
        return load_truncated_vit(BACKBONE, LAYERS, weights_directory, target_device)(patches).cpu()

    def compute_logits(target_device: torch.device) -> Tensor:
        logits: Tensor = load_decoder(target_device)(cpu_tokens.to(target_device))
        return logits.cpu()

    cpu_tokens = compute_tokens(CPU)
    try:
        token_error = _compute_relative_error(compute_tokens(device), cpu_tokens)
        logit_error = _compute_relative_error(compute_logits(device), compute_logits(CPU))
    except (AssertionError, RuntimeError) as error:
        # A GPU that this torch build does not support fails at its first kernel launch.
        return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    for deviation, tolerance in ((token_error, TOKEN_TOLERANCE), (logit_error, DECODER_TOLERANCE)):
        if not deviation < tolerance:  # NaN fails too.
            return f"its outputs differ from the CPU's by {deviation:.2%} (limit: {tolerance:.2%})"
    return None


def _compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())
