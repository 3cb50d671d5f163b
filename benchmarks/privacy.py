"""Measure the effect of differential privacy on accuracy and on membership inference.

    python -m benchmarks.privacy STORE [--cardholders 100,1000] [--epsilons 1,4,8] [--runs 10]
        [--shared-noise]

Each row summarizes several runs on four sites, with independent splits and noise. The attacker has
a cardholder's photos, the target model, and the other runs' models and splits as shadow models.
The attack score is the cardholder's margin under the target model, minus the mean margin under the
shadow models that were not trained on that cardholder.

With `--shared-noise`, each site adds only a quarter of the noise variance. The epsilon then holds
only for the secure aggregate, and only if no site colludes with the server. The table also gives
the larger epsilon of one site's replies, which is the value that `--epsilon` takes and sites check.
"""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.accuracy import format_synthetic_label
from patchid_client.feature_store.reader import Store
from patchid_client.training.dataset import FeatureDataset
from patchid_common.arrays import BoolArray, FloatArray
from patchid_common.config.splits import TEST, TRAIN
from patchid_common.io.console import format_table
from patchid_common.metrics.curves import compute_auc
from patchid_common.metrics.evaluator import compute_pooled_curves, compute_pooled_eer
from patchid_common.metrics.scores import Scores
from patchid_common.model.head import compute_logits
from patchid_common.privacy.accounting import DEFAULT_DELTA, compute_epsilon, compute_mu_squared
from patchid_server.algorithms.results import TrainedModel
from patchid_simulations.partitioning import partition_photos
from patchid_simulations.runtime.in_process import train_federated
from patchid_simulations.runtime.settings import SimulationSettings

SITE_COUNT = 4


def compute_site_epsilon(aggregate_epsilon: float) -> float:
    """Return each site's epsilon, if the sum of all sites' noise gives `aggregate_epsilon`."""
    mu_squared = compute_mu_squared(aggregate_epsilon, DEFAULT_DELTA)
    return compute_epsilon(SITE_COUNT * mu_squared, DEFAULT_DELTA)


def train_model(dataset: FeatureDataset, epsilon: float | None, seed: int) -> TrainedModel:
    """Partition `dataset` across the sites, and run one federated training."""
    settings = SimulationSettings(out=Path(), epsilon=epsilon, seed=seed)
    partitions = partition_photos(dataset.photos, "iid", SITE_COUNT, seed)
    datasets = [FeatureDataset(dataset.store, photos) for photos in partitions.values()]
    return train_federated(datasets, settings.create_training_config(datasets), settings).trained


def compute_error_rates(dataset: FeatureDataset, trained: TrainedModel) -> list[float]:
    """Return the document EER, the patch EER, and the mean of APCER and BPCER at the threshold."""
    (patch_scores,) = dataset.compute_scores(TEST, trained.config, trained.model.head[None])
    photo_scores = patch_scores.fuse_patches()
    is_attack = photo_scores.groups > 0
    is_error = (photo_scores.values >= trained.model.description.threshold) != is_attack
    mean_error = (is_error[is_attack].mean() + is_error[~is_attack].mean()) / 2
    return [compute_pooled_eer(photo_scores), compute_pooled_eer(patch_scores), float(mean_error)]


def measure_membership_inference(dataset: FeatureDataset, runs: list[TrainedModel]) -> list[float]:
    """Return the AUC, and the TPR at 1% FPR, of separating training from test cardholders."""
    cardholders = sorted(dataset.cardholders)
    heads = np.stack([run.model.head for run in runs])
    margins = np.zeros((len(runs), len(cardholders)))
    photo_features = dataset.store.read_features(dataset.photos)
    for photo, features in zip(dataset.photos, photo_features, strict=True):
        logits = compute_logits(heads, features.astype(np.float64)).mean(axis=1)
        sign = 2 * photo.labels.is_attack - 1
        margins[:, cardholders.index(photo.labels.cardholder)] += logits * sign
    margins = (margins - margins.mean(axis=1, keepdims=True)) / margins.std(axis=1, keepdims=True)
    splits = np.stack(
        [run.config.split.assign_splits(cardholders, [""] * len(cardholders)) for run in runs]
    )

    is_non_member: BoolArray = splits != TRAIN
    shadow_counts = is_non_member.sum(axis=0) - is_non_member
    shadow_sums = (margins * is_non_member).sum(axis=0) - margins * is_non_member
    shadow_margins: FloatArray = shadow_sums / shadow_counts.clip(1)
    is_target = (shadow_counts > 0) & np.isin(splits, (TRAIN, TEST))
    labels = (splits == TRAIN)[is_target].astype(np.int64)
    scores = Scores((margins - shadow_margins)[is_target], labels, ("member",), labels, None)
    false_negative_rates, false_positive_rates = compute_pooled_curves(scores)
    return [
        float(compute_auc(false_negative_rates, false_positive_rates)),
        1 - float(false_negative_rates[false_positive_rates <= 0.01].min()),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("--cardholders", default="100,1000")
    parser.add_argument("--epsilons", default="none,8,4,1")
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--shared-noise", action="store_true")
    options = parser.parse_args()
    store = Store(options.store)
    cardholders = sorted({photo.labels.cardholder for photo in store.photos})

    header = ["Document EER", "Patch EER", "Error at threshold", "Attack AUC", "TPR at 1% FPR"]
    table = [[format_synthetic_label("Cardholders", store), "Epsilon", *header]]
    for cardholder_count in map(int, options.cardholders.split(",")):
        selected = set(cardholders[:cardholder_count])
        photos = [photo for photo in store.photos if photo.labels.cardholder in selected]
        dataset = FeatureDataset(store, photos)
        for epsilon_text in options.epsilons.split(","):
            epsilon = None if epsilon_text == "none" else float(epsilon_text)
            epsilon_label = epsilon_text
            if epsilon and options.shared_noise:
                epsilon = compute_site_epsilon(epsilon)
                epsilon_label += f" shared, {epsilon:.1f} per site"
            runs = [train_model(dataset, epsilon, seed) for seed in range(options.runs)]
            error_rates = np.array([compute_error_rates(dataset, run) for run in runs])
            cells = [
                f"{rates.mean():.1%} ± {100 * rates.std(ddof=1):.1f}" for rates in error_rates.T
            ]
            auc, true_positive_rate = measure_membership_inference(dataset, runs)
            cells += [f"{auc:.3f}", f"{true_positive_rate:.1%}"]
            table.append([str(len(selected)), epsilon_label, *cells])
    print(format_table(table))


if __name__ == "__main__":
    main()
