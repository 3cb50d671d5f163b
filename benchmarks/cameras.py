"""Measure error rates of models that are trained on one site and tested on another.

    python -m benchmarks.cameras STORE... [--folds K]

For specimens, each site is one simulated camera. Only the test split is scored.
"""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.accuracy import FOLD_COUNT, format_synthetic_label, train_centralized_folds
from patchid_client.feature_store.reader import Store
from patchid_client.training.dataset import FeatureDataset
from patchid_common.config.splits import TEST
from patchid_common.io.console import format_table
from patchid_common.metrics.evaluator import compute_pooled_eer
from patchid_server.algorithms.results import TrainedModel
from patchid_simulations.partitioning import get_default_site_count, partition_photos


def compute_mean_eers(fold_models: list[TrainedModel], dataset: FeatureDataset) -> list[float]:
    """Return the patch and document EER, averaged over the folds with test photos in `dataset`."""
    eers = []
    for trained in fold_models:
        if dataset.get_split_photos(TEST, trained.config.split):
            (scores,) = dataset.compute_scores(TEST, trained.config, trained.model.head[None])
            eers.append([compute_pooled_eer(scores), compute_pooled_eer(scores.fuse_patches())])
    return [float(eer) for eer in np.mean(eers, axis=0)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stores", type=Path, nargs="+")
    parser.add_argument("--folds", type=int, default=FOLD_COUNT)
    options = parser.parse_args()

    table = [["Store", "Test site", "Patch EER", "Document EER", "Worst pair's patch EER"]]
    for store in map(Store, options.stores):
        site_count = get_default_site_count(store.photos, "by-site")
        partitions = partition_photos(store.photos, "by-site", site_count, 0)
        datasets = [FeatureDataset(store, photos) for photos in partitions.values()]
        pooled_dataset = FeatureDataset(store, store.photos)
        eers_by_case: dict[str, list[list[float]]] = {"same": [], "different": []}
        for training_dataset in datasets:
            fold_models = train_centralized_folds(training_dataset, pooled_dataset, options.folds)
            for test_dataset in datasets:
                case = "same" if test_dataset is training_dataset else "different"
                eers_by_case[case].append(compute_mean_eers(fold_models, test_dataset))
        label = format_synthetic_label(store.directory.name, store)
        for case, eers in eers_by_case.items():
            rates = *np.mean(eers, axis=0), np.max(eers, axis=0)[0]
            table.append([label, case, *(f"{rate:.1%}" for rate in rates)])
    print(format_table(table))


if __name__ == "__main__":
    main()
