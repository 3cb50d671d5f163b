"""Labelled scores, their fusion from patches to documents, and verdict counts."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from patchid_common.arrays import FloatArray, IntArray

Verdict = Literal["real", "fake", "cannot-assess"]
VERDICTS: tuple[str, ...] = get_args(Verdict)
CLASS_KEYS = ("bona_fide", "attack")


def sigmoid(logits: FloatArray) -> FloatArray:
    """Convert logits to scores in [0, 1], without overflow for large magnitudes."""
    exponentials = np.exp(-np.abs(logits))
    return np.asarray(np.where(logits < 0, exponentials, 1) / (1 + exponentials))


@dataclass(frozen=True)
class Scores:
    """Labelled scores, with one row per patch or per document. A high score indicates an attack."""

    values: FloatArray
    groups: IntArray
    """0 for bona fide, and otherwise 1 + the index into `species`."""
    species: tuple[str, ...]
    cardholders: IntArray
    documents: IntArray | None
    """The document index of each patch, or None if each row is a document."""

    def fuse_patches(self) -> "Scores":
        """Return one row per document, with the mean of its patch scores."""
        if self.documents is None:
            return self
        _, first_rows, document_indices = np.unique(
            self.documents, return_index=True, return_inverse=True
        )
        return Scores(
            fuse_patch_scores(self.values, document_indices),
            self.groups[first_rows],
            self.species,
            self.cardholders[first_rows],
            None,
        )


def fuse_patch_scores(patch_scores: FloatArray, document_indices: IntArray) -> FloatArray:
    """Return each document's mean patch score. The indices must be consecutive from 0."""
    patch_counts = np.bincount(document_indices)
    means = np.bincount(document_indices, patch_scores) / patch_counts
    # A second pass corrects the rounding error, which would break ties between documents.
    residuals = patch_scores - means[document_indices]
    return np.asarray(means + np.bincount(document_indices, residuals) / patch_counts)


@dataclass(frozen=True)
class UnassessedCount:
    """The number of cannot-assess verdicts among the photos of one class."""

    count: int
    photos: int


def sum_unassessed_counts(*fold_counts: FloatArray | None) -> dict[str, UnassessedCount]:
    """Sum counts with shape [class, (unassessed, total)] over the folds that are not None."""
    available_counts = [counts for counts in fold_counts if counts is not None]
    if not available_counts:
        return {}
    totals = np.sum(available_counts, axis=0).tolist()
    return {
        class_key: UnassessedCount(round(count), round(photo_count))
        for class_key, (count, photo_count) in zip(CLASS_KEYS, totals, strict=True)
    }


def describe_unassessed(counts_by_class: dict[str, UnassessedCount]) -> str:
    """Summarize the cannot-assess rate of each class in a sentence. No counts give ""."""
    phrases = (
        f"{unassessed.count} of {unassessed.photos} {class_key.replace('_', ' ')} photos "
        f"({unassessed.count / max(unassessed.photos, 1):.1%})"
        for class_key, unassessed in counts_by_class.items()
    )
    return f"The verdict is cannot-assess for {' and '.join(phrases)}." if counts_by_class else ""
