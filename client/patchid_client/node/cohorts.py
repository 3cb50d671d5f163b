"""Decides which photos a site's exact replies cover, so that no two trainings differ by one person.

Photos are released in cohorts. A group, such as the training photos of one species, is omitted
until enough cardholders are waiting. When released photos are erased, relabelled or embedded again,
their cohort is split into parts that each have enough cardholders, and one part is withheld. So
every difference between a site's replies consists of whole parts.

A withheld photo is never released again. Second moments are positive semidefinite, so a server can
separate the photos that left a sum from those that entered it. If the cardholders who were withheld
with an erased one returned, that would isolate the erased one.
"""

import hashlib
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import NamedTuple

from patchid_client.training.dataset import FeatureDataset, assign_splits
from patchid_common.config.labels import OTHER_SPECIES
from patchid_common.config.splits import TRAIN
from patchid_common.protocol.federation_file import FederationFile

MIN_EFFECTIVE_FRACTION = 0.8
"""Training photos must have sum(n**2) >= this * group size * max(n)**2, for counts n per
cardholder. Their mean then has a cosine of at most 0.5 with one of five uncorrelated people."""
SITE_FRACTION_PER_COHORT, MAX_COHORT_FACTOR = 0.2, 4
"""A large site adds larger cohorts, up to this multiple of the minimum."""


class Group(NamedTuple):
    """Photos that a reply can sum separately from all others."""

    split: int
    label: str
    has_augmentations: bool


class Candidate(NamedTuple):
    """A photo in the store."""

    group: Group
    cardholder: str
    version: bytes = b""
    """A keyed hash that changes with the photo's features."""


class Member(NamedTuple):
    """The ledger's record of a photo that was released. It contains no cardholder id."""

    group: Group
    cohort: int
    """0 is the site's first release."""
    cardholder_index: int
    """Within the cohort and group."""
    version: bytes
    is_active: bool = True


@dataclass(frozen=True)
class CohortLimits:
    """Minimum cardholder counts."""

    group_size: int
    """The minimum for one group of training photos, and for a change of the evaluation photos."""
    cohort_size: int
    """The minimum for a change of the training photos."""


type _PhotoIds = list[bytes]
"""One cardholder's photos in one group."""


def identify_photos(
    dataset: FeatureDataset, federation: FederationFile, secret: bytes
) -> dict[bytes, Candidate]:
    """Map a keyed hash of each photo's pixels and split to a candidate, in the dataset's order."""

    def compute_hash(*values: object) -> bytes:
        return hashlib.blake2b(repr(values).encode(), digest_size=16, key=secret).digest()

    splits = assign_splits([photo.labels for photo in dataset.photos], federation.split)
    candidates, occurrences = {}, Counter[str]()
    for photo, split in zip(dataset.photos, splits.tolist(), strict=True):
        species, digest = photo.labels.species, photo.metadata.digest
        label = species if not species or species in federation.species else OTHER_SPECIES
        version = compute_hash(dataset.store.get_feature_checksum(photo), label)
        # Evaluation groups are whole classes, so the version also encodes their species.
        group = Group(split, "attack" if label else "", False)
        if split == TRAIN:
            group = Group(split, label, photo.has_augmentations)
        occurrences[digest] += 1
        photo_id = compute_hash(digest, occurrences[digest], split)
        candidates[photo_id] = Candidate(group, photo.labels.cardholder, version)
    return candidates


def update_cohorts(
    members: Mapping[bytes, Member], candidates: Mapping[bytes, Candidate], limits: CohortLimits
) -> dict[bytes, Member]:
    """Return the records that change, given the ledger's records and the store's photos."""
    cohorts: dict[tuple[int, Group], dict[int, _PhotoIds]] = defaultdict(lambda: defaultdict(list))
    # Sorting by keyed hash makes the choice of withheld cardholders unpredictable.
    for photo_id, member in sorted(members.items()):
        if member.is_active:
            cohorts[member.cohort, member.group][member.cardholder_index].append(photo_id)
    new_cohorts = count(max((member.cohort + 1 for member in members.values()), default=0))

    changes: dict[bytes, Member] = {}
    for (cohort, group), cardholders in cohorts.items():
        parts = _split_cohort(list(cardholders.values()), members, candidates, limits)
        retained: dict[bytes, int] = {}
        for part in parts:
            # A part that changes its group must not merge with the cohort's photos of that group.
            keeps_cohort = part is parts[0] and candidates[part[0][0]].group == group
            part_cohort = cohort if keeps_cohort else next(new_cohorts)
            retained |= dict.fromkeys(chain.from_iterable(part), part_cohort)
        for photo_id in chain.from_iterable(cardholders.values()):
            updated = members[photo_id]._replace(is_active=False)
            if photo_id in retained:
                new_group, _, version = candidates[photo_id]
                updated = Member(new_group, retained[photo_id], updated.cardholder_index, version)
            if updated != members[photo_id]:
                changes[photo_id] = updated
    return changes | dict(
        _form_cohort({**members, **changes}, candidates, limits, next(new_cohorts))
    )


