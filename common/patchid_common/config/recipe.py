"""The recipe: every parameter that determines how a photo becomes features.

Feature stores, requests and models each record their recipe, and are compatible only if it matches.
"""

import math
from collections.abc import Callable
from typing import Literal, Self

from pydantic import Field, FiniteFloat, PositiveInt, model_validator

from patchid_common.config.settings import Settings, define_option
from patchid_common.errors import PatchIDError

DEFAULT_MAX_PATCHES = 64
"""Patches per photo in the fast recipe."""
MAX_FEATURE_DIM = 4096
MAX_INPUT_PIXELS = 1024
PAPER_INPUT_PIXELS = 224

Anonymization = Literal["full", "pseudo", "none"]
ChannelValues = tuple[FiniteFloat, FiniteFloat, FiniteFloat]


class BackboneWeights(Settings):
    """A pinned weights file of a timm model on the Hugging Face Hub."""

    timm_name: str = Field(pattern=r"^\w+\.\w[\w.-]*$", max_length=128)
    revision: str = Field(pattern=r"^[0-9a-f]{40}$")
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")
    width: int = Field(ge=1, le=MAX_FEATURE_DIM)
    """The dimension of the backbone's output."""
    token_size: PositiveInt | None = None
    """The token size in pixels, only for a vision transformer whose blocks PatchID runs itself."""
    colours: tuple[ChannelValues, ChannelValues] = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    """The RGB mean and standard deviation that normalize the input."""


type BackboneLookup = Callable[[str, int], tuple[BackboneWeights, int]]
"""Maps a timm model name and a minimum input size to its weights and its input size."""

