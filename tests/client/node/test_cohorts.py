"""No linear combination of a site's releases isolates fewer cardholders than a group."""

from collections import Counter
from itertools import batched, combinations, permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from patchid_client.node.cohorts import Candidate, CohortLimits, Group, update_cohorts
from patchid_common.config.splits import TEST, TRAIN

LIMITS = CohortLimits(group_size=5, cohort_size=10)
BONA_FIDE, SCREEN = Group(TRAIN, "", True), Group(TRAIN, "screen", True)


class Site:
    def __init__(self, limits=LIMITS):
        self.limits, self.members, self.candidates = limits, {}, {}

    def add_photos(self, cardholders, group=BONA_FIDE, photo_count=1):
        for cardholder in cardholders:
            for index in range(photo_count):
                photo_id = f"{cardholder} {group.label} {index}".encode()
                self.candidates[photo_id] = Candidate(group, str(cardholder))

    def erase_cardholder(self, cardholder):
        items = self.candidates.items()
        self.candidates = {key: row for key, row in items if row.cardholder != str(cardholder)}

    def release_photos(self):
        """Return the photo count of each group and cardholder in the next training."""
        self.members |= update_cohorts(self.members, self.candidates, self.limits)
        return Counter(self.candidates[key] for key, row in self.members.items() if row.is_active)


def test_small_group_is_withheld_until_it_is_large_enough():
    site = Site()
    site.add_photos(range(20))
    site.add_photos(range(4), SCREEN)
    assert {row.group for row in site.release_photos()} == {BONA_FIDE}
    site.add_photos(range(4, 10), SCREEN)
    assert len(site.release_photos()) == 30


def test_additions_wait_for_full_cohort():
    site = Site()
    site.add_photos(range(20))
    first = site.release_photos()
    site.add_photos(range(20, 29))
    assert site.release_photos() == first
    site.add_photos([29])
    assert len(site.release_photos()) == 30


@pytest.mark.parametrize(("size", "expected"), [(14, 0), (30, 20), (1000, 990)])
def test_erasure_is_immediate_and_withholds_one_cohort(size, expected):
    site = Site()
    site.add_photos(range(size))
    site.release_photos()
    site.erase_cardholder(0)
    assert len(site.release_photos()) == len(site.release_photos()) == expected


def test_withheld_cardholders_never_return():
    site = Site()
    site.add_photos(range(30))
    site.release_photos()
    site.erase_cardholder(0)
    site.release_photos()
    site.add_photos(range(30, 40))
    assert len(site.release_photos()) == 30


@pytest.mark.parametrize(("changed_count", "expected"), [(1, 20), (10, 30), (28, 20), (30, 30)])
@pytest.mark.parametrize("change", [{"version": b"new"}, {"group": SCREEN}])
def test_refresh_or_relabelling_of_few_cardholders_withholds_them(change, changed_count, expected):
    site = Site()
    site.add_photos(range(30))
    site.release_photos()
    for photo_id in list(site.candidates)[:changed_count]:
        site.candidates[photo_id] = site.candidates[photo_id]._replace(**change)
    site.add_photos([30])
    assert len(site.release_photos()) == len(site.release_photos()) == expected


def test_frequent_cardholder_does_not_accumulate_photos_across_cohorts():
    site = Site()
    for month in range(30):
        site.add_photos(range(1 + 15 * month, 16 + 15 * month))
        site.add_photos([0], photo_count=5 * month)
        counts = np.array(list(site.release_photos().values()))
    assert counts.max() / np.linalg.norm(counts) <= 0.25


def test_photo_count_of_dominant_cardholder_is_capped():
    site = Site()
    site.add_photos(range(1, 20), photo_count=2)
    site.add_photos([0], photo_count=100)
    counts = np.array(list(site.release_photos().values()))
    assert (len(counts), counts.min()) == (20, 2)
    assert counts.max() / np.linalg.norm(counts) <= 0.5


def test_evaluation_photos_change_in_groups():
    site, group = Site(), Group(TEST, "", False)
    site.add_photos(range(3), group)
    assert len(site.release_photos()) == 3
    site.add_photos(range(3, 7), group)
    assert len(site.release_photos()) == 3
    site.add_photos([7], group)
    assert len(site.release_photos()) == 8


ACTIONS = st.tuples(
    st.sampled_from(["add", "erase", "relabel"]), st.integers(0, 25), st.integers(1, 12)
)


@given(st.lists(ACTIONS, min_size=2, max_size=10))
def test_no_combination_of_releases_isolates_two_cardholders(actions):
    site, rows = Site(CohortLimits(group_size=3, cohort_size=4)), []
    site.add_photos(range(12))
    for action, start, count in [("add", 0, 0), *actions]:
        if action == "add":
            site.add_photos(range(start, start + count), [BONA_FIDE, SCREEN][count % 2])
        elif action == "erase":
            site.erase_cardholder(start)
        elif (photo_id := f"{start}  0".encode()) in site.candidates:
            site.candidates[photo_id] = Candidate(SCREEN, str(start))
        site.release_photos()
        for group in (BONA_FIDE, SCREEN):
            members = site.members.items()
            rows.append({key for key, row in members if row.is_active and row.group == group})
        assert rows[-1] | rows[-2] <= site.candidates.keys()
    # A server can separate the photos that left from those that entered, between any two releases.
    releases = [bona_fide | screen for bona_fide, screen in batched(rows, 2, strict=True)]
    rows += [first - second for first, second in permutations(releases, 2)]
    photo_ids = sorted(site.members)
    matrix = np.array([[key in row for key in photo_ids] for row in rows], float)
    owners, rank = np.array([key.split()[0] for key in photo_ids]), np.linalg.matrix_rank(matrix)
    # A combination that is zero outside two cardholders' photos would lower the rank without them.
    for pair in combinations(set(owners), 2):
        assert np.linalg.matrix_rank(matrix[:, ~np.isin(owners, pair)]) == rank
