import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import try_to_load_from_cache
from PIL import Image

import patchid
from stores import create_gaussian_store

REPOSITORY_ROOT = Path(__file__).parents[2]
EXAMPLE_PATHS = sorted(REPOSITORY_ROOT.glob("examples/*.py"))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return create_gaussian_store(tmp_path_factory.mktemp("api") / "store")


def test_import_loads_no_heavy_dependency():
    script = "import sys, patchid; assert not {'numpy', 'torch', 'flwr'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("name", patchid.__all__)
def test_exported_name_resolves_and_is_documented(name):
    assert getattr(patchid, name).__name__ == name
    assert f"`{name}" in (REPOSITORY_ROOT / "docs/python.md").read_text()


def test_exported_name_reports_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(patchid.PatchIDError) as raised:
        _ = patchid.Detector
    assert raised.value.code == "extra-missing"
    assert not hasattr(patchid, "unknown_name")


@pytest.mark.parametrize("example_path", EXAMPLE_PATHS, ids=lambda path: path.name)
def test_example_is_short_and_runs(example_path, store, monkeypatch, capsys):
    assert len(example_path.read_text().splitlines()) < 40
    assert "patchid_" not in example_path.read_text()
    monkeypatch.setattr(sys, "argv", [str(example_path), str(store.directory)])
    runpy.run_path(str(example_path), run_name="__main__")
    assert "%" in capsys.readouterr().out


def test_api_metrics_match_cli_metrics(store, run_cli, tmp_path):
    run = patchid.simulate(str(store.directory), sites=2, out=str(tmp_path))
    assert patchid.Model.load(str(tmp_path)).id == run.model.id
    arrays = patchid.load_store(str(store.directory)).to_arrays()
    assert set(arrays.site) == {"branch-0", "branch-1", "branch-2"}
    scores = 1 / (1 + np.exp(-(arrays.features @ run.model.head[:-1] + run.model.head[-1])))
    api_metrics = patchid.evaluate(
        arrays.attack,
        scores,
        photo=arrays.photo,
        cardholder=arrays.cardholder,
        species=arrays.species,
        threshold=run.model.description.threshold,
    ).document
    score_path = tmp_path / "all.csv"
    score_path.write_text(run_cli("score", tmp_path, store.directory, "--csv"))
    cli_metrics = json.loads(run_cli("evaluate", score_path, "--json"))["document"]
    assert api_metrics.eer == pytest.approx(cli_metrics["eer"])
    assert api_metrics.eer_interval == pytest.approx(tuple(cli_metrics["eer_interval"]))
    assert api_metrics.apcer["print"].value == cli_metrics["apcer"]["print"]["value"]
    assert len(patchid.score(run.model, store)) == len(store.photos)


def test_compare_runs_only_requested_methods(store):
    strategy = "FedTrimmedAvg(beta=0.3, fraction_train=1.0)"
    run = patchid.compare(store, partition="by-site", methods=f"at-home, {strategy}", rounds=2)
    results = run.results
    assert list(results.methods) == ["federated", strategy]
    assert (len(results.at_home), results.alone, results.unseen_species) == (3, {}, {})


def test_compare_applies_whitening_to_flower_strategy(store):
    results = patchid.compare(store, methods="FedMedian", whiten=True, rounds=1).results
    assert "whitened" in results.methods["FedMedian"].algorithm


def test_compare_summary_states_scope_of_privacy_guarantee(store):
    run = patchid.compare(store, methods="federated", epsilon=4, rounds=1)
    assert "does not cover" in str(run)


@pytest.mark.parametrize(
    ("options", "expected_code"),
    [
        ({"methods": ["at-hom"]}, "strategy-unknown"),
        ({"methods": "FedMedian", "secure_aggregation": True}, "individual-replies-required"),
    ],
)
def test_compare_rejects_invalid_methods(store, options, expected_code):
    with pytest.raises(patchid.PatchIDError) as raised:
        patchid.compare(store, **options)
    assert raised.value.code == expected_code


def test_simulate_rejects_misspelled_keyword(store):
    with pytest.raises(patchid.PatchIDError, match="epsilom") as raised:
        patchid.simulate(store, epsilom=4)
    assert raised.value.code == "setting-unknown"


def test_timm_backbone_is_pinned_and_requires_site_consent(run_cli, run_cli_expect_error, tmp_path):
    if os.environ.get("HF_HUB_OFFLINE") and not try_to_load_from_cache(
        "timm/resnet50.a1_in1k", "model.safetensors"
    ):
        pytest.skip("the resnet50 weights are not cached, and the Hugging Face Hub is offline")
    photo_directory = tmp_path / "photos"
    (photo_directory / "real").mkdir(parents=True)
    noise = np.random.default_rng(0).integers(0, 255, (128, 128, 3), np.uint8)
    Image.fromarray(noise).save(photo_directory / "real/a.png")
    store = patchid.prepare(
        photo_directory,
        tmp_path / "store",
        backbone="resnet50",
        distinct_cardholders=True,
        whole_image=True,
        anonymization="none",
        max_patches=2,
    )
    weights = store.recipe.weights
    assert weights.timm_name == "resnet50.a1_in1k"
    assert (len(weights.revision), len(weights.sha256)) == (40, 64)
    assert store.to_arrays().features.shape == (2, 2048)

    recipe_arguments = "--backbone resnet50 --whole-image --anonymization none --max-patches 2"
    server_directory, site_directory = tmp_path / "server", tmp_path / "site"
    run_cli("server", "init", server_directory, "--address", "a:1", *recipe_arguments.split())
    arguments = "client", "init", site_directory, server_directory / "federation.toml"
    arguments += photo_directory, "--min-cardholders", 1, "--distinct-cardholders"
    assert "--backbone resnet50.a1_in1k" in str(run_cli_expect_error(*arguments))
    run_cli(*arguments, "--backbone", "resnet50.a1_in1k")
    assert patchid.load_store(site_directory).recipe == store.recipe
