"""The SuperLink's TLS certificates, either generated or supplied by the operator."""

import ipaddress
import ssl
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from patchid_common.errors import PatchIDError
from patchid_common.protocol.federation_file import create_client_ssl_context

CERTIFICATE_LIFETIME = timedelta(days=5 * 365)
_AUTHORITY_NAME = "PatchID federation"


@dataclass(frozen=True)
class Certificates:
    """The TLS material of a federation, in PEM format.

    Attributes:
        authority: The certificate of the certificate authority (CA) that sites trust.
        identity: The server's private key, followed by its certificate chain.
    """

    authority: str
    identity: bytes


def issue_certificates(host: str) -> Certificates:
    """Generate a CA and a server certificate for `host`.

    The CA's private key is discarded, so it can never sign a second certificate.
    """
    authority_key, server_key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    now = datetime.now(UTC)

    def sign_certificate(
        subject: str, subject_key: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType
    ) -> bytes:
        builder = x509.CertificateBuilder(
            issuer_name=_create_x509_name(_AUTHORITY_NAME),
            subject_name=_create_x509_name(subject),
            public_key=subject_key.public_key(),
            serial_number=x509.random_serial_number(),
        )
        builder = builder.not_valid_before(now - timedelta(days=1))
        builder = builder.not_valid_after(now + CERTIFICATE_LIFETIME)
        for extension in (
            x509.BasicConstraints(ca=subject_key is authority_key, path_length=None),
            x509.SubjectKeyIdentifier.from_public_key(subject_key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()),
            *extensions,
        ):
            is_critical = isinstance(extension, x509.BasicConstraints)
            builder = builder.add_extension(extension, is_critical)
        return builder.sign(authority_key, hashes.SHA256()).public_bytes(Encoding.PEM)

    try:
        alternative_name: x509.GeneralName = x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        alternative_name = x509.DNSName(host)
    # Only `key_cert_sign` and `crl_sign` are set.
    authority_usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    authority_pem = sign_certificate(_AUTHORITY_NAME, authority_key, authority_usage)
    server_pem = sign_certificate(
        "PatchID server",
        server_key,
        x509.SubjectAlternativeName([alternative_name]),
        x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
    )
    private_key_pem = server_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return Certificates(authority_pem.decode(), private_key_pem + server_pem)


def load_certificates(
    host: str, certificate_path: Path, private_key_path: Path, authority_path: Path
) -> Certificates:
    """Load the operator's certificates, and verify them with an in-memory TLS handshake.

    Raises:
        PatchIDError: If a file cannot be parsed, or if sites would reject the certificate.
    """
    try:
        # Re-encoding keeps a private key in the CA file out of the federation file.
        authorities = x509.load_pem_x509_certificates(authority_path.read_bytes())
        certificates = Certificates(
            "".join(authority.public_bytes(Encoding.PEM).decode() for authority in authorities),
            private_key_path.read_bytes() + b"\n" + certificate_path.read_bytes(),
        )
        _perform_handshake(host, certificates)
    except (ValueError, ssl.SSLError) as error:
        cause = getattr(error, "verify_message", None) or getattr(error, "reason", None)
        raise PatchIDError(
            f"TLS verification of {certificate_path} failed for {host} ({cause or 'unreadable'}). "
            "Pass PEM files: the certificate with its chain, its private key without a passphrase, "
            "and the CA certificate.",
            code="invalid-certificate",
        ) from None
    return certificates


def _create_x509_name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _perform_handshake(host: str, certificates: Certificates) -> None:
    server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with tempfile.NamedTemporaryFile() as identity_file:
        identity_file.write(certificates.identity)
        identity_file.flush()
        server_context.load_cert_chain(identity_file.name, password="")
    client_context = create_client_ssl_context(certificates.authority)
    to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = client_context.wrap_bio(to_client, to_server, server_hostname=host)
    server = server_context.wrap_bio(to_server, to_client, server_side=True)
    for peer in (client, server) * 3:
        with suppress(ssl.SSLWantReadError):
            peer.do_handshake()
