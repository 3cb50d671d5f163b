"""The server directory: the federation file, the TLS identity, trained models and a checkpoint."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import httpx
from filelock import FileLock

from patchid_common.errors import PatchIDError
from patchid_common.io.console import logger
from patchid_common.io.files import create_private_directory, symlink_atomically, write_atomically
from patchid_common.io.web import get_expiry_warning
from patchid_common.protocol.federation_file import FEDERATION_FILE, FederationFile
from patchid_common.protocol.roster import PUBLIC_KEY_PREFIX, PublicKeys
from patchid_server.deployment.certificates import Certificates
from patchid_server.reporting.run_directory import write_run

IDENTITY_FILE = "server.pem"
_CONTROL_TIMEOUT_SECONDS = 60


class ServerDirectory:
    """The state that `patchid server init` creates and the other server commands use."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.federation_path = path / FEDERATION_FILE
        self.identity_path = path / IDENTITY_FILE
        self.checkpoint_directory = path / "checkpoint"
        self.models_directory = path / "models"
        self.latest_link = path / "latest"
        if not self.federation_path.is_file() or not self.identity_path.is_file():
            raise PatchIDError(
                f"{path} is not a server directory: {FEDERATION_FILE} or {IDENTITY_FILE} is "
                "missing. Create one with `patchid server init`.",
                code="not-a-server-directory",
            )

    @classmethod
    def create(cls, path: Path, federation: FederationFile, identity_pem: bytes) -> Self:
        write_atomically(path / IDENTITY_FILE, identity_pem)
        federation.save(path / FEDERATION_FILE)
        return cls(path)

    def load_federation(self) -> FederationFile:
        return FederationFile.load(self.federation_path)

    def enrol_site(self, key_path: Path, site_name: str | None) -> None:
        """Add the public key in `key_path` to the roster, by default under the name next to it."""
        text = key_path.read_text(encoding="utf-8", errors="replace")
        try:
            ((encoded_keys, default_name),) = re.findall(rf"({PUBLIC_KEY_PREFIX}\S+)(.*)", text)
            PublicKeys.parse(encoded_keys)
        except ValueError:
            raise PatchIDError(
                f"{key_path} does not contain exactly one valid public key. Pass a site's "
                "public-key.txt as UTF-8 text, with the key on a single line.",
                code="invalid-public-key",
            ) from None
        site_name = site_name or default_name.strip()
        with self._lock_federation():
            roster = self.load_federation().roster
            if roster.get(site_name, encoded_keys) != encoded_keys:
                raise PatchIDError(
                    f"Site {site_name} is already enrolled with a different key. Remove it first, "
                    "or pass a different --name.",
                    code="site-already-enrolled",
                )
            roster = {**roster, site_name: encoded_keys}
            self._load_with_changes(roster=roster).save(self.federation_path)

    def remove_site(self, site_name: str) -> None:
        with self._lock_federation():
            roster = self.load_federation().roster
            if roster.pop(site_name, None) is None:
                raise PatchIDError(
                    f"Site {site_name!r} is not enrolled. Enrolled sites: "
                    f"{', '.join(roster) or 'none'}.",
                    code="unknown-site",
                )
            self._load_with_changes(roster=roster).save(self.federation_path)

    def set_quorum(self, quorum: int | None) -> None:
        with self._lock_federation():
            self._load_with_changes(quorum=quorum).save(self.federation_path)

    def replace_certificates(self, address: str, certificates: Certificates) -> None:
        with self._lock_federation():
            federation = self._load_with_changes(address=address, authority=certificates.authority)
            self.create(self.path, federation, certificates.identity)

    def archive_run(self, files: Mapping[str, bytes], model_id: str) -> None:
        """Save a run's files under `model_id`, as the baseline for the next training run."""
        run_directory = self.models_directory / model_id
        create_private_directory(self.models_directory)
        create_private_directory(run_directory)
        write_run(run_directory, files)
        symlink_atomically(self.latest_link, run_directory)

    def read_certificates(self) -> bytes:
        """Return the PEM blocks of the server's identity and of the certificate authority."""
        return self.identity_path.read_bytes() + self.load_federation().authority.encode()

    def log_expiry_warning(self) -> None:
        """Log a warning if a certificate has expired or expires soon."""
        remedy = "Renew it with `patchid server certify`."
        if warning := get_expiry_warning(self.read_certificates(), remedy):
            logger.warning(warning)

    @contextmanager
    def connect_control_socket(self) -> Iterator[httpx.Client]:
        """Open an HTTP client for the running server's control socket, ignoring proxy settings."""
        with self.open_control_socket_path() as socket_path:
            transport = httpx.HTTPTransport(uds=socket_path, verify=False, trust_env=False)
            with httpx.Client(
                base_url="http://superlink",
                transport=transport,
                timeout=_CONTROL_TIMEOUT_SECONDS,
                trust_env=False,
            ) as connection:
                yield connection

    @contextmanager
    def open_control_socket_path(self) -> Iterator[str]:
        """Yield a short path to the control socket. Unix socket paths are limited to 107 bytes."""
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            yield f"/proc/self/fd/{descriptor}/control.sock"
        finally:
            os.close(descriptor)

    def _lock_federation(self) -> FileLock:
        return FileLock(self.path / "federation.lock", mode=0o600)

    def _load_with_changes(self, **changes: object) -> FederationFile:
        """Load the federation file, apply `changes` and validate the result."""
        return FederationFile.from_options(dict(self.load_federation()) | changes)
