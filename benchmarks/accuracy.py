"""Measure centralized and federated error rates with five-fold cross-validation by cardholder.

    python -m benchmarks.accuracy STORE... [--partitions P,P]

Ratios are relative to the first store's centralized model. Select a recipe by the "Validation"
column.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np

from patchid_client.feature_store.reader import Store
from patchid_client.training.dataset import FeatureDataset
from patchid_common.io.console import format_table
from patchid_server.algorithms.results import TrainedModel
from patchid_simulations.experiments.evaluation import PooledEvaluation
from patchid_simulations.runtime.in_process import train_centralized, train_federated
from patchid_simulations.runtime.settings import SimulationSettings

FOLD_COUNT = 5


class Accuracy(NamedTuple):
    """Cross-validated metrics of one training method.

    Attributes:
        histogram_error: The largest difference between an EER from aggregated histograms and the
            exact EER of the pooled scores.
    """

    validation_eer: float
    patch_eer: float
    document_eer: float
    round_count: int = 0
    histogram_error: float = 0


def format_synthetic_label(label: str, store: Store) -> str:
    """Append "(synthetic)" to `label` if `store` contains synthetic photos."""
    return f"{label} (synthetic)" if store.synthetic else label


def train_centralized_folds(
    dataset: FeatureDataset,
    pooled_dataset: FeatureDataset,
    fold_count: int = FOLD_COUNT,
    strategy: str | None = None,
) -> list[TrainedModel]:
    """Train one model on `dataset` per fold of `pooled_dataset`, skipping untrainable folds."""
    settings = SimulationSettings.from_options({"out": ".", "strategy": strategy})
    models = []
    for fold_index in range(fold_count):
        config = settings.create_training_config([pooled_dataset], fold_count, fold_index)
        config = config.select_split(pooled_dataset.count_photos(config.split))
        if trained := train_centralized(dataset, config, settings):
            models.append(trained)
    return models


def measure_accuracy(
    store: Store, partitions: list[str], strategy: str | None
) -> dict[str, Accuracy]:
    """Evaluate centralized training, and federated training under each of `partitions`."""
    pooled_dataset = FeatureDataset(store, store.photos)
    options = {"out": store.directory, "strategy": strategy}
    centralized_models = train_centralized_folds(pooled_dataset, pooled_dataset, strategy=strategy)

    def evaluate_folds(models: list[TrainedModel]) -> Accuracy:
        evaluators = PooledEvaluation(models, pooled_dataset).evaluators
        validation_eers = [trained.model.description.validation.patch_eer for trained in models]
        return Accuracy(
            validation_eer=float(np.mean(validation_eers)),
            patch_eer=evaluators["patch"].compute_eer().value,
            document_eer=evaluators["document"].compute_eer().value,
        )

    accuracy_by_method = {"centralized": evaluate_folds(centralized_models)}
    for partition in partitions:
        settings = SimulationSettings.from_options({**options, "partition": partition})
        datasets = list(settings.validate_and_partition(store, None).values())
        results = [
            train_federated(datasets, trained.config, settings) for trained in centralized_models
        ]
        histogram_errors = []
        for result in results:
            exact = evaluate_folds([result.trained])
            histogram_errors.append(abs(exact.patch_eer - result.test.patch.eer))
            histogram_errors.append(abs(exact.document_eer - result.test.document.eer))
        accuracy = evaluate_folds([result.trained for result in results])
        accuracy_by_method[partition] = accuracy._replace(
            round_count=max(result.round_count for result in results),
            histogram_error=max(histogram_errors),
        )
    return accuracy_by_method


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stores", type=Path, nargs="+")
    parser.add_argument("--partitions", default="iid,dirichlet,by-attack")
    parser.add_argument("--strategy", help="override the default strategy of each store's recipe")
    options = parser.parse_args()
    partitions = list(filter(None, options.partitions.split(",")))

    header = ["Validation", "Patch EER", "Ratio", "Document EER", "Rounds", "Histogram error"]
    table, baseline_eer = [["Store", "Method", *header]], 0.0
    for store in map(Store, options.stores):
        label = format_synthetic_label(store.directory.name, store)
        for method, accuracy in measure_accuracy(store, partitions, options.strategy).items():
            baseline_eer = baseline_eer or accuracy.patch_eer
            cells = (
                f"{accuracy.validation_eer:.2%}",
                f"{accuracy.patch_eer:.2%}",
                f"{accuracy.patch_eer / baseline_eer:.2f}",
                f"{accuracy.document_eer:.2%}",
                str(accuracy.round_count),
                f"{accuracy.histogram_error:.3%}",
            )
            table.append([label, method, *cells])
    print(format_table(table))


if __name__ == "__main__":
    main()
