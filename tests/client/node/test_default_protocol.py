"""What deployed sites with the default policy disclose, to an honest or a deviating server."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from safetensors.numpy import load

from local_federation import (
    SITE_COUNT,
    LocalFederation,
    add_privacy,
    expect_error,
    expect_rejection,
)
from patchid_client.datasets.entries import Labels
from patchid_client.feature_store.reader import PhotoRecord
from patchid_client.feature_store.writer import open_store_writer
from patchid_client.node import request_handler
from patchid_common.config.splits import TRAIN
from patchid_common.errors import CommunicationRoundError
from patchid_common.model.closed_form import multiply_modular
from patchid_common.model.head import unpack_upper_triangle
from patchid_common.privacy.secure_aggregation import decode_aggregate
from patchid_common.protocol.replies import GroupMoments
from patchid_common.protocol.requests import RequestType
from patchid_common.protocol.schedule import ADAPTIVE_STEPS, Schedule
from patchid_server.algorithms.registry import ALGORITHMS
from patchid_server.orchestration.run import evaluate_models, run_training
from patchid_server.orchestration.settings import TrainingSettings
from stores import create_gaussian_store


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return create_gaussian_store(tmp_path_factory.mktemp("protocol") / "store", cardholder_count=90)


@pytest.fixture
def create_federation(store, tmp_path):
    def create(**policy):
        policy = {"min_cardholders": 20, "allow_adaptive": False} | policy
        return LocalFederation(tmp_path, store, RequestType.LOCAL_STEP, **policy)

    return create


def request_moments(federation, training, **config):
    header = {"training": training, "config": federation.config.model_copy(update=config)}
    federation.sum_replies([federation.create_request(**header)] * SITE_COUNT)
    request = federation.create_request(RequestType.GROUP_MOMENTS, round=2, **header)
    total = federation.sum_replies([request] * SITE_COUNT)
    return GroupMoments(**decode_aggregate(total, GroupMoments.get_fractional_bits()))


def relabel_photo(site, key, species):
    directory = site.store_directory
    with open_store_writer(directory, site.federation.recipe, directory) as writer:
        records = [
            row._replace(labels=replace(row.labels, species=species)) if row.key == key else row
            for row in writer.list_records()
        ]
        writer.commit_index(directory, records)


def add_test_cardholders(site):
    store = site.dataset.store
    with open_store_writer(store.directory, store.recipe, store.directory) as writer:
        records = writer.list_records()
        for index, species in product(range(5), ("", "print")):
            key, photo = f"new-{index}-{species}", store.photos[index]
            features = next(store.read_features([photo]))
            writer.add_features(key, features, replace(photo.metadata, digest=key))
            records.append(PhotoRecord(key, key, Labels(species, f"new-{index}", split="test")))
        writer.commit_index(store.directory, records)


def test_training_with_previous_model_takes_five_rounds(create_federation):
    federation = create_federation()
    first = federation.train(TrainingSettings())
    previous = replace(first.trained.model, head=-first.trained.model.head)
    aggregator = federation.create_aggregator()
    second = run_training(aggregator, federation.config, TrainingSettings(), previous)
    assert first.round_count == second.round_count == 5
    assert second.trained.model.id == first.trained.model.id
    assert second.previous.patch.eer == pytest.approx(1 - second.test.patch.eer, abs=0.01)
    assert second.test.paired_comparison.better > second.test.paired_comparison.worse == 0


@pytest.mark.parametrize("step", ADAPTIVE_STEPS)
def test_adaptive_strategy_is_rejected_by_default(create_federation, step):
    federation = create_federation()
    with expect_rejection("adaptive-not-allowed"):
        federation.send_request(federation.create_request(schedule=Schedule(step=step, rounds=1)))


@pytest.mark.parametrize("strategy", list(ALGORITHMS))
def test_every_builtin_algorithm_delivers_model_after_opt_in(store, tmp_path, strategy):
    federation = LocalFederation(tmp_path, store, partition="by-attack", allow_adaptive=True)
    model = federation.train(TrainingSettings(strategy=strategy, rounds=2)).trained.model
    delivered = [(path / "runs/1/model.safetensors").read_bytes() for path in federation.site_paths]
    assert delivered == [model.to_bytes()] * SITE_COUNT


def test_moments_do_not_depend_on_config_values_from_server(create_federation):
    federation = create_federation()
    expected = request_moments(federation, "a")
    actual = request_moments(federation, "b", photos=((10**9, 1),) * 3, exact=False)
    assert np.array_equal(actual.products, expected.products)
    assert np.array_equal(actual.group_sums, expected.group_sums)
    with expect_rejection("species-not-accepted"):
        request_moments(federation, "c", species=("print",))


@pytest.mark.parametrize("magnitude", [1, 2**20, 2**52])
def test_step_total_is_function_of_moments_total(create_federation, magnitude):
    federation = create_federation()
    moments = request_moments(federation, "a")
    matrix = np.random.default_rng(0).integers(-magnitude, magnitude, len(moments.products))
    arrays = {"inverse_hessian": matrix}
    request = federation.create_request(RequestType.LOCAL_STEP, arrays, round=3)
    total = federation.sum_replies([request] * SITE_COUNT)["steps"].view(np.int64)
    assert np.array_equal(total, multiply_modular(matrix, moments.class_sums))
    assert not np.array_equal(total, load(federation.send_request(request))["steps"].view(np.int64))


def test_single_fraud_case_is_omitted_from_every_sum(create_federation):
    federation = create_federation()
    site = federation.open_site()
    photos = site.dataset.get_split_photos(TRAIN, federation.config.split)
    relabel_photo(site, photos[0].key, "mask")
    moments = request_moments(federation, "a")
    assert not moments.group_sums[-1].any()
    feature_sums = unpack_upper_triangle(moments.products)[-1]
    assert feature_sums == pytest.approx(moments.group_sums.sum(axis=0), abs=1e-3)
    assert "1 of 90" in federation.open_site().get_withholding_note()
    assert federation.train(TrainingSettings()).trained.model.description.species == (
        "print",
        "screen",
    )


def test_erasure_changes_each_group_by_ten_cardholders(create_federation, run_cli):
    federation = create_federation()
    before, site = request_moments(federation, "a"), federation.open_site()
    cardholder = site.dataset.get_split_photos(TRAIN, federation.config.split)[0].labels.cardholder
    run_cli("erase", site.path, "--cardholder", cardholder)
    after = request_moments(federation, "b")
    assert (before.group_sums - after.group_sums)[:, -1].tolist() == [10, 10, 10, 0]


def test_evaluation_limit_counts_different_models_only(create_federation):
    federation = create_federation(max_evaluations_per_cardholder=3)
    model = federation.train(TrainingSettings()).trained.model

    def evaluate_scaled(*factors):
        models = [replace(model, head=factor * model.head) for factor in factors]
        return evaluate_models(federation.create_aggregator(), federation.config, models)

    assert len(evaluate_scaled(1, 2, 1, 3, 2)) == 5
    with expect_error("evaluation-limit"):
        evaluate_scaled(1, 4)
    assert not federation.open_site().halt_file.exists()

    # New test cardholders replace the evaluated ones.
    for index in range(SITE_COUNT):
        add_test_cardholders(federation.open_site(index))
    assert evaluate_scaled(4)[0].document.bona_fide == 5 * SITE_COUNT


@pytest.mark.parametrize(
    ("policy", "epsilon", "expected_code"),
    [({}, 1e9, "epsilon-too-large"), ({"max_total_epsilon": 3}, 4, "budget-exceeded")],
)
def test_site_without_budget_limits_epsilon(create_federation, policy, epsilon, expected_code):
    federation = create_federation(**policy)
    config = add_privacy(federation.config, epsilon)
    with expect_rejection(expected_code):
        federation.send_request(federation.create_request(RequestType.CONSENT, config=config))


def test_metadata_that_would_fail_depending_on_data_is_rejected(create_federation):
    federation = create_federation()
    model = federation.train(TrainingSettings()).trained.model
    model = replace(
        model, description=model.description.model_copy(update={"card_widths": (-1, 1)})
    )
    with expect_error("malformed-request"):
        evaluate_models(federation.create_aggregator(), federation.config, [model])


def test_invalid_delivery_is_rejected_before_any_computation(create_federation, monkeypatch):
    federation, rounds = create_federation(), []
    handle_request = request_handler.handle_request

    def record_round(dataset, request, *arguments):
        rounds.append(request.header.round)
        return handle_request(dataset, request, *arguments)

    monkeypatch.setattr(request_handler, "handle_request", record_round)
    aggregator = federation.create_aggregator()
    provenance = aggregator.create_provenance(federation.config)
    aggregator.create_provenance = lambda _: provenance.model_copy(update={"roster": ("other",)})
    with expect_error("model-mismatch", CommunicationRoundError):
        run_training(aggregator, federation.config, TrainingSettings())
    assert max(rounds) == 4
