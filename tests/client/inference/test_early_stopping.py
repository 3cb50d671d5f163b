import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from patchid_client import Detector
from patchid_client.feature_store.reader import Store
from patchid_common.model.verdict import (
    ERROR_PROBABILITY,
    INITIAL_PATCH_COUNT,
    VerdictClassifier,
    extract_until_decided,
    is_separated_from_threshold,
)


def sample_until_decided(classifier, features, capture):
    """Return the prefix of precomputed `features` that early stopping would extract."""
    is_decided = partial(
        classifier.can_stop_early, total_patch_count=len(features), capture=capture
    )
    return extract_until_decided(is_decided, np.asarray, features)


@pytest.mark.parametrize("threshold", [0.05, 0.3, 0.5, 0.7, 0.95])
def test_early_stopping_preserves_verdicts_with_fewer_patches(specimen_store, detector, threshold):
    store = Store(specimen_store)
    classifier = VerdictClassifier(detector.model, threshold, early=True)
    skipped_patch_count = 0
    for photo, features in zip(store.photos, store.read_features(store.photos), strict=True):
        sample = sample_until_decided(classifier, features, photo.metadata)
        actual, _ = classifier.classify(sample, photo.metadata)
        expected, _ = classifier.classify(features, photo.metadata)
        assert (actual.verdict, actual.code) == (expected.verdict, expected.code)
        skipped_patch_count += expected.patches - actual.patches
    assert skipped_patch_count > 0


def test_borderline_or_out_of_distribution_photo_uses_all_patches(specimen_store, detector):
    store = Store(specimen_store)
    photo = max(store.photos, key=lambda photo: photo.patch_count)
    (features,) = store.read_features([photo])
    score = VerdictClassifier(detector.model, 0.5).classify(features, None)[0].score

    def count_used_patches(threshold, features):
        classifier = VerdictClassifier(detector.model, threshold, early=True)
        return len(sample_until_decided(classifier, features, photo.metadata))

    distant_threshold, out_of_distribution_features = float(score < 0.5), features[:, ::-1]
    assert count_used_patches(score, features) == len(features) > INITIAL_PATCH_COUNT
    assert count_used_patches(distant_threshold, features) == INITIAL_PATCH_COUNT
    assert count_used_patches(distant_threshold, out_of_distribution_features) == len(features)


@pytest.mark.parametrize(
    ("patch_count", "attack_patch_count", "threshold"),
    [(64, 8, 0.1), (256, 64, 0.2), (64, 16, 0.2), (64, 34, 0.52)],
)
def test_partial_attack_acceptance_rate_is_within_error_probability(
    patch_count, attack_patch_count, threshold
):
    generator = np.random.default_rng(0)
    scores = np.where(np.arange(patch_count) < attack_patch_count, 0.98, 0.02)
    assert scores.mean() > threshold
    is_decided = partial(is_separated_from_threshold, threshold, population_size=patch_count)
    samples = (
        extract_until_decided(is_decided, np.copy, generator.permutation(scores))
        for _ in range(3000)
    )
    assert np.mean([sample.mean() < threshold for sample in samples]) <= ERROR_PROBABILITY


def test_early_stopping_is_opt_in_and_disabled_by_heatmap(
    run_cli, bona_fide_path, detector, tmp_path
):
    metadata = detector.model.description
    recipe = metadata.recipe.model_copy(update={"max_patches": 64})
    model = replace(detector.model, description=metadata.model_copy(update={"recipe": recipe}))
    model_path = tmp_path / "model"
    model_path.write_bytes(model.to_bytes())

    output = run_cli("score", model_path, bona_fide_path, "--json", "--early", "--threshold", 0.9)
    cli_result = json.loads(output)
    assert (cli_result["patches"], cli_result["verdict"]) == (INITIAL_PATCH_COUNT, "real")
    early_detector = Detector.load(model_path, threshold=0.9, early=True)
    early_score = early_detector.score(bona_fide_path).score
    assert early_score == pytest.approx(cli_result["score"], abs=1e-6)
    total_patch_count = Detector.load(model_path, threshold=0.9).score(bona_fide_path).patches
    assert early_detector.score(bona_fide_path, heatmap=True).patches == total_patch_count > 32
