"""Launch Chromium for page tests, and detect clipped or overlapping text."""

import shutil
from contextlib import contextmanager

import pytest

requires_chromium = pytest.mark.skipif(
    not shutil.which("chromium"), reason="requires chromium on PATH"
)
OFFLINE_ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
]
ASSERTION_TIMEOUT_MILLISECONDS = 30_000
A4_CONTENT_WIDTH_PIXELS = round((210 - 2 * 14) / 25.4 * 96)
LAYOUTS = {
    "phone": (390, "screen"),
    "desk": (1280, "screen"),
    "A4": (A4_CONTENT_WIDTH_PIXELS, "print"),
}
"""The viewport width in pixels and the CSS media type of each layout."""

_FIND_DEFECTS_SCRIPT = """() => {
    const defects = [], lineBoxes = [], pageWidth = document.documentElement.clientWidth;
    if (document.documentElement.scrollWidth > pageWidth) defects.push("horizontal overflow");
    const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    for (let node; (node = walker.nextNode()); ) {
        if (!node.data.trim()) continue;
        const range = document.createRange();
        range.selectNodeContents(node);
        const container = node.parentElement.closest("td, th, svg, body").getBoundingClientRect();
        for (const box of range.getClientRects()) {
            if (!box.width) continue;
            const isContained = box.left > Math.max(container.left, 0) - 1
                && box.right < Math.min(container.right, pageWidth) + 1
                && box.top > container.top - 2
                && box.bottom < container.bottom + 2;
            if (!isContained) defects.push(`clipped: ${node.data}`);
            for (const [otherNode, { left, right, top, bottom }] of lineBoxes) {
                const overlapWidth = Math.min(box.right, right) - Math.max(box.left, left);
                const overlapHeight = Math.min(box.bottom, bottom) - Math.max(box.top, top);
                if (otherNode !== node && overlapWidth > 1 && overlapHeight > 3) {
                    defects.push(`${node.data} overlaps ${otherNode.data}`);
                }
            }
            lineBoxes.push([node, box]);
        }
    }
    return defects;
}"""


@contextmanager
def launch_chromium():
    # Imported here so that the light suite does not require Playwright.
    from playwright.sync_api import expect, sync_playwright

    with sync_playwright() as playwright:
        expect.set_options(timeout=ASSERTION_TIMEOUT_MILLISECONDS)
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=OFFLINE_ARGUMENTS
        )


def find_layout_defects(page, layout):
    """Return a message for each overflow, clipped text or overlapping text in `layout`."""
    width, media = LAYOUTS[layout]
    page.set_viewport_size({"width": width, "height": 900})
    page.emulate_media(media=media)
    return page.evaluate(_FIND_DEFECTS_SCRIPT)
