"""Starts a private SuperLink for one simulation, on loopback and without outbound connections."""

import os
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import tomli_w

from patchid_common.errors import PatchIDError
from patchid_common.io.console import LOG_RELAY_ENV
from patchid_server.algorithms.strategy_spec import CALLER_DIRECTORY_ENV

START_TIMEOUT_SECONDS = 120
POLL_INTERVAL_SECONDS = 0.05
RESULT_PATH_ENV = "PATCHID_RESULT_PATH"
"""Names a file in the SuperLink's private directory. If the run config's `out` is that file, the
ServerApp pickles its result there, and the caller trains the baseline and writes the report."""


@dataclass(frozen=True)
class SuperLink:
    """A running private SuperLink.

    Attributes:
        directory: A temporary directory that is removed when the SuperLink stops.
        environment: Variables that make `flwr` commands connect to this SuperLink only.
    """

    directory: Path
    environment: dict[str, str]


@contextmanager
def start_private_superlink() -> Iterator[SuperLink]:
    """Start a SuperLink, and kill it and all its descendants when the context exits.

    Raises:
        PatchIDError: If it exits or does not listen within `START_TIMEOUT_SECONDS`.
    """
    # Ray's socket paths are limited to 107 bytes, which rules out a long TMPDIR.
    parent_directory = "/tmp" if os.name == "posix" else None
    directory = Path(tempfile.mkdtemp(prefix="patchid-", dir=parent_directory))
    port = _find_free_port()
    _write_config_files(directory, port)
    superlink = SuperLink(directory, _build_environment(directory))
    command = [
        *(sys.executable, "-m", "patchid_simulations.runtime.supervisor", str(directory)),
        *("flower-superlink", "--insecure", "--simulation"),
        *("--host", "127.0.0.1", "--port", str(port)),
    ]
    with (
        tempfile.TemporaryFile() as log_file,
        subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=log_file,
            stderr=log_file,
            cwd=directory,
            env=superlink.environment,
            start_new_session=True,
        ) as supervisor,
    ):
        try:
            _wait_until_listening(port, supervisor, log_file)
            yield superlink
        finally:
            # Closing its standard input makes the supervisor clean up and exit.
            assert supervisor.stdin
            supervisor.stdin.close()
            supervisor.wait()


def _find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _write_config_files(directory: Path, port: int) -> None:
    connection = {"address": f"127.0.0.1:{port}", "insecure": True}
    flower_config = {"superlink": {"default": "private", "private": connection}}
    (directory / "config.toml").write_text(tomli_w.dumps(flower_config))
    # Without this file in HOME, Ray queries cloud metadata endpoints to detect its provider.
    (directory / "ray_bootstrap_config.yaml").write_text("{}")


def _build_environment(directory: Path) -> dict[str, str]:
    # A proxy would route loopback requests off the machine, and RAY_ADDRESS would run the
    # simulation on a remote cluster.
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.lower().endswith("_proxy") and name != "RAY_ADDRESS"
    }
    return inherited | {
        "HOME": str(directory),
        LOG_RELAY_ENV: str(directory / "records.jsonl"),
        RESULT_PATH_ENV: str(directory / "result.pickle"),
        CALLER_DIRECTORY_ENV: str(Path.cwd()),
        "FLWR_HOME": str(directory),
        "RAY_TMPDIR": str(directory),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        # Flower's workers need a separate runtime environment, so prestarted workers go unused.
        "RAY_prestart_worker_first_driver": "0",
        "RAY_enable_worker_prestart": "0",
        "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.1",
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")]),
        "PYTHONUNBUFFERED": "1",
    }


def _wait_until_listening(
    port: int, supervisor: subprocess.Popen[bytes], log_file: IO[bytes]
) -> None:
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while supervisor.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(POLL_INTERVAL_SECONDS)
    log_file.seek(0)
    last_line = log_file.read().decode(errors="replace").strip().rpartition("\n")[2]
    raise PatchIDError(
        f"Flower's SuperLink failed to start ({last_line}). Check the installation and retry.",
        code="superlink-start-failed",
    )
