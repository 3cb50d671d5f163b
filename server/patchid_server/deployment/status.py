"""`patchid server status`: which sites are online, and under which policies.

The field names of the models are the keys of its JSON output.
"""

from contextlib import suppress
from datetime import datetime

import httpx
from pydantic import BaseModel, Field, TypeAdapter

from patchid_common.installation import get_release
from patchid_common.io.console import format_table
from patchid_common.io.web import get_certificate_expiry
from patchid_common.protocol.federation_file import FederationFile
from patchid_common.protocol.messages import PROTOCOL_VERSION
from patchid_common.protocol.session import PolicySummary
from patchid_server.deployment.liveness import LIVENESS_URL_PATH, SiteLiveness
from patchid_server.deployment.server_directory import ServerDirectory


class SiteStatus(BaseModel):
    """A site's state. A field is None if no heartbeat has arrived since the server started."""

    online: bool
    last_seen: datetime | None
    accepted: bool | None = None
    release: str | None = None
    compatible: bool | None = None
    halted: bool | None = None
    terms: PolicySummary | None = None

    @property
    def is_ready(self) -> bool:
        """Whether the site can participate in a training run now."""
        return bool(self.online and self.accepted and self.compatible and not self.halted)


class FederationStatus(BaseModel):
    """The state of the server and of every enrolled site."""

    running: bool
    address: str
    release: str = Field(default_factory=get_release)
    fingerprint: str
    quorum: int | None
    certificate_ends: datetime
    latest_model: str | None
    sites: dict[str, SiteStatus]

    def to_text(self) -> str:
        server_rows = [
            ["Server", f"{self.address}, {'running' if self.running else 'NOT running'}"],
            ["Release", self.release],
            ["Roster fingerprint", self.fingerprint if self.sites else "no site is enrolled"],
            ["Quorum", str(self.quorum or "off: every site must participate")],
            ["Certificate expiry", str(self.certificate_ends.date())],
            ["Latest model", self.latest_model or "none"],
        ]
        header = ["Site", "Connection", "Federation file", "Release", "Policy"]
        site_rows = [[name, *_format_site_cells(site)] for name, site in self.sites.items()]
        return f"{format_table(server_rows)}\n\n{format_table([header, *site_rows])}"


def get_federation_status(directory: ServerDirectory) -> FederationStatus:
    """Query the running server. If it is not running, all sites are reported as offline."""
    federation, sites, is_running = directory.load_federation(), None, False
    with suppress(httpx.HTTPError), directory.connect_control_socket() as connection:
        sites, is_running = fetch_site_statuses(connection, federation), True
    latest_link = directory.latest_link
    return FederationStatus(
        running=is_running,
        address=federation.address,
        fingerprint=federation.fingerprint,
        quorum=federation.quorum,
        certificate_ends=get_certificate_expiry(directory.read_certificates()),
        latest_model=latest_link.resolve().name if latest_link.exists() else None,
        sites=sites
        or {name: _create_site_status(SiteLiveness(), federation) for name in federation.roster},
    )


def fetch_site_statuses(
    connection: httpx.Client, federation: FederationFile
) -> dict[str, SiteStatus]:
    """Fetch the status of every site on the roster through the control socket."""
    content = connection.get(LIVENESS_URL_PATH).raise_for_status().content
    liveness_by_site = TypeAdapter(dict[str, SiteLiveness]).validate_json(content)
    return {
        name: _create_site_status(liveness_by_site.get(name, SiteLiveness()), federation)
        for name in federation.roster
    }


def _create_site_status(liveness: SiteLiveness, federation: FederationFile) -> SiteStatus:
    if not (heartbeat := liveness.greeting):
        return SiteStatus(online=liveness.online, last_seen=liveness.last_seen)
    return SiteStatus(
        online=liveness.online,
        last_seen=liveness.last_seen,
        accepted=heartbeat.accepted == federation.digest,
        release=heartbeat.release,
        compatible=heartbeat.protocol == PROTOCOL_VERSION,
        halted=heartbeat.halted,
        terms=heartbeat.terms,
    )


def _format_site_cells(site: SiteStatus) -> list[str]:
    connection = "online" if site.online else "offline"
    if site.last_seen and not site.online:
        connection += f" since {site.last_seen:%Y-%m-%d %H:%M} UTC"
    if not (policy := site.terms):
        return [connection, "unknown", "outdated: upgrade it" if site.online else "unknown", ""]
    policy_clauses = [
        f"requires --epsilon, with a budget of {policy.budget:g}" if policy.budget else "no budget",
        f"{policy.trainings_a_day} training runs per day",
        f"at least {policy.min_cardholders} cardholders",
        *(["allows unmasked replies"] if policy.allow_unmasked else []),
        *(["allows adaptive strategies"] if policy.allow_adaptive else []),
    ]
    return [
        connection + (", HALTED" if site.halted else ""),
        "accepted" if site.accepted else "NOT accepted",
        f"{site.release}{'' if site.compatible else ', incompatible'}",
        "; ".join(policy_clauses),
    ]
