import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from patchid_client.anonymization.fragments import select_fragments
from patchid_client.anonymization.ocr import TextLine

TEXTS = ["MORAVEKO", "ANNABELLE", "24.05.2001", "S85062422", "S85062422", "M", "MORAVEKO<<ANNA"]


def get_visible_characters(texts, drop_spaces=False):
    """Return the visible characters of each line. Line n spans y from n to n + 1."""
    lines = []
    for row, text in enumerate(texts):
        corners = np.array([[0, row], [len(text), row], [len(text), row + 1], [0, row + 1]], float)
        indices = [
            index for index, character in enumerate(text) if character != " " or not drop_spaces
        ]
        recognized_text = "".join(text[index] for index in indices)
        positions = (np.array(indices) + 0.5) / len(text)
        lines.append(TextLine(corners, recognized_text, positions, confidence=0.99))
    visible_characters = [""] * len(texts)
    for fragment in select_fragments(lines):
        (left, top), (right, _) = fragment.min(axis=0), fragment.max(axis=0)
        visible_characters[int(top)] += texts[int(top)][round(left) : round(right)]
    return visible_characters


@given(st.permutations(TEXTS))
def test_fragment_selection_is_independent_of_line_order(texts):
    assert sorted(filter(None, get_visible_characters(texts))) == ["5.", "62", "AB"]


def test_fragment_selection_skips_names_with_unrecognized_space():
    assert get_visible_characters(["ANNA MORAVEKO"], drop_spaces=True) == [""]
