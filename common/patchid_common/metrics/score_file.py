"""The reader for score files: tables with the columns `label` and `score`."""

from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from statistics import median
from typing import Literal

import numpy as np

from patchid_common.arrays import IntArray
from patchid_common.config.labels import MAX_SPECIES, normalize_cardholder_id, parse_species
from patchid_common.errors import PatchIDError
from patchid_common.io.tables import (
    DecimalParser,
    InvalidCellError,
    create_row_error,
    format_rows,
    log_table_warning,
    normalize_identifier,
    read_table,
)
from patchid_common.metrics.evaluator import choose_round_threshold
from patchid_common.metrics.scores import CLASS_KEYS, VERDICTS, Scores

_REQUIRED_COLUMNS = ("label", "score")
_OPTIONAL_COLUMNS = ("attack", "document", "cardholder", "verdict", "threshold")
# The other columns that `patchid score --csv` writes.
_UNUSED_COLUMNS = (
    *("path", "reason", "patches", "synthetic", "code", "likely_attack", "corners", "model"),
    *("card_width", "blur", "glare", "brightness", "jpeg_quality", "masked_share"),
)


@dataclass(frozen=True)
class ScoreFile:
    """The parsed content of a score file."""

    scores: Scores
    resampling_unit: Literal["cardholders", "documents"]
    verdict_counts: dict[str, dict[str, int]]
    """Row counts by class and verdict. Empty if the file has no verdicts."""
    threshold: float | None
    """The threshold that the file states or that its verdicts imply."""
    threshold_count: int
    """The number of distinct values in the threshold column. Folds can have one each."""


def read_score_file(path: Path) -> ScoreFile:
    """Read a score file. Rows with the same `document` are the patches of one photo.

    `patchid score --csv` writes a verdict for every photo, but a label and a cardholder only where
    its input has them. So a row with a verdict is skipped if it has no label, and is resampled
    separately if it has no cardholder. Both are logged.

    Raises:
        PatchIDError: If a row is invalid or inconsistent with an earlier one, or none has a score.
    """
    parser = _ScoreParser()
    rows = read_table(path, _REQUIRED_COLUMNS, _OPTIONAL_COLUMNS, unused=_UNUSED_COLUMNS)
    for line_number, cells in rows:
        try:
            parser.add_row(line_number, cells)
        except InvalidCellError as error:
            raise create_row_error(path, line_number, str(error), code=error.code) from None
    return parser.create_score_file(path)


