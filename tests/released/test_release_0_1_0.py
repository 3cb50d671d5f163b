"""Files written by release 0.1.0 load completely and give that release's results."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from local_federation import expect_error
from patchid_client import Detector
from patchid_client.backbones.extractors import create_extractor
from patchid_client.backbones.recipes import resolve_recipe
from patchid_client.feature_store.reader import Store
from patchid_client.node.ledger import open_ledger
from patchid_client.node.site_directory import SiteDirectory
from patchid_common.config.recipe import RecipeOptions
from patchid_common.metrics.scores import sigmoid
from patchid_common.model.head import compute_logits
from patchid_common.model.model_file import Model
from patchid_common.model.verdict import VerdictClassifier
from patchid_server.deployment.server_directory import ServerDirectory
from patchid_server.reporting.results import Results
from patchid_simulations.runtime.in_process import train_federated
from patchid_simulations.runtime.settings import SimulationSettings

RELEASE_DIRECTORY = Path(__file__).with_name("0.1.0")
GOLDENS = load_file(RELEASE_DIRECTORY / "goldens.safetensors")
SCORE_OF_ALL_PATCHES = 0.5527
"""The release's score for `screen.jpg`, without the recipe's limit of two patches."""


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(RELEASE_DIRECTORY, tmp_path / "files")


@pytest.mark.parametrize(
    ("name", "options"),
    [("fast", {}), ("paper", {"recipe": "paper"}), ("resnet18", {"backbone": "resnet18"})],
)
def test_recipe_gives_golden_features(name, options):
    features = create_extractor(resolve_recipe(RecipeOptions(**options)))(GOLDENS["patches"])
    assert np.linalg.norm(features - GOLDENS[name]) < 0.005 * np.linalg.norm(GOLDENS[name])


def test_model_gives_golden_scores_for_store(directory):
    store, model = Store(directory / "store"), Model.load(directory / "run")
    assert store.recipe == model.description.recipe == RecipeOptions(max_patches=2).resolve()
    assert (len(store.photos), len(store.rejected), store.synthetic) == (24, 1, True)
    assert len({photo.labels.cardholder for photo in store.photos}) == 12
    assert all(0 < photo.metadata.quality.blur < 1.5 for photo in store.photos)
    scores = [
        sigmoid(compute_logits(model.head[None], features.astype(float))).mean()
        for features in store.read_features(store.photos)
    ]
    assert scores == pytest.approx(GOLDENS["store_scores"], abs=1e-9)


def test_store_trains_to_released_head(directory):
    settings = SimulationSettings(out=directory, strategy="fedavg-lbfgs")
    datasets = list(settings.partition_store(Store(directory / "store"), 2).values())
    result = train_federated(datasets, settings.create_training_config(datasets), settings)
    assert result.trained.model.head == pytest.approx(Model.load(directory / "run").head, abs=1e-6)


def test_model_gives_golden_verdict_for_photo(directory):
    detector = Detector.load(directory / "run")
    result, metadata = detector.score(directory / "screen.jpg"), detector.model.description
    assert (result.verdict, result.patches) == ("fake", 2)
    assert result.threshold == pytest.approx(0.44905884)
    # A different mask selects different patches, so the score is compared over all patches.
    recipe = metadata.recipe.model_copy(update={"max_patches": None})
    model = replace(detector.model, description=metadata.model_copy(update={"recipe": recipe}))
    score = (
        Detector(VerdictClassifier(model, result.threshold)).score(directory / "screen.jpg").score
    )
    assert score == pytest.approx(SCORE_OF_ALL_PATCHES, abs=0.06)


def test_private_run_keeps_guarantee(directory):
    results = Results.model_validate_json((directory / "private/results.json").read_bytes())
    assert results.privacy == Model.load(directory / "private").description.privacy
    assert (results.privacy.epsilon, results.methods["federated"].exchanges) == (4, 7)


def test_site_keeps_federation_keys_policy_and_privacy_loss(directory, run_cli):
    site = SiteDirectory(directory / "bank")
    federation = ServerDirectory(directory / "server").load_federation()
    assert site.federation == federation
    assert federation.roster["bank"] == site.keys.public.encoded
    assert (site.policy.budget, site.policy.min_cardholders) == (3, 5)
    status = run_cli("client", "status", directory / "bank")
    assert "epsilon 2, delta 1e-05" in status
    assert "5a7e d26b 1c1d c55a 7eb0 c7b2 6c48 a2b4" in status


def test_fields_of_later_formats_take_defaults(directory):
    site = SiteDirectory(directory / "bank")
    assert (site.policy.trainings_a_day, site.federation.split.seed) == (20, 0)
    initial_spending = site.read_spending()
    with open_ledger(directory / "bank/ledger.sqlite") as ledger:
        assert (ledger.training_number, ledger.count_recent_trainings(1)) == (1, 0)
    assert site.read_spending() == initial_spending


def test_corruption_is_detected_in_model_without_checksum(directory):
    path = directory / "run/model.safetensors"
    path.write_bytes(path.read_bytes()[:-4096] + bytes(4096))
    with expect_error("model-corrupt"):
        Model.load(path)


def test_corruption_is_detected_in_store_without_checksums(directory):
    store, path = Store(directory / "store"), directory / "store/store.sqlite"
    content, features = path.read_bytes(), next(store.read_features(store.photos))
    offset = content.index(features.tobytes()[:16])
    path.write_bytes(content[:offset] + bytes(4096) + content[offset + 4096 :])
    with expect_error("store-corrupt"):
        list(Store(store.directory).read_features(store.photos))


def test_erase_names_and_links_model_of_release(directory, run_cli):
    model = Model.load(directory / "bank/runs/1")
    assert model.description.strategy == "dp-gradient-descent"
    output = run_cli("erase", directory / "bank", "--cardholder", "specimen-5-00002")
    assert f"{model.id}   was" in output
    assert Model.load(directory / "bank/models" / model.id).id == model.id
    assert Model.load(directory / "bank/latest/best.safetensors").id == model.id
    assert len(Store(directory / "store").photos) == 22
