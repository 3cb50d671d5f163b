"""The server and site commands that need no running server."""

import asyncio
import base64
import hashlib
import re
from datetime import timedelta
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization
from starlette.responses import Response

from deployed import run_command
from patchid.cli import main
from patchid_client.node.site_directory import SiteDirectory
from patchid_common.config.recipe import RecipeOptions
from patchid_common.errors import PatchIDError
from patchid_common.flower_compat import build_bundle
from patchid_common.protocol.federation_file import FederationFile
from patchid_common.protocol.session import BUNDLE_COMPONENTS
from patchid_server.deployment import certificates, grid
from patchid_server.deployment.certificates import issue_certificates
from patchid_server.deployment.flower_adapter.superlink_app import require_signature_verification
from stores import create_gaussian_store

FEDERATION_PATH = Path("server/federation.toml")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return create_gaussian_store(
        tmp_path_factory.mktemp("setup") / "store",
        cardholder_count=20,
        species=("",),
        recipe=RecipeOptions().resolve(),
    )


@pytest.fixture
def server_directory(run_cli, tmp_path, monkeypatch):
    """A new server directory, with its parent as the working directory."""
    monkeypatch.chdir(tmp_path)
    run_cli("server", "init", "server", "--address", "patchid.example.org:9092")
    return tmp_path / "server"


@pytest.fixture
def add_site(run_cli, server_directory, store):
    def add_site(name):
        run_cli("client", "init", name, FEDERATION_PATH, store.directory)
        run_cli("server", "enrol", server_directory, f"{name}/public-key.txt")

    return add_site


@pytest.mark.parametrize(
    "address",
    ["host", "host:0", "host:99999", "https://host:1", "host:1/x", "a@b:1", ":1", "a b:1"],
)
def test_server_init_rejects_invalid_address(run_cli_expect_error, tmp_path, address):
    error = run_cli_expect_error("server", "init", tmp_path / "server", "--address", address)
    assert error.code == "invalid-address"
    assert not (tmp_path / "server").exists()


def test_init_rejects_existing_directory(run_cli_expect_error, server_directory, add_site, store):
    add_site("bank")
    for arguments in (
        ("server", "init", server_directory, "--address", "a:1"),
        ("client", "init", "bank", FEDERATION_PATH, store.directory),
    ):
        assert run_cli_expect_error(*arguments).code == "directory-not-empty"


def test_client_init_restores_private_store_permissions(add_site, store):
    store.directory.chmod(0o755)
    add_site("bank")
    assert not store.directory.stat().st_mode & 0o077


def test_distributed_files_contain_no_private_key(server_directory, add_site):
    add_site("bank")
    site_keys, identity_path = SiteDirectory(Path("bank")).keys, server_directory / "server.pem"
    tls_key = serialization.load_pem_private_key(identity_path.read_bytes(), None)
    scalars = (key.private_numbers().private_value for key in (site_keys.login, tls_key))
    secrets = [
        site_keys.agreement.private_bytes_raw(),
        *(scalar.to_bytes(48).lstrip(b"\0") for scalar in scalars),
    ]

    def find_secrets(*paths):
        """Return the secrets in the files: raw, in hex, or in base64 at any alignment."""
        text = b"".join(b"".join(path.read_bytes().split()) for path in paths)
        decoded_tokens = (
            base64.b64decode(token[offset:] + b"A" * (-len(token[offset:]) % 4))
            for token in re.findall(rb"[A-Za-z0-9+/]{40,}", text)
            for offset in range(4)
        )
        content = text + b"".join(decoded_tokens)
        return [secret for secret in secrets if secret in content or secret.hex().encode() in text]

    assert find_secrets(identity_path, *Path("bank").glob("*.pem")) == secrets
    assert find_secrets(FEDERATION_PATH, Path("bank/public-key.txt")) == []


