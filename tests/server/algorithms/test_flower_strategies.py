"""Flower's unmodified strategies, applied to the sites' replies."""

from typing import NamedTuple

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.serverapp.strategy import FedAvg, FedMedian, FedTrimmedAvg, FedYogi, Krum

import patchid
from local_federation import expect_error, partition_store
from patchid_client.app import app as deployed_app
from patchid_server.algorithms.strategy_spec import FLOWER_STRATEGIES
from patchid_server.orchestration.settings import TrainingSettings
from patchid_simulations.runtime.in_process import train_federated
from patchid_simulations.runtime.simulated_sites import LocalGrid
from stores import create_gaussian_store, create_training_config


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return create_gaussian_store(tmp_path_factory.mktemp("flower") / "store")


@pytest.fixture(scope="module")
def datasets(store):
    return partition_store(store, "dirichlet", 5, alpha=3)


def train_head(datasets, **options):
    config = create_training_config(datasets[0].store)
    settings = TrainingSettings(**{"rounds": 2} | options)
    return train_federated(datasets, config, settings).trained.model.head


class RecordedRound(NamedTuple):
    node_ids: tuple[int, ...]
    heads: np.ndarray
    weights: np.ndarray


def record_rounds(strategy):
    """Return a list to which each call of `strategy.aggregate_train` appends its inputs."""
    rounds, aggregate_train = [], strategy.aggregate_train

    def record_and_aggregate(round_number, replies):
        node_ids = tuple(reply.metadata.src_node_id for reply in replies)
        heads = np.array([reply.content["arrays"]["head"].numpy() for reply in replies])
        weights = np.array([reply.content["metrics"]["num-examples"] for reply in replies])
        rounds.append(RecordedRound(node_ids, heads, weights))
        return aggregate_train(round_number, replies)

    strategy.aggregate_train = record_and_aggregate
    return rounds


def compute_weighted_mean(heads, weights):
    return np.average(heads, axis=0, weights=weights)


def compute_median(heads, weights):
    return np.median(heads, axis=0)


def compute_trimmed_mean(heads, weights):
    return np.sort(heads, axis=0)[1:-1].mean(axis=0)


def select_krum_head(heads, weights):
    distances = np.sort(np.square(heads[:, None] - heads).sum(axis=2))
    return heads[distances[:, 1 : len(heads) - 2].sum(axis=1).argmin()]


def compute_first_yogi_step(heads, weights):
    delta = compute_weighted_mean(heads, weights)
    return 1e-2 * 0.1 * delta / (np.sqrt(0.01 * delta**2) + 1e-3)


@pytest.mark.parametrize(
    ("spec", "create_strategy", "round_count", "compute_expected"),
    [
        ("FedAvg", FedAvg, 2, compute_weighted_mean),
        ("fedmedian", FedMedian, 2, compute_median),
        ("FedTrimmedAvg(beta=0.2)", FedTrimmedAvg, 2, compute_trimmed_mean),
        ("Krum(num_malicious_nodes=1)", lambda: Krum(num_malicious_nodes=1), 2, select_krum_head),
        ("FedYogi", FedYogi, 1, compute_first_yogi_step),
    ],
)
def test_strategy_matches_reference_aggregation(
    datasets, spec, create_strategy, round_count, compute_expected
):
    rounds = record_rounds(strategy := create_strategy())
    head = train_head(datasets, strategy=strategy, rounds=round_count)
    assert len(rounds) == round_count
    assert len(np.unique(rounds[-1].heads, axis=0)) == len(datasets)
    assert head == pytest.approx(compute_expected(rounds[-1].heads, rounds[-1].weights), abs=1e-12)
    assert train_head(datasets, strategy=spec, rounds=round_count) == pytest.approx(head, abs=1e-12)


@pytest.mark.parametrize("name", FLOWER_STRATEGIES)
def test_every_flower_strategy_updates_head(datasets, name):
    arguments = "(client_learning_rate=1.5e-4)" if name == "QFedAvg" else ""
    assert train_head(datasets, strategy=name + arguments, rounds=1).any()


def test_site_sampling_varies_by_round_and_is_reproducible(datasets):
    rounds = record_rounds(strategy := FedAvg(fraction_train=0.5, fraction_evaluate=0))
    head = train_head(datasets, strategy=strategy, rounds=4)
    assert [len(recorded.node_ids) for recorded in rounds] == [2] * 4
    assert len({recorded.node_ids for recorded in rounds}) > 1
    repeated_head = train_head(datasets, strategy="FedAvg(fraction_train=0.5)", rounds=4)
    assert np.array_equal(head, repeated_head)


def test_round_is_skipped_when_sampled_sites_have_no_photos(store):
    spec = "FedAvg(fraction_train=0.04, fraction_evaluate=0.04)"
    assert train_head(partition_store(store, "iid", 30), strategy=spec, rounds=8).any()


