"""Rates and counts that privacy noise dominates are not printed."""

import html
import re
from dataclasses import replace

import numpy as np
import pytest

from patchid_common.config.labels import AUGMENTATION_TYPES
from patchid_common.metrics.augmentations import compute_augmentation_rates
from patchid_common.metrics.formatting import TOO_NOISY, format_augmentation_rows, format_rate
from patchid_common.metrics.intervals import compute_hoeffding_interval
from patchid_common.model.model_file import format_model_card
from patchid_common.privacy import gaussian_mechanism
from patchid_server.app import build_deployment_results
from patchid_server.reporting.comparison import compare_models
from patchid_server.reporting.results import Results
from patchid_server.reporting.run_directory import render_report
from patchid_server.reporting.summary import format_evaluation, format_results
from patchid_simulations.runtime.in_process import train_federated
from patchid_simulations.runtime.settings import SimulationSettings
from stores import create_gaussian_store

SMALL_EPSILON, LARGE_EPSILON = 1, 100
PERCENTAGE = re.compile(r"\d\.\d%")


@pytest.fixture(scope="module")
def run_by_epsilon(tmp_path_factory):
    directory = tmp_path_factory.mktemp("noisy") / "store"
    store, runs = create_gaussian_store(directory, cardholder_count=150, species=("", "print")), {}
    with pytest.MonkeyPatch.context() as monkeypatch:
        sample_normal = np.random.default_rng(0).standard_normal
        monkeypatch.setattr(gaussian_mechanism, "sample_secure_normal", sample_normal)
        for epsilon in (SMALL_EPSILON, LARGE_EPSILON):
            settings = SimulationSettings(out="", epsilon=epsilon, rounds=1)
            datasets = list(settings.partition_store(store, 1).values())
            run = train_federated(datasets, settings.create_training_config(datasets), settings)
            runs[epsilon] = replace(run, previous=replace(run.test))
    return runs


def build_results(run):
    return build_deployment_results(run, {"sites": 1}, "example.org:443")


def format_outputs(run):
    results = build_results(run)
    report_body = render_report(results).decode().partition("<body>")[2]
    comparisons = compare_models([run.test], run.trained.config.split)
    return {
        "train": format_results(results),
        "report": html.unescape(report_body),
        "evaluate": format_evaluation(comparisons, results.privacy, is_synthetic=False),
        "model card": format_model_card(run.trained.model),
    }


@pytest.mark.parametrize(("epsilon", "has_rates"), [(SMALL_EPSILON, False), (LARGE_EPSILON, True)])
def test_outputs_have_rates_only_if_noise_is_small(run_by_epsilon, epsilon, has_rates):
    for name, text in format_outputs(run_by_epsilon[epsilon]).items():
        assert bool(PERCENTAGE.search(text)) == has_rates, name


@pytest.mark.parametrize(("epsilon", "has_counts"), [(SMALL_EPSILON, False), (LARGE_EPSILON, True)])
def test_outputs_have_counts_only_if_noise_is_small(run_by_epsilon, epsilon, has_counts):
    text = "\n".join(format_outputs(run_by_epsilon[epsilon]).values())
    for count_pattern in (r"\d+ / \d+", r"\d+ cardholders?\b", r"\d+ bona fide and \d+"):
        assert bool(re.search(count_pattern, text)) == has_counts, count_pattern


def test_results_json_keeps_noisy_values_with_their_noise(run_by_epsilon):
    run = run_by_epsilon[SMALL_EPSILON]
    loaded = Results.model_validate_json(build_results(run).model_dump_json())
    assert loaded.methods["federated"].document == run.test.document
    assert loaded.methods["federated"].document.bpcer.is_noise_dominated


@pytest.mark.parametrize(("noise_std", "prefix"), [(0, "5.0%"), (0.1, "5.0%"), (0.11, TOO_NOISY)])
def test_rate_is_hidden_above_noise_limit(noise_std, prefix):
    assert format_rate(compute_hoeffding_interval(0.05, 100, noise_std)).startswith(prefix)


def test_augmentation_rates_are_hidden_per_class():
    bona_fide_counts, attack_counts = [950.0, 50.0], [8.0, 2.0]
    counts = np.array([[bona_fide_counts, attack_counts]] * len(AUGMENTATION_TYPES))
    rates = compute_augmentation_rates(counts, np.array([1000, 10]), noise_std=5)
    for _, apcer, bpcer in format_augmentation_rows(rates)[1:]:
        assert (apcer, bpcer[:4]) == (TOO_NOISY, "5.0%")
