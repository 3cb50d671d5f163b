"""`patchid evaluate`, `patchid model`, and argument parsing that other commands share."""

import json
import math
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from patchid_common.errors import PatchIDError
from patchid_common.io.console import format_table

type CommandHandler = Callable[[Namespace], None]


def create_action_adder(
    parser: ArgumentParser, directory_help: str
) -> Callable[[str, CommandHandler, str], ArgumentParser]:
    """Return a function that adds an action, such as `init` in `patchid server init DIR`.

    Every action takes the positional argument `directory`.
    """
    subparsers = parser.add_subparsers(required=True, metavar="ACTION")

    def add_action(name: str, run: CommandHandler, summary: str) -> ArgumentParser:
        action_parser = subparsers.add_parser(name, help=summary, description=summary)
        action_parser.add_argument("directory", type=Path, metavar="DIR", help=directory_help)
        action_parser.set_defaults(run=run)
        return action_parser

    return add_action


def add_evaluate_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "scores",
        type=Path,
        metavar="SCORES.csv",
        help="table with the columns label and score, and optionally attack, document, "
        "cardholder, verdict and threshold",
    )
    parser.add_argument(
        "--threshold",
        type=float,
        help="classify scores at or above this value as attacks "
        "(default: the file's threshold, or else the equal-error threshold)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with rates as fractions")
    parser.set_defaults(run=run_evaluate)


def run_evaluate(options: Namespace) -> None:
    """Print the error rates of a score file."""
    # Deferred, so that commands that only use `create_action_adder` do not import SciPy.
    from patchid_common.io.tables import log_table_warning
    from patchid_common.metrics.evaluator import evaluate_scores
    from patchid_common.metrics.formatting import format_metric_rows, format_verdict_rows
    from patchid_common.metrics.score_file import read_score_file
    from patchid_common.metrics.scores import UnassessedCount

    if options.threshold is not None and not math.isfinite(options.threshold):
        raise PatchIDError(
            f"--threshold must be a finite number, got {options.threshold}.",
            code="threshold-invalid",
        )
    score_file = read_score_file(options.scores)
    verdict_counts = score_file.verdict_counts
    threshold = score_file.threshold if options.threshold is None else options.threshold
    evaluation = None
    is_attack = score_file.scores.groups > 0
    if verdict_counts and (is_attack.all() or not is_attack.any()):
        problem = "error rates require scores of both classes, so only the verdicts are counted."
        log_table_warning(options.scores, problem, code="class-missing")
    else:
        evaluation = evaluate_scores(score_file.scores, threshold)
    if evaluation and evaluation.document.eer > 0.5:
        problem = (
            f"the scores look inverted: the EER is {evaluation.document.eer:.1%}, and chance is "
            "50%. A high score must indicate an attack. Check the labels, or negate the scores."
        )
        log_table_warning(options.scores, problem, code="scores-inverted")
    if options.json:
        output = asdict(evaluation) if evaluation else dict.fromkeys(["patch", "document"])
        output["resampled"] = score_file.resampling_unit
        if verdict_counts:
            output["verdicts"] = verdict_counts
            output["cannot_assess"] = {
                class_key: asdict(UnassessedCount(counts["cannot-assess"], sum(counts.values())))
                for class_key, counts in verdict_counts.items()
            }
        print(json.dumps(output, indent=2))
        return

    if verdict_counts:
        print(format_table(format_verdict_rows(verdict_counts)), end="\n\n" if evaluation else "\n")
    if evaluation is None:
        return
    columns = {"Patch": evaluation.patch} if evaluation.patch else {}
    print(format_table(format_metric_rows(columns | {"Document": evaluation.document})))
    print(f"\nIn parentheses: 95% bootstrap intervals over {score_file.resampling_unit}.")
    if threshold is None:
        print("The equal-error threshold was fitted to these scores, so the rates are optimistic.")
    elif options.threshold is None and score_file.threshold_count > 1:
        print(f"The file has {score_file.threshold_count} thresholds. All rows use a common one.")
    if any(counts["cannot-assess"] for counts in verdict_counts.values()):
        print("The rates include every row with a score, even if its verdict is cannot-assess.")


def add_model_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="model file or run directory")
    parser.add_argument("--json", action="store_true", help="print all metadata as JSON")
    parser.set_defaults(run=run_model)


def run_model(options: Namespace) -> None:
    """Print a model's card or its metadata."""
    # Deferred, so that `patchid evaluate` does not import pydantic.
    from patchid_common.model.model_file import Model, format_model_card

    model = Model.load(options.model)
    if options.json:
        print(json.dumps({"id": model.id, **model.description.model_dump(mode="json")}, indent=2))
    else:
        print(format_model_card(model))
