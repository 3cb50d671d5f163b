"""The site's connection state, which `patchid client status` reads from another process."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from patchid_common.errors import PatchIDError
from patchid_common.io.files import acquire_exclusive_lock, write_atomically

_LOCK_FILE = "start.lock"
_STATE_FILE = "connection.txt"
_MESSAGE_BY_HTTP_STATUS: dict[int, str] = {
    httpx.codes.UNAUTHORIZED: (
        "Authentication failed (HTTP 401). Check that this site's key is enrolled, and that the "
        "system clock is accurate to within 5 seconds."
    ),
    httpx.codes.FORBIDDEN: "The server has ended the run (HTTP 403).",
    httpx.codes.NOT_FOUND: (
        "The server runs an incompatible release (HTTP 404). Install the same PatchID release on "
        "the site and the server."
    ),
}


@contextmanager
def acquire_node_lock(site_path: Path) -> Iterator[None]:
    """Mark the site as running, and prevent a second SuperNode from starting in `site_path`."""
    # The timeout covers the moment for which `read_connection_state` holds the lock.
    with acquire_exclusive_lock(
        site_path / _LOCK_FILE,
        f"A SuperNode is already running for {site_path}.",
        timeout_seconds=1,
        code="site-already-running",
    ):
        write_connection_state(site_path, "Not connected yet.")
        yield


def write_connection_state(site_path: Path, state: str) -> None:
    with suppress(OSError):  # A full disk must not terminate the SuperNode.
        write_atomically(site_path / _STATE_FILE, state.encode(errors="replace"))


def read_connection_state(site_path: Path) -> str:
    with suppress(PatchIDError), acquire_exclusive_lock(site_path / _LOCK_FILE, ""):
        return "Not connected. `patchid client start` is not running."
    state_path = site_path / _STATE_FILE
    return state_path.read_text(encoding="utf-8") if state_path.exists() else "Running."


def describe_connection_error(error: Exception) -> str:
    """Return the cause of a failed connection and its remedy, for the site's operator."""
    if isinstance(error, httpx.HTTPStatusError) and (
        message := _MESSAGE_BY_HTTP_STATUS.get(error.response.status_code)
    ):
        return message
    if isinstance(error, PatchIDError | OSError):
        return f"Local error: {error}"
    # httpx wraps the `ssl` error, but keeps OpenSSL's reason code in its text.
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return (
            f"The server's certificate is not trusted ({error}). If the coordinator has renewed "
            "it, accept the new federation file."
        )
    return f"No connection to the server ({str(error) or type(error).__name__})."
