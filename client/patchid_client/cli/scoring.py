"""`patchid score` and `patchid serve`."""

import csv
import json
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from patchid_client.datasets.entries import ManifestEntry
from patchid_client.datasets.inputs import (
    PhotoOptions,
    assign_png_names,
    rename_relative_to_common_root,
)
from patchid_client.inference.batch import create_not_found_error, score_sources
from patchid_client.inference.site_defaults import read_site_zones, resolve_model_path
from patchid_client.node.policy import resolve_store_directory
from patchid_client.serving.settings import ServiceSettings, is_loopback
from patchid_common.config.splits import SPLIT_NAMES
from patchid_common.io.console import configure_logging, escape_unprintable, logger
from patchid_common.io.files import (
    create_private_directory,
    require_empty_directory,
    write_atomically,
)
from patchid_common.io.tables import escape_formula, parse_fraction
from patchid_common.io.web import create_listening_socket, get_expiry_warning
from patchid_common.metrics.formatting import format_unless_noisy
from patchid_common.model.model_file import BEST_MODEL_FILE, MODEL_FILE, Model
from patchid_common.model.verdict import CaptureSummary, Result, VerdictClassifier

if TYPE_CHECKING:
    from PIL import Image

MAX_NAME_COLUMN_WIDTH = 60

type ResultPrinter = Callable[[ManifestEntry, Result], None]
"""Prints one result and flushes, so that output streams while the batch is scored."""


def add_score_arguments(parser: ArgumentParser) -> None:
    _add_model_arguments(parser)
    parser.add_argument(
        "photos",
        type=Path,
        nargs="+",
        metavar="PHOTO",
        help="photos, directories or manifests, or one feature store",
    )
    output_format = parser.add_mutually_exclusive_group()
    output_format.add_argument(
        "--json", action="store_true", help="print one line of JSON per photo"
    )
    output_format.add_argument(
        "--csv", action="store_true", help="print CSV, including the input's labels"
    )
    parser.add_argument(
        "--heatmap",
        type=Path,
        metavar="DIR",
        help="write a heatmap of each photo's patch scores to this new or empty directory",
    )
    parser.add_argument(
        "--split", choices=SPLIT_NAMES, help="score only this split of a feature store"
    )
    parser.set_defaults(run=run_score)


def add_serve_arguments(parser: ArgumentParser) -> None:
    _add_model_arguments(parser, exclude=("ray",))
    ServiceSettings.add_arguments(parser)
    parser.set_defaults(run=run_serve)


def _add_model_arguments(parser: ArgumentParser, *, exclude: tuple[str, ...] = ()) -> None:
    parser.add_argument(
        "model", type=Path, metavar="MODEL", help="model file, run directory or site directory"
    )
    parser.add_argument(
        "--max-bpcer",
        type=parse_fraction,
        metavar="RATE",
        help="select the threshold that classifies at most this fraction of bona fide photos as "
        "fake, such as 1%%",
    )
    parser.add_argument(
        "--threshold",
        type=float,
        help="classify scores at or above this value as fake (default: the model's threshold)",
    )
    parser.add_argument(
        "--early",
        action="store_true",
        help="stop extracting features once the verdict is decided: faster, with an approximate "
        "score",
    )
    PhotoOptions.add_arguments(parser, exclude=("distinct_cardholders", *exclude))


def run_score(options: Namespace) -> None:
    """Score and print each photo. Missing paths fail the command after the rest are scored."""
    missing_paths = [path for path in options.photos if not os.path.lexists(path)]
    if missing_paths == options.photos:
        raise create_not_found_error(missing_paths)
    if options.heatmap:
        require_empty_directory(options.heatmap)
    classifier = _load_classifier(options)
    entries, results = score_sources(
        classifier,
        [resolve_store_directory(path) for path in options.photos],
        PhotoOptions.from_options(vars(options)),
        site_zones=[] if options.zones else read_site_zones(options.model),
        split=options.split,
        heatmap=bool(options.heatmap),
        # On a terminal, the result lines already show the progress.
        show_progress=not sys.stdout.isatty(),
    )
    print_result = _select_printer(options, entries, classifier.model)
    heatmap_names = (
        assign_png_names(rename_relative_to_common_root(entries)) if options.heatmap else []
    )
    for index, (entry, result) in enumerate(zip(entries, results, strict=True)):
        if result.heatmap:
            _write_heatmap(result.heatmap, options.heatmap, heatmap_names[index])
        print_result(entry, result)
    if missing_paths:
        raise create_not_found_error(missing_paths)


