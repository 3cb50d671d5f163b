"""Measure error rates with leave-one-site-out cross-validation.

    python -m benchmarks.unseen_sites STORE...

Each site's original photos are scored by a model that was trained on all other sites.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.accuracy import format_synthetic_label
from patchid_client.feature_store.reader import Store, StoredPhoto
from patchid_client.training.dataset import FeatureDataset
from patchid_common.config.splits import TEST
from patchid_common.io.console import format_table
from patchid_common.metrics.evaluator import compute_pooled_eer
from patchid_simulations.runtime.in_process import train_federated
from patchid_simulations.runtime.settings import SimulationSettings


def evaluate_held_out_site(store: Store, site_name: str) -> list[float]:
    """Train without the site `site_name`, and return the patch and document EER on its photos."""

    def assign_split(photo: StoredPhoto) -> StoredPhoto:
        is_held_out = photo.labels.site == site_name
        labels = replace(photo.labels, split="test" if is_held_out else "development")
        return replace(photo, labels=labels)

    dataset = FeatureDataset(store, list(map(assign_split, store.photos)))
    settings = SimulationSettings(out=Path())
    config = settings.create_training_config([dataset])
    trained = train_federated([dataset], config, settings).trained
    (scores,) = dataset.compute_scores(TEST, trained.config, trained.model.head[None])
    return [compute_pooled_eer(scores), compute_pooled_eer(scores.fuse_patches())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stores", type=Path, nargs="+")
    table = [["Store", "Sites", "Patch EER", "Document EER"]]
    for store in map(Store, parser.parse_args().stores):
        site_names = sorted({photo.labels.site for photo in store.photos})
        mean_eers = np.mean([evaluate_held_out_site(store, name) for name in site_names], axis=0)
        label = format_synthetic_label(store.directory.name, store)
        table.append([label, str(len(site_names)), *(f"{eer:.1%}" for eer in mean_eers)])
    print(format_table(table))


if __name__ == "__main__":
    main()
