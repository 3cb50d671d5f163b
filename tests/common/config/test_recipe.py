import pytest

from patchid_common.config.recipe import BackboneWeights, RecipeOptions
from patchid_common.errors import PatchIDError

WEIGHTS = BackboneWeights(timm_name="convnet.tag", revision="0" * 40, sha256="0" * 64, width=96)
OPTIONS = RecipeOptions(backbone="convnet", patch_size=32)


def describe_backbone(name, min_input_size):
    assert name == "convnet"
    return WEIGHTS, min_input_size + 8


def test_resolve_uses_injected_backbone_lookup():
    recipe = OPTIONS.resolve(describe_backbone=describe_backbone)
    assert (recipe.backbone, recipe.input_size, recipe.feature_dim) == ("convnet.tag", 40, 96)


def test_resolve_keeps_pinned_weights_without_lookup():
    existing_recipe = OPTIONS.resolve(describe_backbone=describe_backbone)
    assert OPTIONS.resolve(existing_recipe) == existing_recipe


def test_resolve_rejects_unknown_backbone_without_lookup():
    with pytest.raises(PatchIDError) as raised:
        OPTIONS.resolve()
    assert raised.value.code == "backbone-unknown"
