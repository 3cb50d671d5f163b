"""The HTTP service's settings, and the validation of its token and TLS certificate."""

import ipaddress
import os
import ssl
from pathlib import Path

from pydantic import NonNegativeInt, PositiveFloat

from patchid_common.config.settings import Settings, define_option
from patchid_common.errors import PatchIDError

MIN_TOKEN_LENGTH = 16


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class ServiceSettings(Settings):
    host: str = define_option(
        "127.0.0.1", "HOST", "address to bind; a non-loopback address requires a token"
    )
    port: int = define_option(8000, "P", "TCP port to listen on", ge=0, le=65535)
    token_file: Path | None = define_option(
        None, "FILE", "file that contains the bearer token (default: $PATCHID_TOKEN)"
    )
    certificate: Path | None = define_option(None, "PEM", "TLS certificate, to serve HTTPS")
    private_key: Path | None = define_option(None, "PEM", "private key of --certificate")
    max_upload: PositiveFloat = define_option(50, "MB", "maximum upload size")
    queue: NonNegativeInt = define_option(
        3, "N", "maximum number of photos that wait while another is scored"
    )

    @property
    def uses_tls(self) -> bool:
        return bool(self.certificate or self.private_key)

    def read_token(self) -> str | None:
        """Read the bearer token from `token_file`, or else from PATCHID_TOKEN.

        There is no --token option, because other users can read a process's arguments.

        Returns:
            The token, or None if none is set and `host` is a loopback address.

        Raises:
            PatchIDError: If the token is invalid, or is missing for a non-loopback `host`.
        """
        token = os.environ.get("PATCHID_TOKEN") or None
        if self.token_file:
            token = self.token_file.read_text(encoding="utf-8-sig", errors="replace")
        if token is None and is_loopback(self.host):
            return None
        token = (token or "").strip()
        if len(token) < MIN_TOKEN_LENGTH or not (token.isascii() and token.isprintable()):
            raise PatchIDError(
                f"Serving on {self.host} requires a token of at least {MIN_TOKEN_LENGTH} printable "
                "ASCII characters, in PATCHID_TOKEN or --token-file. Generate one with "
                "`openssl rand -hex 32`.",
                code="invalid-token",
            )
        return token

    def validate_certificate(self) -> None:
        """Raise `PatchIDError` if TLS is requested but the certificate or key cannot be loaded."""
        if not self.uses_tls:
            return
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(
                self.certificate or "", self.private_key, password=""
            )
        except OSError:
            raise PatchIDError(
                "Cannot load the TLS certificate. --certificate and --private-key must be matching "
                "PEM files, without a passphrase.",
                code="invalid-certificate",
            ) from None
