"""Runs Flower's SuperLink, with only the fleet API on the network and only for enrolled keys.

The control and runtime APIs can start runs and have no authentication, so they are served on a Unix
socket in the server directory. The SuperLink uses no database and starts no subprocess.
"""

import gc
import ipaddress
import socket
import threading
import time
from pathlib import Path
from typing import Any

import uvicorn
from starlette.responses import Response

from patchid_common.flower_compat import build_bundle
from patchid_common.io.console import logger
from patchid_common.io.files import acquire_exclusive_lock
from patchid_common.io.web import create_listening_socket
from patchid_common.protocol.federation_file import parse_address
from patchid_common.protocol.session import BUNDLE_COMPONENTS
from patchid_server.deployment.authentication import AuthenticationMiddleware, AuthorizedKeys
from patchid_server.deployment.flower_adapter.run import BUNDLE_URL_PATH
from patchid_server.deployment.flower_adapter.superlink_app import create_superlink_app
from patchid_server.deployment.liveness import LIVENESS_URL_PATH, LivenessMonitor
from patchid_server.deployment.server_directory import ServerDirectory

_EXPIRY_CHECK_INTERVAL_SECONDS = 24 * 3600
_UVICORN_OPTIONS: dict[str, Any] = {"lifespan": "off", "log_level": "error", "ws": "none"}


def run_superlink(directory: ServerDirectory, listen_address: tuple[str, int] | None) -> None:
    """Serve the sites until the process receives a termination signal.

    Args:
        directory: The server directory.
        listen_address: The host and port to bind. If None, they follow the federation's address.
    """
    authorized_keys, liveness = AuthorizedKeys(directory.federation_path), LivenessMonitor()
    bundle = build_bundle(BUNDLE_COMPONENTS)
    app, link_state = create_superlink_app(
        authorized_keys.is_enrolled,
        {LIVENESS_URL_PATH: liveness.get_sites, BUNDLE_URL_PATH: lambda: Response(bundle)},
    )
    host, port = listen_address or _resolve_listen_address(directory.load_federation().address)
    with (
        acquire_exclusive_lock(
            directory.path / "start.lock",
            f"A server is already running for {directory.path}.",
            code="server-already-running",
        ),
        directory.open_control_socket_path() as control_socket_path,
        create_listening_socket(host, port) as fleet_socket,
        socket.socket(socket.AF_UNIX) as control_socket,
    ):
        Path(control_socket_path).unlink(missing_ok=True)
        control_socket.bind(control_socket_path)
        Path(control_socket_path).chmod(0o600)
        control_socket.listen()
        control_server = uvicorn.Server(uvicorn.Config(app, **_UVICORN_OPTIONS))
        threading.Thread(target=control_server.run, args=([control_socket],), daemon=True).start()
        fleet_config = uvicorn.Config(
            AuthenticationMiddleware(app, authorized_keys, liveness, link_state.record_heartbeat),
            ssl_certfile=directory.identity_path,
            server_header=False,
            timeout_graceful_shutdown=3,
            **_UVICORN_OPTIONS,
        )
        logger.info(f"Listening for sites on {host} port {port}")
        threading.Thread(target=liveness.run_expiry_loop, daemon=True).start()
        threading.Thread(target=_monitor_certificate_expiry, args=(directory,), daemon=True).start()
        gc.freeze()
        uvicorn.Server(fleet_config).run([fleet_socket])


def _monitor_certificate_expiry(directory: ServerDirectory) -> None:
    while True:
        directory.log_expiry_warning()
        time.sleep(_EXPIRY_CHECK_INTERVAL_SECONDS)


def _resolve_listen_address(address: str) -> tuple[str, int]:
    """Bind a loopback address as given, and all interfaces for any other address.

    A DNS name or a public IP address is seldom assigned to a local interface.
    """
    host, port = parse_address(address)
    try:
        ip_address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        return "0.0.0.0", port
    if ip_address.is_loopback:
        return str(ip_address), port
    return "::" if ip_address.version == 6 else "0.0.0.0", port
