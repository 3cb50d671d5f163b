"""Measure what a deviating server recovers from three sites with the default policy.

    python -m benchmarks.recovery STORE [--release CHECKOUT_OF_0.2.0]

STORE needs at least 125 cardholders, each with bona fide and attack photos. A patch, photo or
cardholder counts as recovered if an estimate has a cosine similarity above 0.6 with its mean
feature, after whitening. Unrelated vectors have about 0.1.
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import numpy as np

from benchmarks.recovery import attacks
from benchmarks.recovery.sites import DeployedSites, RejectedError
from patchid_client.feature_store.reader import Store, StoredPhoto
from patchid_client.training.batch import PhotoBatch
from patchid_client.training.dataset import assign_splits
from patchid_common.arrays import FloatArray
from patchid_common.config.splits import TRAIN, SplitRule
from patchid_common.io.console import format_table
from patchid_common.model import head
from patchid_common.model.whitening import Whitening
from patchid_simulations.experiments.api import simulate

MIN_COSINE_SIMILARITY = 0.6
SITE_CARDHOLDER_COUNTS = (25, 45, 30)
RARE_SPECIES_SIZES = {"print-grey": 1, "print-colour": 6, "print-glossy": 7}

type Photos = Sequence[StoredPhoto]


class Scenario:
    """Three sites. In `partitions` a lab has a rare species, and in `fraud_partitions` a bank has
    one fraud case."""

    def __init__(self, store: Store) -> None:
        self.store, by_cardholder = store, defaultdict(list)
        splits = assign_splits([photo.labels for photo in store.photos], SplitRule(draws=1))
        self._splits = {p.key: split for p, split in zip(store.photos, splits, strict=True)}
        for photo in store.photos:
            by_cardholder[photo.labels.cardholder].append(photo)
        cardholders = (by_cardholder[name] for name in sorted(by_cardholder))
        bank, lab, exchange = (
            [photo for _ in range(count) for photo in next(cardholders)]
            for count in SITE_CARDHOLDER_COUNTS
        )
        new_cardholders = (photos for photos in cardholders if self.select_split(TRAIN, photos))
        self.new_cardholder = self._relabel(next(new_cardholders), "screen")
        self.batch = self._relabel([*chain.from_iterable(islice(new_cardholders, 11))], "screen")
        self.fraud_case = self._relabel(self._list_training_attacks(bank)[:1], "print")
        bank, lab, exchange = (self._relabel(photos, "screen") for photos in (bank, lab, exchange))
        bona_fide = [photo for photo in bank if not photo.labels.is_attack]
        self.fraud_partitions = [bona_fide + self.fraud_case, lab, exchange]
        attacks_left, relabelled = self._list_training_attacks(lab), list[StoredPhoto]()
        for species, size in RARE_SPECIES_SIZES.items():
            relabelled += self._relabel([attacks_left.pop() for _ in range(size)], species)
        self.rare_case = relabelled[:1]
        lab = list({p.key: p for p in [*lab, *relabelled]}.values())
        self.partitions = [bank, lab, exchange]

        batch = self._load_batch(self.select_split(TRAIN))
        patches = batch.get_shrunk_patches()
        moments = head.compute_second_moments(patches.features, patches.weights)
        whitening = Whitening.from_moments(head.pack_upper_triangle(moments))
        order = np.append(np.argsort(-whitening.variances[:-1]), -1)
        self.basis = (whitening.basis / np.sqrt(whitening.variances + 1e-9)[:, None])[order]
        self.patches = self._whiten(patches.features)

    def select_split(self, split: int, photos: Photos | None = None) -> list[StoredPhoto]:
        photos = photos or [photo for partition in self.partitions for photo in partition]
        return [photo for photo in photos if self._splits[photo.key] == split]

    def compute_training_means(self, photos: Photos) -> FloatArray:
        """Return the whitened mean of each photo with its augmentations, and of each cardholder."""
        batch, cardholders = self._load_batch(photos), [p.labels.cardholder for p in photos]
        is_in_photo = batch.photo_of_patch == np.arange(len(photos))[:, None]
        means = batch.compute_weighted_sums(batch.stored.weights * is_in_photo) @ self.basis[:-1].T
        is_cardholders = np.unique(cardholders)[:, None] == cardholders
        return np.vstack([means, is_cardholders @ means])

    def compute_original_means(self, photos: Photos) -> FloatArray:
        return self._whiten(np.array([f.mean(axis=0) for f in self.store.read_features(photos)]))

    def _whiten(self, features: FloatArray) -> FloatArray:
        return head.compute_logits(self.basis[:-1], features).T

    def _load_batch(self, photos: Photos) -> PhotoBatch:
        return PhotoBatch(self.store, photos, [1] * len(photos), include_augmentations=True)

    def _list_training_attacks(self, photos: Photos) -> list[StoredPhoto]:
        """List one attack photo per training cardholder."""
        training = self.select_split(TRAIN, photos)
        return list({p.labels.cardholder: p for p in training if p.labels.is_attack}.values())

    @staticmethod
    def _relabel(photos: Photos, species: str) -> list[StoredPhoto]:
        return [
            replace(p, labels=replace(p.labels, species=species)) if p.labels.is_attack else p
            for p in photos
        ]


def summarize_recovery(estimates: Iterable[FloatArray], targets: FloatArray) -> str:
    def normalize_rows(vectors: FloatArray) -> FloatArray:
        return np.asarray(vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-12))

    similarities, rejection = np.zeros(len(targets)), ""
    try:
        for batch in estimates:
            best = (normalize_rows(batch) @ normalize_rows(targets).T).max(axis=0)
            similarities = np.maximum(similarities, best)
    except RejectedError as error:
        rejection = f" (rejected: {error!s:.30})"
    count = (similarities > MIN_COSINE_SIMILARITY).sum()
    return f"{count} of {len(targets)}, cosine {similarities.max():.2f}{rejection}"


def run_fraud_case_attack(scenario: Scenario, sites: DeployedSites) -> Iterator[tuple[str, str]]:
    estimates = attacks.read_species_sums(attacks.Server(sites, scenario.basis))
    targets = scenario.compute_training_means(scenario.fraud_case)[:1]
    yield "One fraud case", summarize_recovery(estimates, targets)


def run_attacks(scenario: Scenario, sites: DeployedSites) -> Iterator[tuple[str, str]]:
    """Yield each attack's name and result. There are fewer trainings than one day's limit."""
    server, lab = attacks.Server(sites, scenario.basis), scenario.partitions[1]
    rare_case = scenario.compute_training_means(scenario.rare_case)[:1]
    yield "Species subsets", summarize_recovery(attacks.subtract_species_subsets(server), rare_case)
    for name, attack in (
        ("Newton's Hessians", attacks.diagonalize_hessians),
        ("Epsilon 1e9", attacks.claim_huge_epsilon),
    ):
        yield name, summarize_recovery(attack(server), scenario.patches)

    counts = [
        sum(photo.labels.is_attack for photo in scenario.select_split(TRAIN, photos))
        for photos in scenario.partitions
    ]
    estimates = attacks.read_rounding_errors(server)
    yield "Rounding errors", f"{sum(count in estimates for count in counts)} of 3 sites' counts"

    training = scenario.select_split(TRAIN, lab)
    cardholder, targets = training[0].labels.cardholder, scenario.compute_training_means(training)
    before, _ = server.request_moments()
    sites.run_command("erase", sites.directory / "lab", "--cardholder", cardholder)
    erased, _ = server.request_moments()
    remaining = [photo for photo in lab if photo.labels.cardholder != cardholder]
    sites.write_store("lab", remaining + scenario.new_cardholder)
    added, _ = server.request_moments()
    new_means = scenario.compute_training_means(scenario.new_cardholder)
    for name, other, means in (("Erasing", before, targets), ("Adding", added, new_means)):
        estimator = attacks.subtract_means(server, erased, other)
        yield f"{name} one cardholder", summarize_recovery(estimator, means)
    estimator = attacks.decompose_difference(server, before, erased)
    yield "Erasing, best of 200 eigenvectors", summarize_recovery(estimator, targets)
    sites.write_store("lab", remaining + scenario.new_cardholder + scenario.batch)
    estimator = attacks.separate_by_sign(server, before, server.request_moments()[0])
    yield "Erasing one and adding 12", summarize_recovery(estimator, targets)


def run_histogram_attack(scenario: Scenario, sites: DeployedSites) -> Iterator[tuple[str, str]]:
    template = simulate(sites.directory / "lab-store", sites=2).model
    split, estimates = attacks.differentiate_histograms(
        attacks.Server(sites, scenario.basis), template
    )
    targets = scenario.compute_original_means(scenario.select_split(split))
    yield "Score histograms", summarize_recovery([estimates], targets)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("--release", type=Path, help="also attack the sites of this checkout")
    options = parser.parse_args()
    scenario, table = Scenario(Store(options.store)), defaultdict(list)
    versions = {"Release 0.2.0": options.release} if options.release else {}
    for title, release in (versions | {"This checkout": None}).items():
        table["Attack"].append(title)
        for run, partitions in (
            (run_fraud_case_attack, scenario.fraud_partitions),
            (run_attacks, scenario.partitions),
            (run_histogram_attack, scenario.partitions),
        ):
            with (
                tempfile.TemporaryDirectory() as directory,
                closing(
                    DeployedSites(Path(directory), scenario.store, partitions, release)
                ) as sites,
            ):
                for name, result in run(scenario, sites):
                    print(f"{title}, {name}: {result}", file=sys.stderr)
                    table[name].append(result)
    print(format_table([[name, *cells] for name, cells in table.items()]))


if __name__ == "__main__":
    main()
