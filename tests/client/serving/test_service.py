"""The HTTP API of `patchid serve`."""

import base64
import io
import json
import socket
import time
import urllib.error
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import fields

import httpx
import psutil
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from starlette.exceptions import HTTPException

from deployed import wait_until
from patchid_client.serving.uploads import UploadMemoryLimiter
from patchid_common.model.verdict import Result

JPEG_SIGNATURE = b"\xff\xd8\xff"


def post_with_urllib(service, body):
    """Send the whole body before reading the response, with `Connection: close`."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"{service.url}/v1/score", body, 60) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        with error:
            return error.code, json.load(error)


@contextmanager
def open_stalled_upload(service, content_length):
    """Send only the headers of a request, and yield its socket."""
    with socket.create_connection(("127.0.0.1", httpx.URL(service.url).port), 10) as connection:
        headers = f"Host: localhost\r\nContent-Length: {content_length}\r\n"
        connection.sendall(f"POST /v1/score HTTP/1.1\r\n{headers}\r\n".encode())
        yield connection


def read_metrics(service):
    """Return each sample's value by (name, *sorted label values)."""
    families = text_string_to_metric_families(service.client.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return Counter(
        {(sample.name, *sorted(sample.labels.values())): sample.value for sample in samples}
    )


def get_listening_address(service):
    connections = psutil.Process(service.process.pid).net_connections()
    (address,) = (connection.laddr for connection in connections if connection.status == "LISTEN")
    return address


def test_raw_and_multipart_uploads_match_detector_result(service, detector, photo_paths):
    for path in photo_paths:
        expected = detector.score(path).to_dict() | {"heatmap": None}
        expected["score"] = pytest.approx(expected["score"], abs=1e-6)
        for upload in ({"content": path.read_bytes()}, {"files": {"file": path.read_bytes()}}):
            assert service.client.post("/v1/score", **upload).json() == expected


def test_heatmap_matches_detector_heatmap(service, detector, photo_paths):
    response = service.client.post("/v1/score?heatmap=true", content=photo_paths[0].read_bytes())
    heatmap = Image.open(io.BytesIO(base64.b64decode(response.json()["heatmap"])))
    assert heatmap.tobytes() == detector.score(photo_paths[0], heatmap=True).heatmap.tobytes()


def test_health_endpoint_reports_status_and_synthetic_flag(service):
    health = service.client.get("/health").json()
    assert health.items() >= {"status": "ok", "synthetic": True}.items()


def test_openapi_schema_documents_notices_statuses_and_result_fields(service):
    schema = service.client.get("/openapi.json").json()
    assert "Synthetic" in schema["info"]["description"]
    assert {"200", "413", "503"} <= schema["paths"]["/v1/score"]["post"]["responses"].keys()
    assessment = schema["components"]["schemas"]["Assessment"]
    assert assessment["required"] == [field.name for field in fields(Result)]
    assert all(f"{name}: " in assessment["description"] for name in assessment["properties"])


def test_invalid_uploads_return_specific_status_codes(service):
    post = service.client.post
    assert post("/v1/score", content=JPEG_SIGNATURE + b" truncated").json()["code"] == "unreadable"
    for upload in ({"json": {"photo": "AAAA"}}, {"files": {"photo": b"not an image"}}):
        assert post("/v1/score", **upload).status_code == 415
    malformed_form = {"content": b"--", "headers": {"content-type": "multipart/form-data"}}
    for upload in ({}, malformed_form, {"files": {"a": b"1", "b": b"2"}}):
        assert post("/v1/score", **upload).status_code == 400
    assert post("/v1/score?threshold=0.1", content=JPEG_SIGNATURE).status_code == 422


def test_upload_is_not_written_to_disk_or_log(service, photo_paths):
    Image.open(photo_paths[0]).save(bitmap := io.BytesIO(), "BMP")
    assert bitmap.tell() > 5 * 2**20
    process = psutil.Process(service.process.pid)
    initial_written_bytes = process.io_counters().write_chars
    response = service.client.post("/v1/score", files={"photo": ("name.bmp", bitmap.getvalue())})
    assert response.json()["verdict"] == "real"
    assert process.io_counters().write_chars - initial_written_bytes < 50_000
    assert "Serving on" in service.process.output.splitlines()[-1]


def test_oversized_upload_returns_413(service):
    with open_stalled_upload(service, 10**10) as connection:
        assert connection.recv(99).startswith(b"HTTP/1.1 413")
    assert post_with_urllib(service, bytes(30 * 10**6))[0] == 413
    chunked_body = (bytes(10**6) for _ in range(30))
    assert service.client.post("/v1/score", content=chunked_body).status_code == 413


def test_score_endpoint_returns_200_during_stalled_uploads(service):
    with ExitStack() as stack:
        for _ in range(30):
            stack.enter_context(open_stalled_upload(service, 10**7))
        assert service.client.post("/v1/score", content=JPEG_SIGNATURE).status_code == 200


def test_overload_returns_503_and_recovers(service, photo_paths):
    with ThreadPoolExecutor(12) as pool:
        responses = pool.map(post_with_urllib, [service] * 12, [photo_paths[0].read_bytes()] * 12)
        assert service.client.get("/health").status_code == 200
        assert {status for status, _ in responses} == {200, 503}
    assert service.client.post("/v1/score", content=JPEG_SIGNATURE).status_code == 200


def test_memory_limiter_bounds_concurrent_uploads():
    limiter = UploadMemoryLimiter(capacity_bytes=10)
    with limiter.track_upload() as reserve_first:
        reserve_first(7)
        with limiter.track_upload() as reserve_second, pytest.raises(HTTPException) as raised:
            reserve_second(4)
    assert raised.value.status_code == 503
    with limiter.track_upload() as reserve_third:
        reserve_third(10)


def test_service_without_token_accepts_only_same_origin_loopback_requests(service):
    assert get_listening_address(service).ip == "127.0.0.1"
    for headers in ({"host": "rebound.example"}, {"origin": "https://other.example"}):
        response = service.client.post("/v1/score", content=JPEG_SIGNATURE, headers=headers)
        assert response.status_code == 403


def test_non_loopback_host_requires_valid_token(run_cli_expect_error, model_file, monkeypatch):
    monkeypatch.delenv("PATCHID_TOKEN", raising=False)
    assert run_cli_expect_error("serve", model_file, "--host", "0.0.0.0").code == "invalid-token"
    monkeypatch.setenv("PATCHID_TOKEN", "short")
    assert run_cli_expect_error("serve", model_file, "--host", "0.0.0.0").code == "invalid-token"


def test_serve_fails_if_port_is_in_use(service, run_cli_expect_error, model_file, monkeypatch):
    monkeypatch.delenv("PATCHID_TOKEN", raising=False)
    port = get_listening_address(service).port
    assert run_cli_expect_error("serve", model_file, "--port", port).code == "listen-failed"


def test_configured_token_is_required(authenticated_service, token):
    def get_status(candidate):
        headers = {"authorization": f"Bearer {candidate}".encode()} if candidate else {}
        client = authenticated_service.client
        return client.post("/v1/score", content=JPEG_SIGNATURE, headers=headers).status_code

    assert list(map(get_status, (None, token[:-1], "é" * 20, token))) == [401, 401, 401, 200]
    assert authenticated_service.url.startswith("https://")


def test_client_disconnect_cancels_queued_photo(service, photo_paths):
    scored_key, pending_key = ("patchid_scoring_seconds_count",), ("patchid_photos_admitted",)
    body, initial_scored_count = photo_paths[0].read_bytes(), read_metrics(service)[scored_key]
    with ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(open_stalled_upload(service, len(body))).sendall(body)
        wait_until(lambda: read_metrics(service)[pending_key] == 4)
    wait_until(lambda: read_metrics(service)[pending_key] == 0)
    assert read_metrics(service)[scored_key] - initial_scored_count < 4


@pytest.mark.slow
def test_sustained_load_returns_only_200_and_503_with_constant_memory(service, photo_paths):
    bodies, rss_samples = [path.read_bytes() for path in photo_paths], []

    def send_request(request_index):
        photo_index = request_index % 2
        status, response = post_with_urllib(service, bodies[photo_index])
        rss_samples.append(psutil.Process(service.process.pid).memory_info().rss)
        if status == 503:
            time.sleep(1)  # The client backs off for the Retry-After interval.
        return status, photo_index, response.get("score")

    with ThreadPoolExecutor(8) as pool:
        outcomes = Counter(pool.map(send_request, range(500)))
    # Each photo has exactly one score, and is also rejected at least once.
    assert Counter(status for status, _, _ in outcomes) == {200: 2, 503: 2}
    assert sum(count for (status, _, _), count in outcomes.items() if status == 200) > 50
    assert max(rss_samples[400:]) < 1.05 * max(rss_samples[:200])


def test_responses_report_model_id_and_update_metrics(service, detector, photo_paths):
    initial_metrics = read_metrics(service)
    result = service.client.post("/v1/score", content=photo_paths[0].read_bytes()).json()
    service.client.post("/v1/score", content=b"")
    assert result["model"] == service.client.get("/health").json()["model"] == detector.model.id
    increments = read_metrics(service) - initial_metrics
    assert increments["patchid_verdicts_total", *sorted([result["code"], result["verdict"]])] == 1
    assert increments["patchid_refused_requests_total", "400"] == 1
    assert increments["patchid_scoring_seconds_count",] == 1
