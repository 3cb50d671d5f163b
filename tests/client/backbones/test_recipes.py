import subprocess
import sys

import numpy as np
import pytest
import timm
from safetensors.torch import save_file

from patchid_client.backbones import weights
from patchid_client.backbones.extractors import create_extractor
from patchid_client.backbones.recipes import resolve_recipe
from patchid_common.config.recipe import RecipeOptions
from patchid_common.errors import PatchIDError

REVISION = "a" * 40


@pytest.mark.parametrize(
    ("backbone", "expected_input_size", "expected_feature_dim"),
    [("resnet10t", 64, 512), ("vit_tiny_patch16_224", 64, 192)],
)
def test_timm_backbone_is_pinned_and_extracts_features(
    tmp_path, monkeypatch, backbone, expected_input_size, expected_feature_dim
):
    (weights_path := tmp_path / REVISION / "model.safetensors").parent.mkdir()
    save_file(timm.create_model(backbone).state_dict(), weights_path)
    monkeypatch.setattr(weights, "download_weights", lambda timm_name, revision: weights_path)
    recipe = resolve_recipe(RecipeOptions(backbone=backbone))
    assert (recipe.revision, recipe.input_size) == (REVISION, expected_input_size)
    extract_features = create_extractor(recipe, weights_directory=tmp_path)
    assert extract_features(np.zeros((2, 64, 64, 3), np.uint8)).shape == (2, expected_feature_dim)
    assert recipe.feature_dim == expected_feature_dim

    weights_path.unlink()
    assert resolve_recipe(RecipeOptions(backbone=backbone), existing_recipe=recipe) == recipe


def test_unknown_backbone_is_rejected():
    with pytest.raises(PatchIDError) as raised:
        resolve_recipe(RecipeOptions(backbone="no_such_model"))
    assert raised.value.code == "backbone-unknown"


def test_built_in_backbone_resolves_without_importing_torch():
    script = """
import sys
from patchid_client.backbones.recipes import resolve_recipe
from patchid_common.config.recipe import RecipeOptions
assert resolve_recipe(RecipeOptions()).backbone == "dinov2"
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
