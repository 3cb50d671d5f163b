"""The masked replies of deployed sites reveal only their sum, and only for identical requests."""

import numpy as np
import pytest
from safetensors.numpy import load
from scipy import stats

from local_federation import SITE_COUNT, LocalFederation
from patchid_common.privacy.secure_aggregation import decode_aggregate
from patchid_common.protocol.replies import AdamUpdate, WhitenedStepUpdate
from patchid_common.protocol.requests import RequestType
from stores import create_gaussian_store


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return create_gaussian_store(tmp_path_factory.mktemp("masking") / "store", cardholder_count=24)


@pytest.fixture
def federation(store, tmp_path):
    return LocalFederation(tmp_path, store)


def compute_uniformity_p_value(values):
    """Test all bytes, and the most significant ones, which are constant without a mask."""
    all_bytes = values.ravel().view(np.uint8)
    samples = all_bytes, all_bytes[7::8]
    return min(stats.chisquare(np.bincount(sample, minlength=256)).pvalue for sample in samples)


def request_epoch(federation, **header):
    return load(federation.send_request(federation.create_adam_request(**header)))


def test_masked_replies_and_their_differences_are_uniform(federation):
    federation.start_training()
    first, second = (request_epoch(federation, round=number) for number in (2, 3))
    assert compute_uniformity_p_value(first["patches"]) > 1e-9
    assert compute_uniformity_p_value(first["patches"] - second["patches"]) > 1e-9
    assert compute_uniformity_p_value(first["patches"] - first["documents"]) > 1e-9
    total = federation.sum_replies([federation.create_adam_request()] * SITE_COUNT)
    assert compute_uniformity_p_value(total["patches"]) < 1e-100


def test_mask_depends_on_training_id(federation):
    histograms = []
    for training in "ab":
        federation.start_training(training)
        histograms.append(request_epoch(federation, training=training)["patches"])
    assert compute_uniformity_p_value(histograms[0] - histograms[1]) > 1e-9


def test_masks_do_not_cancel_when_one_site_receives_different_head(federation):
    federation.start_training()
    total = federation.sum_replies([federation.create_adam_request(head) for head in (0, 0, 1e-3)])
    assert decode_aggregate(total, AdamUpdate.get_fractional_bits()) is None
    assert compute_uniformity_p_value(total["patches"]) > 1e-9


@pytest.mark.parametrize("has_same_basis", [True, False])
def test_masks_cancel_only_when_earlier_requests_were_identical(store, tmp_path, has_same_basis):
    """A site with a zero basis adds no gradient, so the sum would be the remaining site's."""
    federation = LocalFederation(tmp_path, store, step := RequestType.WHITENED_STEP)
    federation.start_training()
    federation.sum_replies([federation.create_request(RequestType.MOMENTS, round=2)] * SITE_COUNT)
    width = federation.width
    arrays = {"heads": np.zeros((1, width)), "penalties": [1], "curvatures": [1]}
    for site_index in range(SITE_COUNT):
        basis = np.eye(width) * (has_same_basis or site_index == 0)
        first_arrays = arrays | {"basis": basis, "variances": np.ones(width)}
        federation.send_request(federation.create_request(step, first_arrays, round=3), site_index)
    for round_number in (4, 5):
        request = federation.create_request(step, arrays, round=round_number)
        total = federation.sum_replies([request] * SITE_COUNT)
        decoded = decode_aggregate(total, WhitenedStepUpdate.get_fractional_bits())
        assert (decoded is not None) == has_same_basis
        assert (compute_uniformity_p_value(total["documents"]) > 1e-9) != has_same_basis
