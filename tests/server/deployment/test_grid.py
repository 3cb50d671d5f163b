import pytest
from flwr.supercore.runtime import RuntimeHttpClient

from deployed import DeploymentFixture, run_command
from patchid_common.errors import CommunicationRoundError
from patchid_server.deployment.flower_adapter import run
from patchid_server.deployment.grid import open_grid
from patchid_server.deployment.server_directory import ServerDirectory
from stores import create_gaussian_store


@pytest.mark.slow
def test_waiting_for_quorum_sends_heartbeats(tmp_path, monkeypatch):
    send_heartbeat, responses = RuntimeHttpClient.SendTaskHeartbeat, []
    monkeypatch.setattr(
        RuntimeHttpClient,
        "SendTaskHeartbeat",
        lambda client, request: responses.append(send_heartbeat(client, request)),
    )
    monkeypatch.setattr(run, "_TASK_HEARTBEAT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("patchid_server.deployment.grid.START_TIMEOUT_SECONDS", 90)
    with DeploymentFixture(tmp_path, create_gaussian_store(tmp_path / "store")) as deployment:
        run_command("server", "quorum", deployment.server_directory, 2)
        deployment.start_server()
        with (
            open_grid(ServerDirectory(deployment.server_directory)) as grid,
            pytest.raises(CommunicationRoundError) as raised,
        ):
            grid.wait_for_quorum(wait_seconds=0, timeout_seconds=2)
    assert raised.value.code == "quorum-not-met"
    assert len(responses) > 1
    assert all(response.success for response in responses)
