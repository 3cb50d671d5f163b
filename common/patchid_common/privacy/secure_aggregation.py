"""Secure aggregation by pairwise masking (Bonawitz et al., CCS 2017), for a fixed roster.

Each pair of sites agrees on a secret (X25519), derives a key for one reply (HKDF), and expands it
to a mask (ChaCha20). One site adds the mask to its fixed-point values and the other subtracts it,
modulo 2**64. Each reply is therefore uniform, and only the sum over the whole roster can be
decoded. There is no dropout recovery: a round waits for every site.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher
from cryptography.hazmat.primitives.ciphers.algorithms import ChaCha20
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

from patchid_common.arrays import FloatArray
from patchid_common.errors import DataDependentError

type FixedPointArrays = dict[str, NDArray[np.uint64]]

CHECK_ARRAY_NAME = "check"
"""A masked zero in every reply. It sums to zero only if all masks cancel."""


@dataclass(frozen=True)
class PairwiseMasker:
    private_key: X25519PrivateKey
    roster_keys: Sequence[X25519PublicKey]
    """The key of every participating site, including this one."""

    def mask_arrays(
        self,
        arrays: Mapping[str, FloatArray],
        fractional_bits: Mapping[str, int | None],
        transcript_digest: bytes,
    ) -> FixedPointArrays:
        """Encode `arrays` in fixed point and add the pairwise masks.

        Args:
            arrays: The site's reply.
            fractional_bits: The resolution of each array, or None for an int64 array.
            transcript_digest: A hash of every request of the training so far. Two different
                replies must never be masked under one digest, which would reveal their difference.
        """
        encoded = {
            name: self._encode(name, values, fractional_bits[name])
            for name, values in arrays.items()
        }
        encoded[CHECK_ARRAY_NAME] = np.zeros(1, np.uint64)
        local_key = self.private_key.public_key().public_bytes_raw()
        for peer in self.roster_keys:
            if (peer_key := peer.public_bytes_raw()) == local_key:
                continue
            info = b"patchid blinding 1" + b"".join(sorted([local_key, peer_key]))
            secret = self.private_key.exchange(peer)
            key = HKDF(hashes.SHA256(), 32, None, info + transcript_digest).derive(secret)
            stream = Cipher(ChaCha20(key, bytes(16)), None).encryptor()
            combine = np.add if local_key < peer_key else np.subtract
            for _, values in sorted(encoded.items()):
                mask = np.frombuffer(stream.update(bytes(values.nbytes)), "<u8")
                combine(values, mask.reshape(values.shape), values)
        return encoded

    def _encode(
        self, name: str, values: FloatArray, fractional_bits: int | None
    ) -> NDArray[np.uint64]:
        if fractional_bits is None:
            return values.view(np.uint64).copy()
        # Below this limit the sum over all sites cannot wrap around. NaN also fails the test.
        limit = 2.0 ** (62 - fractional_bits) / len(self.roster_keys)
        if not (np.abs(values) < limit).all():
            raise DataDependentError(
                f"The array {name!r} exceeds ±{limit:.3g}, the range of secure aggregation. "
                "Check the site's store, or use another strategy.",
                code="value-out-of-range",
            )
        return np.rint(values * 2.0**fractional_bits).astype(np.int64).view(np.uint64)


def decode_aggregate(
    total: FixedPointArrays, fractional_bits: Mapping[str, int | None]
) -> dict[str, NDArray[Any]] | None:
    """Decode the sum of all sites' masked replies. Return None if the masks did not cancel."""
    if total[CHECK_ARRAY_NAME].any():
        return None
    integers = {name: total[name].view(np.int64) for name in fractional_bits}
    return {
        name: integers[name] if bits is None else integers[name] / 2.0**bits
        for name, bits in fractional_bits.items()
    }
