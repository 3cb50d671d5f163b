"""Detects a misnamed table column by matching its header or values against the known columns.

Such a column is an error: ignoring it would change the result, and the match is only heuristic.
"""

import re
from collections.abc import Collection
from difflib import get_close_matches
from functools import lru_cache

_SYNONYMS = {
    "attack": {"species", "pai", "pais", "pa", "spoof", "spoofing", "fake", "forgery", "fraud"},
    "cardholder": {
        "holder", "subject", "person", "identity", "individual", "participant", "customer",
    },
    "document": {"doc"},
    "split": {"subset", "partition", "traintest"},
    "threshold": {"cutoff"},
}  # fmt: skip
_CATEGORY_WORDS = {"type", "subtype", "kind", "class", "category", "group"}
# Words that qualify a column name without changing what the column is.
_QUALIFIERS = {
    "id", "identifier", "uuid", "key", "ref", "reference", "no", "nr", "num", "number", "code",
    "name", "label", "method", "value", *_CATEGORY_WORDS,
    "data", "dataset", "set", "card", "presentation", "instrument", "decision", "true", "of", "the",
}  # fmt: skip
_MIN_FUZZY_NAME_LENGTH = 5

_SPLIT_WORDS = {
    "train": "train", "training": "train",
    "val": "validation", "valid": "validation", "validation": "validation",
    "test": "test", "testing": "test",
    # These name different splits in different datasets.
    "dev": "", "devel": "", "development": "", "eval": "", "evaluation": "", "holdout": "",
}  # fmt: skip
_SPLIT_QUALIFIER_PATTERN = re.compile("data|subset|set|split|partition")
_SPECIES_WORDS = {
    "print", "printed", "printout", "photocopy", "screen", "replay", "display", "mask",
    "composite", "recapture",
}  # fmt: skip
_MAX_SPECIES_WORDS = 3


@lru_cache(maxsize=1024)
def parse_split_name(cell: str) -> str | None:
    """Return the split in a cell such as `Training set`, "" if it is ambiguous, or else None."""
    return _SPLIT_WORDS.get(_SPLIT_QUALIFIER_PATTERN.sub("", "".join(_split_words(cell))))


def is_similar_name(header_cell: str, name: str) -> bool:
    """Return whether `header_cell`, such as `PAI species`, is another spelling of `name`."""
    terms = {name, *_SYNONYMS.get(name, ())}
    words = _split_words(re.sub(r"[(\[].*", "", header_cell))
    qualifiers = _QUALIFIERS - terms
    if name == "document":
        qualifiers -= _CATEGORY_WORDS  # A document type does not identify a photo.
    words = [word for word in words if qualifiers.isdisjoint([word, word.removesuffix("s")])]

    def is_term(word: str) -> bool:
        return any(
            word.startswith(term) and word.removeprefix(term) in {"", "s", *qualifiers}
            for term in terms
        )

    joined_words = "".join(words)
    if words and (all(map(is_term, words)) or is_term(joined_words)):
        return True
    is_typo = abs(len(joined_words) - len(name)) <= 1 and get_close_matches(
        joined_words, [name], cutoff=0.8
    )
    return bool(is_typo) and len(name) >= _MIN_FUZZY_NAME_LENGTH


def has_similar_values(header_cell: str, values: Collection[str], name: str) -> bool:
    """Return whether a column's distinct non-empty `values` are those of the column `name`."""
    if name == "split":
        splits = [split for split in map(parse_split_name, values) if split is not None]
        # On its own, a value such as `valid` or `dev` is more likely to mean something else.
        return 2 * len(splits) > len(values) and (len(splits) > 1 or splits == ["test"])
    if name == "attack" and {"likely", "predicted"}.isdisjoint(_split_words(header_cell)):
        species_count = sum(map(_is_species_name, values))
        return species_count > 0 and 3 * species_count >= len(values) > 1
    return False


def _is_species_name(cell: str) -> bool:
    words = _split_words(cell)
    is_path = any(character in cell for character in "./\\")
    return not is_path and len(words) <= _MAX_SPECIES_WORDS and bool(_SPECIES_WORDS & {*words})


def _split_words(text: str) -> list[str]:
    """Split at punctuation, whitespace and camel case, and fold the case."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).casefold())
