import math

import numpy as np
import pytest

from patchid_common.errors import PatchIDError
from patchid_common.metrics.score_arrays import evaluate

LABELS = [0, 1, 0, 1, 0, 1]
SCORES = [0.1, 0.9, 0.6, 0.4, 0.2, 0.8]


@pytest.mark.parametrize(
    "cardholders",
    [
        [7, 7, *[math.nan] * 4],
        ["ann", "ann", *[None] * 4],
        ["ann", "ann", *[math.nan] * 4],
        ["ann", "ann", *[""] * 4],
        np.array(["ann", "ann", math.nan, None, math.nan, None], dtype=object),
    ],
)
def test_missing_cardholders_are_distinct(cardholders):
    result = evaluate(LABELS, SCORES, cardholder=cardholders)
    assert result.document.cardholders == 5
    assert result == evaluate(LABELS, SCORES, cardholder=[0, 0, 1, 2, 3, 4])


def test_patches_of_photo_share_missing_cardholder():
    labels, scores, photos = (np.repeat(column, 2) for column in (LABELS, SCORES, range(6)))
    result = evaluate(labels, scores, photo=photos, cardholder=[None] * 12)
    assert result.patch.cardholders == result.document.cardholders == 6
    assert result == evaluate(labels, scores, photo=photos)


def test_rows_without_photo_id_are_distinct_photos():
    result = evaluate(LABELS, SCORES, photo=[0, 1, 0, 1, math.nan, math.nan])
    assert (result.document.bona_fide, result.document.attacks) == (2, 2)


@pytest.mark.parametrize("missing_value", [None, math.nan, ""])
def test_missing_species_is_unspecified(missing_value):
    species = [missing_value, "print", *[missing_value] * 4]
    apcer = evaluate(LABELS, SCORES, species=species, threshold=0.5).document.apcer
    assert {name: rate.value for name, rate in apcer.items()} == {"print": 0, "unspecified": 0.5}


@pytest.mark.parametrize(
    ("labels", "scores", "options", "expected_code"),
    [
        (["real", "fake"], [0, 1], {}, "label-invalid"),
        ([0, 2], [0, 1], {}, "label-invalid"),
        ([0, 1], [[0, 1], [1, 0]], {}, "shape-mismatch"),
        ([0, 1], [0, np.nan], {}, "number-invalid"),
        ([0, 1], [0, 1], {"photo": ["a", "a"]}, "document-inconsistent"),
        ([1, 1], [0, 1], {}, "class-missing"),
    ],
)
def test_evaluate_rejects_invalid_arrays(labels, scores, options, expected_code):
    with pytest.raises(PatchIDError) as raised:
        evaluate(labels, scores, **options)
    assert raised.value.code == expected_code


@pytest.mark.filterwarnings("error")
def test_evaluate_accepts_float32_scores():
    assert evaluate(LABELS, np.float32(SCORES), threshold=0.5).document.bpcer.value == 1 / 3
