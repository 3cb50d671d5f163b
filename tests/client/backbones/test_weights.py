import os
import subprocess
import sys

import pytest

from patchid_client.backbones import weights
from patchid_client.backbones.weights import MAX_HUB_TIMEOUT_SECONDS, locate_weights
from patchid_common.config.recipe import BACKBONES
from patchid_common.errors import PatchIDError

DINOV2_WEIGHTS = BACKBONES["dinov2"]


def test_weights_directory_is_searched_by_sha256(tmp_path, monkeypatch):
    (tmp_path / "another.safetensors").write_bytes(b"unrelated content")
    with pytest.raises(PatchIDError) as raised:
        locate_weights(DINOV2_WEIGHTS, tmp_path)
    assert raised.value.code == "weights-not-found"
    (tmp_path / "dino.safetensors").symlink_to(locate_weights(DINOV2_WEIGHTS, None))
    monkeypatch.setenv("PATCHID_WEIGHTS", str(tmp_path))
    assert locate_weights(DINOV2_WEIGHTS, None) == tmp_path / "dino.safetensors"


def test_corrupt_cached_weights_are_rejected(tmp_path, monkeypatch):
    (cached_path := tmp_path / "model.safetensors").write_bytes(b"truncated")
    monkeypatch.delenv("PATCHID_WEIGHTS", raising=False)
    monkeypatch.setattr(weights, "try_to_load_from_cache", lambda *_, **__: str(cached_path))
    with pytest.raises(PatchIDError) as raised:
        locate_weights(DINOV2_WEIGHTS, None)
    assert raised.value.code == "weights-corrupt"


@pytest.mark.parametrize(
    ("configured_seconds", "expected_seconds"), [(10**9, MAX_HUB_TIMEOUT_SECONDS), (7, 7)]
)
def test_hub_timeouts_are_clamped_to_epoll_range(configured_seconds, expected_seconds):
    # The variables are read at import time, so this needs a new interpreter.
    script = """
import patchid_client.backbones.weights
from huggingface_hub import constants
print(constants.HF_HUB_ETAG_TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT)
"""
    names = "HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"
    environment = os.environ | dict.fromkeys(names, str(configured_seconds))
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.split() == [str(expected_seconds)] * 2
    assert expected_seconds * 1000 < 2**31  # epoll takes milliseconds as a 32-bit integer.
