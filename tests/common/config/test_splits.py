import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from patchid_common.config.splits import TEST, TRAIN, VALIDATION, SplitRule
from patchid_common.errors import PatchIDError


def create_cardholders(count):
    return [f"p{index}" for index in range(count)]


def assign_splits(rule, cardholders):
    return rule.assign_splits(cardholders, [""] * len(cardholders))


def select_draw(rule, cardholders, labels):
    splits = rule.assign_candidate_splits(cardholders, [""] * len(cardholders))
    masks = [(splits == split) & (labels == label) for split in range(3) for label in (0, 1)]
    photo_counts = np.stack(masks, -1).sum(2).reshape(*splits.shape[:2], 3, 2)
    return rule.select_balanced_draw(photo_counts.astype(float))


@given(st.integers(0, 10**6))
def test_balanced_draw_puts_both_classes_in_every_split(seed):
    cardholders, labels = create_cardholders(30), np.arange(30) % 2
    splits = assign_splits(select_draw(SplitRule(seed=seed), cardholders, labels), cardholders)
    assert len(set(zip(splits, labels, strict=True))) == 6


@given(st.lists(st.text(), min_size=2, max_size=20), st.integers(0, 99))
def test_split_is_independent_of_other_cardholders(cardholders, seed):
    rule = SplitRule(seed=seed, draw=seed % 7)
    expected = assign_splits(rule, cardholders).tolist()
    assert [assign_splits(rule, [cardholder])[0] for cardholder in cardholders] == expected


def test_folds_test_every_cardholder_once():
    cardholders, labels = create_cardholders(50), np.arange(50) % 2
    rules = [select_draw(SplitRule(folds=5, fold=fold), cardholders, labels) for fold in range(5)]
    is_tested = np.array([assign_splits(rule, cardholders) == TEST for rule in rules])
    assert (is_tested.sum(axis=0) == 1).all()


def test_splits_have_expected_fractions_and_depend_on_seed():
    cardholders = [str(index) for index in range(5000)]
    first, second = (assign_splits(SplitRule(seed=seed), cardholders) for seed in (0, 1))
    assert np.bincount(first) / 5000 == pytest.approx([0.64, 0.16, 0.2], abs=0.02)
    assert (first != second).mean() > 0.4


def test_manifest_split_overrides_hash():
    cardholders = [str(index) for index in range(100)]
    splits = SplitRule().assign_splits(cardholders, ["development"] * 80 + ["test"] * 20)
    assert set(splits[:80]) == {TRAIN, VALIDATION}
    assert set(splits[80:]) == {TEST}


@pytest.mark.parametrize(
    ("cardholders", "labels", "expected_code"),
    [("abcdef", [0] * 6, "class-missing"), ("aabb", [0, 1, 0, 1], "too-few-cardholders")],
)
def test_draw_selection_rejects_insufficient_data(cardholders, labels, expected_code):
    with pytest.raises(PatchIDError) as raised:
        select_draw(SplitRule(), list(cardholders), np.array(labels))
    assert raised.value.code == expected_code