def run_serve(options: Namespace) -> None:
    """Run the HTTP service until it is interrupted."""
    settings = ServiceSettings.from_options(vars(options))
    token = settings.read_token()
    settings.validate_certificate()
    configure_logging(timestamps=True)
    if settings.certificate and (warning := get_expiry_warning(settings.certificate.read_bytes())):
        logger.warning(warning)
    with create_listening_socket(settings.host, settings.port) as listener:
        classifier = _load_classifier(options)
        # Imported after validation, because loading torch takes seconds.
        import uvicorn

        from patchid_client.inference.detector import Detector
        from patchid_client.serving.service import create_app

        detector = Detector(
            classifier,
            PhotoOptions.from_options(vars(options)),
            site_zones=[] if options.zones else read_site_zones(options.model),
        )
        config = uvicorn.Config(
            create_app(detector, settings, token),
            ssl_certfile=settings.certificate,
            ssl_keyfile=settings.private_key,
            log_config=None,  # The default one closes every logging handler of the process.
            log_level="warning",
            server_header=False,
            ws="none",
        )
        scheme = "https" if settings.uses_tls else "http"
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        logger.info(f"Model {detector.model.id}")
        logger.info(f"Serving on {scheme}://{host}:{listener.getsockname()[1]}")
        if not settings.uses_tls and not is_loopback(settings.host):
            logger.warning("Connections are not encrypted. Use --certificate or a TLS proxy.")
        uvicorn.Server(config).run([listener])


def _load_classifier(options: Namespace) -> VerdictClassifier:
    """Load the model at the requested operating point, and log its notices."""
    model = Model.load(resolve_model_path(options.model))
    classifier = VerdictClassifier.from_operating_point(
        model, max_bpcer=options.max_bpcer, threshold=options.threshold, early=options.early
    )
    for notice in model.description.get_notices():
        logger.warning(notice)
    best_model_path = options.model / BEST_MODEL_FILE
    if best_model_path.exists() and best_model_path.resolve().name != MODEL_FILE:
        logger.warning(f"Using the federated model. The personalized model is {best_model_path}")
    if options.max_bpcer is not None:
        curve = model.description.validation.curve
        apcer = {threshold: apcer for threshold, apcer, _ in curve}[classifier.threshold]
        apcer_text = format_unless_noisy(f"{apcer:.1%}", model.description.validation.noise)
        logger.info(f"Validation APCER at threshold {classifier.threshold}: {apcer_text}.")
    return classifier


def _write_heatmap(heatmap: Image.Image, output_directory: Path, name: str) -> None:
    # Imported here so that scoring a feature store does not load the image codecs.
    from patchid_client.imaging.decoding import encode_png

    create_private_directory(output_directory)
    output_path = output_directory / name
    output_path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(output_path, encode_png(heatmap))


def _select_printer(
    options: Namespace, entries: Sequence[ManifestEntry], model: Model
) -> ResultPrinter:
    if options.json:
        return _print_json_line
    if options.csv:
        return _create_csv_printer(include_labels=any(entry.is_labelled for entry in entries))
    return _create_table_printer(entries, model)


def _print_json_line(entry: ManifestEntry, result: Result) -> None:
    print(json.dumps({"path": entry.name, **result.to_dict()}), flush=True)


def _create_table_printer(entries: Sequence[ManifestEntry], model: Model) -> ResultPrinter:
    """Print the table's header, and return a function that prints a row."""
    max_name_length = max(len(escape_unprintable(entry.name)) for entry in entries)
    name_width = min(max_name_length, MAX_NAME_COLUMN_WIDTH)

    def print_row(name: str, verdict: str, score: str, reason: str) -> None:
        line = f"{name:{name_width}}   {verdict:19}   {score:5}   {reason}"
        print(escape_unprintable(line), flush=True)

    def print_result(entry: ManifestEntry, result: Result) -> None:
        score = "" if result.score is None else f"{result.score:.3f}"
        print_row(entry.name, result.verdict, score, result.reason)

    verdict_header = "Verdict (synthetic)" if model.description.synthetic else "Verdict"
    print_row("Photo", verdict_header, "Score", f"Reason (model {model.id})")
    return print_result


def _create_csv_printer(*, include_labels: bool) -> ResultPrinter:
    """Return a CSV printer. With labels, its output is a score file for `patchid evaluate`."""
    writer, is_header_written = csv.writer(sys.stdout, lineterminator="\n"), False

    def print_result(entry: ManifestEntry, result: Result) -> None:
        nonlocal is_header_written
        row = _build_csv_row(entry, result, include_labels)
        if not is_header_written:
            writer.writerow(row.keys())
            is_header_written = True
        writer.writerow(
            escape_formula(escape_unprintable(value)) if isinstance(value, str) else value
            for value in row.values()
        )
        sys.stdout.flush()

    return print_result


def _build_csv_row(entry: ManifestEntry, result: Result, include_labels: bool) -> dict[str, Any]:
    row = {"path": entry.name, **result.to_dict()}
    corners, capture = row.pop("corners") or (), row.pop("capture")
    trailing_columns = {
        "code": row.pop("code"),
        # In a score file, the `attack` column is the ground-truth species.
        "likely_attack": row.pop("attack"),
        "corners": " ".join(str(coordinate) for corner in corners for coordinate in corner),
        **(capture or dict.fromkeys(field.name for field in fields(CaptureSummary))),
        "model": row.pop("model"),
    }
    if include_labels:
        row["label"] = ("fake" if entry.labels.is_attack else "real") if entry.is_labelled else ""
        row |= {"attack": entry.labels.species, "cardholder": entry.labels.cardholder}
    return row | trailing_columns
