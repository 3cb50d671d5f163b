"""The systemd units that ship with the client and the server."""

import configparser
import shlex
from pathlib import Path

import pytest

UNIT_PATHS = sorted(Path(__file__).parents[1].glob("*/systemd/*.service"))
EMPTY_DIRECTORY_ERROR_CODES = {
    "server": "not-a-server-directory",
    "client": "not-a-site-directory",
    "serve": "model-not-found",
}


@pytest.mark.parametrize("unit_path", UNIT_PATHS, ids=lambda path: path.name)
def test_unit_runs_valid_command_on_state_directory(run_cli_expect_error, tmp_path, unit_path):
    unit = configparser.ConfigParser()
    unit.read(unit_path)
    service = unit["Service"]
    _, command, *options, state_path = shlex.split(service["ExecStart"])
    assert state_path.startswith(f"/var/lib/{service.get('StateDirectory', 'patchid-site/')}")
    error = run_cli_expect_error(command, *options, tmp_path)
    assert error.code == EMPTY_DIRECTORY_ERROR_CODES[command]
    opens_port = command != "client"
    assert ("CAP_NET_BIND_SERVICE" in service.get("AmbientCapabilities", "")) == opens_port
    assert service["CapabilityBoundingSet"] == service.get("AmbientCapabilities", "")
