"""Fixtures that run `patchid serve` in a subprocess."""

import re
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import pytest

from deployed import CliProcess
from patchid_common.protocol.federation_file import create_client_ssl_context
from patchid_server.deployment.certificates import issue_certificates


@dataclass(frozen=True)
class RunningService:
    process: CliProcess
    url: str
    client: httpx.Client


@contextmanager
def start_service(directory, model_file, *arguments, **client_options):
    process = CliProcess(directory / "serve.log", "serve", model_file, "--port", 0, *arguments)
    try:
        process.wait_for_log("Serving on")
        url = re.search(r"Serving on (\S+)", process.output)[1]
        with httpx.Client(base_url=url, trust_env=False, timeout=60, **client_options) as client:
            yield RunningService(process, url, client)
    finally:
        process.stop()


@pytest.fixture(scope="module")
def service(model_file, tmp_path_factory):
    """Plain HTTP on loopback, with no token and an upload limit of 8 MB."""
    with start_service(tmp_path_factory.mktemp("serve"), model_file, "--max-upload", 8) as service:
        yield service


@pytest.fixture(scope="session")
def token():
    return "a-token-that-is-long-enough"


@pytest.fixture(scope="module")
def authenticated_service(model_file, token, tmp_path_factory):
    """HTTPS, with a token file that has a byte order mark and a CRLF line ending."""
    directory, certificates = tmp_path_factory.mktemp("tls"), issue_certificates("127.0.0.1")
    (directory / "token").write_text(f"{token}\r\n", encoding="utf-8-sig")
    (directory / "server.pem").write_bytes(certificates.identity)
    arguments = "--token-file", directory / "token", "--certificate", directory / "server.pem"
    ssl_context = create_client_ssl_context(certificates.authority)
    with start_service(directory, model_file, *arguments, verify=ssl_context) as service:
        yield service


@pytest.fixture(scope="session")
def photo_paths(specimen_directory):
    """A bona fide photo and an attack."""
    return [specimen_directory / "real/00000-0.jpg", specimen_directory / "fake/screen/00000-3.jpg"]