def test_server_init_verifies_supplied_certificate(run_cli, run_cli_expect_error, tmp_path):
    supplied, unrelated = issue_certificates("bank.example"), issue_certificates("bank.example")
    key_body, key_footer, chain = supplied.identity.partition(b"-----END PRIVATE KEY-----\n")
    private_key = key_body + key_footer
    files = {
        "key": private_key,
        "chain": chain,
        "ca": private_key + supplied.authority.encode(),
        "other-ca": unrelated.authority.encode(),
        "encrypted-key": serialization.load_pem_private_key(private_key, None).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.BestAvailableEncryption(b"phrase"),
        ),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)

    def get_arguments(host="bank.example", key="key", ca="ca"):
        file_names = {"--certificate": "chain", "--private-key": key, "--ca": ca}
        options = [f"{option}={tmp_path / name}" for option, name in file_names.items()]
        return "server", "init", tmp_path / "server", "--address", f"{host}:443", *options

    error = run_cli_expect_error(*get_arguments(host="lab.example"))
    assert error.code == "invalid-certificate"
    assert "Hostname mismatch" in str(error)  # OpenSSL's diagnosis is passed on.
    assert run_cli_expect_error(*get_arguments(ca="other-ca")).code == "invalid-certificate"
    assert run_cli_expect_error(*get_arguments(key="encrypted-key")).code == "invalid-certificate"
    assert run_cli_expect_error(*get_arguments()[:-1]).code == "incomplete-certificate-options"
    run_cli(*get_arguments())
    assert FederationFile.load(tmp_path / FEDERATION_PATH).authority == supplied.authority


def test_enrol_validates_key_and_name(
    run_cli, run_cli_expect_error, server_directory, add_site, store
):
    add_site("bank")
    run_cli("client", "init", "lab", FEDERATION_PATH, store.directory)
    key_line = Path("lab/public-key.txt").read_text()
    Path("typo.txt").write_text(key_line[:100] + "AB"[key_line[100] == "A"] + key_line[101:])
    enrol = "server", "enrol", server_directory
    for arguments, expected_code, expected_value in (
        (("lab/public-key.txt", "--name", "bank"), "site-already-enrolled", "bank"),
        (("bank/public-key.txt", "--name", "duplicate"), "settings-invalid", "duplicate"),
        (("lab/public-key.txt", "--name", "<b>\x1b"), "settings-invalid", "<b>"),
        (("lab/login-key.pem",), "invalid-public-key", "login-key.pem"),
        (("typo.txt",), "invalid-public-key", "typo.txt"),
    ):
        error = run_cli_expect_error(*enrol, *arguments)
        assert error.code == expected_code
        assert expected_value in str(error)

    email = f"Our key:\r\n> {key_line.strip()} \r\n\r\nRegards"
    Path("email.txt").write_text(email, encoding="utf-8-sig")
    run_cli(*enrol, "email.txt")
    assert list(FederationFile.load(FEDERATION_PATH).roster) == ["bank", "lab"]


def test_remove_rejects_unknown_site(run_cli_expect_error, server_directory, add_site):
    add_site("bank")
    error = run_cli_expect_error("server", "remove", server_directory, "lab")
    assert error.code == "unknown-site"
    assert "bank" in str(error)


def test_accept_applies_roster_and_lists_changes(
    run_cli, run_cli_expect_error, server_directory, add_site
):
    add_site("bank")
    add_site("lab")
    accept = "client", "accept", "lab", FEDERATION_PATH
    assert SiteDirectory(Path("lab")).federation.roster == {}
    run_cli(*accept)
    run_cli("server", "remove", server_directory, "bank")
    add_site("replacement")
    run_cli("server", "remove", server_directory, "replacement")
    run_cli("server", "enrol", server_directory, "replacement/public-key.txt", "--name", "bank")
    run_cli("server", "certify", server_directory, "--address", "[2001:db8::1]:9092")
    assert main(list(map(str, accept))) == 1
    output = run_cli(*accept, "--fingerprint", FederationFile.load(FEDERATION_PATH).fingerprint)
    assert "bank has a DIFFERENT KEY.\nThe server has a new certificate" in output
    run_cli("server", "remove", server_directory, "lab")
    assert run_cli_expect_error(*accept).code == "site-not-enrolled"


@pytest.mark.parametrize("change", [{"quorum": 2}, {"split_seed": 7}])
def test_accept_of_file_requires_confirmation_of_quorum_and_split(
    run_cli, server_directory, add_site, change
):
    add_site("bank")
    add_site("lab")
    accept = "client", "accept", "lab", str(FEDERATION_PATH)
    run_cli(*accept)
    original = FederationFile.load(FEDERATION_PATH)
    (proposed := original.model_copy(update=change)).save(FEDERATION_PATH)
    assert main(accept) == main([*accept, "--fingerprint", original.fingerprint]) == 1
    assert SiteDirectory(Path("lab")).federation == original
    run_cli(*accept, "--fingerprint", proposed.fingerprint, "--split-seed", proposed.split_seed)
    assert SiteDirectory(Path("lab")).federation == proposed


