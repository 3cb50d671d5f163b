"""Personalizes a delivered model, and reports it on the site's test split beside a local baseline.

The report is never sent.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from patchid_client.node.runs import load_training_config
from patchid_client.node.site_directory import SiteDirectory
from patchid_client.training.dataset import FeatureDataset
from patchid_client.training.evaluation import count_augmented_test_errors
from patchid_client.training.personalization import (
    personalize_model,
    set_local_threshold,
    train_local_baseline,
)
from patchid_common.config.splits import TEST
from patchid_common.errors import PatchIDError
from patchid_common.io.console import escape_unprintable, format_table, logger
from patchid_common.io.files import write_atomically
from patchid_common.metrics.augmentations import compute_augmentation_rates
from patchid_common.metrics.evaluator import BootstrapEvaluator, count_cardholders_by_class
from patchid_common.metrics.formatting import format_augmentation_rows, format_rate
from patchid_common.metrics.intervals import compute_hoeffding_interval, count_effective_cardholders
from patchid_common.metrics.scores import Scores
from patchid_common.model.model_file import BEST_MODEL_FILE, MODEL_FILE, Model
from patchid_common.protocol.config import TrainingConfig

FIGURES_FILE = "figures.txt"
_WARNINGS_FILE = "warnings.txt"


def finalize_new_runs(site: SiteDirectory) -> Iterator[str]:
    """Finalize each run that has no report yet, and yield its report.

    A failure is logged and does not affect the other runs. The next call retries that run.
    """
    # The store may be read-only for the service. `erase` then records the models itself.
    with suppress(OSError):
        site.record_models()
    for run_directory in site.runs.list_directories():
        if (run_directory / FIGURES_FILE).exists():
            continue
        try:
            report = finalize_run(SiteDirectory(site.path), run_directory)
        except Exception as error:
            message = f"Failed to personalize the model in {run_directory}: {error}"
            logger.error(message, exc_info=not isinstance(error, PatchIDError | OSError))
            with suppress(OSError):
                write_atomically(run_directory / _WARNINGS_FILE, message.encode(errors="replace"))
        else:
            yield report


def get_run_warnings(run_directory: Path) -> list[str]:
    path = run_directory / _WARNINGS_FILE
    warnings = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    if not (run_directory / FIGURES_FILE).exists():
        warnings.append(
            "The site has not yet personalized this model or computed its local metrics."
        )
    return warnings


def finalize_run(site: SiteDirectory, run_directory: Path, max_bpcer: float | None = None) -> str:
    """Personalize the run's model, and write and return its report.

    Raises:
        PatchIDError: If `max_bpcer` cannot be met. The policy's limit only causes a warning.
    """
    with site.runs.lock:
        dataset, delivered = site.dataset, Model.load(run_directory)
        config = load_training_config(run_directory)
        config = config.model_copy(update={"copies": dataset.has_augmentations})
        if dataset.store.recipe != config.recipe:
            raise PatchIDError(
                f"The model in {run_directory} and the store have different recipes. Train again.",
                code="recipe-mismatch",
            )
        result = personalize_model(dataset, config, delivered, site.name)
        best, warnings = result.model, []
        action = "keeps the federated" if best is delivered else "personalized the"
        if (limit := site.policy.max_bpcer if max_bpcer is None else max_bpcer) is not None:
            try:
                best = set_local_threshold(dataset, config, best, site.name, limit)
            except PatchIDError as error:
                if max_bpcer is not None:
                    raise
                warnings.append(f"The policy's max_bpcer is NOT met. {error}")
        site.runs.save_best_model(run_directory, best)
        with suppress(OSError):
            site.record_models()
        notes = [f"This site {action} head: {result.reason}.", *warnings]
        notes.append(f"Use {run_directory / BEST_MODEL_FILE}, which is {best.id}.")
        text = f"{format_local_metrics(dataset, config, delivered, best)}\n\n{'\n'.join(notes)}"
        write_atomically(run_directory / _WARNINGS_FILE, "\n".join(warnings).encode())
        write_atomically(
            run_directory / FIGURES_FILE, f"{text}\n".encode(errors="backslashreplace")
        )
    return f"The federation's model, {delivered.id}: {run_directory / MODEL_FILE}\n\n{text}"


def format_local_metrics(
    dataset: FeatureDataset, config: TrainingConfig, delivered: Model, best: Model
) -> str:
    notices = list(map(escape_unprintable, best.description.get_notices()))
    if not dataset.get_split_photos(TEST, config.split):
        return "\n\n".join([*notices, "This site has no test cardholder, so it has no metrics."])
    models = {"Federated": delivered} | ({} if best is delivered else {"Personalized": best})
    baseline = train_local_baseline(dataset, config)
    heads = {name: model.head for name, model in models.items()}
    heads |= {} if baseline is None else {"Trained alone": baseline}
    patch_scores = dataset.compute_scores(TEST, config, np.stack(list(heads.values())))
    document_scores = [scores.fuse_patches() for scores in patch_scores]
    rows, documents = [["", *heads]], document_scores[0]
    if documents.groups.any() and not documents.groups.all():
        for title, level in (("Document", document_scores), ("Patch", patch_scores)):
            rates = (BootstrapEvaluator([(scores, None)]).compute_eer() for scores in level)
            rows.append([f"{title} EER", *map(format_rate, rates)])
    columns = [
        _format_error_rates(scores, model.description.threshold)
        for scores, model in zip(document_scores, models.values(), strict=False)
    ]
    padding = [""] * (len(heads) - len(models))
    rows += [[title, *(column[title] for column in columns), *padding] for title in columns[0]]
    note = (
        f"On this site's {len(np.unique(documents.cardholders))} test cardholders. "
        "In brackets: 95% intervals."
    )
    if baseline is None:
        note += " The site cannot train alone, since it lacks a class."
    augmented = compute_augmentation_rates(
        count_augmented_test_errors(dataset, config, best), count_cardholders_by_class(documents)
    )
    tables = [rows, format_augmentation_rows(augmented)] if augmented else [rows]
    if augmented and best is not delivered:
        note += " The augmentation rates are those of the personalized model."
    return "\n\n".join([*notices, *map(format_table, tables), note])


def _format_error_rates(documents: Scores, threshold: float) -> dict[str, str]:
    is_attack = documents.groups > 0
    is_error = (documents.values >= threshold) != is_attack
    return {
        title: format_rate(
            compute_hoeffding_interval(
                float(is_error[mask].mean()),
                count_effective_cardholders(documents.cardholders[mask]),
            )
        )
        for title, mask in (
            ("Bona fide photos rejected", ~is_attack),
            ("Attacks accepted", is_attack),
        )
        if mask.any()
    }
