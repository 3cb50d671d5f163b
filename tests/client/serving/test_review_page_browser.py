"""The review page of `patchid serve`, in Chromium. Its displayed text is the tested behaviour."""

import base64
import io
import re

from PIL import Image, ImageFilter
from playwright.sync_api import expect

from browser import find_layout_defects, requires_chromium
from patchid_client.serving.uploads import create_overload_error

pytestmark = requires_chromium

SCORE_ROUTE = "**/v1/score*"
REAL_RESULT = {"verdict": "real", "reason": "", "score": 0.03, "threshold": 0.4, "heatmap": None}
_DISPATCH_SCRIPT = """([files, eventType, text]) => {
    const data = new DataTransfer();
    for (const [name, encoded] of files) {
        const bytes = Uint8Array.from(atob(encoded), (character) => character.charCodeAt());
        data.items.add(new File([bytes], name));
    }
    if (text) data.setData("text/uri-list", text);
    const EventClass = eventType === "drop" ? DragEvent : ClipboardEvent;
    const options = { bubbles: true, dataTransfer: data, clipboardData: data };
    document.body.dispatchEvent(new EventClass(eventType, options));
}"""


def submit_files(page, *files, event_type="drop", text=None):
    """Dispatch a drop or paste event with `files`, as (name, content) pairs, and `text`."""
    encoded_files = [(name, base64.b64encode(content).decode()) for name, content in files]
    page.evaluate(_DISPATCH_SCRIPT, [encoded_files, event_type, text])


def assert_scores_hidden(page):
    for selector in ("#heatmap", "#score-panel"):
        expect(page.locator(selector)).to_be_hidden()


def assert_error_shown(page, expected_text):
    expect(page.locator("#reason")).to_contain_text(expected_text)
    expect(page.locator("#verdict")).to_have_text("Not checked")
    assert_scores_hidden(page)


def test_page_shows_verdict_thumbnail_and_score_scale(page, service, photo_paths):
    bona_fide_path, attack_path = photo_paths
    page.goto(service.url)
    expect(page.locator(".notice")).to_contain_text("Synthetic")
    page.set_input_files("#photo", bona_fide_path)
    expect(page.locator("#verdict")).to_contain_text("Real")
    expect(page.locator("#heatmap")).to_have_js_property("naturalWidth", 1000)
    photo_width = Image.open(bona_fide_path).width
    expect(page.locator("#thumbnail")).to_have_js_property("naturalWidth", photo_width)
    expect(page.locator("#scale")).to_have_text(re.compile(r"Score 0\.\d+Threshold 0\.\d+"))
    assert find_layout_defects(page, "phone") == []

    html_name = "<img src=x onerror=alert(1)>.jpg"
    submit_files(page, (html_name, attack_path.read_bytes()), event_type="paste")
    expect(page.locator("#verdict")).to_contain_text("Fake")
    expect(page.locator("#file-name")).to_have_text(html_name)

    Image.open(attack_path).filter(ImageFilter.GaussianBlur(5)).save(buffer := io.BytesIO(), "JPEG")
    submit_files(page, ("blurred.jpg", buffer.getvalue()))
    expect(page.locator("#verdict")).to_have_text("Cannot assess")
    assert_scores_hidden(page)

    page.route(SCORE_ROUTE, lambda route: route.fulfill(json=REAL_RESULT | {"score": 0.39}))
    submit_files(page, ("a.jpg", b"a"))
    expect(page.locator("#verdict")).to_have_text("Real, but close to the threshold")


def test_invalid_input_clears_verdict_and_sends_no_request(page, service, tmp_path):
    requests = []

    def fulfill_request(route):
        requests.append(route.request)
        route.fulfill(json=REAL_RESULT)

    def drop_directory():
        data = {"items": [], "files": [str(tmp_path)], "dragOperationsMask": 1}
        session = page.context.new_cdp_session(page)
        for event_type in ("dragEnter", "dragOver", "drop"):
            event = {"type": event_type, "x": 400, "y": 50, "data": data}
            session.send("Input.dispatchDragEvent", event)

    page.route(SCORE_ROUTE, fulfill_request)
    page.goto(service.url)
    large_path = tmp_path / "large.jpg"
    large_path.write_bytes(bytes(9 * 10**6))
    invalid_inputs = {
        "a link or text": lambda: submit_files(page, text="https://example.org/a.jpg"),
        "text or a link": lambda: submit_files(page, text="a", event_type="paste"),
        "one photo at a time": lambda: submit_files(page, ("a.jpg", b"a"), ("b.jpg", b"b")),
        "is empty": lambda: submit_files(page, ("a.jpg", b"")),
        "9 MB, and the limit is 8 MB": lambda: page.set_input_files("#photo", large_path),
        "is a directory": drop_directory,
    }
    for expected_text, submit_invalid_input in invalid_inputs.items():
        submit_files(page, ("a.jpg", b"a"))
        expect(page.locator("#verdict")).to_have_text("Real")
        submit_invalid_input()
        assert_error_shown(page, expected_text)
    assert len(requests) == len(invalid_inputs)


def test_page_shows_distinct_message_per_token_error(page, authenticated_service, token):
    page.goto(authenticated_service.url)
    for entered_token, expected_text in (
        ("", "Enter the token"),
        (f"\N{LEFT DOUBLE QUOTATION MARK}{token}", "curly quote"),
        (f"{token}x", "token is invalid"),
        (token, "not a supported image"),
    ):
        page.fill("#token", entered_token)
        submit_files(page, ("notes.txt", b"not an image"))
        assert_error_shown(page, expected_text)


def test_page_reports_service_failures(page, service):
    page.goto(service.url)
    overload_message = create_overload_error().detail
    route_handlers = {
        "cannot be reached": lambda route: route.abort(),
        "HTTP 502": lambda route: route.fulfill(status=502, body="<h1>Bad gateway</h1>"),
        "HTTP 200": lambda route: route.fulfill(body="<h1>Log in</h1>"),
        overload_message: lambda route: route.fulfill(
            status=503, json={"detail": overload_message}
        ),
    }
    for expected_text, handler in route_handlers.items():
        page.route(SCORE_ROUTE, handler, times=1)
        submit_files(page, ("a.jpg", b"a"))
        assert_error_shown(page, expected_text)


def test_page_cancels_superseded_request_and_reports_timeout(page, service):
    page.clock.install()
    page.goto(service.url)
    page.route(SCORE_ROUTE, lambda route: None)
    with page.expect_request(SCORE_ROUTE) as first_request:
        submit_files(page, ("first.jpg", b"a"))
    with page.expect_event("requestfailed") as cancelled_request:
        submit_files(page, ("second.jpg", b"b"))
    assert cancelled_request.value == first_request.value
    expect(page.locator("#verdict")).to_have_text("Checking…")
    page.clock.fast_forward(46_000)
    assert_error_shown(page, "timed out after 45 seconds")