@pytest.mark.usefixtures("server_directory")
def test_client_init_rejects_small_store_and_other_recipe(run_cli_expect_error, tmp_path):
    init = "client", "init", "bank", FEDERATION_PATH
    small_store = create_gaussian_store(
        tmp_path / "small", cardholder_count=19, recipe=RecipeOptions().resolve()
    )
    error = run_cli_expect_error(*init, small_store.directory)
    assert error.code == "too-few-cardholders"
    assert re.search(r"\b19\b.*\b20\b", str(error))
    error = run_cli_expect_error(*init, create_gaussian_store(tmp_path / "other").directory)
    assert error.code == "recipe-mismatch"
    assert "input_size is 224" in str(error)
    assert not Path("bank").exists()


@pytest.mark.usefixtures("server_directory")
@pytest.mark.parametrize(
    ("corrupt_text", "expected_code", "expected_detail"),
    [
        (lambda text: text.replace("format = 2", "format = 3"), "format-too-new", "3"),
        (lambda text: text[:200], "toml-invalid", "sent.toml"),
        (lambda text: text.replace("MII", "MIX"), "settings-invalid", "authority"),
        (lambda text: text.replace('"dinov2"', '"../../evil"'), "settings-invalid", "backbone"),
        (lambda text: text.replace("4610ca", "0000ca"), "settings-invalid", "revision"),
        (lambda text: text.replace("_size = 64", "_size = 2"), "settings-invalid", "patch_size"),
        (
            lambda text: text.replace("_size = 70", "_size = 70000"),
            "settings-invalid",
            "input_size",
        ),
        (lambda text: text.replace("    6,", "    600,"), "settings-invalid", "layers"),
        (lambda text: text.replace("split_seed", "split_sed"), "settings-invalid", "split_sed"),
    ],
)
def test_client_init_rejects_corrupt_federation_file(
    run_cli_expect_error, store, corrupt_text, expected_code, expected_detail
):
    Path("sent.toml").write_text(corrupt_text(FEDERATION_PATH.read_text()))
    error = run_cli_expect_error("client", "init", "bank", "sent.toml", store.directory)
    assert error.code == expected_code
    assert expected_detail in str(error)


def test_train_requires_two_sites_and_running_server(
    run_cli_expect_error, server_directory, add_site, monkeypatch
):
    monkeypatch.setattr(grid, "START_TIMEOUT_SECONDS", 0)
    train = "server", "train", server_directory, "--out", "run"
    add_site("bank")
    assert run_cli_expect_error(*train).code == "too-few-sites"
    add_site("lab")
    assert run_cli_expect_error(*train).code == "server-not-running"


def test_train_rejects_options_outside_site_limits(
    run_cli_expect_error, server_directory, add_site
):
    add_site("bank")
    add_site("lab")
    train = "server", "train", server_directory, "--out", "run"
    assert run_cli_expect_error(*train, "--seed", 1).code == "split-seed-mismatch"
    error = run_cli_expect_error(*train, "--strategy", "newton", "--rounds", 51)
    assert error.code == "too-many-rounds"
    assert "50" in str(error)


def test_startup_check_requires_401_for_unsigned_request():
    with pytest.raises(PatchIDError) as raised:
        asyncio.run(require_signature_verification(Response(), b"key"))
    assert raised.value.code == "authentication-not-enforced"
    asyncio.run(require_signature_verification(Response(status_code=401), b"key"))


def test_bundle_hash_matches_released_sites():
    assert hashlib.sha256(build_bundle(BUNDLE_COMPONENTS)).hexdigest() == (
        "fe2da899623a4ad0bf487aa9a3b48fd6323de3ee591f84c32fd5af62b9d9ea72"
    )


@pytest.mark.usefixtures("server_directory")
def test_client_init_with_budget_states_its_scope(run_cli, store):
    output = run_cli("client", "init", "bank", FEDERATION_PATH, store.directory, "--budget", 4)
    assert re.search(r"2 sites.*epsilon 5\.99", output)
    assert "earlier training" in Path("bank/policy.toml").read_text()


def test_status_commands_warn_before_certificate_expiry(
    server_directory, add_site, monkeypatch, capsys
):
    add_site("bank")
    run_command("server", "status", server_directory)
    assert "certificate expires" not in capsys.readouterr().err
    monkeypatch.setattr(certificates, "CERTIFICATE_LIFETIME", timedelta(days=20))
    run_command("server", "certify", server_directory)
    run_command("client", "accept", "bank", FEDERATION_PATH)
    capsys.readouterr()
    run_command("client", "status", "bank")
    site_output = capsys.readouterr().out
    assert "certificate expires" in site_output
    assert "is not running" in site_output
    run_command("server", "status", server_directory)
    server_output, server_log = capsys.readouterr()
    assert "certificate expires" in server_log
    assert "NOT running" in server_output
