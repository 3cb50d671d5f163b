"""The comparison of several models on the same test cardholders."""

from collections.abc import Sequence

from patchid_common.config.splits import SplitRule
from patchid_common.metrics.formatting import format_rate
from patchid_common.metrics.scores import sum_unassessed_counts
from patchid_server.algorithms.results import ModelEvaluation
from patchid_server.reporting.results import ModelComparison


def compare_models(
    evaluations: Sequence[ModelEvaluation], split_rule: SplitRule
) -> list[ModelComparison]:
    """Convert evaluations under `split_rule` to results, with the first model as the baseline."""

    def convert_evaluation(evaluation: ModelEvaluation) -> ModelComparison:
        provenance = evaluation.model.description.origin
        return ModelComparison(
            model=evaluation.model.id,
            date=provenance and provenance.date,
            patch=evaluation.patch,
            document=evaluation.document,
            changed=evaluation.augmented,
            cannot_assess=sum_unassessed_counts(evaluation.unassessed),
            against_first=None if evaluation is evaluations[0] else evaluation.paired_comparison,
            flattered=not provenance or not split_rule.is_equivalent(provenance.split),
        )

    return list(map(convert_evaluation, evaluations))


def build_comparison_table(comparisons: Sequence[ModelComparison]) -> list[list[str]]:
    """Return a header row, followed by one row of error rates per model."""

    def format_row(comparison: ModelComparison) -> list[str]:
        document = comparison.document
        rates = document.eer_rate, comparison.patch.eer_rate, document.apcer_worst, document.bpcer
        return [comparison.model, str(comparison.date or "unknown"), *map(format_rate, rates)]

    header = ["Model", "Date", "Document EER", "Patch EER", "APCER, worst species", "BPCER"]
    return [header, *map(format_row, comparisons)]


def describe_comparison(comparisons: Sequence[ModelComparison]) -> list[str]:
    """Return a sentence per paired test, and a warning per model with possible leakage."""
    paired_sentences = [
        comparison.against_first.describe(comparison.model, comparisons[0].model)
        for comparison in comparisons
        if comparison.against_first
    ]
    return paired_sentences + [
        f"Possible leakage: {comparison.model} may have been trained on some of these test "
        "cardholders, so its error rates may be too low."
        for comparison in comparisons
        if comparison.flattered
    ]
