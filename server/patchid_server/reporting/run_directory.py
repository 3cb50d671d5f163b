"""The run directory: the model, the results, the report and, for a simulation, the test scores."""

import hashlib
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from patchid_common.errors import PatchIDError
from patchid_common.io.console import logger
from patchid_common.io.files import write_atomically
from patchid_common.io.web import render_page
from patchid_common.metrics.formatting import format_augmentation_rows
from patchid_common.model.model_file import MODEL_FILE, Model
from patchid_server.algorithms.registry import ALGORITHMS
from patchid_server.reporting import charts, comparison, summary, tables
from patchid_server.reporting.results import Results

RESULTS_FILE = "results.json"
REPORT_FILE = "report.html"
_BUILTIN_METHODS = ("federated", "centralized", *ALGORITHMS)


def serialize_run(model: Model, results: Results, scores: Mapping[str, bytes]) -> dict[str, bytes]:
    """Return the contents of a run directory by file name. `scores` has one CSV per method."""
    return {
        **{_get_score_file_name(method): content for method, content in scores.items()},
        MODEL_FILE: model.to_bytes(),
        REPORT_FILE: render_report(results),
        RESULTS_FILE: results.model_dump_json(indent=1).encode(),
    }


def write_run(run_directory: Path, files: Mapping[str, bytes]) -> None:
    """Write the output of `serialize_run`. The results file is last, and marks the run complete."""
    run_directory.mkdir(parents=True, exist_ok=True)
    _back_up_existing_run(run_directory, files[MODEL_FILE])
    results_path, stale_methods = run_directory / RESULTS_FILE, list(_BUILTIN_METHODS)
    with suppress(OSError, ValidationError):
        stale_methods += Results.model_validate_json(results_path.read_bytes()).methods
    results_path.unlink(missing_ok=True)
    # Score files of an earlier run would be mistaken for this run's.
    for method in stale_methods:
        (run_directory / _get_score_file_name(method)).unlink(missing_ok=True)
    for file_name in sorted(files, key=RESULTS_FILE.__eq__):
        write_atomically(run_directory / file_name, files[file_name])


def render_report(results: Results) -> bytes:
    """Render the HTML report. The template calls the functions of these modules by name."""
    return render_page(
        "patchid_server",
        "report.html",
        results=results,
        charts=charts,
        comparison=comparison,
        summary=summary,
        tables=tables,
        format_augmentation_rows=format_augmentation_rows,
    )


def _get_score_file_name(method: str) -> str:
    if method not in _BUILTIN_METHODS:
        # Without a prefix, FedAdam and fedadam would collide on a case-insensitive file system.
        method = "flower-" + re.sub(r"[^\w.=-]+", "-", method).strip("-")
    return f"scores-{method}.csv"


def _back_up_existing_run(run_directory: Path, new_model_bytes: bytes) -> None:
    """If the directory contains a different model, back it up with its results and report."""
    model_path = run_directory / MODEL_FILE
    if not model_path.is_file() or (model_bytes := model_path.read_bytes()) == new_model_bytes:
        return
    try:
        backup_name = Model.load(model_path).id
    except PatchIDError:
        backup_name = f"unreadable-{hashlib.sha256(model_bytes).hexdigest()[:12]}"
    backup_directory = run_directory / "earlier" / backup_name
    backup_directory.mkdir(parents=True, exist_ok=True)
    for file_name in (MODEL_FILE, RESULTS_FILE, REPORT_FILE):
        if (path := run_directory / file_name).is_file():
            write_atomically(backup_directory / file_name, path.read_bytes())
    logger.info(f"Moved the existing model in {run_directory} to {backup_directory}")
