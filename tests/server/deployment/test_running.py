"""One SuperLink and three SuperNodes over TLS, shared by all tests in this module."""

import base64
import json
import re
import shutil
import sqlite3
import ssl
import threading
from dataclasses import replace
from http.client import HTTPSConnection
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import numpy as np
import psutil
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Message
from flwr.cli.build import build_fab_from_files
from flwr.proto.fleet_pb2 import ActivateNodeRequest
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.protobuf.translation import PROTOBUF_REQUEST_TYPES
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from deployed import (
    SITE_NAMES,
    TRAINING_TIMEOUT_SECONDS,
    DeploymentFixture,
    run_command,
    wait_until,
)
from patchid.cli import main
from patchid_client.node.connection import ServerConnection
from patchid_client.node.connection_state import read_connection_state
from patchid_client.node.site_directory import SiteDirectory
from patchid_common.flower_compat import render_project_file
from patchid_common.installation import get_release
from patchid_common.model.head import compute_logits
from patchid_common.protocol import messages
from patchid_common.protocol.federation_file import FederationFile, create_client_ssl_context
from patchid_server.deployment.authentication import FLEET_URL_PATHS
from patchid_server.deployment.certificates import issue_certificates
from patchid_server.deployment.flower_adapter.run import serialize_login_key
from patchid_server.deployment.grid import open_grid
from patchid_server.deployment.server_directory import ServerDirectory
from patchid_server.deployment.status import get_federation_status
from stores import RECIPE, create_gaussian_store

MARKER = "zebediah"
"""Part of every cardholder id, store path and unlisted species. It must not reach the server."""


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    # The path exceeds the length limit of a Unix socket address.
    directory = tmp_path_factory.mktemp("deployed") / ("a long path " * 9).strip()
    species = "", "print", "screen", f"{MARKER} attack"
    store = create_gaussian_store(directory / "all", species=species)
    store.photos = [
        replace(
            photo, labels=replace(photo.labels, cardholder=f"{MARKER}-{photo.labels.cardholder}")
        )
        for photo in store.photos
    ]
    with DeploymentFixture(directory, store, marker=MARKER) as deployment:
        yield deployment.start_all()


@pytest.fixture(scope="module")
def training(deployment):
    """The process of a completed training run."""
    training = deployment.start_training()
    deployment.wait_for_model(training)
    return training


def create_fleet_client(deployment, login_key, signing_key=None):
    signer = NodeAuthHttpInterceptor(signing_key or login_key, login_key.public_key())
    ssl_context = create_client_ssl_context(deployment.load_federation().authority)
    client = FleetHttpClient(
        f"https://127.0.0.1:{deployment.port}", interceptors=[signer], verify=ssl_context
    )
    client._client = httpx.Client(verify=ssl_context, trust_env=False)
    return client


def log_in(deployment, login_key, signing_key=None):
    public_key = public_key_to_bytes(login_key.public_key())
    request = ActivateNodeRequest(public_key=public_key, heartbeat_interval=30)
    with create_fleet_client(deployment, login_key, signing_key) as client:
        return client.ActivateNode(request)


def start_modified_site(deployment, name, **federation_changes):
    """Start a duplicate of the bank site whose federation file has the given changes."""
    site_path = shutil.copytree(deployment.directory / "bank", deployment.directory / name)
    federation = deployment.load_federation().model_copy(update=federation_changes)
    federation.save(site_path / "federation.toml")
    return deployment.start_site(name)


def collect_error_codes(deployment, message_type="query.census"):
    """Send an empty request to every site, and return the code of each error reply."""
    content = messages.pack_request(messages.SerializedRequest("{}", b""))
    with open_grid(ServerDirectory(deployment.server_directory)) as grid:
        requests = [Message(content, node_id, message_type) for node_id in grid.get_node_ids()]
        replies = grid.send_and_receive(requests, timeout=60)
        return [reply.error.reason.partition(":")[0] for reply in replies]


def get_site_status(deployment, name):
    return get_federation_status(ServerDirectory(deployment.server_directory)).sites[name]


def test_deployed_model_matches_simulation(deployment, training):
    model, expected = deployment.wait_for_model(training), deployment.train_in_simulation()
    store = deployment.store
    features = np.concatenate(list(store.read_features(store.photos)), dtype=float)
    logits, expected_logits = compute_logits(np.stack([model.head, expected.head]), features)
    assert logits.std() > 0.5
    assert logits == pytest.approx(expected_logits, abs=1e-6)
    assert model.description.threshold == expected.description.threshold
    assert model.description.species == ("print", "screen", "other species")


