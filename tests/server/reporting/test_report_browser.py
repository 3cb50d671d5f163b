"""The layout of the HTML report in Chromium."""

import pytest

from browser import LAYOUTS, find_layout_defects, requires_chromium
from patchid_server.reporting.run_directory import render_report

pytestmark = requires_chromium


@pytest.mark.parametrize("scenario", ["comparison", "private", "deployment"])
def test_report_has_no_clipped_or_overlapping_text(page, results_by_scenario, scenario):
    results = results_by_scenario[scenario]
    page.set_content(render_report(results).decode())
    defects = {layout: find_layout_defects(page, layout) for layout in LAYOUTS}
    assert defects == {layout: [] for layout in LAYOUTS}
    text = page.inner_text("body")
    assert "-0.0" not in text
    assert results.input in text
    assert str(results.origin.date) in text
    assert page.pdf(prefer_css_page_size=True).startswith(b"%PDF")


@pytest.mark.parametrize("style", ["th { white-space: nowrap }", "table { width: 900px }"])
def test_layout_check_detects_broken_style(page, results_by_scenario, style):
    page.set_content(render_report(results_by_scenario["comparison"]).decode())
    page.add_style_tag(content=style)
    assert find_layout_defects(page, "A4")
