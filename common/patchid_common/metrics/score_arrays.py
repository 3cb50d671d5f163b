"""`patchid.evaluate`: error rates from labels and scores in arrays."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from patchid_common.arrays import BoolArray, IntArray
from patchid_common.config.labels import MAX_SPECIES, UNSPECIFIED_SPECIES
from patchid_common.errors import PatchIDError
from patchid_common.metrics.evaluator import Evaluation, evaluate_scores
from patchid_common.metrics.scores import Scores

_NUMERIC_DTYPE_KINDS = "biuf"
_MISSING_VALUE_STRINGS = ("", "None", "nan", "<NA>", "NaT")
"""Missing values of Python, NumPy and pandas after conversion to `str`. NumPy applies this
conversion itself to a list such as `["ann", math.nan]`."""


def evaluate(
    attack: ArrayLike,
    scores: ArrayLike,
    *,
    photo: ArrayLike | None = None,
    cardholder: ArrayLike | None = None,
    species: ArrayLike | None = None,
    threshold: float | None = None,
) -> Evaluation:
    """Compute ISO/IEC 30107-3 error rates with 95% bootstrap intervals.

    All arrays are one-dimensional and of equal length. None, NaN and "" are missing values.

    Args:
        attack: True or 1 for an attack, and False or 0 for bona fide.
        scores: Finite scores. A high score indicates an attack.
        photo: Photo ids. If given, each row is a patch, and a photo's score is their mean.
        cardholder: Cardholder ids, which the bootstrap resamples. A photo without one counts as a
            separate cardholder, so the intervals are too narrow if such photos share a cardholder.
        species: The species of each attack. A missing species is reported as `unspecified`.
        threshold: The threshold for APCER and BPCER. The default is the equal-error threshold.

    Raises:
        PatchIDError: If an array has an invalid shape or value, one class has no scores, or the
            rows of one photo have different labels.
    """
    labels = np.asarray(attack)
    is_numeric = labels.dtype.kind in _NUMERIC_DTYPE_KINDS
    if labels.ndim != 1 or not is_numeric or not np.isin(labels, (0, 1)).all():
        raise PatchIDError(
            "`attack` must be a one-dimensional array of booleans, or of 0 and 1 (1 for attack).",
            code="label-invalid",
        )

    def convert_column(name: str, column: ArrayLike) -> NDArray[Any]:
        if (array := np.asarray(column)).shape != labels.shape:
            raise PatchIDError(
                f"`{name}` has shape {array.shape}, but `attack` has shape {labels.shape}.",
                code="shape-mismatch",
            )
        return array

    values = convert_column("scores", scores)
    is_numeric = values.dtype.kind in _NUMERIC_DTYPE_KINDS
    if not is_numeric or not np.isfinite(values).all() or not np.isfinite(threshold or 0):
        raise PatchIDError(
            "`scores` and `threshold` must be finite numbers.", code="number-invalid"
        )

    groups = labels.astype(np.int64)
    species_names: tuple[str, ...] = (UNSPECIFIED_SPECIES,)
    if species is not None:
        attack_species = convert_column("species", species)[groups > 0]
        species_names, species_indices = _encode_species(attack_species)
        groups[groups > 0] += species_indices

    photos = np.arange(len(labels))
    if photo is not None:
        photos = _encode_ids(convert_column("photo", photo), fallback_ids=photos)
    cardholders = photos
    if cardholder is not None:
        cardholders = _encode_ids(convert_column("cardholder", cardholder), fallback_ids=photos)
    first_rows = np.unique(photos, return_index=True)[1][photos]
    if (groups != groups[first_rows]).any() or (cardholders != cardholders[first_rows]).any():
        raise PatchIDError(
            "Rows with the same `photo` must have the same `attack`, `species` and `cardholder`.",
            code="document-inconsistent",
        )
    documents = None if photo is None else photos
    return evaluate_scores(
        Scores(values.astype(float), groups, species_names, cardholders, documents), threshold
    )


def _encode_species(species: NDArray[Any]) -> tuple[tuple[str, ...], IntArray]:
    """Return the sorted species names, and each row's index into them."""
    row_names = np.where(_find_missing(species), UNSPECIFIED_SPECIES, species.astype(str))
    names, indices = np.unique(row_names, return_inverse=True)
    if len(names) > MAX_SPECIES:
        raise PatchIDError(
            f"`species` has {len(names)} distinct values (limit: {MAX_SPECIES}). "
            "It must contain the attack type, such as print.",
            code="too-many-species",
        )
    return tuple(names.tolist()), indices


def _encode_ids(ids: NDArray[Any], fallback_ids: IntArray) -> IntArray:
    """Encode ids as consecutive integers. Rows without an id are grouped by `fallback_ids`."""
    ids = ids.astype(str) if ids.dtype == object else ids
    is_missing = _find_missing(ids)
    indices = np.empty(len(ids), np.int64)
    distinct_ids, indices[~is_missing] = np.unique(ids[~is_missing], return_inverse=True)
    fallback_indices = np.unique(fallback_ids[is_missing], return_inverse=True)[1]
    indices[is_missing] = len(distinct_ids) + fallback_indices
    return indices


def _find_missing(values: NDArray[Any]) -> BoolArray:
    if values.dtype.kind in _NUMERIC_DTYPE_KINDS:
        return np.asarray(np.isnan(values))
    return np.isin(values.astype(str, copy=False), _MISSING_VALUE_STRINGS)
