"""Error rates as table cells and rows, for both the terminal and the HTML report."""

from collections.abc import Mapping

import numpy as np

from patchid_common.metrics.augmentations import AugmentationRates
from patchid_common.metrics.evaluator import ErrorMetrics
from patchid_common.metrics.intervals import MAX_RATE_NOISE_STD, Rate
from patchid_common.metrics.scores import VERDICTS

TOO_NOISY = "too noisy"
"""Replaces a rate or a count that is dominated by the noise of differential privacy."""


def format_unless_noisy(text: str, rate_noise_std: float) -> str:
    """Return `text`, or `TOO_NOISY` if noise dominates the histograms that it is based on."""
    return TOO_NOISY if rate_noise_std > MAX_RATE_NOISE_STD else text


def _format_counts(counts: str, rate_noise_std: float) -> str:
    """Mark the totals of noisy histograms as approximate, or replace them with `TOO_NOISY`."""
    return format_unless_noisy(f"about {counts}", rate_noise_std) if rate_noise_std else counts


def format_rate(rate: Rate) -> str:
    """Format a rate and its interval as percentages, such as `5.0% (1.2 to 9.8)`."""
    if rate.is_noise_dominated:
        return TOO_NOISY
    if rate.has_too_few_cardholders:
        return f"{rate.value:z.1%} ({_format_small_sample(rate)})"
    lower, upper = rate.interval
    return f"{rate.value:z.1%} ({lower * 100:z.1f} to {upper * 100:z.1f})"


def format_rate_difference(difference: Rate) -> str:
    """Format a difference of rates in percentage points, such as `+1.0 (-0.5 to +2.5)`."""
    if difference.has_too_few_cardholders:
        return _format_small_sample(difference)
    lower, upper = difference.interval
    return f"{100 * difference.value:+z.1f} ({100 * lower:+z.1f} to {100 * upper:+z.1f})"


def _format_small_sample(rate: Rate) -> str:
    return "too few: " + ("2 cardholders" if (rate.cardholders or 0) >= 1.5 else "1 cardholder")


def format_metric_rows(columns: Mapping[str, ErrorMetrics], title: str = "") -> list[list[str]]:
    """Return a header and one row per metric. All columns must have the same species."""
    cells = [_format_metric_column(metrics) for metrics in columns.values()]
    return [[title, *columns], *([name, *(column[name] for column in cells)] for name in cells[0])]


def _format_metric_column(metrics: ErrorMetrics) -> dict[str, str]:
    rates = {
        "BPCER": metrics.bpcer,
        "APCER, worst species": metrics.apcer_worst,
        **{f"APCER, {species}": rate for species, rate in metrics.apcer.items()},
        **{
            f"BPCER at {limit} APCER, worst species": rate
            for limit, rate in metrics.bpcer_at_apcer.items()
        },
    }
    return {
        "EER": format_rate(metrics.eer_rate),
        # Full precision, so that passing it to --threshold reproduces the rates.
        "Threshold": np.format_float_positional(metrics.threshold, trim="-"),
        **{name: format_rate(rate) for name, rate in rates.items()},
        "Bona fide / attacks": _format_counts(
            f"{metrics.bona_fide} / {metrics.attacks}", metrics.eer_rate.noise
        ),
    }


def format_augmentation_rows(rates_by_type: Mapping[str, AugmentationRates]) -> list[list[str]]:
    """Return a header and one row per augmentation type."""

    def format_cell(
        value: float | None,
        interval: tuple[float, float] | None,
        cardholder_count: float | None,
        noise_std: float,
    ) -> str:
        if value is None or interval is None:
            return ""
        return format_rate(Rate(value, interval, cardholder_count, noise_std))

    rows = [["Augmentation", "Attacks accepted (APCER)", "Bona fide rejected (BPCER)"]]
    for augmentation_type, rates in rates_by_type.items():
        apcer_std, bpcer_std = rates.noise
        apcer = format_cell(rates.apcer, rates.apcer_interval, rates.attack_cardholders, apcer_std)
        bpcer = format_cell(
            rates.bpcer, rates.bpcer_interval, rates.bona_fide_cardholders, bpcer_std
        )
        rows.append([augmentation_type, apcer, bpcer])
    return rows


def format_verdict_rows(verdict_counts: Mapping[str, Mapping[str, int]]) -> list[list[str]]:
    """Return a header and one row per class, with the count and percentage of each verdict."""
    rows = [["Verdicts in the file", *VERDICTS]]
    for class_key, counts in verdict_counts.items():
        total = max(sum(counts.values()), 1)
        cells = (f"{count} ({count / total:.1%})" for count in counts.values())
        rows.append([class_key.replace("_", " ").capitalize(), *cells])
    return rows