def test_training_logs_progress_and_writes_run_directory(deployment, training):
    assert "Connected: bank, exchange, lab" in training.output
    assert "Round 5 of at most 5: test" in training.output
    results = json.loads((deployment.directory / "run/results.json").read_text())
    assert results["settings"]["secure-aggregation"]
    eer = results["methods"]["federated"]["patch"]["eer"]
    assert f"{eer:.1%}" in (deployment.directory / "run/report.html").read_text()
    assert not (deployment.server_directory / "checkpoint").exists()


def test_sites_store_model_local_report_and_audit_log(deployment, training):
    model_id = deployment.wait_for_model(training).id
    model_bytes = (deployment.directory / "run/model.safetensors").read_bytes()
    for name, site in deployment.sites.items():
        site.wait_for_log(f"{model_id}: ")
        site_path = deployment.directory / name
        assert (site_path / "runs/1/model.safetensors").read_bytes() == model_bytes
        audit_log = (site_path / "sent.log").read_text()
        assert audit_log.count("training 1, round") == 5
        assert audit_log.count(" with secure aggregation,") == 5
        assert "WITHOUT" not in audit_log
        assert "sums of products of features" in audit_log
    reports = [
        (deployment.directory / name / "runs/1/figures.txt").read_text() for name in SITE_NAMES
    ]
    headings = "Federated", "Trained alone", "Patch EER"
    assert any(all(heading in report for heading in headings) for report in reports)


@pytest.mark.usefixtures("training")
@pytest.mark.parametrize("max_bpcer", ["0", "0%"])
def test_tune_rejects_max_bpcer_of_zero(deployment, run_cli_expect_error, max_bpcer):
    site_path = deployment.directory / "bank"
    error = run_cli_expect_error("client", "tune", site_path, "--max-bpcer", max_bpcer)
    assert error.code == "max-bpcer-invalid"


@pytest.mark.usefixtures("training")
def test_state_files_have_owner_only_permissions(deployment):
    site_path, store_directory = deployment.directory / "bank", deployment.stores["bank"].directory
    for directory in (deployment.server_directory, site_path, store_directory):
        for path in (directory, *directory.iterdir()):
            assert not path.stat().st_mode & 0o077, path


@pytest.mark.usefixtures("training")
def test_only_server_listens_on_a_port(deployment):
    def list_listening_addresses(cli_process):
        process = psutil.Process(cli_process.pid)
        assert not process.children()
        return [
            connection.laddr
            for connection in process.net_connections()
            if connection.status == psutil.CONN_LISTEN
        ]

    assert list_listening_addresses(deployment.server) == [("127.0.0.1", deployment.port)]
    assert list_listening_addresses(deployment.sites["bank"]) == []


@pytest.mark.usefixtures("training")
def test_server_and_site_do_not_load_torch(deployment):
    for process in (deployment.server, deployment.sites["bank"]):
        mapped_paths = [mapping.path for mapping in psutil.Process(process.pid).memory_maps()]
        assert any("numpy" in path for path in mapped_paths)
        assert not any("torch" in path for path in mapped_paths)


def test_connection_requires_tls_with_federation_authority(deployment):
    with pytest.raises(httpx.TransportError):
        httpx.post(f"http://127.0.0.1:{deployment.port}/v1/fleet/get-run", trust_env=False)
    other_authority = issue_certificates("127.0.0.1").authority
    site = start_modified_site(deployment, "other-authority", authority=other_authority)
    site.wait_for_log("certificate is not trusted")
    site.stop()
    assert "Connected" not in site.output


def test_site_does_not_follow_redirects(deployment):
    requested_paths = []

    class RedirectHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            requested_paths.append(self.path)
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response(307)
            self.send_header("location", "/redirected")
            self.end_headers()

    ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ssl_context.load_cert_chain(deployment.server_directory / "server.pem")
    with HTTPServer(("127.0.0.1", 0), RedirectHandler) as server:
        server.socket = ssl_context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{server.server_port}"
        site = start_modified_site(deployment, "redirected", address=address)
        wait_until(lambda: len(requested_paths) > 1)
        site.stop()
        server.shutdown()
    assert set(requested_paths) == {"/v1/fleet/activate-node"}


