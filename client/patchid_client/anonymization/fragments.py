"""Pseudo-anonymization: selection of the text fragments that remain visible.

Names cannot be distinguished from other words without the card's layout. Letters therefore remain
visible in only one word per card, so that parts of the given name and the surname never appear
together. Each number keeps a few digits. The selection is deterministic, because random fragments
from several photos of one card could be combined.
"""

import re
from collections.abc import Sequence

import numpy as np

from patchid_client.anonymization.ocr import TextLine
from patchid_client.imaging.geometry import UNIT_SQUARE, compute_homography, transform_points
from patchid_common.arrays import FloatArray

FRAGMENT_LENGTH_CHARACTERS = 2
MIN_CONFIDENCE = 0.9
MIN_MRZ_LENGTH_CHARACTERS = 26
"""A word of this length is assumed to be a line of the machine-readable zone (MRZ)."""
# Only long fields yield a fragment, so that it is a small fraction of the field even if an adjacent
# character is partly visible.
_NUMBER_PATTERN = re.compile(r"\d(?:[ ./-]?\d){7,}")
_WORD_PATTERN = re.compile(r"[^\W\d_]{7,}")


def select_fragments(lines: Sequence[TextLine]) -> list[FloatArray]:
    """Return the quadrilateral of each fragment that remains visible, in photo coordinates."""
    # The MRZ repeats every field, so its fragments could extend those of other lines.
    eligible_lines = [
        line for line in lines if line.confidence > MIN_CONFIDENCE and not _is_mrz_line(line.text)
    ]
    numbers = {
        match[0]: (line, match)
        for line in eligible_lines
        for match in _NUMBER_PATTERN.finditer(line.text)
    }
    words = [
        (line, match) for line in eligible_lines for match in _WORD_PATTERN.finditer(line.text)
    ]
    words.sort(key=lambda word: (len(word[1][0]), word[1][0]))
    return [
        _locate_fragment(line, match)
        for line, match in (*numbers.values(), *words[-1:])
        if not _has_unrecognized_space(line, match)
    ]


def _is_mrz_line(text: str) -> bool:
    return "<" in text or any(len(word) >= MIN_MRZ_LENGTH_CHARACTERS for word in text.split())


def _has_unrecognized_space(line: TextLine, match: re.Match[str]) -> bool:
    """Return whether a word has a wide gap, and so may be a given name joined to a surname."""
    spacings = np.diff(line.positions[match.start() : match.end()])
    return bool(_WORD_PATTERN.fullmatch(match[0]) and spacings.max() > 1.7 * np.median(spacings))


def _locate_fragment(line: TextLine, match: re.Match[str]) -> FloatArray:
    """Return the quadrilateral around the middle characters of `match`."""
    start_index = (match.start() + match.end() - FRAGMENT_LENGTH_CHARACTERS) // 2
    boundaries = (line.positions[:-1] + line.positions[1:]) / 2
    left = boundaries[start_index - 1]
    right = boundaries[start_index + FRAGMENT_LENGTH_CHARACTERS - 1]
    box = np.array([[left, 0.15], [right, 0.15], [right, 0.85], [left, 0.85]])
    return transform_points(box, compute_homography(UNIT_SQUARE, line.corners))
