import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from hypothesis import given
from hypothesis import strategies as st

from patchid_common.errors import DataDependentError
from patchid_common.privacy.secure_aggregation import PairwiseMasker, decode_aggregate

FRACTIONAL_BITS = {"loss": 40}
PRIVATE_KEYS = [X25519PrivateKey.from_private_bytes(bytes([value]) * 32) for value in range(1, 6)]


def create_maskers(site_count):
    private_keys = PRIVATE_KEYS[:site_count]
    roster_keys = [key.public_key() for key in private_keys]
    return [PairwiseMasker(key, roster_keys) for key in private_keys]


def sum_and_decode(replies):
    total = {name: np.sum([reply[name] for reply in replies], axis=0) for name in replies[0]}
    return decode_aggregate(total, FRACTIONAL_BITS)


@given(st.lists(st.lists(st.floats(-8e5, 8e5), min_size=3, max_size=3), min_size=2, max_size=5))
def test_masks_cancel_only_in_sum_over_all_sites(rows):
    replies = [
        masker.mask_arrays({"loss": np.array(row)}, FRACTIONAL_BITS, b"digest")
        for masker, row in zip(create_maskers(len(rows)), rows, strict=True)
    ]
    assert sum_and_decode(replies)["loss"] == pytest.approx(np.sum(rows, axis=0), abs=1e-8)
    assert sum_and_decode(replies[1:]) is None


@pytest.mark.parametrize("value", [1e7, -1e7, np.nan, np.inf])
def test_masker_rejects_value_out_of_range(value):
    with pytest.raises(DataDependentError) as raised:
        create_maskers(2)[0].mask_arrays({"loss": np.array([0, value])}, FRACTIONAL_BITS, b"digest")
    assert raised.value.code == "value-out-of-range"
