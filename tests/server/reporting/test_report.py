"""The charts, tables and sentences of the report."""

import re

import pytest

from patchid_common.metrics.formatting import format_rate, format_rate_difference
from patchid_common.metrics.intervals import Rate, average_rates
from patchid_server.reporting.charts import assign_line_styles, build_cost_charts
from patchid_server.reporting.run_directory import render_report
from patchid_server.reporting.summary import describe_results, format_evaluation, format_results
from patchid_server.reporting.tables import build_methods_table


@pytest.mark.parametrize("scenario", ["comparison", "private", "deployment"])
def test_html_and_text_reports_name_model(results_by_scenario, scenario):
    """Jinja resolves function names at run time, so only rendering detects a stale one."""
    results = results_by_scenario[scenario]
    assert results.model in render_report(results).decode()
    assert results.model in format_results(results)


def test_evaluation_text_lists_every_model(results_by_scenario):
    comparisons = results_by_scenario["deployment"].compared
    text = format_evaluation(comparisons, None, is_synthetic=False)
    assert [comparison.model in text for comparison in comparisons] == [True, True]


def test_line_styles_have_distinct_dash_patterns(results_by_scenario):
    styles = assign_line_styles(results_by_scenario["comparison"]).values()
    assert len({style.dash_pattern for style in styles}) == len(styles) == 7


@pytest.mark.parametrize("level", ["patch", "document"])
def test_det_curve_matches_tabulated_rates(results_by_scenario, level):
    method = results_by_scenario["comparison"].methods["federated"]
    for apcer_label, bpcer in getattr(method, level).bpcer_at_apcer.items():
        plotted_bpcer = dict(method.det[level])[float(apcer_label.removesuffix("%")) / 100]
        assert plotted_bpcer == pytest.approx(bpcer.value, abs=1e-4)


def test_cost_chart_axis_excludes_outlier(results_by_scenario):
    results = results_by_scenario["comparison"].model_copy(deep=True)
    for point in results.methods["fedprox"].progress:
        point.patch_eer = 0.9
    chart = build_cost_charts(results)[0]
    assert chart.y_axis.ticks[-1] < results.methods["federated"].patch.eer + 0.15
    assert chart.out_of_range_lines["fedprox"] == 0.9


def test_methods_table_omits_empty_columns(results_by_scenario):
    header, row = build_methods_table(results_by_scenario["deployment"])
    assert all(row)
    assert "Points above centralized" not in header


def test_headline_reports_gain_with_interval(results_by_scenario):
    headline = " ".join(describe_results(results_by_scenario["comparison"]))
    assert re.search(r"a gain of [+-][\d.]+ \(\S+ to \S+\)", headline)


def test_average_gain_interval_narrows_for_independent_sites():
    site_gain = Rate(0.1, (0.0, 0.3), 10)
    assert average_rates([site_gain] * 4, 1).interval == pytest.approx((0.05, 0.2))
    assert average_rates([site_gain] * 4, 4).interval == pytest.approx(site_gain.interval)


def test_rate_formatting_flags_small_samples_and_avoids_negative_zero():
    assert format_rate(Rate(0.023, (0, 0.023), 2)) == "2.3% (too few: 2 cardholders)"
    assert format_rate_difference(Rate(0.5, (-1, 1), 1)) == "too few: 1 cardholder"
    assert format_rate_difference(Rate(-1e-5, (-1e-4, 0.01), 9)) == "+0.0 (+0.0 to +1.0)"
