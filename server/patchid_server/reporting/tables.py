"""Result tables for the terminal and the HTML report. The first row of each is its header."""

from itertools import compress

from patchid_common.metrics.formatting import (
    format_metric_rows,
    format_rate,
    format_rate_difference,
)
from patchid_server.reporting.results import (
    AblationResult,
    MethodResult,
    PerSiteResult,
    Results,
    SiteSummary,
)

type Table = list[list[str]]

_TOO_FEW_PHOTOS = "too few photos"


def build_methods_table(results: Results) -> Table:
    """Tabulate each method's error rates and communication cost, omitting empty columns."""

    def format_row(name: str, method: MethodResult) -> list[str]:
        cells = [name, format_rate(method.document.eer_rate), format_rate(method.patch.eer_rate)]
        if not method.exchanges:
            return [*cells, "", "", "", ""]
        eer_gap = method.above_centralized.get("patch")
        return [
            *cells,
            format_rate_difference(eer_gap) if eer_gap else "",
            str(method.exchanges),
            str(method.exchanges_to_match or "not reached") if eer_gap else "",
            f"{method.bytes / 1e6:.{0 if method.bytes > 1e7 else 1}f}",
        ]

    header = ["Method", "Document EER", "Patch EER", "Points above centralized", "Rounds"]
    header += ["Rounds to match", "MB per site"]
    rows = [format_row(name, method) for name, method in results.methods.items()]
    column_mask = [any(column) for column in zip(*rows, strict=True)]
    return [list(compress(cells, column_mask)) for cells in (header, *rows)]


def build_per_site_table(results: Results) -> Table:
    """Tabulate the local, federated and personalized heads on each site's test split."""

    def format_row(name: str, site: PerSiteResult) -> list[str]:
        rates = [
            format_rate(metrics.document.eer_rate) if metrics else _TOO_FEW_PHOTOS
            for metrics in (site.alone, site.federated, site.tuned)
        ]
        return [name, *rates, format_rate_difference(site.gain) if site.gain else _TOO_FEW_PHOTOS]

    header = ["Document EER per site", "Local only", "Federated", "Personalized", "Points gained"]
    return [header, *(format_row(name, site) for name, site in results.at_home.items())]


def build_ablation_tables(results: Results) -> dict[str, Table]:
    """Return a table for each ablation study that was run, by its key in `results.json`."""

    def format_row(name: str, ablation: AblationResult | None) -> list[str]:
        if ablation is None:
            return [name, "too few photos of a class", "", "", ""]
        rates = ablation.document_eer, ablation.federated_document_eer, ablation.patch_eer
        return [name, *map(format_rate, rates), format_rate_difference(ablation.patch_difference)]

    header = ["Document EER", "Federated, same photos", "Patch EER", "Points above federated"]
    studies = (
        ("alone", "Single site", results.alone),
        ("unseen_species", "Held-out species", results.unseen_species),
        ("unseen_sites", "Held-out site", results.unseen_sites),
    )
    return {
        key: [[title, *header], *(format_row(*item) for item in ablations.items())]
        for key, title, ablations in studies
        if ablations
    }


def build_detail_tables(results: Results) -> list[Table]:
    """Tabulate all federated and centralized metrics, for documents and then for patches."""
    methods = {
        name.capitalize(): results.methods[name]
        for name in ("federated", "centralized")
        if name in results.methods
    }
    document_columns = {name: method.document for name, method in methods.items()}
    patch_columns = {name: method.patch for name, method in methods.items()}
    return [
        format_metric_rows(document_columns, "Documents"),
        format_metric_rows(patch_columns, "Patches"),
    ]


def build_shortcuts_table(results: Results) -> Table:
    rows = [
        [name, format_rate(shortcut.eer), "yes" if shortcut.gives_label_away else "no"]
        for name, shortcut in results.shortcuts.items()
    ]
    return [["Metadata attribute", "Document EER", "Predicts the label"], *rows]


def build_sites_table(results: Results) -> Table:
    def format_row(name: str, site: SiteSummary) -> list[str]:
        attacks = ", ".join(f"{count} {species}" for species, count in site.attacks.items())
        return [name, str(site.cardholders), str(site.bona_fide), attacks or "0", str(site.patches)]

    header = ["Site", "Cardholders", "Bona fide photos", "Attack photos", "Patches"]
    return [header, *(format_row(name, site) for name, site in results.sites.items())]


def build_recipe_table(results: Results) -> Table:
    fields = results.recipe.model_dump(exclude={"other_weights"})
    rows = [[name.replace("_", " "), str(value or "none")] for name, value in fields.items()]
    return [["Recipe setting", "Value"], *rows]
