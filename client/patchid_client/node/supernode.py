"""The site's SuperNode, which passes messages from Flower's fleet API to the installed ClientApp.

Flower's `flower-supernode` installs and runs any bundle that it receives, in a new process for each
message. This implementation never downloads a bundle, starts no subprocess and opens no port.
"""

import gc
import hashlib
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

import httpx
from flwr.app import Context, Message, RecordDict

from patchid_client.node.client_app import app, create_error_reply
from patchid_client.node.connection import ServerConnection
from patchid_client.node.connection_state import describe_connection_error, write_connection_state
from patchid_client.node.site_directory import SiteDirectory
from patchid_common.errors import RequestRejectedError
from patchid_common.flower_compat import build_bundle, compute_poll_interval
from patchid_common.io.console import logger
from patchid_common.model.metadata import get_utc_date
from patchid_common.protocol.requests import RequestType
from patchid_common.protocol.session import BUNDLE_COMPONENTS, HEARTBEAT_INTERVAL_SECONDS

MAX_RETRY_DELAY_SECONDS = 5
LOGOUT_TIMEOUT_SECONDS = 5
IDLE_DELAY_SECONDS = 1


def run_supernode(site_path: Path, on_idle: Callable[[], None]) -> None:
    """Serve requests until the process is terminated, and reconnect with backoff after any error.

    Args:
        site_path: The site directory.
        on_idle: Called when a series of requests has ended, or the connection has failed.
    """
    logging.getLogger("flwr").setLevel(logging.CRITICAL)
    gc.freeze()  # Otherwise every full collection traverses all objects that Flower has imported.
    last_error_message, retry_delay_seconds = "", 0.0
    while True:
        try:
            site = SiteDirectory(site_path)
            with ServerConnection(site) as connection, _Session(site, connection) as session:
                last_error_message, retry_delay_seconds = "", 0
                state = f"Connected to {site.federation.address}."
                write_connection_state(site_path, state)
                logger.info(f"{state} Waiting for requests.")
                session.serve_requests(on_idle)
        except Exception as error:  # The site must survive arbitrary responses from the server.
            if (error_message := describe_connection_error(error)) != last_error_message:
                last_error_message = error_message
                logger.warning(f"{error_message} Retrying.")
                write_connection_state(site_path, f"Not connected. {error_message}")
                on_idle()
            retry_delay_seconds = min(2 * retry_delay_seconds + 0.2, MAX_RETRY_DELAY_SECONDS)
            time.sleep(retry_delay_seconds)


class _Session:
    """One login to the SuperLink, with a heartbeat thread for as long as the context is open."""

    def __init__(self, site: SiteDirectory, connection: ServerConnection) -> None:
        self._site, self._connection, self._fleet = site, connection, connection.fleet
        self._closed_event = threading.Event()
        self._expected_bundle_hash = hashlib.sha256(build_bundle(BUNDLE_COMPONENTS)).hexdigest()
        self._verified_run_id = 0

    def __enter__(self) -> Self:
        self._fleet.log_in()
        self._connection.send_heartbeat(self._site)
        threading.Thread(target=self._run_heartbeat_loop, daemon=True).start()
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._closed_event.set()
        if not isinstance(error, httpx.TransportError):
            with suppress(httpx.HTTPError):
                self._connection.timeout = httpx.Timeout(LOGOUT_TIMEOUT_SECONDS)
                self._fleet.log_out()

    def serve_requests(self, on_idle: Callable[[], None]) -> None:
        last_reply_time, is_idle = 0.0, True
        while True:
            for message in self._fleet.receive_messages():
                self._fleet.send_reply(self._handle_message(message))
                last_reply_time, is_idle = time.monotonic(), False
            if not is_idle and time.monotonic() > last_reply_time + IDLE_DELAY_SECONDS:
                on_idle()
                is_idle = True
            time.sleep(compute_poll_interval(time.monotonic() - last_reply_time))

    def _run_heartbeat_loop(self) -> None:
        """Replace Flower's heartbeat, which times out after 5 seconds on a saturated connection."""
        last_server_digest, last_expiry_check_date = "", None
        while not self._closed_event.wait(HEARTBEAT_INTERVAL_SECONDS):
            # The main thread encounters the same errors, and reports them.
            with suppress(Exception):
                site = SiteDirectory(self._site.path)
                server_digest = self._connection.send_heartbeat(site)
                if server_digest not in (last_server_digest, site.federation.digest):
                    logger.warning(
                        "The server's federation file has changed. Review it with "
                        "`patchid client accept`."
                    )
                last_server_digest = server_digest
                if (today := get_utc_date()) != last_expiry_check_date:
                    last_expiry_check_date = today
                    if warning := site.get_expiry_warning():
                        logger.warning(warning)

    def _handle_message(self, message: Message) -> Message:
        try:
            request_type = self._validate_message(message)
        except RequestRejectedError as error:
            reply = create_error_reply(message, error)
        else:
            node_config = {"site-directory": str(self._site.path)}
            run_id, node_id = message.metadata.run_id, self._fleet.node_id
            reply = app(message, Context(run_id, node_id, dict(node_config), RecordDict(), {}))
        if reply.has_error():
            self._site.audit_log.record_rejection(str(reply.error.reason))
            logger.info(f"Sent an error reply: {reply.error.reason}")
        else:
            logger.info(f"Sent a reply: {request_type.label}")
        return reply

    def _validate_message(self, message: Message) -> RequestType:
        """Return the message's request type.

        Raises:
            RequestRejectedError: If the run's bundle is not PatchID's, or the type is unknown.
        """
        if (run_id := message.metadata.run_id) != self._verified_run_id:
            if self._fleet.fetch_bundle_hash(run_id) != self._expected_bundle_hash:
                raise RequestRejectedError(
                    "Request rejected: the run's app bundle is not PatchID's. A site runs only the "
                    "code that it has installed.",
                    code="unknown-bundle",
                )
            self._verified_run_id = run_id
        if message.metadata.message_type not in RequestType:
            raise RequestRejectedError(
                "Request rejected: unknown request type. Install the same PatchID release on the "
                "site and the server.",
                code="unknown-request-type",
            )
        return RequestType(message.metadata.message_type)