def test_default_algorithm_aggregates_with_flower_fedavg(datasets, monkeypatch):
    calls, aggregate_train = [], FedAvg.aggregate_train

    def record_and_aggregate(strategy, round_number, replies):
        calls.append((type(strategy), sum(reply.has_content() for reply in replies)))
        return aggregate_train(strategy, round_number, replies)

    monkeypatch.setattr(FedAvg, "aggregate_train", record_and_aggregate)
    unmasked_head, masked_head = train_head(datasets), train_head(datasets, secure_aggregation=True)
    assert calls == [(FedAvg, 5), (FedAvg, 1)]
    assert masked_head == pytest.approx(unmasked_head, abs=1e-7)


def test_averaging_strategy_supports_secure_aggregation(datasets):
    options = {"strategy": "FedYogi", "whiten": True}
    masked_head = train_head(datasets, **options, secure_aggregation=True)
    assert masked_head == pytest.approx(train_head(datasets, **options), abs=1e-6)


@pytest.mark.parametrize(
    ("spec", "expected_code"),
    [
        ("Krum", "individual-replies-required"),
        ("FedAvg(fraction_train=.5)", "sampling-unsupported"),
    ],
)
def test_secure_aggregation_rejects_incompatible_strategy(datasets, spec, expected_code):
    with expect_error(expected_code) as raised:
        train_head(datasets, strategy=spec, secure_aggregation=True)
    assert spec.partition("(")[0] in str(raised.value)


def test_whitening_lowers_eer_after_three_rounds(specimen_store):
    options = {"sites": 3, "strategy": "FedAvg", "rounds": 3, "methods": ["federated"]}
    whitened, unwhitened = (
        patchid.compare(specimen_store, whiten=whiten, **options).results.methods["federated"]
        for whiten in (True, False)
    )
    assert whitened.patch.eer < unwhitened.patch.eer - 0.03


def test_learning_rate_and_local_epochs_scale_update(datasets):
    def compute_update_norm(**options):
        return np.linalg.norm(train_head(datasets, strategy="FedAvg", rounds=1, **options))

    baseline_norm = compute_update_norm(learning_rate=1e-6)
    assert compute_update_norm(learning_rate=2e-6) == pytest.approx(2 * baseline_norm, rel=0.05)
    assert compute_update_norm(learning_rate=1e-6, local_epochs=2) > 1.5 * baseline_norm


def test_newton_updates_head_in_first_round(datasets):
    assert train_head(datasets, strategy="newton", rounds=1).any()


@pytest.mark.parametrize(
    ("options", "expected_code", "expected_value"),
    [
        ({"strategy": "FedNothing"}, "strategy-unknown", "fedavg"),
        ({"strategy": "FedAvg(speed=2)"}, "strategy-arguments", "speed"),
        ({"strategy": "FedAvg(fraction_train=open('x'))"}, "strategy-syntax", "open"),
        ({"strategy": "nowhere:Custom"}, "strategy-import-failed", "nowhere:Custom"),
        ({"strategy": "json:loads"}, "not-a-strategy", "json:loads"),
        ({"strategy": "FedAvg(min_available_nodes=9)"}, "strategy-needs-more-sites", "5 sites"),
        ({"strategy": "FedAvg(fraction_train=0.0)"}, "head-unchanged", "FedAvg"),
        ({"strategy": "FedAvg(fraction_train=50)"}, "strategy-needs-more-sites", "fraction_train"),
        ({"strategy": "FedAvg(weighted_by_key='x')"}, "aggregation-failed", "FedAvg"),
        ({"strategy": "Bulyan(num_malicious_nodes=1)"}, "head-unchanged", "Bulyan.*Bulyan"),
        ({"learning_rate": 0.1}, "local-options-unsupported", "fedavg"),
        ({"whiten": True}, "whiten-unsupported", "--whiten"),
    ],
)
def test_invalid_strategy_options_are_rejected(datasets, options, expected_code, expected_value):
    with expect_error(expected_code) as raised:
        train_head(datasets, **options)
    raised.match(expected_value)


def create_zero_arrays(store):
    return ArrayRecord([np.zeros((1, store.recipe.feature_dim)), np.zeros(1)])


def test_third_party_server_trains_without_setup_request(datasets, store):
    arrays, train_config = create_zero_arrays(store), ConfigRecord({"lr": 1e-3})
    result = FedAvg().start(LocalGrid(datasets), arrays, 3, train_config=train_config)
    shapes = [array.shape for array in result.arrays.to_numpy_ndarrays()]
    assert shapes == [(1, store.recipe.feature_dim), (1,)]
    assert result.train_metrics_clientapp[1]["train_loss"] == pytest.approx(np.log(2))
    assert result.evaluate_metrics_clientapp[3]["eval_loss"] < np.log(2)


def test_deployed_site_rejects_standard_train_message(store):
    message = Message(RecordDict({"arrays": create_zero_arrays(store)}), 1, "train")
    reply = deployed_app(message, Context(0, 1, {}, RecordDict(), {}))
    assert reply.error.reason.startswith("unsupported-message: ")