BACKBONES = {
    "dinov2": BackboneWeights(
        timm_name="vit_small_patch14_dinov2.lvd142m",
        revision="4610ca143709d58a633b6397a74412c2c3842454",
        sha256="04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081",
        width=384,
        token_size=14,
    ),
    "resnet18": BackboneWeights(
        timm_name="resnet18.a1_in1k",
        revision="491b427b45c94c7fb0e78b5474cc919aff584bbf",
        sha256="80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
        width=512,
    ),
    "vit-b16": BackboneWeights(
        timm_name="vit_base_patch16_224.augreg2_in21k_ft_in1k",
        revision="063c6c38a5d8510b2e57df480445e94b231dad2c",
        sha256="32aa17d6e17b43500f531d5f6dc9bc93e56ed8841b8a75682e1bb295d722405b",
        width=768,
        token_size=16,
        colours=((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
    ),
}


class Recipe(Settings):
    """The resolved preprocessing and backbone parameters. Sizes are in pixels."""

    name: Literal["fast", "paper"]
    cropping: Literal["card", "whole-image"]
    anonymization: Anonymization
    text_detector: Literal["rapidocr", "easyocr"]
    patch_size: PositiveInt
    placement: Literal["packed", "grid", "whole"]
    orientation: Literal["as-shot", "landscape"]
    """With "landscape", the patches of a portrait-oriented card are rotated by 90 degrees."""
    max_patches: PositiveInt | None = None
    backbone: str
    revision: str
    input_size: PositiveInt
    layers: tuple[PositiveInt, ...]
    """The transformer blocks whose mean tokens are concatenated. Empty selects the final output."""
    other_weights: BackboneWeights | None = None
    """Set only for a backbone that is not in `BACKBONES`."""

    @model_validator(mode="before")
    @classmethod
    def _drop_legacy_fields(cls, fields: object) -> object:
        """Drop two fields that earlier releases stored.

        `precision` follows from `layers`. `anonymizer_version` affects which patches are selected,
        but not their features.
        """
        if not isinstance(fields, dict):
            return fields
        legacy_names = "precision", "anonymizer_version"
        return {name: value for name, value in fields.items() if name not in legacy_names}

    @model_validator(mode="after")
    def _validate_supported(self) -> Self:
        """Reject unsupported combinations. Federation files and models are untrusted input."""
        custom_weights = self.other_weights
        if custom_weights:
            weights = custom_weights if custom_weights.timm_name == self.backbone else None
        else:
            weights = BACKBONES.get(self.backbone)
        if not weights or weights.revision != self.revision:
            raise ValueError("this release does not support the recipe's backbone and revision")
        token_size = None if custom_weights else weights.token_size
        patch_sizes = (PAPER_INPUT_PIXELS,) if self.placement == "whole" else (32, 64, 128)
        if self.patch_size not in patch_sizes:
            raise ValueError(f"patch_size must be one of {patch_sizes}, got {self.patch_size}")
        if self.layers and not (
            token_size and list(self.layers) == sorted(set(self.layers) & set(range(13)))
        ):
            raise ValueError("layers must be ascending transformer block numbers, from 1 to 12")
        if custom_weights:
            if self.input_size > MAX_INPUT_PIXELS:
                raise ValueError(
                    f"input_size must be at most {MAX_INPUT_PIXELS}, got {self.input_size}"
                )
            return self
        native_size = _round_up_to_tokens(self.patch_size, token_size)
        input_sizes = (native_size,) if self.layers else (native_size, PAPER_INPUT_PIXELS)
        if self.input_size not in input_sizes:
            raise ValueError(
                f"input_size must be {native_size} for patch_size {self.patch_size}, "
                f"got {self.input_size}"
            )
        return self

    @property
    def weights(self) -> BackboneWeights:
        return self.other_weights or BACKBONES[self.backbone]

    @property
    def feature_dim(self) -> int:
        """The length of one patch's feature vector."""
        return self.weights.width * max(len(self.layers), 1)

    @property
    def has_augmentations(self) -> bool:
        """Whether `prepare` also stores augmented views of each photo. The paper uses none."""
        return self.name == "fast"

    def describe_differences(self, other: "Recipe") -> str:
        """List the fields that differ, with this recipe's value first. Equal recipes give ""."""
        other_fields = other.model_dump()
        return "; ".join(
            f"{name} is {value}, not {other_fields[name]}"
            for name, value in self.model_dump().items()
            if value != other_fields[name]
        )


class RecipeOptions(Settings):
    """The recipe parameters that a user can set. `resolve` derives the others."""

    recipe: Literal["fast", "paper"] = define_option("fast", None, "feature extraction method")
    anonymization: Anonymization = define_option("full", None, "masking level")
    whole_image: bool = define_option(
        False, None, "skip card detection, for photos that are already cropped to the card"
    )
    patch_size: Literal[32, 64, 128] = define_option(64, None, "patch side length in pixels")
    max_patches: PositiveInt | Literal["all"] | None = define_option(
        None,
        "N",
        f"patches per photo, or all (default: {DEFAULT_MAX_PATCHES}, and all in the paper recipe)",
    )
    backbone: str = define_option("dinov2", "NAME", f"{', '.join(BACKBONES)}, or any timm model")

    def resolve(
        self, existing_recipe: Recipe | None = None, describe_backbone: BackboneLookup | None = None
    ) -> Recipe:
        """Derive the complete recipe.

        Args:
            existing_recipe: The recipe of the store being updated. If it has the same backbone, its
                pinned weights are kept, even if the Hub has a newer revision.
            describe_backbone: Looks up a backbone that is not in `BACKBONES`. The caller supplies
                it because it requires timm, which a server may not have.

        Raises:
            PatchIDError: If the backbone is unknown.
        """
        is_paper, custom_weights = self.recipe == "paper", None
        if backbone := _find_builtin_backbone(self.backbone):
            weights = BACKBONES[backbone]
            native_size = _round_up_to_tokens(self.patch_size, weights.token_size)
            input_size = PAPER_INPUT_PIXELS if is_paper else native_size
        elif existing_recipe and self.backbone in (
            existing_recipe.backbone,
            existing_recipe.backbone.partition(".")[0],
        ):
            backbone, input_size = existing_recipe.backbone, existing_recipe.input_size
            weights = custom_weights = existing_recipe.weights
        elif describe_backbone:
            min_input_size = PAPER_INPUT_PIXELS if is_paper else self.patch_size
            weights, input_size = describe_backbone(self.backbone, min_input_size)
            backbone, custom_weights = weights.timm_name, weights
        else:
            raise PatchIDError(
                f"Unknown backbone {self.backbone!r}. Choose from {', '.join(BACKBONES)}.",
                code="backbone-unknown",
            )
        max_patches = self.max_patches or ("all" if is_paper else DEFAULT_MAX_PATCHES)
        return Recipe(
            name=self.recipe,
            cropping="whole-image" if self.whole_image else "card",
            anonymization=self.anonymization,
            text_detector="easyocr" if is_paper else "rapidocr",
            patch_size=self.patch_size,
            placement="grid" if is_paper else "packed",
            orientation="as-shot" if is_paper else "landscape",
            max_patches=None if max_patches == "all" else max_patches,
            backbone=backbone,
            revision=weights.revision,
            input_size=input_size,
            layers=() if is_paper or weights.token_size is None else (2, 4, 6),
            other_weights=custom_weights,
        )


def _round_up_to_tokens(patch_size: int, token_size: int | None) -> int:
    return math.ceil(patch_size / (token_size or 1)) * (token_size or 1)


def _find_builtin_backbone(name: str) -> str | None:
    """Return the `BACKBONES` key for a key, the paper's name ("ViT-B/16") or a timm name."""

    def normalize_name(text: str) -> str:
        return "".join(filter(str.isalnum, text.casefold()))

    for key, weights in BACKBONES.items():
        aliases = (key, weights.timm_name, weights.timm_name.partition(".")[0])
        if normalize_name(name) in map(normalize_name, aliases):
            return key
    return None
