"""The server's network surface: Flower's fleet API and two PatchID endpoints, for enrolled keys."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from http import HTTPStatus
from pathlib import Path

from pydantic import ValidationError
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from patchid_common.errors import PatchIDError
from patchid_common.io.console import logger
from patchid_common.protocol.federation_file import FederationFile
from patchid_common.protocol.session import FEDERATION_URL_PATH, HEARTBEAT_URL_PATH, Heartbeat
from patchid_server.deployment.flower_adapter.run import serialize_login_key
from patchid_server.deployment.flower_adapter.superlink_app import authenticate_request
from patchid_server.deployment.liveness import LivenessMonitor

MAX_FLEET_REQUEST_BYTES = 16 * 2**20
MAX_SESSION_REQUEST_BYTES = 2**12
FLEET_URL_PATHS = frozenset(
    f"/v1/fleet/{method}"
    for method in (
        "activate-node",
        "deactivate-node",
        "send-node-heartbeat",
        "get-run",
        "pull-messages",
        "pull-object",
        "confirm-message-received",
        "push-messages",
        "push-object",
    )
)
_ALLOWED_URL_PATHS = FLEET_URL_PATHS | {HEARTBEAT_URL_PATH, FEDERATION_URL_PATH}


class AuthorizedKeys:
    """The login keys on the roster.

    Each lookup reads the federation file, so enrolment and removal take effect immediately.
    """

    def __init__(self, federation_path: Path) -> None:
        self.federation_path = federation_path
        self._parse_cached = lru_cache(maxsize=1)(self._parse_federation)

    def get_site_name(self, login_key: bytes) -> str | None:
        site_names, _ = self._parse_cached(self.federation_path.read_bytes())
        return site_names.get(login_key)

    def is_enrolled(self, login_key: bytes) -> bool:
        return self.get_site_name(login_key) is not None

    def get_federation_digest(self) -> str:
        _, digest = self._parse_cached(self.federation_path.read_bytes())
        return digest

    def _parse_federation(self, content: bytes) -> tuple[dict[bytes, str], str]:
        """Return the site name of each login key, and the file's digest."""
        try:
            federation = FederationFile.parse(
                content.decode("utf-8-sig", "replace"), str(self.federation_path)
            )
        except PatchIDError as error:
            logger.error(f"Rejecting all sites, because the federation file is invalid. {error}")
            return {}, ""
        site_names = {serialize_login_key(keys): name for name, keys in federation.roster.items()}
        return site_names, federation.digest


class AuthenticationMiddleware:
    """ASGI middleware that authenticates a request from its headers, before the body is read.

    Flower reads the entire body before it authenticates a request.
    """

    def __init__(
        self,
        superlink_app: ASGIApp,
        authorized_keys: AuthorizedKeys,
        liveness: LivenessMonitor,
        on_heartbeat: Callable[[bytes], None],
    ) -> None:
        self._superlink_app, self._authorized_keys = superlink_app, authorized_keys
        self._liveness, self._on_heartbeat = liveness, on_heartbeat

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        url_path, headers = scope["path"], Headers(scope=scope)
        content_length = headers.get("content-length", "")
        is_fleet_request = url_path in FLEET_URL_PATHS
        max_bytes = MAX_FLEET_REQUEST_BYTES if is_fleet_request else MAX_SESSION_REQUEST_BYTES
        handler: ASGIApp
        if scope["method"] != "POST" or url_path not in _ALLOWED_URL_PATHS:
            handler = Response(status_code=HTTPStatus.NOT_FOUND)
        elif not (login_key := authenticate_request(headers, self._authorized_keys.is_enrolled)):
            handler = Response(status_code=HTTPStatus.UNAUTHORIZED)
        elif not content_length.isdecimal() or int(content_length) > max_bytes:
            handler = Response(status_code=HTTPStatus.CONTENT_TOO_LARGE)
        elif url_path == FEDERATION_URL_PATH:
            handler = Response(self._authorized_keys.federation_path.read_bytes())
        elif url_path == HEARTBEAT_URL_PATH:
            handler = await self._handle_heartbeat(login_key, Request(scope, receive))
        else:
            site_name = self._authorized_keys.get_site_name(login_key) or ""
            handler = partial(self._forward_fleet_request, site_name)
        await handler(scope, receive, send)

    async def _handle_heartbeat(self, login_key: bytes, request: Request) -> Response:
        """Record the heartbeat, and respond with the digest of the server's federation file."""
        try:
            heartbeat = Heartbeat.model_validate_json(await request.body())
        except ValidationError, ClientDisconnect:
            return Response(status_code=HTTPStatus.BAD_REQUEST)
        site_name = self._authorized_keys.get_site_name(login_key) or ""
        self._liveness.record_activity(site_name, heartbeat)
        self._on_heartbeat(login_key)
        return Response(self._authorized_keys.get_federation_digest())

    async def _forward_fleet_request(
        self, site_name: str, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Pass the request to Flower. Each body chunk counts as activity, for slow uploads."""

        async def receive_and_record() -> Message:
            if (event := await receive())["type"] == "http.request":
                self._liveness.record_activity(site_name)
            return event

        with suppress(ClientDisconnect):
            await self._superlink_app(scope, receive_and_record, send)
        if scope["path"].endswith("/deactivate-node"):
            self._liveness.mark_offline(site_name, "logged out")
