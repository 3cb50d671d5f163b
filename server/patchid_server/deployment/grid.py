"""A Flower grid that tolerates site restarts, SuperLink restarts and network failures.

A site logs in again after any failure, and its replies are idempotent. A request is therefore sent
again whenever its site has started a new session since the previous attempt.
"""

import math
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

import httpx
from flwr.app import Message

from patchid_common.errors import CommunicationRoundError, PatchIDError
from patchid_common.flower_compat import BaseGrid, compute_poll_interval
from patchid_common.io.console import logger
from patchid_common.protocol.federation_file import FederationFile
from patchid_server.deployment.flower_adapter.run import (
    BUNDLE_URL_PATH,
    SUPERLINK_ERRORS,
    NodeInfo,
    SuperLinkRun,
    serialize_login_key,
)
from patchid_server.deployment.server_directory import ServerDirectory
from patchid_server.deployment.status import fetch_site_statuses

START_TIMEOUT_SECONDS = 15
SESSION_CHECK_INTERVAL_SECONDS = 0.5
FIRST_REMINDER_SECONDS = 30
"""The delay before the first log line that lists pending sites. It doubles after each line."""


class SiteLostError(CommunicationRoundError):
    """A site was unavailable for too long, and the remaining sites still form a quorum."""


class _SiteSession(NamedTuple):
    node_id: int
    login_time: str


@contextmanager
def open_grid(directory: ServerDirectory) -> Iterator[RetryingGrid]:
    """Start a run on the running server's SuperLink, and stop it on exit."""
    with (
        directory.connect_control_socket() as connection,
        closing(RetryingGrid(connection, directory.load_federation())) as grid,
    ):
        yield grid


def _fetch_bundle(connection: httpx.Client) -> bytes:
    return connection.get(BUNDLE_URL_PATH).raise_for_status().content


