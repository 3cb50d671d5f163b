"""Assignment of cardholders to the train, validation and test splits.

The split is a hash of the seed and the cardholder id, so all sites agree without exchanging ids.
In a simulation, sites count their photos under many candidate assignments (draws) and the server
selects the most balanced one, so that a small dataset has both classes in every split. That many
counts would let a server test guessed ids, so a deployment uses a single draw.
"""

import hashlib
from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import Field, NonNegativeInt

from patchid_common.arrays import FloatArray, IntArray
from patchid_common.config.settings import Settings
from patchid_common.errors import PatchIDError

TRAIN, VALIDATION, TEST = range(3)
SPLIT_NAMES = ("train", "validation", "test")
CLASS_NAMES = ("bona fide", "attack")
MAX_DRAWS = 64
HOLDOUT_FRACTION = 0.2

ManifestSplit = Literal["", "train", "validation", "test", "development"]
"""A manifest's split column. The hash decides for "", and divides "development" into train and
validation."""


class SplitRule(Settings):
    """The parameters that determine every cardholder's split."""

    seed: NonNegativeInt = 0
    folds: int = Field(default=1, ge=1, le=20)
    """1 holds out `HOLDOUT_FRACTION` for testing. More folds give k-fold cross-validation."""
    fold: NonNegativeInt = 0
    draws: int = Field(default=MAX_DRAWS, ge=1, le=MAX_DRAWS)
    """The number of candidate assignments under which sites count their photos."""
    draw: int = Field(default=0, ge=0, lt=MAX_DRAWS)
    """The index of the selected assignment."""

    @property
    def fractions(self) -> FloatArray:
        """The expected fraction of cardholders in train, validation and test."""
        test_fraction = 1 / self.folds if self.folds > 1 else HOLDOUT_FRACTION
        development_fraction = 1 - test_fraction
        return np.array(
            [
                development_fraction * (1 - HOLDOUT_FRACTION),
                development_fraction * HOLDOUT_FRACTION,
                test_fraction,
            ]
        )

    def is_equivalent(self, other: "SplitRule") -> bool:
        """Return whether both rules assign every cardholder to the same split."""
        return self.model_dump(exclude={"draws"}) == other.model_dump(exclude={"draws"})

    def assign_splits(
        self, cardholders: Sequence[str], manifest_splits: Sequence[ManifestSplit]
    ) -> IntArray:
        """Return `TRAIN`, `VALIDATION` or `TEST` for each photo."""
        positions = self._hash_cardholders(cardholders)[self.draw]
        return self._assign_positions(positions, manifest_splits, self.fold)

    def assign_candidate_splits(
        self, cardholders: Sequence[str], manifest_splits: Sequence[ManifestSplit]
    ) -> IntArray:
        """Return the splits under every draw and fold, with shape [draw, fold, photo]."""
        positions = self._hash_cardholders(cardholders)[: self.draws]
        fold_splits = [
            self._assign_positions(positions, manifest_splits, fold) for fold in range(self.folds)
        ]
        return np.stack(fold_splits, axis=1)

    def select_balanced_draw(self, photo_counts: FloatArray) -> "SplitRule":
        """Return this rule with the draw whose class counts are closest to `fractions`.

        Args:
            photo_counts: Summed over all sites, with shape [draw, fold, split, class].

        Raises:
            PatchIDError: If every draw leaves a split without one of the classes.
        """
        class_totals = photo_counts[0, 0].sum(axis=0)
        for class_name, total in zip(CLASS_NAMES, class_totals, strict=True):
            if total == 0:
                raise PatchIDError(
                    f"No site has any {class_name} photo, but training requires both classes. "
                    f"Add {class_name} photos at one or more sites.",
                    code="class-missing",
                )
        relative_errors = photo_counts / class_totals / self.fractions[:, None] - 1
        imbalance = np.square(relative_errors).sum(axis=(1, 2, 3))
        empty_counts = (photo_counts == 0).sum(axis=(1, 2, 3))
        draw = int(np.lexsort((imbalance, empty_counts))[0])
        if empty_counts[draw]:
            _, split, class_index = np.argwhere(photo_counts[draw] == 0)[0]
            minimum, remedy = 10, "correct the split column"
            if self.draws == 1:
                minimum, remedy = 30, "agree on another split_seed"
            raise PatchIDError(
                f"Too few cardholders: the {SPLIT_NAMES[split]} split would have no "
                f"{CLASS_NAMES[class_index]} photo. Add cardholders (at least {minimum} per class "
                f"are recommended), or {'use fewer folds' if self.folds > 1 else remedy}.",
                code="too-few-cardholders",
            )
        return self.model_copy(update={"draw": draw})

    def _hash_cardholders(self, cardholders: Sequence[str]) -> FloatArray:
        """Hash each id to a uniform position in [0, 1) per draw, with shape [draw, photo]."""
        digests = b"".join(
            hashlib.shake_256(f"{self.seed}:{cardholder}".encode()).digest(4 * MAX_DRAWS)
            for cardholder in cardholders
        )
        return np.frombuffer(digests, "<u4").reshape(-1, MAX_DRAWS).T.astype(np.float64) / 2**32

    def _assign_positions(
        self, positions: FloatArray, manifest_splits: Sequence[ManifestSplit], fold: int
    ) -> IntArray:
        """Map positions to splits, rotated by `fold`. A split in the manifest takes precedence."""
        _, validation_fraction, test_fraction = self.fractions
        rotated = (positions - fold * test_fraction) % 1
        splits = np.select(
            [rotated < test_fraction, rotated < test_fraction + validation_fraction],
            [TEST, VALIDATION],
            TRAIN,
        )
        overrides = np.array(manifest_splits, dtype=str)
        development_splits = np.where(rotated < HOLDOUT_FRACTION, VALIDATION, TRAIN)
        splits = np.where(overrides == "development", development_splits, splits)
        for split, split_name in enumerate(SPLIT_NAMES):
            splits[..., overrides == split_name] = split
        return splits
