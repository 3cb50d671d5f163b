"""In-memory tracking of which sites are online, and of their latest heartbeats."""

import threading
import time
from datetime import UTC, datetime

from pydantic import BaseModel

from patchid_common.io.console import logger
from patchid_common.protocol.session import Heartbeat

LIVENESS_URL_PATH = "/v1/patchid/presence"
HEARTBEAT_TIMEOUT_SECONDS = 15
"""A site is marked offline after this long without a heartbeat or any other request data."""
_CHECK_INTERVAL_SECONDS = 1


class SiteLiveness(BaseModel):
    """A site's connection state, as served on the control socket.

    Attributes:
        last_seen: The wall-clock time of the site's latest activity. It is for display only.
        greeting: The site's latest heartbeat.
    """

    online: bool = False
    last_seen: datetime | None = None
    greeting: Heartbeat | None = None


class LivenessMonitor:
    """Thread-safe liveness state of all sites.

    Timeouts use the monotonic clock, so a step of the system clock does not affect them.
    """

    def __init__(self) -> None:
        self._sites: dict[str, SiteLiveness] = {}
        self._deadlines: dict[str, float] = {}
        self._lock = threading.RLock()

    def record_activity(self, site_name: str, heartbeat: Heartbeat | None = None) -> None:
        """Mark the site as online, and store its heartbeat if one is given."""
        with self._lock:
            site = self._sites.setdefault(site_name, SiteLiveness())
            if not site.online:
                logger.info(f"{site_name} connected")
            site.online, site.last_seen = True, datetime.now(UTC)
            site.greeting = heartbeat or site.greeting
            self._deadlines[site_name] = time.monotonic() + HEARTBEAT_TIMEOUT_SECONDS

    def mark_offline(self, site_name: str, reason: str) -> None:
        with self._lock:
            if (site := self._sites.get(site_name)) and site.online:
                site.online = False
                logger.info(f"{site_name} disconnected: {reason}")

    def get_sites(self) -> dict[str, SiteLiveness]:
        with self._lock:
            return dict(self._sites)

    def expire_inactive_sites(self) -> None:
        """Mark every site whose heartbeat timeout has elapsed as offline."""
        with self._lock:
            for site_name, deadline in self._deadlines.items():
                if time.monotonic() >= deadline:
                    self.mark_offline(site_name, f"no heartbeat for {HEARTBEAT_TIMEOUT_SECONDS} s")

    def run_expiry_loop(self) -> None:
        """Expire inactive sites periodically. It never returns, so run it in a daemon thread."""
        while True:
            time.sleep(_CHECK_INTERVAL_SECONDS)
            self.expire_inactive_sites()
