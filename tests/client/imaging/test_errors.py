import numpy as np
import pytest
import torch

from patchid_client.anonymization.ocr import RapidOCRDetector
from patchid_client.imaging.errors import UnusablePhotoError, reject_on_memory_error


def test_onnx_runtime_allocation_failure_is_too_large():
    resource = pytest.importorskip("resource")
    psutil = pytest.importorskip("psutil")
    session, blob = RapidOCRDetector(1)._session, np.zeros((1, 3, 8192, 8192), np.float32)
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**8, limits[1]))
    try:
        with pytest.raises(UnusablePhotoError) as raised, reject_on_memory_error():
            session.run(None, {"x": blob})
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert raised.value.code == "too-large"


def test_cuda_allocation_failure_is_too_large():
    with pytest.raises(UnusablePhotoError) as raised, reject_on_memory_error():
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
    assert raised.value.code == "too-large"


def test_other_errors_propagate(tmp_path):
    with pytest.raises(RuntimeError), reject_on_memory_error():
        torch.ones(2) @ torch.ones(3)
    with pytest.raises(FileNotFoundError), reject_on_memory_error():
        (tmp_path / "out of memory.jpg").read_bytes()
