"""Flower's SuperLink application and node authentication. It imports SQLAlchemy, which is slow."""

import asyncio
import base64
import logging
import os
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.common.constant import (
    HEARTBEAT_DEFAULT_INTERVAL,
    NOOP_ACCOUNT_NAME,
    NOOP_FLWR_AID,
    SYSTEM_TIME_TOLERANCE,
    TIMESTAMP_HEADER,
    TIMESTAMP_TOLERANCE,
)
from flwr.proto.fleet_pb2 import ActivateNodeRequest
from flwr.server.superlink.linkstate.in_memory_linkstate import InMemoryLinkState
from flwr.supercore.constant import (
    FLEET_HTTP_PUBLIC_KEY_HEADER,
    FLEET_HTTP_SIGNATURE_HEADER,
)
from flwr.supercore.primitives.asymmetric import (
    bytes_to_public_key,
    public_key_to_bytes,
    verify_signature,
)
from starlette.types import ASGIApp

from patchid_common.errors import PatchIDError
from patchid_common.protocol.roster import LOGIN_KEY_CURVE

# Each middleware adds latency to every request, and these need account logins or an event log.
_UNUSED_MIDDLEWARE = (
    "ControlSensitiveResponseMiddleware",
    "ControlEventLogMiddleware",
    "FleetEventLogMiddleware",
)

type KeyPredicate = Callable[[bytes], bool]


def authenticate_request(headers: Mapping[str, str], is_enrolled: KeyPredicate) -> bytes | None:
    """Return the enrolled login key that signed a recent timestamp in `headers`, or None.

    The federation file lists all public keys, so presenting one without a signature proves nothing.
    """
    try:
        login_key = base64.b64decode(headers[FLEET_HTTP_PUBLIC_KEY_HEADER])
        signature = base64.b64decode(headers[FLEET_HTTP_SIGNATURE_HEADER])
        timestamp = headers[TIMESTAMP_HEADER]
        age_seconds = (datetime.now(UTC) - datetime.fromisoformat(timestamp)).total_seconds()
        is_authentic = (
            is_enrolled(login_key)
            and -SYSTEM_TIME_TOLERANCE < age_seconds < TIMESTAMP_TOLERANCE + SYSTEM_TIME_TOLERANCE
            and verify_signature(bytes_to_public_key(login_key), timestamp.encode(), signature)
        )
    except KeyError, TypeError, ValueError:
        return None
    return login_key if is_authentic else None


class RosterLinkState(InMemoryLinkState):
    """Flower's in-memory state, with the roster as the only record of which nodes may connect."""

    def __init__(self, is_enrolled: KeyPredicate, *link_state_arguments: Any) -> None:
        super().__init__(*link_state_arguments)
        self._is_enrolled = is_enrolled

    def get_node_id_by_public_key(self, public_key: bytes) -> int | None:
        """Return the node id of an enrolled key, and register the node on first use."""
        if not self._is_enrolled(public_key):
            return None
        with self.lock:
            return super().get_node_id_by_public_key(public_key) or self.create_node(
                NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, public_key, 0
            )

    def activate_node(self, node_id: int, heartbeat_interval: float) -> bool:
        """Replace any active session. Flower would reject a restarted site until it expired."""
        with self.lock:
            self.deactivate_node(node_id)
            return super().activate_node(node_id, heartbeat_interval)

    def record_heartbeat(self, public_key: bytes) -> None:
        if node_id := super().get_node_id_by_public_key(public_key):
            self.acknowledge_node_heartbeat(node_id, HEARTBEAT_DEFAULT_INTERVAL)


def create_superlink_app(
    is_enrolled: KeyPredicate, extra_routes: Mapping[str, Callable[[], object]]
) -> tuple[ASGIApp, RosterLinkState]:
    """Create Flower's SuperLink application with node authentication and in-memory state.

    Args:
        is_enrolled: Returns whether a serialized login key is on the roster.
        extra_routes: GET handlers to add, by URL path.
    """
    # If the variable is set, Flower persists every message in that database.
    os.environ.pop("FLWR_DATABASE", None)
    from flwr.superlink.main import create_app

    logging.getLogger("flwr").setLevel(logging.CRITICAL)
    app = create_app()
    for url_path, handler in extra_routes.items():
        app.add_api_route(url_path, handler)
    app.state.enable_supernode_auth = True
    app.user_middleware = [
        middleware
        for middleware in app.user_middleware
        if getattr(middleware.cls, "__name__", "") not in _UNUSED_MIDDLEWARE
    ]
    # The start-up check needs a key that Flower treats as enrolled. Its private key is discarded,
    # and `AuthenticationMiddleware` does not accept it.
    probe_key = public_key_to_bytes(ec.generate_private_key(LOGIN_KEY_CURVE).public_key())
    factory = app.state.linkstate_factory
    link_state = factory.state_instance = RosterLinkState(
        lambda login_key: login_key == probe_key or is_enrolled(login_key),
        factory.federation_manager,
        factory.objectstore_factory.store(),
    )
    asyncio.run(require_signature_verification(app, probe_key))
    return app, link_state


async def require_signature_verification(app: ASGIApp, enrolled_key: bytes) -> None:
    """Check that `app` rejects an unsigned login.

    Flower's signature verification is not a public API, so a release could silently drop it.
    """
    request = ActivateNodeRequest(public_key=enrolled_key, heartbeat_interval=30)
    headers = {
        "content-type": "application/protobuf",
        FLEET_HTTP_PUBLIC_KEY_HEADER: base64.b64encode(enrolled_key).decode(),
    }
    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    async with httpx.AsyncClient(transport=transport, trust_env=False) as client:
        response = await client.post(
            "http://superlink/v1/fleet/activate-node",
            content=request.SerializeToString(),
            headers=headers,
        )
    if response.status_code != httpx.codes.UNAUTHORIZED:
        raise PatchIDError(
            f"Server not started: the installed Flower returned HTTP {response.status_code} for an "
            "unsigned request (expected: 401). Install the flwr version that PatchID requires.",
            code="authentication-not-enforced",
        )
