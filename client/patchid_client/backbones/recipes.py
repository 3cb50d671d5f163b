"""Resolves recipe options whose backbone may be any timm model.

torch and timm take seconds to import and belong to the `client` extra, so they are imported only
for a backbone that is not built in.
"""

import math
from contextlib import suppress
from typing import Any

import numpy as np

from patchid_common.config.recipe import (
    BACKBONES,
    MAX_FEATURE_DIM,
    BackboneWeights,
    Recipe,
    RecipeOptions,
)
from patchid_common.errors import PatchIDError
from patchid_common.installation import require_extra


def resolve_recipe(options: RecipeOptions, existing_recipe: Recipe | None = None) -> Recipe:
    """Resolve `options` to a recipe. A backbone that `existing_recipe` pins keeps its revision."""
    return options.resolve(existing_recipe, describe_backbone)


def describe_backbone(name: str, min_input_size: int) -> tuple[BackboneWeights, int]:
    """Pin a timm model to its current revision on the Hugging Face Hub.

    Returns:
        The pinned weights, and the input size in pixels. That is `min_input_size` rounded up to
        whole tokens if the model accepts it, and otherwise the model's native size.

    Raises:
        PatchIDError: If timm has no such model, or it yields no usable feature vector.
    """
    require_extra(f"--backbone {name}", "client")
    import timm

    from patchid_client.backbones.weights import compute_sha256, download_weights

    try:
        config: Any = timm.get_pretrained_cfg(name)
    except (RuntimeError, ValueError):
        config = None
    if not config or config.hf_hub_id != f"timm/{config.architecture}.{config.tag}":
        raise PatchIDError(
            f"Unknown backbone {name!r}. Choose {', '.join(BACKBONES)}, or a name from "
            "`timm.list_pretrained()` whose weights are hosted at huggingface.co/timm.",
            code="backbone-unknown",
        )
    timm_name = f"{config.architecture}.{config.tag}"
    weights_path = download_weights(timm_name, "main")
    input_size, feature_dim = _infer_dimensions(
        timm_name, min_input_size, config.input_size[-1], config.fixed_input_size
    )
    if feature_dim > MAX_FEATURE_DIM:
        raise PatchIDError(
            f"Backbone {timm_name} has {feature_dim} features (limit: {MAX_FEATURE_DIM}). "
            "Choose another backbone.",
            code="backbone-unsupported",
        )
    weights = BackboneWeights(
        timm_name=timm_name,
        revision=weights_path.parent.name,
        sha256=compute_sha256(weights_path),
        width=feature_dim,
        colours=(config.mean, config.std),
    )
    return weights, input_size


def _infer_dimensions(
    timm_name: str, min_input_size: int, native_size: int, has_fixed_size: bool
) -> tuple[int, int]:
    """Find the input size and the feature dimension with a trial forward pass."""
    import torch
    from timm.models.vision_transformer import VisionTransformer

    from patchid_client.backbones.extractors import create_timm_model

    with torch.device("meta"):
        model = create_timm_model(timm_name, native_size, None)
    patch_embedding = getattr(model, "patch_embed", None)
    token_size = np.max(getattr(patch_embedding, "patch_size", 1)).item()
    candidate_sizes = [native_size]
    # Among fixed-size models, only a VisionTransformer can adapt its weights to another size.
    if not has_fixed_size or isinstance(model, VisionTransformer):
        # Rounded up to whole tokens, because a transformer discards the remainder.
        candidate_sizes.insert(0, math.ceil(min_input_size / token_size) * token_size)
    for size in candidate_sizes:
        with suppress(AssertionError, RuntimeError, TypeError, ValueError), torch.inference_mode():
            features = create_timm_model(timm_name, size, None)(torch.zeros(1, 3, size, size))
            return size, features.shape[1]
    raise PatchIDError(
        f"Backbone {timm_name} returns no feature vector for an RGB image. Choose another one.",
        code="backbone-unsupported",
    )
