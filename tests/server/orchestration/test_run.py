"""Evaluation of existing models at deployed sites, as a separate job or within a training."""

from dataclasses import replace

import pytest

from local_federation import LocalFederation, add_privacy, expect_error
from patchid_client.training.dataset import FeatureDataset
from patchid_common.config.splits import TEST
from patchid_common.errors import CommunicationRoundError
from patchid_common.metrics.evaluator import compute_pooled_eer
from patchid_common.metrics.intervals import PairedComparison
from patchid_common.privacy.accounting import compute_mu_squared
from patchid_server.orchestration.run import evaluate_models, run_training
from patchid_server.orchestration.settings import TrainingSettings
from stores import create_gaussian_store


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return create_gaussian_store(tmp_path_factory.mktemp("run") / "store", cardholder_count=60)


@pytest.fixture
def federation(store, tmp_path):
    return LocalFederation(tmp_path, store)


@pytest.fixture
def model(federation):
    return federation.train(TrainingSettings(rounds=2)).trained.model


def test_evaluation_matches_pooled_rates_and_saves_no_model(federation, model, store):
    models, config = [replace(model, head=-model.head), model], federation.config
    evaluations = evaluate_models(federation.create_aggregator(), config, models)
    pooled_dataset = FeatureDataset.from_store(store)
    for evaluation in evaluations:
        (scores,) = pooled_dataset.compute_scores(TEST, config, evaluation.model.head[None])
        assert evaluation.patch.eer == pytest.approx(compute_pooled_eer(scores), abs=0.003)
    comparison = evaluations[1].paired_comparison
    assert (comparison.better, comparison.worse) == (evaluations[1].document.cardholders, 0)
    assert comparison.p_value == pytest.approx(2 * 0.5**comparison.better)
    assert [path.name for path in (federation.site_paths[0] / "runs").iterdir()] == ["1"]


def test_evaluation_spends_privacy_budget(model, store, tmp_path):
    federation = LocalFederation(tmp_path / "private", store, budget=5)
    with expect_error("privacy-required", CommunicationRoundError):
        evaluate_models(federation.create_aggregator(), federation.config, [model])
    config = add_privacy(federation.config, 4)
    evaluate_models(federation.create_aggregator(), config, [model] * 3)
    spending = federation.open_site().read_spending()
    assert spending.latest_mu_squared == pytest.approx(compute_mu_squared(4, 1e-5))
    with expect_error("budget-exceeded", CommunicationRoundError):
        evaluate_models(federation.create_aggregator(), config, [model])


def test_private_training_evaluates_previous_model_within_epsilon(federation, model):
    config, settings = add_privacy(federation.config, 50), TrainingSettings(rounds=2, epsilon=50)
    result = run_training(federation.create_aggregator(), config, settings, previous=model)
    assert result.previous.model is model
    spending = federation.open_site().read_spending()
    assert spending.latest_mu_squared == pytest.approx(compute_mu_squared(50, 1e-5))


@pytest.mark.parametrize("overlap", [1, 2])
@pytest.mark.parametrize(("better", "worse", "expected"), [(9, 1, 0.0215), (3, 3, 1), (0, 0, 1)])
def test_sign_test_p_value_corrects_for_site_overlap(better, worse, expected, overlap):
    comparison = PairedComparison.from_counts(overlap * better, overlap * worse, overlap)
    assert comparison.p_value == pytest.approx(expected, abs=1e-4)
