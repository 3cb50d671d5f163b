"""Listening sockets, TLS certificate expiry and HTML rendering.

`cryptography` and `jinja2` are imported on first use, because most callers need only one of them.
"""

import socket
from datetime import UTC, datetime, timedelta

from patchid_common.errors import PatchIDError

EXPIRY_WARNING_PERIOD = timedelta(days=30)


def create_listening_socket(host: str, port: int) -> socket.socket:
    """Bind a TCP socket. Call this before slow initialization, so that a busy port fails fast.

    Raises:
        PatchIDError: If the address cannot be bound.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise PatchIDError(
            f"Cannot listen on {host} port {port}: {error.strerror}. "
            "Free the port, or choose another address.",
            code="listen-failed",
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def get_certificate_expiry(pem: bytes) -> datetime:
    """Return the earliest expiry time in a PEM certificate chain."""
    from cryptography import x509

    certificates = x509.load_pem_x509_certificates(pem)
    return min(certificate.not_valid_after_utc for certificate in certificates)


def get_expiry_warning(pem: bytes, remedy: str = "Renew it.") -> str:
    """Return a warning if the chain expires within `EXPIRY_WARNING_PERIOD`, or else ""."""
    expiry = get_certificate_expiry(pem)
    remaining_time = expiry - datetime.now(UTC)
    if remaining_time > EXPIRY_WARNING_PERIOD:
        return ""
    verb = "expires" if remaining_time > timedelta() else "expired"
    return f"The certificate {verb} on {expiry.date()}. {remedy}"


def render_page(package: str, template: str, **values: object) -> bytes:
    """Render a Jinja template from `package`'s `templates` directory, with autoescaping."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader(package), autoescape=True, undefined=StrictUndefined
    )
    environment.filters["percent"] = "{:.1%}".format
    return environment.get_template(template).render(values).encode(errors="backslashreplace")