def test_login_requires_enrolled_key_and_valid_signature(deployment):
    site_path = deployment.directory / "new-site"
    arguments = site_path, deployment.federation_path, deployment.stores["lab"].directory
    run_command("client", "init", *arguments, "--min-cardholders", 3)
    login_key = SiteDirectory(site_path).keys.login
    with pytest.raises(httpx.HTTPStatusError, match="401"):
        log_in(deployment, login_key)
    run_command("server", "enrol", deployment.server_directory, site_path / "public-key.txt")
    try:
        assert log_in(deployment, login_key).node_id
        with pytest.raises(httpx.HTTPStatusError, match="401"):
            log_in(deployment, login_key, signing_key=ec.generate_private_key(ec.SECP384R1()))
    finally:
        run_command("server", "remove", deployment.server_directory, "new-site")
    with pytest.raises(httpx.HTTPStatusError, match="401"):
        log_in(deployment, login_key)


def test_unsigned_request_is_rejected_before_body_is_read(deployment):
    federation = deployment.load_federation()
    public_key = base64.b64encode(serialize_login_key(federation.roster["bank"]))
    ssl_context = create_client_ssl_context(federation.authority)
    connection = HTTPSConnection("127.0.0.1", deployment.port, context=ssl_context, timeout=20)
    headers = {FLEET_HTTP_PUBLIC_KEY_HEADER: public_key, "content-length": 200 * 2**20}
    connection.request("POST", "/v1/fleet/activate-node", headers=headers)
    assert connection.getresponse().status == 401
    connection.close()


def test_enrolled_site_can_reach_only_fleet_api(deployment):
    blocked_paths = {path for _, path in PROTOBUF_REQUEST_TYPES} - FLEET_URL_PATHS
    sensitive_paths = {"/v1/control/start-run", "/v1/runtime/acquire-task", "/v1/fleet/get-fab"}
    assert sensitive_paths <= blocked_paths
    blocked_paths |= {"/docs", "/v1/fleet/%2e%2e/control/list-runs", "//v1/control/list-runs"}
    login_key = SiteDirectory(deployment.directory / "bank").keys.login
    with create_fleet_client(deployment, login_key) as client:
        for path in blocked_paths:
            with pytest.raises(httpx.HTTPStatusError, match="404"):
                client._unary_unary(
                    path=path,
                    rpc_method="",
                    request=ActivateNodeRequest(),
                    response_type=ActivateNodeRequest,
                )


@pytest.mark.usefixtures("training")
def test_sites_reject_unknown_bundle_without_running_it(deployment, monkeypatch, tmp_path):
    sentinel_path = tmp_path / "executed"
    components = {"serverapp": "other:app", "clientapp": "other:app"}
    files = {
        "pyproject.toml": render_project_file(components, {}),
        "other.py": f"open({str(sentinel_path)!r}, 'w')".encode(),
    }
    monkeypatch.setattr(
        "patchid_server.deployment.grid._fetch_bundle", lambda _: build_fab_from_files(files)[0]
    )
    assert collect_error_codes(deployment) == ["unknown-bundle"] * 3
    assert not sentinel_path.exists()
    assert "unknown-bundle" in (deployment.directory / "lab/sent.log").read_text()


@pytest.mark.usefixtures("training")
def test_sites_reject_unknown_protocol_and_request_type(deployment, monkeypatch):
    monkeypatch.setattr(messages, "PROTOCOL_VERSION", 99)
    assert collect_error_codes(deployment) == ["protocol-mismatch"] * 3
    assert collect_error_codes(deployment, "query.files") == ["unknown-request-type"] * 3


@pytest.mark.usefixtures("training")
def test_recipe_mismatch_error_names_site_and_field(deployment, run_cli_expect_error):
    policy_path = deployment.directory / "lab/policy.toml"
    original_policy, recipe = policy_path.read_text(), RECIPE.model_copy(update={"patch_size": 32})
    create_gaussian_store(deployment.directory / "lab/other", cardholder_count=5, recipe=recipe)
    policy_path.write_text('store = "other"\nmin_cardholders = 3')
    try:
        error = deployment.train_expect_error(run_cli_expect_error)
    finally:
        policy_path.write_text(original_policy)
    assert error.code == "recipe-mismatch"
    assert "Site lab" in str(error)
    assert "patch_size is 32, not 64" in str(error)


@pytest.mark.usefixtures("training")
def test_sites_reject_unmasked_training_by_default(deployment, run_cli_expect_error):
    error = deployment.train_expect_error(run_cli_expect_error, "--no-secure-aggregation")
    assert error.code == "secure-aggregation-required"


