"""Measure each strategy's robustness to label flipping at one site.

    python -m benchmarks.flipped_labels STORE [--sites N] [--folds K]

The first site swaps its bona fide and attack labels in every split. Models are evaluated on the
test photos of all sites, with the true labels.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from benchmarks.accuracy import FOLD_COUNT, format_synthetic_label
from patchid_client.feature_store.reader import Store, StoredPhoto
from patchid_client.training.dataset import FeatureDataset
from patchid_common.io.console import format_table
from patchid_common.metrics.evaluator import BootstrapEvaluator
from patchid_common.metrics.formatting import format_rate, format_rate_difference
from patchid_server.orchestration.settings import TrainingSettings
from patchid_simulations.experiments.evaluation import PooledEvaluation
from patchid_simulations.runtime.in_process import train_on_fixed_split
from patchid_simulations.runtime.settings import SimulationSettings

FLOWER_STRATEGY_SPECS = (
    "FedAvg",
    "FedYogi",
    "FedMedian",
    "FedTrimmedAvg(beta=0.2)",
    "Krum(num_malicious_nodes=1)",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("--sites", type=int, default=5)
    parser.add_argument("--folds", type=int, default=FOLD_COUNT)
    options = parser.parse_args()
    store, simulation_settings = Store(options.store), SimulationSettings()
    clean_datasets = list(simulation_settings.partition_store(store, options.sites).values())
    pooled_dataset = FeatureDataset(store, store.photos)
    configs = []
    for fold_index in range(options.folds):
        config = simulation_settings.create_training_config(
            clean_datasets, options.folds, fold_index
        )
        configs.append(config.select_split(pooled_dataset.count_photos(config.split)))

    def flip_label(photo: StoredPhoto) -> StoredPhoto:
        species = "" if photo.labels.is_attack else store.species[0]
        return replace(photo, labels=replace(photo.labels, species=species))

    def train_and_evaluate(
        datasets: list[FeatureDataset], strategy: str
    ) -> dict[str, BootstrapEvaluator]:
        settings = TrainingSettings(strategy=strategy, whiten=strategy in FLOWER_STRATEGY_SPECS)
        fold_models = [train_on_fixed_split(datasets, config, settings) for config in configs]
        return PooledEvaluation(list(filter(None, fold_models)), pooled_dataset).evaluators

    flipped_dataset = FeatureDataset(store, list(map(flip_label, clean_datasets[0].photos)))
    poisoned_datasets = [flipped_dataset, *clean_datasets[1:]]
    header = ["Patch EER", "With one site flipped", "Difference", "Document EER", "Flipped"]
    table = [[format_synthetic_label("Strategy", store), *header]]
    for strategy in ("fedavg", *FLOWER_STRATEGY_SPECS):
        clean = train_and_evaluate(clean_datasets, strategy)
        poisoned = train_and_evaluate(poisoned_datasets, strategy)
        patch_cells, document_cells = (
            [format_rate(evaluators[level].compute_eer()) for evaluators in (clean, poisoned)]
            for level in ("patch", "document")
        )
        difference = poisoned["patch"].compute_eer_difference(clean["patch"])
        table.append([strategy, *patch_cells, format_rate_difference(difference), *document_cells])
    print(format_table(table))


if __name__ == "__main__":
    main()
