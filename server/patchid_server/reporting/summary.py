"""Results as prose for the terminal and the HTML report, and the complete terminal output."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from statistics import mean

from patchid_common.io.console import escape_unprintable, format_table
from patchid_common.metrics.formatting import (
    TOO_NOISY,
    format_augmentation_rows,
    format_rate,
    format_rate_difference,
)
from patchid_common.metrics.intervals import Rate
from patchid_common.metrics.scores import describe_unassessed
from patchid_common.privacy.accounting import DPGuarantee
from patchid_server.reporting.comparison import build_comparison_table, describe_comparison
from patchid_server.reporting.results import (
    ModelComparison,
    PerSiteResult,
    Results,
    ShortcutResult,
)
from patchid_server.reporting.tables import (
    build_ablation_tables,
    build_detail_tables,
    build_methods_table,
    build_per_site_table,
)

SYNTHETIC_NOTICE = "Synthetic: these results come from specimens and do not apply to real IDs."
_NOISE_LEGEND = (
    f'A value is shown as "{TOO_NOISY}" if privacy noise dominates it. More test cardholders or a '
    "larger epsilon reduce the noise."
)
_TABLE_LEGEND = "Test cardholders only. Parentheses show 95% confidence intervals."


def format_results(results: Results) -> str:
    """Format the terminal output of a training run."""
    tables = [
        build_methods_table(results),
        *([build_comparison_table(results.compared)] if results.compared else []),
        *([build_per_site_table(results)] if results.at_home else []),
        *(build_ablation_tables(results).values() or build_detail_tables(results)),
        *([format_augmentation_rows(results.changed)] if results.changed else []),
    ]
    return _join_paragraphs(
        [
            SYNTHETIC_NOTICE if results.synthetic else "",
            "\n".join(describe_results(results)),
            describe_privacy(results),
            escape_unprintable(describe_shortcuts(results.shortcuts)),
            *map(format_table, tables),
            f"{_TABLE_LEGEND} A patch is a small square of a photo.",
            escape_unprintable(describe_provenance(results)),
        ]
    )


def format_evaluation(
    comparisons: Sequence[ModelComparison], privacy: DPGuarantee | None, *, is_synthetic: bool
) -> str:
    """Format the terminal output of `patchid server evaluate`."""
    return _join_paragraphs(
        [
            SYNTHETIC_NOTICE if is_synthetic else "",
            format_table(build_comparison_table(comparisons)),
            "\n".join(describe_comparison(comparisons)),
            f"The rates include noise for a total epsilon of {privacy.epsilon:g}. {_NOISE_LEGEND}"
            if privacy
            else "",
            _TABLE_LEGEND,
        ]
    )


def describe_results(results: Results) -> list[str]:
    """Return the headline sentences: the EER, the gap to centralized, and the per-site gains."""
    federated, site_count = results.methods["federated"], results.settings["sites"]
    document, patch = federated.document, federated.patch
    accuracy = f"has an equal error rate (EER) of {format_rate(document.eer_rate)} on documents"
    if not patch.eer_rate.is_noise_dominated:
        accuracy += f" and {patch.eer:.1%} on patches"
    if document.eer_rate.is_noise_dominated:
        accuracy = "has too few test cardholders, so privacy noise dominates its error rates"
    sentences = [
        f"Trained across {site_count} {'site' if site_count == 1 else 'sites'} in "
        f"{federated.exchanges} communication rounds, the detector {accuracy}."
    ]
    if centralized := results.methods.get("centralized"):
        sentences.append(
            f"Centralized training gives {centralized.document.eer:.1%} and "
            f"{centralized.patch.eer:.1%}, so on patches "
            f"{_describe_eer_gap(federated.above_centralized['patch'])}."
        )
    sentences += [*_describe_site_gains(results), *describe_comparison(results.compared)]
    return list(filter(None, [*sentences, describe_unassessed(results.cannot_assess)]))


def describe_test_cardholders(results: Results) -> str:
    """Return the number of test cardholders, as far as privacy noise allows."""
    document = results.methods["federated"].document
    if document.eer_rate.is_noise_dominated:
        return "the test cardholders"
    # A noisy count is a lower confidence bound.
    return f"{'at least ' if document.eer_rate.noise else ''}{document.cardholders} cardholders"


def select_sites_with_gain(results: Results) -> dict[str, PerSiteResult]:
    """Return the sites with enough test cardholders to estimate their gain from federation."""
    return {
        name: site
        for name, site in results.at_home.items()
        if site.gain and not site.gain.has_too_few_cardholders
    }


def describe_shortcuts(shortcuts: Mapping[str, ShortcutResult]) -> str:
    """Return a warning about metadata that predicts the label, or "" if there is none."""
    predictive = {name: result for name, result in shortcuts.items() if result.gives_label_away}
    real_attributes = [
        f"{name} (EER {result.eer.value:.0%})"
        for name, result in predictive.items()
        if not result.simulated
    ]
    sentences = []
    if real_attributes:
        sentences.append(
            f"The label can be predicted from {' and from '.join(real_attributes)}, without the "
            "image. The detector may have learned this shortcut, and may generalize poorly."
        )
    if len(real_attributes) < len(predictive):
        sentences.append(
            "Under this partition, the site predicts the label. Real sites with this label skew "
            "would need identical cameras, or the detector would learn to identify the camera."
        )
    return " ".join(sentences)


def describe_privacy(results: Results) -> str:
    """Return the differential privacy guarantee and its scope, or "" if there is none."""
    if not results.privacy:
        return ""
    if _is_simulation(results):
        scope = (
            "The guarantee does not cover these metrics or the score files, which are computed "
            "from the pooled store without noise. Each further fold or head spends the same budget."
        )
    else:
        scope = (
            "The rates come from noisy histograms in which each cardholder has equal weight. "
            f"{_NOISE_LEGEND}"
        )
    return f"{results.privacy.describe()} {scope}"


def describe_provenance(results: Results) -> str:
    provenance = results.origin
    details = f" on {provenance.date}, by PatchID {provenance.release}" if provenance else ""
    source = "the store" if _is_simulation(results) else "the federation at"
    return f"Model {results.model}, trained{details}, from {source} {results.input}."


def format_command(results: Results) -> str:
    """Return the shell command that reproduces the run."""
    settings = dict(results.settings)
    if _is_simulation(results):
        arguments = ["compare" if "folds" in settings else "simulate", "STORE", "--out", "RUN"]
    else:
        arguments = ["server", "train", "DIR", "--out", "RUN"]
        del settings["sites"]
        settings.setdefault("no-secure-aggregation", "secure-aggregation" not in settings)
    for name, value in settings.items():
        if value is not False:
            arguments += [f"--{name}"] if value is True else [f"--{name}", str(value)]
    return shlex.join(["patchid", *arguments])


def _is_simulation(results: Results) -> bool:
    return "partition" in results.settings


def _join_paragraphs(paragraphs: Iterable[str]) -> str:
    return "\n\n".join(filter(None, paragraphs))


def _describe_site_gains(results: Results) -> list[str]:
    if not (site_count := len(results.at_home)):
        return []
    is_subset = site_count < len(results.sites)
    scope = f"the {site_count} largest sites" if is_subset else f"{site_count} sites"
    if not results.gain:
        return [f"None of {scope} has enough data to train and evaluate a local baseline."]
    sites = select_sites_with_gain(results).values()
    local_eer, federated_eer, personalized_eer = (
        mean(getattr(site, field).document.eer for site in sites)
        for field in ("alone", "federated", "tuned")
    )
    intervals = [site.gain.interval for site in sites if site.gain]
    gain_count = sum(lower_bound > 0 for lower_bound, _ in intervals)
    loss_count = sum(upper_bound < 0 for _, upper_bound in intervals)
    return [
        f"Of {scope}, {len(sites)} can train and evaluate a local baseline. Their mean document "
        f"EER on local test data is {local_eer:.1%} with that baseline, {federated_eer:.1%} with "
        f"the federated detector and {personalized_eer:.1%} after personalization: a gain of "
        f"{format_rate_difference(results.gain)} points.",
        f"The gain is significant for {gain_count} of them, significantly negative for "
        f"{loss_count}, and not significant for {len(sites) - gain_count - loss_count}.",
    ]


def _describe_eer_gap(eer_gap: Rate) -> str:
    """Describe the federated EER minus the centralized EER."""
    if eer_gap.has_too_few_cardholders:
        return "there are too few test cardholders for a comparison"
    (lower_bound, upper_bound), difference = eer_gap.interval, format_rate_difference(eer_gap)
    if lower_bound > 0:
        return f"federated training is worse, at {difference} points"
    if upper_bound < 0:
        return f"federated training is better, at {difference} points"
    return f"the difference, {difference} points, is not significant"
