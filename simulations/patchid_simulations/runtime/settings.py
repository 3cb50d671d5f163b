"""Simulation settings, shared by the command line, the Python API and Flower's run config."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import ClassVar

import numpy as np

from patchid_client.feature_store.reader import Store
from patchid_client.training.dataset import FeatureDataset
from patchid_common.config.labels import STANDARD_SPECIES
from patchid_common.config.settings import define_option
from patchid_common.config.splits import SplitRule
from patchid_common.errors import PatchIDError
from patchid_common.io.files import require_writable_directory
from patchid_common.protocol.config import SiteOverlap, TrainingConfig
from patchid_server.orchestration.settings import TrainingSettings
from patchid_simulations.partitioning import (
    DEFAULT_ALPHA,
    PartitionScheme,
    get_default_site_count,
    partition_photos,
)


class SimulationSettings(TrainingSettings):
    """Training settings, plus the feature store and its partitioning."""

    has_both_classes: ClassVar[bool] = True

    store: Path | None = None
    """None selects the built-in specimens, which are generated under `out`."""
    out: Path | None = define_option(
        None, "RUN", "output directory for the model, results and report"
    )
    partition: PartitionScheme = define_option(
        "iid", None, "how the store is partitioned across sites"
    )
    alpha: float | None = define_option(
        None,
        "A",
        "concentration of the dirichlet partition; lower values give more skew "
        f"(default: {DEFAULT_ALPHA})",
        ge=1e-3,
        le=1e6,
    )

    @property
    def specimen_directory(self) -> Path:
        return (self.out or Path()) / "specimens"

    @property
    def store_directory(self) -> Path:
        return (self.store or self.specimen_directory.with_name("specimen-store")).expanduser()

    def create_training_config(
        self, datasets: Collection[FeatureDataset], fold_count: int = 1, fold_index: int = 0
    ) -> TrainingConfig:
        """Create the config that a training run starts from, before its split is selected."""
        store = next(iter(datasets)).store
        overlap = SiteOverlap(
            _count_max_sites_per_cardholder(datasets, {False}),
            _count_max_sites_per_cardholder(datasets, {True}),
            _count_max_sites_per_cardholder(datasets, {False, True}),
        )
        guarantee = self.create_dp_guarantee(len(datasets), overlap=overlap.any)
        split_options = {"seed": self.seed, "folds": fold_count, "fold": fold_index}
        return TrainingConfig(
            recipe=store.recipe,
            # Under differential privacy the species must not depend on the data, since a single
            # cardholder could add one.
            species=STANDARD_SPECIES if guarantee else store.species,
            split=SplitRule.from_options(split_options),
            privacy=guarantee,
            overlap=overlap,
            copies=all(dataset.has_augmentations for dataset in datasets),
        )

    def create_config_with_split(
        self, datasets: Collection[FeatureDataset], fold_count: int = 1, fold_index: int = 0
    ) -> TrainingConfig:
        """Create the config with the split that a federated run on `datasets` would select."""
        config = self.create_training_config(datasets, fold_count, fold_index)
        photo_counts = np.sum([dataset.count_photos(config.split) for dataset in datasets], axis=0)
        # A private run cannot compare the candidate splits, so it uses the first.
        return config.select_split(photo_counts[: 1 if config.privacy else None])

    def partition_store(self, store: Store, site_count: int) -> dict[str, FeatureDataset]:
        """Partition `store`, and return the datasets by site name."""
        partitions = partition_photos(
            store.photos, self.partition, site_count, self.seed, self.alpha or DEFAULT_ALPHA
        )
        # Rejected photos only contribute to a total, so any one site can report them.
        return {
            site_name: FeatureDataset(store, photos, store.rejected if index == 0 else ())
            for index, (site_name, photos) in enumerate(partitions.items())
        }

    def validate_and_partition(
        self, store: Store, site_count: int | None, fold_count: int = 1
    ) -> dict[str, FeatureDataset]:
        """Validate the settings against `store`, then partition it.

        Raises:
            PatchIDError: If the site count, strategy, split or output directory would make the
                run fail later.
        """
        if site_count is None:
            site_count = get_default_site_count(store.photos, self.partition)
        if site_count < 1:
            raise PatchIDError(
                f"--sites must be at least 1, got {site_count}.", code="invalid-site-count"
            )
        if site_count < 2 and self.secure_aggregation:
            raise PatchIDError(
                f"--secure-aggregation requires at least 2 sites, got {site_count}.",
                code="secure-aggregation-needs-two-sites",
            )
        if self.alpha and self.partition != "dirichlet":
            raise PatchIDError(
                f"--alpha requires --partition dirichlet, got --partition {self.partition}.",
                code="alpha-without-dirichlet",
            )
        self.create_algorithm()
        self.create_config_with_split([FeatureDataset(store, store.photos)], fold_count)
        if self.out:
            require_writable_directory(self.out)
        return self.partition_store(store, site_count)

    def get_reported_options(self, site_count: int) -> dict[str, str | int | float | bool]:
        """Return the command-line options that reproduce the run."""
        options = super().get_reported_options(site_count) | {"partition": self.partition}
        if self.alpha:
            options["alpha"] = self.alpha
        return options


def _count_max_sites_per_cardholder(
    datasets: Collection[FeatureDataset], classes: Collection[bool]
) -> int:
    """Count the most sites that store one cardholder's photos with `is_attack` in `classes`."""
    site_counts = Counter[str]()
    for dataset in datasets:
        labels = (photo.labels for photo in dataset.photos)
        site_counts.update({label.cardholder for label in labels if label.is_attack in classes})
    return max(site_counts.values(), default=1)
