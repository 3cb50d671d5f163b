import csv
import json
import random

import numpy as np
import pytest

import patchid
from patchid.cli import main
from patchid_simulations.runtime.executor import create_training_executor
from stores import create_gaussian_store

INJECTION_SPECIES = "=<script>alert(1)</script>"
COMPARE_OPTIONS = ("--sites", "2", "--partition", "by-attack", "--folds", "2")


@pytest.fixture(scope="module")
def store_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("compare") / "store"
    create_gaussian_store(directory, cardholder_count=14, species=("", "print", INJECTION_SPECIES))
    return directory


@pytest.fixture(scope="module")
def run_directory(store_directory):
    directory = store_directory.with_name("run")
    assert main(["compare", str(store_directory), "--out", str(directory), *COMPARE_OPTIONS]) == 0
    return directory


def read_results(run_directory):
    return json.loads((run_directory / "results.json").read_text())


def test_compare_evaluates_all_methods_on_same_cardholders(run_directory):
    methods = read_results(run_directory)["methods"]
    assert list(methods) == [
        "federated",
        "centralized",
        "fedavg-lbfgs",
        "fedavg-adam",
        "fedprox",
        "fedadam",
        "newton",
    ]
    assert {method["document"]["cardholders"] for method in methods.values()} == {14}
    centralized_eer = methods.pop("centralized")["patch"]["eer"]
    for method in methods.values():
        eer_gap = method["above_centralized"]["patch"]["value"]
        assert eer_gap == pytest.approx(method["patch"]["eer"] - centralized_eer)
        # Two scores can share a bin, and one of the few bona fide patches weighs about 0.002.
        assert method["histogram_eer"]["patch"] == pytest.approx(method["patch"]["eer"], abs=2e-3)
        assert method["progress"][-1]["exchanges"] == method["exchanges"]
    assert methods["newton"]["patch"]["eer"] == pytest.approx(centralized_eer)
    assert methods["federated"]["exchanges"] <= 10 < methods["fedavg-adam"]["exchanges"]


def test_site_ablations_are_empty_for_single_class_sites(run_directory):
    results = read_results(run_directory)
    assert results["alone"] == results["unseen_sites"] == {"site-1": None, "site-2": None}
    assert "None of 2 sites" in (run_directory / "report.html").read_text()


def test_unseen_species_increase_patch_eer(run_directory):
    ablations = read_results(run_directory)["unseen_species"].values()
    assert all(ablation["patch_difference"]["value"] > 0 for ablation in ablations)


def test_compare_is_reproducible_and_shows_gain_for_small_sites(run_cli, store_directory, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    for directory in (first, second):
        output = run_cli("compare", store_directory, "--out", directory, "--sites", 3)
    assert "Document EER per site" in output
    for name in ("results.json", "scores-fedadam.csv"):
        assert (first / name).read_bytes() == (second / name).read_bytes()
    results = read_results(first)
    eer_gaps = [ablation["patch_difference"]["value"] for ablation in results["alone"].values()]
    assert np.mean(eer_gaps) > 0

    evaluated = json.loads(run_cli("evaluate", first / "scores-federated.csv", "--json"))
    for level in ("patch", "document"):
        assert evaluated[level]["eer"] == results["methods"]["federated"][level]["eer"]
        assert evaluated[level]["apcer"].keys() == {"print", INJECTION_SPECIES}


def test_report_escapes_species_and_omits_cardholder_ids(run_directory):
    html = (run_directory / "report.html").read_text()
    assert "&lt;script&gt;alert(1)" in html
    assert not any(text in html for text in ("<script", "://", "ynthetic", "holder-"))
    assert html.count('<svg class="chart"') == 4
    assert "patchid compare STORE --out RUN --sites 2" in html


def test_score_file_escapes_formulas_and_uses_numeric_ids(run_directory):
    with (run_directory / "scores-federated.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert {row["attack"] for row in rows} == {"", "print", f"'{INJECTION_SPECIES}"}
    assert {row["cardholder"] for row in rows} == {str(number) for number in range(1, 15)}


@pytest.mark.parametrize(
    ("options", "expected_code"),
    [
        (("--folds", 0), "settings-invalid"),
        (("--folds", 20), "too-few-cardholders"),
        (("--methods", ","), "no-methods"),
        (("--methods", "newton", "--epsilon", 8), "method-not-private"),
    ],
)
def test_compare_rejects_invalid_options(
    run_cli_expect_error, store_directory, tmp_path, options, expected_code
):
    error = run_cli_expect_error("compare", store_directory, "--out", tmp_path, *options)
    assert error.code == expected_code


def test_parallel_and_sequential_comparisons_match(tmp_path, monkeypatch):
    store = create_gaussian_store(tmp_path / "store", cardholder_count=14)
    options = {"sites": 2, "folds": 2, "methods": "centralized,fedadam,alone,unseen-species"}
    random_state = random.getstate()
    parallel = patchid.compare(store, **options).results
    assert random.getstate() == random_state

    monkeypatch.setattr(
        "patchid_simulations.experiments.studies.create_training_executor",
        lambda parallel: create_training_executor(parallel=False),
    )
    sequential = patchid.compare(store, **options).results
    for key in ("alone", "unseen_species", "model", "methods"):
        assert getattr(parallel, key) == getattr(sequential, key)
