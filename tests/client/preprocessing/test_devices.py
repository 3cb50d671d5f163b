"""The device parity check. Without a GPU, a second CPU device is used in its place."""

import pytest
import torch

from patchid_client.backbones.extractors import CPU
from patchid_client.backbones.vit import TruncatedViT
from patchid_client.preprocessing.devices import check_device_parity, select_device
from patchid_common.errors import PatchIDError

SECOND_CPU = torch.device("cpu", 0)


@pytest.fixture(autouse=True)
def clear_device_cache():
    select_device.cache_clear()
    yield
    select_device.cache_clear()


def test_parity_check_accepts_matching_device_and_disables_tf32():
    torch.backends.cudnn.allow_tf32 = True
    device = torch.device("cuda") if torch.cuda.is_available() else SECOND_CPU
    assert check_device_parity(device, None) is None
    assert not torch.backends.cudnn.allow_tf32


def test_parity_check_reports_deviating_tokens(monkeypatch):
    compute_tokens = TruncatedViT.__call__

    def compute_scaled_tokens(backbone, images):
        return compute_tokens(backbone, images) * (1.05 if backbone.device == SECOND_CPU else 1)

    monkeypatch.setattr(TruncatedViT, "__call__", compute_scaled_tokens)
    assert "5.00%" in check_device_parity(SECOND_CPU, None)


@pytest.mark.skipif(torch.cuda.is_available(), reason="requires that torch cannot use CUDA")
def test_unusable_gpu_falls_back_to_cpu_only_in_auto_mode(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert select_device("auto", None) == CPU
    with pytest.raises(PatchIDError) as raised:
        select_device("cuda", None)
    assert raised.value.code == "device-unusable"