@pytest.mark.usefixtures("training")
def test_site_identifiers_never_reach_server(deployment):
    def assert_training_fails_at_site():
        training = deployment.start_training(run_name="failed")
        assert training.wait(TRAINING_TIMEOUT_SECONDS) == 1, training.output
        assert "Site exchange" in training.output.splitlines()[-1]
        assert not (deployment.directory / "failed").exists()

    database_path = deployment.stores["exchange"].directory / "store.sqlite"
    original_database = database_path.read_bytes()
    try:
        with sqlite3.connect(database_path) as database:
            database.execute("UPDATE features SET vectors = x'00'")
        assert_training_fails_at_site()
        deployment.sites["exchange"].wait_for_log("corrupt")
        database_path.unlink()
        assert_training_fails_at_site()
    finally:
        database_path.write_bytes(original_database)
    assert MARKER in deployment.sites["exchange"].output

    log_paths = [process.log_path for process in deployment.processes if "server" in process.args]
    assert len(log_paths) >= 4
    run_paths = (deployment.directory / "run").iterdir()
    for path in (*log_paths, *deployment.server_directory.rglob("*"), *run_paths):
        assert not path.is_file() or MARKER.encode() not in path.read_bytes().lower(), path


@pytest.mark.usefixtures("training")
def test_status_reports_sites_and_policies_without_requests(deployment, run_cli):
    site_path = deployment.directory / "bank"
    audit_log_size = (site_path / "sent.log").stat().st_size
    # After a failed training run, a site logs in again.
    wait_until(lambda: get_site_status(deployment, "bank").online)
    wait_until(lambda: "Connected to" in read_connection_state(site_path))
    status = json.loads(run_cli("server", "status", deployment.server_directory, "--json"))
    assert list(status) == [
        *("running", "address", "release", "fingerprint", "quorum"),
        *("certificate_ends", "latest_model", "sites"),
    ]
    assert status["fingerprint"] == deployment.load_federation().fingerprint
    bank = status["sites"]["bank"]
    assert (bank["online"], bank["accepted"], bank["release"]) == (True, True, get_release())
    assert bank["terms"]["min_cardholders"] == 3
    assert "Connection: Connected to" in run_cli("client", "status", site_path)
    assert (site_path / "sent.log").stat().st_size == audit_log_size
    assert re.search(r"^\d{4}-\d\d-\d\dT[\d:+-]+ bank connected$", deployment.server.output, re.M)


@pytest.mark.usefixtures("training")
def test_train_does_not_overwrite_model_by_default(deployment, run_cli_expect_error):
    assert run_cli_expect_error(*deployment.get_train_arguments()).code == "output-exists"


def test_fetched_roster_requires_matching_fingerprint(
    deployment, run_cli, run_cli_expect_error, capsys
):
    site_path, original = deployment.directory / "lab", deployment.load_federation()
    accept = "client", "accept", str(site_path)
    run_cli("server", "quorum", deployment.server_directory, 2)
    try:
        proposed = deployment.load_federation()
        assert main(accept) == 1
        assert proposed.fingerprint in capsys.readouterr().out
        error = run_cli_expect_error(*accept, "--fingerprint", original.fingerprint)
        assert error.code == "fingerprint-mismatch"
        assert FederationFile.load(site_path / "federation.toml") == original

        run_cli(*accept, "--fingerprint", *proposed.fingerprint.upper().split())
        assert FederationFile.load(site_path / "federation.toml") == proposed
        wait_until(lambda: get_site_status(deployment, "lab").accepted)

        proposed.model_copy(update={"split_seed": 1}).save(deployment.federation_path)
        assert not get_site_status(deployment, "lab").accepted
        error = run_cli_expect_error(*accept, "--fingerprint", proposed.fingerprint)
        assert error.code == "federation-file-required"
        assert "split_seed" in str(error)
    finally:
        original.save(deployment.federation_path)
        deployment.accept_federation(["lab"])


@pytest.mark.parametrize("proxy", ["socks5://127.0.0.1:1", "socks4://127.0.0.1:1"])
def test_control_socket_and_no_proxy_hosts_bypass_proxy(deployment, monkeypatch, proxy):
    monkeypatch.setenv("ALL_PROXY", proxy)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1,fd00::/8")
    monkeypatch.delenv("no_proxy", raising=False)
    with open_grid(ServerDirectory(deployment.server_directory)) as grid:
        assert grid.run.run_id
    with ServerConnection(SiteDirectory(deployment.directory / "bank")) as connection:
        assert connection.fetch_federation() == deployment.load_federation()
