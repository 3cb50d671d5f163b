"""Site public keys, the roster that lists them, and the fingerprints that operators compare."""

import base64
import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Self

from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from pydantic import AfterValidator

PUBLIC_KEY_PREFIX = "patchid-site-1:"
LOGIN_KEY_CURVE = ec.SECP384R1()
_LOGIN_KEY_BYTES, _AGREEMENT_KEY_BYTES, _CHECKSUM_BYTES = 49, 32, 3
_SITE_NAME_PATTERN = re.compile(r"\w([\w .&'-]{0,62}[\w.])?")


@dataclass(frozen=True)
class PublicKeys:
    """A site's two public keys.

    Attributes:
        login: The key for Flower's node authentication.
        agreement: The key for the key agreement of secure aggregation.
    """

    login: ec.EllipticCurvePublicKey
    agreement: X25519PublicKey

    @classmethod
    def parse(cls, encoded: str) -> Self:
        """Decode the output of `encoded`.

        Raises:
            ValueError: If the prefix, a key or the checksum is invalid.
        """
        try:
            payload = base64.b64decode(encoded.removeprefix(PUBLIC_KEY_PREFIX), validate=True)
            login_bytes = payload[:_LOGIN_KEY_BYTES]
            agreement_bytes = payload[_LOGIN_KEY_BYTES : _LOGIN_KEY_BYTES + _AGREEMENT_KEY_BYTES]
            keys = cls(
                ec.EllipticCurvePublicKey.from_encoded_point(LOGIN_KEY_CURVE, login_bytes),
                X25519PublicKey.from_public_bytes(agreement_bytes),
            )
            if keys.encoded == encoded:
                return keys
        except ValueError:
            pass
        raise ValueError("the site public key is truncated or corrupt")

    @property
    def encoded(self) -> str:
        """Both keys and a checksum as a single ASCII token, which is safe to send by e-mail."""
        payload = self.login.public_bytes(Encoding.X962, PublicFormat.CompressedPoint)
        payload += self.agreement.public_bytes_raw()
        checksum = hashlib.sha256(payload).digest()[:_CHECKSUM_BYTES]
        return PUBLIC_KEY_PREFIX + base64.b64encode(payload + checksum).decode()


def validate_site_name(name: str) -> str:
    """Return `name` if it is a valid site name, and raise ValueError otherwise."""
    if not _SITE_NAME_PATTERN.fullmatch(name):
        raise ValueError(
            f"{name!r} is not a valid site name: use at most 64 letters, digits, spaces and -_."
        )
    return name


def _validate_roster(roster: dict[str, str]) -> dict[str, str]:
    """Reject duplicate keys and case-insensitive duplicate names, and sort the roster by name."""
    site_by_identifier: dict[object, str] = {}
    for name, encoded_keys in roster.items():
        keys = PublicKeys.parse(encoded_keys)
        for identifier in (
            name.casefold(),
            keys.agreement.public_bytes_raw(),
            keys.login.public_numbers(),
        ):
            if (other_name := site_by_identifier.setdefault(identifier, name)) != name:
                raise ValueError(f"sites {other_name} and {name} have the same name or key")
    return dict(sorted(roster.items()))


Roster = Annotated[
    dict[Annotated[str, AfterValidator(validate_site_name)], str], AfterValidator(_validate_roster)
]
"""A mapping from site name to `PublicKeys.encoded`, sorted by name."""


def compute_fingerprint(text: str) -> str:
    """Return 128 bits of the SHA-256 of `text` in groups of four hex digits, for reading aloud."""
    return " ".join(re.findall("....", hashlib.sha256(text.encode()).hexdigest()[:32]))


def compute_roster_fingerprint(roster: Mapping[str, str], quorum: int | None = None) -> str:
    """Return the fingerprint of all site names, their keys and the quorum."""
    lines = [f"{encoded_keys} {name}" for name, encoded_keys in sorted(roster.items())]
    return compute_fingerprint("\n".join([*lines, f"quorum {quorum}"] if quorum else lines))
