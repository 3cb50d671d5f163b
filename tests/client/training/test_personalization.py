"""Personalization on Gaussian features. Screen attacks have a different mean at each site."""

from dataclasses import replace

import numpy as np
import pytest

from local_federation import expect_error
from patchid_client.datasets.entries import ImageMetadata, Labels
from patchid_client.feature_store.reader import PhotoRecord, Store, ViewFeatures
from patchid_client.feature_store.writer import open_store_writer
from patchid_client.training.dataset import FeatureDataset
from patchid_client.training.personalization import personalize_model, set_local_threshold
from patchid_common.config.splits import TEST, VALIDATION
from patchid_common.metrics.evaluator import compute_pooled_eer
from patchid_common.model.model_file import Model
from patchid_common.privacy.accounting import DPGuarantee
from patchid_server.orchestration.settings import TrainingSettings
from patchid_simulations.runtime.in_process import train_federated
from stores import RECIPE, create_training_config

AXES = np.eye(RECIPE.feature_dim)
# The site names are part of the cardholder ids, so they determine the split.
CARDHOLDER_COUNTS = {"home": 200, "away": 300}
MEAN_SHIFTS = {
    "home": {"": 0, "screen": 3 * AXES[0] + 0.5 * AXES[1]},
    "away": {"": 0, "screen": -2 * AXES[0] + 3 * AXES[1], "print": 2 * AXES[2]},
}


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    directory = tmp_path_factory.mktemp("personalization") / "store"
    generator, records = np.random.default_rng(0), []
    with open_store_writer(directory, RECIPE, directory) as writer:
        for site_name, cardholder_count in CARDHOLDER_COUNTS.items():
            for index in range(cardholder_count):
                for species, shift in MEAN_SHIFTS[site_name].items():
                    offset = 0.4 * generator.normal(size=RECIPE.feature_dim) * AXES[:3].sum(axis=0)
                    noise = generator.normal(size=(2, 6, RECIPE.feature_dim))
                    original, augmented = shift + offset + noise
                    key = f"{site_name}{index}{species}"
                    metadata = ImageMetadata(1, 1000, 90, 0, False, key)
                    views = [ViewFeatures(0, augmented, 800, 1, 1)]
                    writer.add_features(key, original, metadata, views)
                    labels = Labels(species, f"{site_name}{index}", site_name)
                    records.append(PhotoRecord(key, key, labels))
        writer.commit_index(directory, records)
    store = Store(directory)
    return {
        name: FeatureDataset(store, [photo for photo in store.photos if photo.labels.site == name])
        for name in MEAN_SHIFTS
    }


@pytest.fixture(scope="module")
def dataset(datasets):
    return datasets["home"]


@pytest.fixture(scope="module")
def trained(datasets, dataset):
    config = create_training_config(dataset.store)
    return train_federated(list(datasets.values()), config, TrainingSettings()).trained


@pytest.fixture(scope="module")
def config(trained):
    return trained.config


@pytest.fixture(scope="module")
def model(trained):
    return trained.model


@pytest.fixture(scope="module")
def personalized(dataset, config, model):
    return personalize_model(dataset, config, model, "home").model


def select_species(dataset, species):
    return dataset.filter_photos(lambda photo: photo.labels.species == species)


def score_test_photos(dataset, config, model):
    return dataset.compute_scores(TEST, config, model.head[None])[0].fuse_patches()


def update_metadata(model, **fields):
    return replace(model, description=model.description.model_copy(update=fields))


def test_personalization_reduces_local_eer(dataset, config, model, personalized):
    federated_eer = compute_pooled_eer(score_test_photos(dataset, config, model))
    personalized_eer = compute_pooled_eer(score_test_photos(dataset, config, personalized))
    assert personalized_eer < 0.6 * federated_eer


def test_personalization_preserves_apcer_of_missing_species(
    datasets, dataset, config, model, personalized
):
    def compute_print_apcer(candidate):
        scores = score_test_photos(select_species(datasets["away"], "print"), config, candidate)
        return (scores.values < candidate.description.threshold).mean()

    assert compute_print_apcer(personalized) <= compute_print_apcer(model) + 0.05
    without_shifts = update_metadata(model, told_species=())
    unconstrained = personalize_model(dataset, config, without_shifts, "home").model
    assert compute_print_apcer(unconstrained) > compute_print_apcer(personalized) + 0.1


def test_model_stores_mean_shift_of_each_species(model):
    shifts = dict(zip(model.description.told_species, model.probes["species_shifts"], strict=True))
    assert shifts["print"][:-1] == pytest.approx(MEAN_SHIFTS["away"]["print"], abs=0.15)


def test_personalization_ignores_test_split(dataset, config, model, personalized):
    test_photos = set(dataset.get_split_photos(TEST, config.split))
    development_dataset = dataset.filter_photos(lambda photo: photo not in test_photos)
    result = personalize_model(development_dataset, config, model, "home")
    assert result.model.id == personalized.id


def test_personalization_keeps_federated_model_without_validation_gain(dataset, config, model):
    def flip_label(photo):
        species = "" if photo.labels.is_attack else "screen"
        return replace(photo, labels=replace(photo.labels, species=species))

    validation_photos = set(dataset.get_split_photos(VALIDATION, config.split))
    photos = [
        photo if photo in validation_photos else flip_label(photo) for photo in dataset.photos
    ]
    result = personalize_model(FeatureDataset(dataset.store, photos), config, model, "home")
    assert result.model is model
    assert result.code == "no-improvement"


def test_single_class_site_keeps_head_and_sets_local_threshold(dataset, config, model):
    bona_fide = select_species(dataset, "")
    assert personalize_model(bona_fide, config, model, "bank").model is model
    local_model = set_local_threshold(bona_fide, config, model, "bank", 0.2)
    assert np.array_equal(local_model.head, model.head)
    assert local_model.id != model.id
    scores = score_test_photos(bona_fide, config, local_model)
    assert (scores.values >= local_model.description.threshold).mean() <= 0.2
    with expect_error("validation-too-small"):
        set_local_threshold(bona_fide, config, model, "bank", 0.01)


def test_personalized_model_drops_privacy_guarantee(dataset, config, model, tmp_path, run_cli):
    private_model = update_metadata(model, privacy=DPGuarantee(epsilon=4))
    personalized = personalize_model(dataset, config, private_model, "branch-7").model
    (tmp_path / "model.safetensors").write_bytes(personalized.to_bytes())
    metadata = Model.load(tmp_path).description
    assert metadata.privacy is None
    assert metadata.tuning.base_is_private
    notice = metadata.tuning.get_notice()
    assert all(term in notice for term in (model.id, "branch-7", "epsilon"))
    assert notice in run_cli("model", tmp_path)
