"""The paper's evaluation protocol, and its published results on 30 Spanish IDs (EERs in percent).

The protocol uses 80% of the cardholders for development and 20% for the test, and one card layout
occurs only in the test split.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from patchid_client.datasets.entries import Labels
from patchid_common.config.splits import HOLDOUT_FRACTION, ManifestSplit

# Table 1: the number of photos and patches, by anonymization level and patch size.
PUBLISHED_PATCH_COUNTS = {
    "none": {"Full ID": 60, "128": 9520, "64": 39440, "32": 144160},
    "pseudo": {"Full ID": 60, "128": 5040, "64": 28240, "32": 122632},
    "full": {"Full ID": 60, "128": 3760, "64": 20160, "32": 91760},
}

# Tables 2 and 3: (patch EER, document EER), by backbone, patch size and anonymization level.
PUBLISHED_EERS: dict[tuple[str, str, str], tuple[float | None, float]] = {
    ("resnet18", "128", "none"): (16.62, 0),
    ("resnet18", "64", "none"): (20.88, 0),
    ("resnet18", "32", "none"): (30.17, 16.67),
    ("resnet18", "Full ID", "none"): (None, 45.83),
    ("resnet18", "128", "pseudo"): (16.80, 0),
    ("resnet18", "128", "full"): (11.83, 0),
    ("resnet18", "64", "pseudo"): (22.44, 0),
    ("resnet18", "64", "full"): (22.60, 0),
    ("vit-b16", "128", "none"): (18.61, 0),
    ("vit-b16", "64", "none"): (19.31, 0),
    ("vit-b16", "32", "none"): (21.51, 0),
    ("vit-b16", "Full ID", "none"): (None, 33.3),
    ("vit-b16", "128", "pseudo"): (19.72, 0),
    ("vit-b16", "128", "full"): (20.97, 0),
    ("vit-b16", "64", "pseudo"): (20.08, 0),
    ("vit-b16", "64", "full"): (21.51, 0),
    ("dinov2", "128", "none"): (13.81, 0),
    ("dinov2", "64", "none"): (14.98, 0),
    ("dinov2", "32", "none"): (24.14, 0),
    ("dinov2", "Full ID", "none"): (None, 33.3),
    ("dinov2", "128", "pseudo"): (17.76, 0),
    ("dinov2", "128", "full"): (15.59, 0),
    ("dinov2", "64", "pseudo"): (15.38, 0),
    ("dinov2", "64", "full"): (14.83, 0),
}

# Table 4: (patch EER, document EER), by attack species.
PUBLISHED_CROSS_DATABASE_EERS = {
    "print-glossy": (13.33, 0),
    "print-colour": (12.02, 0),
    "print-grey": (12.99, 0),
    "screen": (17.29, 0),
}


@dataclass(frozen=True)
class PaperSplit:
    """An assignment of cardholders to splits.

    Attributes:
        splits: The split of each cardholder, or "" to derive it from the seed. A cardholder who is
            not listed is excluded.
        description: A summary that is printed above the tables.
    """

    splits: dict[str, ManifestSplit]
    description: str


def create_paper_split(labels: Sequence[Labels], seed: int) -> PaperSplit:
    """Hold out the smallest layout with both classes, unless the manifest defines the split."""
    if any(label.split for label in labels):
        manifest_splits = {label.cardholder: label.split for label in labels}
        return PaperSplit(manifest_splits, "The split is taken from the manifest.")
    cardholders_by_layout, classes_by_cardholder = defaultdict(set), defaultdict(set)
    for label in labels:
        cardholders_by_layout[label.layout].add(label.cardholder)
        classes_by_cardholder[label.cardholder].add(label.is_attack)
    all_cardholders = set(classes_by_cardholder)

    def has_both_classes(cardholders: Iterable[str]) -> bool:
        return len(set().union(*(classes_by_cardholder[name] for name in cardholders))) == 2

    candidate_layouts = [
        layout
        for layout, cardholders in sorted(cardholders_by_layout.items())
        if layout
        and has_both_classes(cardholders)
        and has_both_classes(all_cardholders - cardholders)
    ]
    if not candidate_layouts:
        return PaperSplit(
            dict.fromkeys(sorted(all_cardholders), ""),
            "The split is 80/20 by cardholder. No layout could be held out for the test.",
        )

    def shuffle_stratified(cardholders: Iterable[str]) -> list[str]:
        """Shuffle and interleave by class, so that a short prefix contains both classes."""
        strata = defaultdict(list)
        for name in np.random.default_rng(seed).permutation(sorted(cardholders)).tolist():
            strata[frozenset(classes_by_cardholder[name])].append(name)
        return [name for row in zip_longest(*strata.values()) for name in row if name]

    test_layout = min(candidate_layouts, key=lambda layout: len(cardholders_by_layout[layout]))
    held_out = shuffle_stratified(cardholders_by_layout[test_layout])
    remaining = shuffle_stratified(all_cardholders - cardholders_by_layout[test_layout])
    # A layout with over 20% of the cardholders is subsampled. A smaller one is supplemented with
    # cardholders of the other layouts.
    max_test_count = len(remaining) * HOLDOUT_FRACTION / (1 - HOLDOUT_FRACTION)
    test_count = int(np.ceil(min(len(all_cardholders) * HOLDOUT_FRACTION, max_test_count)))
    test_cardholders = (held_out + remaining)[:test_count]
    splits: dict[str, ManifestSplit] = dict.fromkeys(remaining, "development")
    splits |= dict.fromkeys(test_cardholders, "test")
    return PaperSplit(
        splits,
        f"The split has {len(splits) - len(test_cardholders)} development and "
        f"{len(test_cardholders)} test cardholders. Layout {test_layout} occurs only in the test "
        f"split; {len(all_cardholders) - len(splits)} of its cardholders are excluded.",
    )
