"""Runs the paper's experiments, and formats each result next to the published value."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from patchid_client.datasets.inputs import read_input
from patchid_client.feature_store.reader import Store, StoredPhoto
from patchid_client.training.dataset import FeatureDataset
from patchid_common.config.recipe import Anonymization
from patchid_common.config.splits import ManifestSplit, SplitRule
from patchid_common.errors import PatchIDError
from patchid_common.io.console import escape_unprintable, format_table
from patchid_common.metrics.evaluator import BootstrapEvaluator
from patchid_common.metrics.scores import Scores
from patchid_common.protocol.config import TrainingConfig
from patchid_server.algorithms.results import TrainedModel
from patchid_server.orchestration.settings import TrainingSettings
from patchid_server.reporting.summary import SYNTHETIC_NOTICE, describe_shortcuts
from patchid_simulations.experiments.evaluation import compute_test_scores
from patchid_simulations.experiments.shortcuts import check_shortcuts
from patchid_simulations.paper.protocol import (
    PUBLISHED_CROSS_DATABASE_EERS,
    PUBLISHED_EERS,
    PUBLISHED_PATCH_COUNTS,
    PaperSplit,
    create_paper_split,
)
from patchid_simulations.paper.stores import (
    FULL_ID,
    PATCH_SIZES,
    PaperSettings,
    StoreCache,
    Trial,
    require_photo_input,
)
from patchid_simulations.runtime.in_process import train_centralized

BACKBONE_TITLES = {"resnet18": "ResNet-18", "vit-b16": "ViT-B/16", "dinov2": "DINOv2"}
ANONYMIZATION_LEVELS: tuple[Anonymization, ...] = ("none", "pseudo", "full")


@dataclass(frozen=True)
class _TrialResult:
    dataset: FeatureDataset
    fold_models: list[TrainedModel]

    def score_test_folds(self, dataset: FeatureDataset) -> list[Scores]:
        """Score each fold's test split of `dataset` with that fold's model."""
        return [
            compute_test_scores(dataset, trained.config, trained.model)
            for trained in self.fold_models
        ]


class PaperExperiments:
    """Trains one centralized model per trial and fold, all on the same split."""

    def __init__(self, settings: PaperSettings) -> None:
        require_photo_input(settings.input)
        if settings.cross:
            read_input(settings.cross)  # Fail before hours of feature extraction.
        self._settings = settings
        self._stores = StoreCache(settings)
        self._trial_results: dict[Trial, _TrialResult] = {}
        self._reference_trial = Trial("dinov2", "64", "none" if settings.not_ids else "full")
        # The cheapest store determines the split, and reveals an unusable input early.
        store = self._stores.get_store(Trial("resnet18", FULL_ID, "none"))
        self._is_synthetic = store.synthetic
        labels = [photo.labels for photo in store.photos]
        if settings.folds > 1:
            self._paper_split = PaperSplit(
                {label.cardholder: "" for label in labels},
                f"Each cardholder is tested in one of {settings.folds} folds.",
            )
        else:
            self._paper_split = create_paper_split(labels, settings.seed)
        initial_rule = SplitRule(seed=settings.seed, folds=settings.folds)
        self._split_rule = _create_config(self._create_dataset(store), initial_rule).split

    def render_tables(self) -> str:
        """Run all trials, and return Tables 1 to 4 and the shortcut check as text."""
        max_patches, has_ids = self._settings.max_patches, not self._settings.not_ids
        legend = (
            "Each cell shows the measured value [95% interval] (published value). The paper used "
            "30 private Spanish IDs, so compare trends rather than values.\n"
            + escape_unprintable(self._paper_split.description)
        )
        if max_patches:
            legend += f" Tables 2 to 4 use at most {max_patches} patches per photo."
        sections = [
            SYNTHETIC_NOTICE if self._is_synthetic else "",
            legend,
            f"Table 1. Photos and patches\n{self._render_patch_counts()}" if has_ids else "",
            f"Table 2. EER in percent by patch size, not anonymized\n{self._render_patch_sizes()}",
            f"Table 3. EER in percent by anonymization\n{self._render_anonymization_levels()}"
            if has_ids
            else "",
            self._render_shortcut_check(),
            f"Table 4. EER in percent across databases: DINOv2, 64 px, anonymization "
            f"{self._reference_trial.anonymization}\n{self._render_cross_database()}",
        ]
        return "\n\n".join(filter(None, sections))

    def _render_patch_counts(self) -> str:
        rows = [["Anonymization", FULL_ID, *(f"{size} px" for size in PATCH_SIZES)]]
        for level in ANONYMIZATION_LEVELS:
            measured, published = self._stores.count_patches(level), PUBLISHED_PATCH_COUNTS[level]
            rows.append([level, *(f"{measured[size]} ({published[size]})" for size in published)])
        return format_table(rows)

    def _render_patch_sizes(self) -> str:
        rows = [["", "Patch", "Document"]]
        for backbone, title in BACKBONE_TITLES.items():
            for size in self._settings.patch_sizes.split(","):
                rows.append(
                    [f"{title}, {size}", *self._format_trial(Trial(backbone, size, "none"))]
                )
            _, document_cell = self._format_trial(Trial(backbone, FULL_ID, "none"))
            rows.append([f"{title}, {FULL_ID}", "", document_cell])
        return format_table(rows)

    def _render_anonymization_levels(self) -> str:
        rows = [["", "Patch", "Document"]]
        for size, backbone, level in product(
            PATCH_SIZES[:2], BACKBONE_TITLES, ANONYMIZATION_LEVELS
        ):
            title = f"{BACKBONE_TITLES[backbone]}, {size}, {level}"
            rows.append([title, *self._format_trial(Trial(backbone, size, level))])
        return format_table(rows)

    def _render_shortcut_check(self) -> str:
        photos = self._run_trial(self._reference_trial).dataset.photos
        shortcuts = check_shortcuts(photos, [photo.labels.site for photo in photos])
        notice = describe_shortcuts(shortcuts) or "no image metadata predicts the label."
        return f"Shortcut check: {notice}"

    def _render_cross_database(self) -> str:
        """Evaluate the attacks of `--cross` against the main input's bona fide test photos."""
        if self._settings.cross is None:
            return "Not run. Specify a second input with --cross."
        result = self._run_trial(self._reference_trial)
        cross_store = self._stores.get_store(self._reference_trial, cross_database=True)
        split: ManifestSplit = "test" if self._settings.folds == 1 else ""
        cross_photos = [_assign_split(photo, split) for photo in cross_store.photos]
        attacks = [photo for photo in cross_photos if photo.labels.is_attack]
        if not attacks:
            return "Not run. The second input contains no usable attack photo."
        bona_fide = [photo for photo in result.dataset.photos if not photo.labels.is_attack]
        bona_fide_by_suffix = {"": FeatureDataset(result.dataset.store, bona_fide)}
        if cross_bona_fide := [photo for photo in cross_photos if not photo.labels.is_attack]:
            bona_fide_by_suffix[", same-source bona fide"] = FeatureDataset(
                cross_store, cross_bona_fide
            )

        rows = [["Species", "Photos", "Patch", "Document"]]
        for suffix, species in product(bona_fide_by_suffix, cross_store.species):
            photos = [photo for photo in attacks if photo.labels.species == species]
            score_pairs = zip(
                result.score_test_folds(bona_fide_by_suffix[suffix]),
                result.score_test_folds(FeatureDataset(cross_store, photos)),
                strict=True,
            )
            fold_scores = [
                _concatenate_scores(*pair)
                for pair in score_pairs
                if all(len(scores.values) for scores in pair)
            ]
            title = species + suffix
            published = PUBLISHED_CROSS_DATABASE_EERS.get(title, (None, None))
            rows.append([title, str(len(photos)), *_format_eer_cells(fold_scores, published)])

        needs_notice = cross_store.synthetic and not self._is_synthetic
        sources = ["first"] * len(bona_fide) + ["second"] * len(attacks)
        return (
            (f"{SYNTHETIC_NOTICE}\n" if needs_notice else "")
            + f"{format_table(rows)}\n"
            + "As in the paper, bona fide photos and attacks come from different sources,\n"
            + "so the source predicts the label, except in same-source rows.\n"
            + describe_shortcuts(check_shortcuts([*bona_fide, *attacks], sources))
        )

    def _format_trial(self, trial: Trial) -> list[str]:
        result = self._run_trial(trial)
        return _format_eer_cells(result.score_test_folds(result.dataset), PUBLISHED_EERS[trial])

    def _run_trial(self, trial: Trial) -> _TrialResult:
        """Train the models of `trial`, or return the cached result."""
        if trial in self._trial_results:
            return self._trial_results[trial]
        dataset = self._create_dataset(self._stores.get_store(trial))
        base_config = _create_config(dataset, self._split_rule)
        fold_models = []
        for fold_index in range(self._settings.folds):
            split_rule = self._split_rule.model_copy(update={"fold": fold_index})
            config = base_config.model_copy(update={"split": split_rule})
            trained = train_centralized(dataset, config, TrainingSettings(strategy="fedavg-adam"))
            if not trained:
                raise PatchIDError(
                    f"Too few photos are usable with patch size {trial.patch_size} and "
                    f"anonymization {trial.anonymization}: a split lacks a class. Add cardholders, "
                    "or retake the skipped photos.",
                    code="too-few-cardholders",
                )
            fold_models.append(trained)
        self._trial_results[trial] = _TrialResult(dataset, fold_models)
        return self._trial_results[trial]

    def _create_dataset(self, store: Store) -> FeatureDataset:
        splits = self._paper_split.splits
        photos = [
            _assign_split(photo, splits[photo.labels.cardholder])
            for photo in store.photos
            if photo.labels.cardholder in splits
        ]
        return FeatureDataset(store, photos)


