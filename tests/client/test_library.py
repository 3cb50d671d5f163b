"""Tests the documented keywords and path handling of `prepare`, `load_store` and `score`."""

import os
import shutil

import numpy as np
import pytest
from PIL import Image

import patchid
from patchid_client.datasets.inputs import PhotoOptions
from patchid_client.library import PrepareOptions
from patchid_common.config.recipe import RecipeOptions


@pytest.fixture
def home_directory(tmp_path, monkeypatch):
    """Redirect `~` to a temporary directory."""
    expand_user = os.path.expanduser

    # Changing $HOME would also move the cache of the backbone weights.
    def expand_test_paths(path):
        name = os.fspath(path)
        return str(tmp_path / name[2:]) if name.startswith("~/test-") else expand_user(path)

    monkeypatch.setattr(os.path, "expanduser", expand_test_paths)
    return tmp_path


def test_prepare_accepts_documented_keywords(home_directory):
    (home_directory / "test-photos/real").mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(0, 255, (128, 128, 3), np.uint8)
    Image.fromarray(pixels).save(home_directory / "test-photos/real/a.png")
    store = patchid.prepare(
        input="~/test-photos",
        out="~/test-store",
        add=False,
        erase=False,
        whole_image=True,
        anonymization="none",
        max_patches=2,
        distinct_cardholders=True,
    )
    assert store.directory == home_directory / "test-store"
    assert [photo.patch_count for photo in store.photos] == [2]
    assert patchid.load_store(path="~/test-store").photos == store.photos


def test_prepare_options_match_command_options():
    expected_options = RecipeOptions.model_fields.keys() | PhotoOptions.model_fields.keys()
    assert PrepareOptions.__optional_keys__ == expected_options


def test_prepare_rejects_unknown_option(tmp_path):
    with pytest.raises(TypeError, match="patch_sise"):
        patchid.prepare(tmp_path, tmp_path / "store", patch_sise=32)


def test_prepare_rejects_add_with_erase(tmp_path):
    with pytest.raises(patchid.PatchIDError) as raised:
        patchid.prepare(tmp_path, tmp_path / "store", add=True, erase=True)
    assert raised.value.code == "conflicting-options"


def test_score_accepts_documented_keywords(home_directory, model_file, specimen_store):
    shutil.copytree(specimen_store, home_directory / "test-store")
    results = patchid.score(
        model=str(model_file), photos="~/test-store", max_bpcer=None, threshold=0.5, split="test"
    )
    assert 0 < len(results) < len(patchid.load_store(specimen_store).photos)
    assert {result.threshold for _, result in results} == {0.5}
