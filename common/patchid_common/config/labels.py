"""Parsing of class labels, attack species and cardholder ids, and the augmentation types."""

import re
from functools import lru_cache

from patchid_common.io.tables import InvalidCellError, is_not_available, normalize_identifier

UNSPECIFIED_SPECIES = "unspecified"
OTHER_SPECIES = "other species"
"""The group for attacks whose species is not one of the training run's named species."""
MAX_SPECIES = 100
STANDARD_SPECIES = ("print", "print-colour", "print-glossy", "print-grey", "screen")
AUGMENTATION_TYPES = ("resized", "blurred", "relit", "recompressed", "mixed")
"""Feature stores record indices into this tuple, so new types must be appended."""

_BONA_FIDE_LABELS = {"real", "bonafide", "genuine", "authentic", "original", "live"}
_ATTACK_LABELS = {
    "fake", "attack", "spoof", "forged", "forgery", "counterfeit", "presentationattack",
}  # fmt: skip
_MISSING_VALUES = {"", "no", "none", "na", "nan", "null"}
_MISSING_ID_PATTERN = re.compile(r"nan|n/a|null|none|unknown|[-?]*|#(n/a|[a-z/0]+[!?])")
_INTEGER_PATTERN = re.compile(r"(\d{1,3}(?:[ ,.']\d{3})+|\d+)(?:[.,]0)?")
_SCIENTIFIC_NOTATION_PATTERN = re.compile(r"\d([.,]\d+)?e\+\d+")


def parse_label(label: str) -> bool | None:
    """Return True for an attack label, False for a bona fide label, and None for other text.

    Numeric labels give None, because tools disagree on which class 1 denotes.
    """
    token = _normalize_token(label)
    return token in _ATTACK_LABELS if token in _ATTACK_LABELS | _BONA_FIDE_LABELS else None


@lru_cache(maxsize=1024)
def parse_species(label: str, attack: str) -> str:
    """Return the attack species from a row's `label` and `attack` cells, or "" for bona fide.

    Raises:
        InvalidCellError: If `label` is unknown, a bona fide row names an attack species, or the
            species of an attack is `#N/A`.
    """
    is_attack = parse_label(label)
    if is_attack is None:
        raise InvalidCellError(
            f"{label!r} is not a valid label. Use real or fake.", code="label-invalid"
        )
    if is_not_available(attack):
        if is_attack:
            raise InvalidCellError(
                f"the attack cell contains the spreadsheet error {attack}. Enter the species.",
                code="cell-error",
            )
        return ""
    attack_token = _normalize_token(attack)
    if is_attack:
        is_missing = attack_token in _MISSING_VALUES
        return UNSPECIFIED_SPECIES if is_missing else normalize_identifier(attack)
    if attack_token not in _MISSING_VALUES | _BONA_FIDE_LABELS:
        raise InvalidCellError(
            f"the label {label!r} conflicts with the attack {attack!r}. Correct one of them.",
            code="label-conflict",
        )
    return ""


def normalize_cardholder_id(cell: str) -> str:
    """Return the canonical form of a cardholder id, or "" if it is missing.

    The id determines the split, so two forms of one id could leak a cardholder across splits.

    Raises:
        InvalidCellError: If a spreadsheet converted the id to scientific notation.
    """
    text = normalize_identifier(cell)
    if _SCIENTIFIC_NOTATION_PATTERN.fullmatch(text):
        raise InvalidCellError(
            f"the cardholder id {cell!r} was rounded by a spreadsheet. Format the column as text "
            "and enter the ids again.",
            code="cardholder-id-rounded",
        )
    if match := _INTEGER_PATTERN.fullmatch(text):
        return re.sub(r"\D", "", match[1]).lstrip("0") or "0"
    return "" if _MISSING_ID_PATTERN.fullmatch(text) else text


def _normalize_token(text: str) -> str:
    return "".join(filter(str.isalnum, normalize_identifier(text)))