def _create_config(dataset: FeatureDataset, split_rule: SplitRule) -> TrainingConfig:
    store = dataset.store
    config = TrainingConfig(recipe=store.recipe, species=store.species, split=split_rule)
    return config.select_split(dataset.count_photos(config.split))


def _assign_split(photo: StoredPhoto, split: ManifestSplit) -> StoredPhoto:
    return replace(photo, labels=replace(photo.labels, split=split))


def _concatenate_scores(bona_fide: Scores, attacks: Scores) -> Scores:
    """Concatenate scores from two stores, and offset the attacks' ids to keep them distinct."""
    assert bona_fide.documents is not None and attacks.documents is not None
    offset = len(bona_fide.values)
    return Scores(
        values=np.append(bona_fide.values, attacks.values),
        groups=np.repeat([0, 1], [len(bona_fide.values), len(attacks.values)]),
        species=("attack",),
        cardholders=np.append(bona_fide.cardholders, attacks.cardholders + offset),
        documents=np.append(bona_fide.documents, attacks.documents + offset),
    )


def _format_eer_cells(
    patch_scores: Sequence[Scores], published_eers: tuple[float | None, float | None]
) -> list[str]:
    """Format the patch and document EER over all folds as "measured [interval] (published)"."""

    def format_cell(fold_scores: Sequence[Scores], published: float | None) -> str:
        eer = BootstrapEvaluator([(scores, None) for scores in fold_scores]).compute_eer()
        lower, upper = eer.interval
        measured = f"{100 * eer.value:.1f} [{100 * lower:.0f}, {100 * upper:.0f}]"
        return measured if published is None else f"{measured} ({published:.1f})"

    document_scores = [scores.fuse_patches() for scores in patch_scores]
    return list(map(format_cell, (patch_scores, document_scores), published_eers, strict=True))