class RetryingGrid(BaseGrid):
    """A grid of the roster's sites that retries each request until it is answered or times out.

    Node ids are 1-based indices of the selected sites, because the SuperLink's node ids change when
    it restarts.
    """

    def __init__(self, connection: httpx.Client, federation: FederationFile) -> None:
        self._connection, self._federation = connection, federation
        self.select_sites(federation.roster)
        self._absence_timeout_seconds = math.inf
        self._pending_requests: dict[int, Message] = {}
        """The unanswered request of each node id."""
        self._in_flight: dict[str, _SiteSession] = {}
        """The session that each sent message went to, by message id."""
        self._last_dispatch_time, self._last_status = -math.inf, ""
        self._superlink_run: SuperLinkRun | None = None
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while not self._superlink_run:
            try:
                self._superlink_run = self._start_run()
            except httpx.HTTPError:
                if time.monotonic() > deadline:
                    raise PatchIDError(
                        "The server is not running. Start it with `patchid server start`.",
                        code="server-not-running",
                    ) from None
                self._log_status(f"Waiting up to {START_TIMEOUT_SECONDS} s for the server.")
                time.sleep(0.2)
        self.set_run(self._superlink_run.run)

    def select_sites(self, site_names: Iterable[str]) -> None:
        """Set the participating sites, and assign their node ids."""
        self._site_names = dict(enumerate(site_names, 1))
        self._node_id_by_key = {
            serialize_login_key(self._federation.roster[name]): node_id
            for node_id, name in self._site_names.items()
        }

    def wait_for_quorum(self, wait_seconds: float, timeout_seconds: float) -> None:
        """Wait up to `wait_seconds` for all sites, then select the ready ones if they are a quorum.

        Afterwards, `send_and_receive` raises `SiteLostError` if a selected site is unavailable for
        `wait_seconds`.

        Raises:
            CommunicationRoundError: If there is still no quorum after both durations have elapsed.
        """
        roster, quorum = self._federation.roster, self._federation.quorum
        assert quorum
        start_time, required_count = time.monotonic(), min(quorum, len(roster))
        while True:
            # If the run is lost, the first request starts a new one.
            with suppress(*SUPERLINK_ERRORS):
                self._keep_run_alive()
            ready_sites, elapsed_seconds = self._list_ready_sites(), time.monotonic() - start_time
            absent_names = ", ".join(name for name in roster if name not in ready_sites)
            has_quorum = len(ready_sites) >= required_count
            if not absent_names or (elapsed_seconds > wait_seconds and has_quorum):
                break
            if elapsed_seconds > max(timeout_seconds, wait_seconds):
                raise CommunicationRoundError(
                    f"The quorum of {required_count} sites is not met (not ready: {absent_names}). "
                    "Check `patchid server status`, then train again.",
                    code="quorum-not-met",
                )
            self._log_status(
                f"Not ready: {absent_names}. After {wait_seconds:g} s, training starts with any "
                f"{required_count} sites."
            )
            time.sleep(SESSION_CHECK_INTERVAL_SECONDS)
        if absent_names:
            logger.warning(f"Continuing without {absent_names}.")
        self.select_sites(ready_sites)
        self._absence_timeout_seconds = wait_seconds

    def close(self) -> None:
        with suppress(httpx.HTTPError):
            if self._superlink_run:
                self._superlink_run.stop_all_runs()

    def get_node_ids(self) -> Iterable[int]:
        return list(self._site_names)

    def get_nodes(self) -> Iterable[NodeInfo]:
        return [NodeInfo(node_id=node_id, name=name) for node_id, name in self._site_names.items()]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        """Send at most one message per site, and yield the replies as they arrive.

        Unanswered requests of an earlier call are dropped.
        """
        self._pending_requests = {message.metadata.dst_node_id: message for message in messages}
        self._in_flight, self._last_dispatch_time = {}, -math.inf
        start_time = last_check_time = time.monotonic()
        next_reminder_seconds, absent_since = FIRST_REMINDER_SECONDS, dict[str, float]()
        while True:
            yield from self._poll_replies()
            elapsed_seconds = time.monotonic() - start_time
            if not self._pending_requests:
                return
            if timeout is not None and elapsed_seconds > timeout:
                break
            is_check_due = time.monotonic() > last_check_time + SESSION_CHECK_INTERVAL_SECONDS
            if self._absence_timeout_seconds < math.inf and is_check_due:
                absent_since = self._check_absent_sites(absent_since)
                last_check_time = time.monotonic()
            if elapsed_seconds > next_reminder_seconds:
                next_reminder_seconds *= 2
                logger.info(f"Waiting for {self._format_site_names(self._pending_requests)}")
            time.sleep(compute_poll_interval(elapsed_seconds))
        if not self._superlink_run:
            raise CommunicationRoundError(
                f"The server was still unreachable after the timeout of {timeout:g} s. Start it "
                "with `patchid server start`, then train again.",
                code="server-unreachable",
            )

    def _start_run(self) -> SuperLinkRun:
        return SuperLinkRun(self._connection, _fetch_bundle(self._connection))

    def _keep_run_alive(self) -> SuperLinkRun:
        """Send the run's heartbeat, or start a new run if the SuperLink has lost it."""
        if not self._superlink_run:
            self._superlink_run, self._in_flight = self._start_run(), {}
        self._superlink_run.send_heartbeat()
        return self._superlink_run

    def _poll_replies(self) -> Iterator[Message]:
        """Reconnect and dispatch as needed, and yield the replies that are complete."""
        try:
            superlink_run = self._keep_run_alive()
            if time.monotonic() > self._last_dispatch_time + SESSION_CHECK_INTERVAL_SECONDS:
                self._dispatch_requests(superlink_run)
                self._last_dispatch_time = time.monotonic()
            for message_id, reply in superlink_run.receive_replies(set(self._in_flight)):
                session = self._in_flight.pop(message_id)
                if reply:
                    # The metadata is rebuilt, so that a site cannot impersonate another site.
                    body = reply.error if reply.has_error() else reply.content
                    yield Message(body, reply_to=self._pending_requests.pop(session.node_id))
        except SUPERLINK_ERRORS:
            self._superlink_run = None
            self._log_status("The server is unreachable. Retrying.")

    def _dispatch_requests(self, superlink_run: SuperLinkRun) -> None:
        """Send each pending request whose site's current session has not received it yet."""
        online_nodes = {
            self._node_id_by_key[node.public_key]: node
            for node in superlink_run.list_online_nodes()
            if node.public_key in self._node_id_by_key
        }
        status = f"Connected: {self._format_site_names(online_nodes) or 'none'}"
        if offline_ids := self._site_names.keys() - online_nodes.keys():
            status += f". Not connected: {self._format_site_names(offline_ids)}"
        self._log_status(status)

        sessions = {
            _SiteSession(node_id, node.last_activated_at) for node_id, node in online_nodes.items()
        }
        self._in_flight = {
            message_id: session
            for message_id, session in self._in_flight.items()
            if session in sessions
        }
        recipients = [
            session
            for session in sessions - set(self._in_flight.values())
            if session.node_id in self._pending_requests
        ]
        outgoing = {
            online_nodes[session.node_id].node_id: self._pending_requests[session.node_id]
            for session in recipients
        }
        self._in_flight.update(zip(superlink_run.send_messages(outgoing), recipients, strict=True))

    def _list_ready_sites(self) -> list[str]:
        with suppress(httpx.HTTPError):
            sites = fetch_site_statuses(self._connection, self._federation)
            return [name for name, site in sites.items() if site.is_ready]
        return []

    def _check_absent_sites(self, absent_since: Mapping[str, float]) -> dict[str, float]:
        """Return the updated monotonic time since which each pending site has been absent.

        Absence counts only while the ready sites form a quorum.

        Raises:
            SiteLostError: If a site has been absent for longer than the absence timeout.
        """
        ready_sites, now = self._list_ready_sites(), time.monotonic()
        if len(ready_sites) < (self._federation.quorum or 0):
            return {}
        pending_sites = (self._site_names[node_id] for node_id in self._pending_requests)
        absent_since = {
            name: absent_since.get(name, now) for name in pending_sites if name not in ready_sites
        }
        timeout_seconds = self._absence_timeout_seconds
        lost_sites = [name for name, since in absent_since.items() if now > since + timeout_seconds]
        if lost_sites:
            raise SiteLostError(
                f"Site {', '.join(lost_sites)} was lost: unavailable for more than "
                f"{timeout_seconds:g} s (--wait).",
                code="site-lost",
            )
        return absent_since

    def _format_site_names(self, node_ids: Iterable[int]) -> str:
        return ", ".join(self._site_names[node_id] for node_id in sorted(node_ids))

    def _log_status(self, status: str) -> None:
        """Log `status` unless it repeats the previous one."""
        if status != self._last_status:
            logger.info(status)
        self._last_status = status