class _ScoreParser:
    """Validates and accumulates the rows of one score file."""

    def __init__(self) -> None:
        self._decimal_parser = DecimalParser()
        self._parse_number = self._decimal_parser.parse
        self._normalize_cardholder_id = cache(normalize_cardholder_id)
        self._scores: list[float] = []
        self._row_documents: list[int] = []
        # Keyed by document id, or by line number in a file without document ids.
        self._document_indices: dict[str | int, int] = {}
        # The species and the cardholder of each document.
        self._document_labels: list[tuple[str, str]] = []
        # Whether the first scored row has a document id, and a cardholder id.
        self._has_document_ids: bool | None = None
        self._has_cardholder_ids: bool | None = None
        self._unlabelled_rows: list[int] = []
        self._verdict_counts = {class_key: dict.fromkeys(VERDICTS, 0) for class_key in CLASS_KEYS}
        self._thresholds: set[float] = set()
        self._max_real_score, self._min_fake_score = -np.inf, np.inf

    def add_row(self, line_number: int, cells: list[str]) -> None:
        label, score_cell, attack, document, cardholder_cell, verdict_cell, threshold_cell = cells
        verdict = verdict_cell and _parse_verdict(verdict_cell)
        if verdict and not label and not attack:
            self._unlabelled_rows.append(line_number)
            return
        species = parse_species(label, attack)
        if verdict:
            self._verdict_counts[CLASS_KEYS[bool(species)]][verdict] += 1
            if verdict == "cannot-assess" and not score_cell:
                return
        self._scores.append(score := self._parse_number(score_cell))
        if threshold_cell:
            self._thresholds.add(self._parse_number(threshold_cell))
        if verdict == "real":
            self._max_real_score = max(self._max_real_score, score)
        elif verdict == "fake":
            self._min_fake_score = min(self._min_fake_score, score)

        cardholder = self._normalize_cardholder_id(cardholder_cell)
        has_document, has_cardholder = document != "", cardholder != ""
        if self._has_document_ids is None:
            self._has_document_ids, self._has_cardholder_ids = has_document, has_cardholder
        documents_differ = has_document != self._has_document_ids
        if documents_differ or (has_cardholder != self._has_cardholder_ids and not verdict):
            column = "document" if documents_differ else "cardholder"
            raise InvalidCellError(
                f"only some rows have a {column}. Fill the column in every row or in none.",
                code="column-incomplete",
            )
        document_count = len(self._document_labels)
        document_index = self._document_indices.setdefault(document or line_number, document_count)
        if document_index == document_count:
            self._document_labels.append((species, cardholder))
        elif self._document_labels[document_index] != (species, cardholder):
            raise InvalidCellError(
                f"document {document!r} has a different label, attack or cardholder in an earlier "
                "row. Use a unique document id for each photo.",
                code="document-inconsistent",
            )
        self._row_documents.append(document_index)

    def create_score_file(self, path: Path) -> ScoreFile:
        if self._unlabelled_rows:
            problem = f"skipped {format_rows(self._unlabelled_rows)} without a label."
            log_table_warning(path, problem, code="rows-unlabelled")
        has_verdicts = any(any(counts.values()) for counts in self._verdict_counts.values())
        if not self._scores and not has_verdicts:
            raise PatchIDError(
                f"{path} has no rows with a label and a score. Add one row per score.",
                code="scores-missing",
            )
        # With `1,234` and `999` in one file, the meaning of the comma decides their order.
        if self._decimal_parser.may_have_thousands_commas and any(
            score.is_integer() and abs(score) >= 10 for score in self._scores
        ):
            raise PatchIDError(
                f"{path} has scores such as 1,234 among whole numbers, so the comma could be a "
                "thousands separator. Remove it, or use a decimal point.",
                code="decimal-separator-ambiguous",
            )
        document_species = [species for species, _ in self._document_labels]
        # The leading "" makes bona fide group 0, even if the file has no bona fide row.
        group_names, groups = np.unique(["", *document_species], return_inverse=True)
        species_names = tuple(group_names[1:].tolist())
        if len(species_names) > MAX_SPECIES:
            raise PatchIDError(
                f"{path} has {len(species_names)} attack species (limit: {MAX_SPECIES}). "
                "The attack column must contain the attack type, such as print.",
                code="too-many-species",
            )
        cardholder_ids = [cardholder for _, cardholder in self._document_labels]
        has_cardholders = any(cardholder_ids)
        cardholders = np.arange(len(cardholder_ids))
        if has_cardholders:
            cardholders = _index_cardholders(path, cardholder_ids)
        documents = np.array(self._row_documents, dtype=np.int64)
        return ScoreFile(
            scores=Scores(
                np.array(self._scores),
                groups[1:][documents],
                species_names,
                cardholders[documents],
                documents if self._has_document_ids else None,
            ),
            resampling_unit="cardholders" if has_cardholders else "documents",
            verdict_counts=self._verdict_counts if has_verdicts else {},
            threshold=self._infer_threshold(),
            threshold_count=len(self._thresholds),
        )

    def _infer_threshold(self) -> float | None:
        """Return the stated threshold, or one that reproduces the verdicts, or the median.

        The verdicts take precedence, because a spreadsheet may have rounded the stated threshold.
        """
        if len(self._thresholds) == 1:
            (threshold,) = self._thresholds
            if self._max_real_score < threshold <= self._min_fake_score:
                return threshold
        if -np.inf < self._max_real_score < self._min_fake_score < np.inf:
            return choose_round_threshold(self._max_real_score, self._min_fake_score)
        return median(self._thresholds) if len(self._thresholds) > 1 else None


def _index_cardholders(path: Path, cardholder_ids: list[str]) -> IntArray:
    """Index the cardholders. Each document without an id gets a unique index."""
    indices = np.unique(cardholder_ids, return_inverse=True)[1]
    if missing_count := cardholder_ids.count(""):
        # The empty id sorts first, so its index is 0.
        indices[indices == 0] = indices.max() + 1 + np.arange(missing_count)
        indices -= 1
        problem = (
            f"{missing_count} document(s) have no cardholder, and each counts as a separate one. "
            "The intervals are too narrow if they share a cardholder."
        )
        log_table_warning(path, problem, code="cardholders-incomplete")
    return indices


@lru_cache(maxsize=64)
def _parse_verdict(cell: str) -> str:
    verdict = normalize_identifier(cell).replace(" ", "-").replace("_", "-")
    if verdict not in VERDICTS:
        raise InvalidCellError(
            f"{cell!r} is not a valid verdict. Choose from {', '.join(VERDICTS)}.",
            code="verdict-invalid",
        )
    return verdict
