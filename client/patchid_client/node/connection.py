"""A site's only network connection: signed HTTPS requests to its federation's server."""

import urllib.request

import httpx

from patchid_client.node.flower_adapter import FleetClient
from patchid_client.node.site_directory import SiteDirectory
from patchid_common.errors import PatchIDError
from patchid_common.installation import get_release
from patchid_common.protocol.federation_file import (
    FederationFile,
    create_client_ssl_context,
    parse_address,
)
from patchid_common.protocol.messages import PROTOCOL_VERSION
from patchid_common.protocol.session import (
    FEDERATION_URL_PATH,
    HEARTBEAT_URL_PATH,
    Heartbeat,
    PolicySummary,
)

CONNECT_TIMEOUT_SECONDS = 30
TRANSFER_TIMEOUT_SECONDS = 120
"""Long enough to transfer one object of a message at 0.1 Mbit/s."""


class ServerConnection(httpx.Client):
    """An HTTPS client for the federation's server.

    It follows no redirects, because the server could use one to reach the site's internal network.
    """

    def __init__(self, site: SiteDirectory) -> None:
        federation, login_key = site.federation, site.keys.login
        try:
            super().__init__(
                base_url=f"https://{federation.address}",
                verify=create_client_ssl_context(federation.authority),
                proxy=_resolve_proxy(federation.address),
                trust_env=False,
                timeout=httpx.Timeout(TRANSFER_TIMEOUT_SECONDS, connect=CONNECT_TIMEOUT_SECONDS),
            )
        except ValueError, httpx.InvalidURL:
            raise PatchIDError(
                "HTTPS_PROXY or ALL_PROXY is invalid: expected an http, https or socks5 URL.",
                code="invalid-proxy",
            ) from None
        self.fleet = FleetClient(self, login_key)

    def send_heartbeat(self, site: SiteDirectory) -> str:
        """Report the site's state, and return the digest of the server's federation file."""
        heartbeat = Heartbeat(
            release=get_release(),
            protocol=PROTOCOL_VERSION,
            accepted=site.federation.digest,
            halted=site.halt_file.exists(),
            terms=PolicySummary.model_validate(dict(site.policy)),
        )
        return self.fleet.post_signed(HEARTBEAT_URL_PATH, heartbeat.model_dump_json())

    def fetch_federation(self) -> FederationFile:
        """Download the server's federation file. It has no effect until the site accepts it."""
        content = self.fleet.post_signed(FEDERATION_URL_PATH)
        return FederationFile.parse(content, "the server's federation file")


def _resolve_proxy(address: str) -> str | None:
    """Read the proxy variables with urllib, because httpx fails on some NO_PROXY values."""
    proxies = urllib.request.getproxies()
    proxy = proxies.get("https") or proxies.get("all")
    if not proxy or any(map(urllib.request.proxy_bypass, (address, parse_address(address)[0]))):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
