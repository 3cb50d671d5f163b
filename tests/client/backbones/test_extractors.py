import numpy as np
import pytest
import timm
import torch
from PIL import Image

from patchid_client.backbones.extractors import CPU, MeanTokenExtractor, create_extractor
from patchid_client.backbones.vit import TruncatedViT
from patchid_client.backbones.weights import locate_weights
from patchid_common.config.recipe import BACKBONES, RecipeOptions


@pytest.fixture(scope="module")
def photo_pixels(specimen_directory):
    return np.asarray(Image.open(specimen_directory / "real/00000-0.jpg"))


@pytest.fixture(scope="module")
def patches(photo_pixels):
    return np.stack([photo_pixels[500:564, left : left + 64] for left in (400, 600, 800)])


def load_reference_model(backbone, **options):
    weights = BACKBONES[backbone]
    overlay = {"file": str(locate_weights(weights, None))}
    return timm.create_model(
        weights.timm_name, pretrained=True, pretrained_cfg_overlay=overlay, num_classes=0, **options
    ).eval()


def normalize_reference_input(model, images):
    config = model.pretrained_cfg
    normalized = (np.array(images) / 255 - config["mean"]) / config["std"]
    return torch.tensor(normalized).float().permute(0, 3, 1, 2)


def resize_as_float(patch, size):
    """Resize without rounding to 8 bits, which would change the features by several percent."""
    channels = patch.astype(np.float32).transpose(2, 0, 1)
    return np.dstack([Image.fromarray(channel).resize((size, size)) for channel in channels])


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - np.asarray(expected)) / np.linalg.norm(expected)


@pytest.mark.parametrize("backbone", ["DINOv2", "ResNet-18", "ViT-B/16"])
@torch.inference_mode()
def test_paper_recipe_matches_timm_on_resized_patches(patches, backbone):
    recipe = RecipeOptions(recipe="paper", backbone=backbone).resolve()
    model_options = {"img_size": 224} if backbone == "DINOv2" else {}
    model = load_reference_model(recipe.backbone, **model_options)
    resized = np.clip([resize_as_float(patch, 224) for patch in patches], 0, 255)
    features = create_extractor(recipe)(patches)
    assert features.shape == (3, recipe.feature_dim)
    assert compute_relative_error(features, model(normalize_reference_input(model, resized))) < 1e-3


@torch.inference_mode()
def test_fast_recipe_matches_timm_intermediate_tokens(patches):
    model = load_reference_model("dinov2", img_size=70)
    padded = np.pad(patches, [(0, 0), (3, 3), (3, 3), (0, 0)], "reflect")
    layers = model.get_intermediate_layers(normalize_reference_input(model, padded), [1, 3, 5])
    means = [torch.nn.functional.layer_norm(tokens, (384,)).mean(dim=1) for tokens in layers]
    features = create_extractor(RecipeOptions().resolve())(patches)
    assert compute_relative_error(features, torch.cat(means, dim=1)) < 0.03


def test_features_match_between_bfloat16_and_float32_matmul(photo_pixels):
    patches = np.stack([photo_pixels[500:564, left : left + 64] for left in range(300, 1300, 25)])
    weights = BACKBONES["dinov2"]

    def extract_features(matmul_dtype):
        backbone = TruncatedViT(
            weights, locate_weights(weights, None), (2, 4, 6), CPU, matmul_dtype
        )
        return MeanTokenExtractor(backbone, 70)(patches)

    bfloat16_features, float32_features = map(extract_features, (torch.bfloat16, torch.float32))
    assert compute_relative_error(bfloat16_features, float32_features) < 0.005
    # A head could learn only the systematic part of the difference: its mean over the patches.
    differences = bfloat16_features - float32_features
    bias = np.linalg.norm(differences.mean(axis=0))
    assert bias < 0.4 * np.linalg.norm(differences, axis=1).mean()


@pytest.mark.parametrize(
    ("patch_size", "backbone"), [(32, "dinov2"), (128, "dinov2"), (64, "resnet18")]
)
def test_fast_recipe_supports_other_patch_sizes_and_backbones(patch_size, backbone):
    recipe = RecipeOptions(patch_size=patch_size, backbone=backbone).resolve()
    patches = np.random.default_rng(0).integers(0, 255, (2, patch_size, patch_size, 3), np.uint8)
    features = create_extractor(recipe)(patches)
    assert features.shape == (2, recipe.feature_dim)
    assert np.abs(features[0] - features[1]).max() > 0