def _split_cohort(
    cardholders: list[_PhotoIds],
    members: Mapping[bytes, Member],
    candidates: Mapping[bytes, Candidate],
    limits: CohortLimits,
) -> list[list[_PhotoIds]]:
    """Partition one group of a cohort by what changed. Return the retained parts, largest first."""
    by_change: dict[tuple[Group, bool], list[_PhotoIds]] = defaultdict(list)
    withheld: list[_PhotoIds] = []
    for photo_ids in cardholders:
        groups = {candidates[key].group if key in candidates else None for key in photo_ids}
        if len(groups) > 1 or (group := groups.pop()) is None:
            withheld.append(photo_ids)
        else:
            is_changed = any(candidates[key].version != members[key].version for key in photo_ids)
            by_change[group, is_changed].append(photo_ids)
    parts = sorted(by_change.values(), key=len, reverse=True)
    if len(parts) == 1 and not withheld:
        return parts

    first_member = members[cardholders[0][0]]
    is_training = first_member.group.split == TRAIN
    size = limits.cohort_size if is_training else limits.group_size
    min_ratio = MIN_EFFECTIVE_FRACTION * limits.group_size if is_training else 0
    # The server cannot isolate what remains of the first cohort from the other sites' sums.
    unchanged = None if first_member.cohort else by_change.get((first_member.group, False))

    def trim_part(part: list[_PhotoIds]) -> None:
        """Withhold the cardholders who dominate `part`, or all of it if too few remain."""
        squares = sum(len(photo_ids) ** 2 for photo_ids in part)
        for photo_ids in sorted(part, key=len, reverse=True):
            if squares >= min_ratio * len(photo_ids) ** 2:
                break
            squares -= len(photo_ids) ** 2
            part.remove(photo_ids)
            withheld.append(photo_ids)
        if len(part) < (limits.group_size if part is unchanged else size):
            withheld.extend(part)
            part.clear()

    while True:
        for part in parts:
            trim_part(part)
        parts = [part for part in parts if part]
        counts = [len(photo_ids) for photo_ids in withheld]
        if not parts or not withheld or _is_large_enough(counts, size, min_ratio):
            return parts
        # Padding can make its part too small, so the parts are checked again.
        squares, max_count = sum(n**2 for n in counts), max(counts)
        while parts[0] and (len(withheld) < size or squares < min_ratio * max_count**2):
            withheld.append(photo_ids := parts[0].pop())
            squares, max_count = squares + len(photo_ids) ** 2, max(max_count, len(photo_ids))


def _is_large_enough(photo_counts: Sequence[int], size: int, min_ratio: float) -> bool:
    squares = sum(photo_count**2 for photo_count in photo_counts)
    return len(photo_counts) >= size and squares >= min_ratio * max(photo_counts) ** 2


def _form_cohort(
    members: Mapping[bytes, Member],
    candidates: Mapping[bytes, Candidate],
    limits: CohortLimits,
    cohort: int,
) -> Iterator[tuple[bytes, Member]]:
    """Release the waiting photos of each group that has enough cardholders."""
    waiting: dict[Group, dict[str, _PhotoIds]] = defaultdict(lambda: defaultdict(list))
    active_counts: dict[Group, Counter[str]] = defaultdict(Counter)
    for photo_id, (group, cardholder, _) in candidates.items():
        if photo_id not in members:
            waiting[group][cardholder].append(photo_id)
        elif members[photo_id].is_active and group.split == TRAIN:
            active_counts[group][cardholder] += 1

    released = {
        group: _limit_training_photos(cardholders, active_counts[group], limits.group_size)
        if group.split == TRAIN
        else cardholders
        for group, cardholders in waiting.items()
        if len(cardholders) >= limits.group_size or not (cohort or group.split == TRAIN)
    }
    site_size = SITE_FRACTION_PER_COHORT * len(set().union(*active_counts.values()))
    min_size = min(max(int(site_size), limits.cohort_size), MAX_COHORT_FACTOR * limits.cohort_size)
    training_ids = {name for group in released if group.split == TRAIN for name in released[group]}
    for group, cardholders in released.items():
        if group.split != TRAIN or not cohort or len(training_ids) >= min_size:
            for index, photo_ids in enumerate(cardholders.values()):
                yield from (
                    (key, Member(group, cohort, index, candidates[key].version))
                    for key in photo_ids
                )


def _limit_training_photos(
    waiting: Mapping[str, _PhotoIds], active_counts: Counter[str], group_size: int
) -> dict[str, _PhotoIds]:
    """Select pending photos so that no cardholder dominates the cohort or the whole group."""
    total_counts = active_counts + Counter({name: len(ids) for name, ids in waiting.items()})
    total_cap = _find_photo_cap(list(total_counts.values()), group_size)
    selected = {
        name: photo_ids[: total_cap - active_counts[name]]
        for name, photo_ids in waiting.items()
        if total_cap > active_counts[name]
    }
    if len(selected) < group_size:
        return {}
    cap = _find_photo_cap(list(map(len, selected.values())), group_size)
    return {name: photo_ids[:cap] for name, photo_ids in selected.items()}


def _find_photo_cap(photo_counts: Sequence[int], group_size: int) -> int:
    """Return the largest photo count per cardholder at which none dominates the group.

    A large group gets a stricter ratio, so that erasing its largest cardholder withholds only a
    small part of it.
    """
    min_ratio = max(MIN_EFFECTIVE_FRACTION * group_size, len(photo_counts) / 20)
    frequencies = Counter(photo_counts).items()

    def is_dominated(cap: int) -> bool:
        return sum(times * min(n, cap) ** 2 for n, times in frequencies) < min_ratio * cap**2

    return bisect_left(range(1, max(photo_counts) + 1), True, key=is_dominated)
