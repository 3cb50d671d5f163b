"""Robustness to rescaling, recompression, blur and lighting, and the effect of augmentation."""

import io
import json
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from PIL import Image, ImageFilter

from patchid_client.feature_store.reader import Store
from patchid_client.training.dataset import FeatureDataset
from patchid_client.training.evaluation import count_augmented_test_errors
from patchid_common.config.labels import AUGMENTATION_TYPES
from patchid_common.model.metadata import NO_AUGMENTATION_NOTICE
from patchid_server.orchestration.settings import TrainingSettings
from patchid_simulations.runtime.in_process import train_federated
from patchid_simulations.synthetic.dataset import SpecimenSettings, write_specimens
from stores import create_training_config


@pytest.fixture(scope="module")
def unseen_specimen_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("unseen") / "specimens"
    write_specimens(directory, SpecimenSettings(cardholders=2, seed=5))
    return directory


def apply_gains(image, gains):
    return Image.fromarray((np.asarray(image) * gains).clip(0, 255).astype(np.uint8))


def rescale_image(image, factor):
    return image.resize([round(side * factor) for side in image.size], Image.LANCZOS)


def collect_verdicts(detector, paths, transform, jpeg_quality=90):
    verdicts = set()
    for path in sorted(paths):
        transform(Image.open(path)).save(buffer := io.BytesIO(), "JPEG", quality=jpeg_quality)
        verdicts.add(detector.score(buffer.getvalue()).verdict)
    return verdicts


def test_augmented_training_reduces_accepted_augmented_attacks(specimen_store):
    store, accepted_counts = Store(specimen_store), {True: 0, False: 0}
    test_dataset = FeatureDataset(store, store.photos)
    for has_augmentations, seed in product(accepted_counts, range(3)):
        photos = [replace(photo, has_augmentations=has_augmentations) for photo in store.photos]
        config = create_training_config(store, seed=seed)
        run_result = train_federated([FeatureDataset(store, photos)], config, TrainingSettings())
        test_config = run_result.trained.config.model_copy(update={"copies": True})
        counts = count_augmented_test_errors(test_dataset, test_config, run_result.trained.model)
        accepted_counts[has_augmentations] += counts[:, 1, 1].sum()
    assert accepted_counts[True] < 0.7 * accepted_counts[False], accepted_counts


@pytest.mark.parametrize(
    ("transform", "jpeg_quality"),
    [
        (lambda image: rescale_image(image, 0.8), 70),
        (lambda image: rescale_image(image, 0.64), 85),
        (lambda image: apply_gains(image, (0.68, 0.6, 0.52)), 90),
        (lambda image: image.filter(ImageFilter.GaussianBlur(1.2)), 90),
    ],
    ids=["recompressed", "downscaled", "darkened", "blurred"],
)
def test_degraded_attack_is_not_accepted(detector, specimen_directory, transform, jpeg_quality):
    # Eight training cardholders are too few to generalize, so these come from the training data
    # set. The benchmarks measure unseen cardholders.
    paths = specimen_directory.glob("fake/*/0000[01]-*")
    assert "real" not in collect_verdicts(detector, paths, transform, jpeg_quality)


@pytest.mark.parametrize("gains", [(0.68, 0.6, 0.52), (0.9, 1, 1.15)], ids=["dim", "blue"])
def test_bona_fide_is_accepted_under_lighting_change(detector, unseen_specimen_directory, gains):
    paths = unseen_specimen_directory.glob("real/*-0.jpg")
    assert collect_verdicts(detector, paths, lambda image: apply_gains(image, gains)) == {"real"}


def test_dithered_attack_is_rejected_as_out_of_distribution(detector, unseen_specimen_directory):
    paths = unseen_specimen_directory.glob("fake/*/*.jpg")
    results = [detector.score(Image.open(path).convert("1")) for path in paths]
    assert {result.verdict for result in results} == {"cannot-assess"}
    assert "unfamiliar" in {result.code for result in results}


def test_oversized_card_is_downscaled_and_classified(detector, bona_fide_path, attack_path):
    for path, expected_verdict in ((bona_fide_path, "real"), (attack_path, "fake")):
        result = detector.score(rescale_image(Image.open(path), 2.4))
        assert result.capture.card_width > detector.model.description.limits.max_width
        assert result.verdict == expected_verdict


def test_report_has_apcer_and_bpcer_per_augmentation_type(specimen_run):
    rates_by_type = json.loads((specimen_run / "results.json").read_text())["changed"]
    assert list(rates_by_type) == list(AUGMENTATION_TYPES)
    report = (specimen_run / "report.html").read_text().lower()
    for augmentation_type, rates in rates_by_type.items():
        assert augmentation_type in report
        assert rates["apcer_interval"][0] <= rates["apcer"] <= rates["apcer_interval"][1]
        assert rates["bpcer"] < 1


def test_training_uses_augmentations_only_if_all_sites_have_them(specimen_store):
    store = Store(specimen_store)
    unaugmented_photos = [replace(photo, has_augmentations=False) for photo in store.photos]

    def train_model(*partitions):
        datasets = [FeatureDataset(store, photos) for photos in partitions]
        settings = TrainingSettings(rounds=1)
        return train_federated(datasets, create_training_config(store), settings).trained.model

    mixed_model = train_model(store.photos[:24], unaugmented_photos[24:])
    unaugmented_model = train_model(unaugmented_photos[:24], unaugmented_photos[24:])
    assert mixed_model.head == pytest.approx(unaugmented_model.head, abs=1e-6)
    assert NO_AUGMENTATION_NOTICE in mixed_model.description.get_notices()
