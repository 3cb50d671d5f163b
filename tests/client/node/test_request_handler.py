"""A deployed site enforces its policy, its accepted federation file and the announced schedule."""

import sqlite3
import time

import numpy as np
import pytest
from safetensors.numpy import load

from local_federation import LocalFederation, expect_error, expect_rejection
from patchid_client.node import ledger
from patchid_client.node.site_directory import PrivateKeys
from patchid_common.config.splits import SplitRule
from patchid_common.protocol.requests import RequestType
from patchid_common.protocol.roster import compute_roster_fingerprint
from patchid_common.protocol.schedule import MAX_ROUNDS, Schedule
from patchid_server.algorithms.registry import ALGORITHMS
from stores import create_gaussian_store, create_subset_store


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return create_gaussian_store(tmp_path_factory.mktemp("handler") / "store", cardholder_count=24)


@pytest.fixture
def federation(store, tmp_path):
    return LocalFederation(tmp_path, store)


def send_statistics_request(federation, site_index=0, **header):
    return federation.send_request(federation.create_request(**header), site_index)


def send_epoch(federation, round_number, head=0, **header):
    request = federation.create_adam_request(head, round=round_number, **header)
    return federation.send_request(request)


@pytest.mark.parametrize(
    "split", [{"draws": 64}, {"seed": 1}, {"folds": 20}, {"draw": 5}, {"folds": 2, "fold": 1}]
)
def test_site_rejects_unaccepted_split(federation, split):
    config = federation.config.model_copy(update={"split": SplitRule(**{"draws": 1} | split)})
    with expect_rejection("split-not-accepted"):
        send_statistics_request(federation, config=config)
    assert federation.start_training()["photos"].shape == (1, 1, 3, 2)


def test_site_rejects_unaccepted_species(federation):
    config = federation.config.model_copy(update={"species": ("print", "print by ann")})
    with expect_rejection("species-not-accepted"):
        send_statistics_request(federation, config=config)


def test_site_rejects_substituted_key_and_reduced_roster(federation, tmp_path):
    substituted = federation.roster | {"site-2": PrivateKeys.create(tmp_path).public.encoded}
    reduced = dict(list(federation.roster.items())[:2])
    for roster in (substituted, reduced):
        fingerprint = compute_roster_fingerprint(roster)
        with expect_rejection("roster-not-accepted"):
            send_statistics_request(federation, roster_fingerprint=fingerprint)


def test_site_requires_secure_aggregation_by_default(federation):
    with expect_rejection("secure-aggregation-required"):
        send_statistics_request(federation, roster_fingerprint=None)


def test_site_rejects_single_site_roster(federation):
    """Without peers, the site's reply would have no mask."""
    federation.accept_roster(roster := {"site-1": federation.roster["site-1"]})
    with expect_rejection("too-few-participants"):
        send_statistics_request(federation, roster_fingerprint=compute_roster_fingerprint(roster))


def test_partial_participation_requires_accepted_quorum(federation):
    first, second, _ = federation.roster
    with expect_rejection("too-few-participants"):
        send_statistics_request(federation, participants=(first, second))
    update = {"quorum": 2, "roster": federation.roster}
    federation.federation_file = federation.federation_file.model_copy(update=update)
    fingerprint = federation.federation_file.fingerprint
    header = {"roster_fingerprint": fingerprint, "participants": (first, second)}
    with expect_rejection("roster-not-accepted"):
        send_statistics_request(federation, **header)
    federation.accept_roster(federation.roster)
    for participants in ((first,), (first, first), (first, "unknown")):
        with expect_rejection("too-few-participants"):
            send_statistics_request(federation, **header | {"participants": participants})
    replies = [load(send_statistics_request(federation, index, **header)) for index in (0, 1)]
    assert replies[0]["check"].any()
    assert not np.sum([reply["check"] for reply in replies])


def test_site_rejects_requests_below_min_cardholders(store, tmp_path):
    federation = LocalFederation(tmp_path, store, min_cardholders=9)
    with expect_rejection("too-few-cardholders"):
        send_statistics_request(federation)


def test_site_enforces_order_and_count_of_announced_requests(federation):
    with expect_rejection("schedule-violation"):
        send_epoch(federation, 1)
    federation.start_training()
    for request_type, arrays in (
        (RequestType.CENSUS, {}),
        (RequestType.MOMENTS, {}),
        (RequestType.NEWTON_TERMS, {"heads": np.zeros((1, federation.width))}),
    ):
        with expect_rejection("schedule-violation"):
            federation.send_request(federation.create_request(request_type, arrays, round=2))
    for round_number in range(2, 10):
        send_epoch(federation, round_number)
    with expect_rejection("schedule-violation"):
        send_epoch(federation, 10)
    with expect_rejection("training-changed"):
        send_epoch(federation, 10, schedule=Schedule(step=RequestType.ADAM_EPOCH, rounds=9))


@pytest.mark.parametrize(
    "step", [RequestType.WHITENED_STEP, RequestType.NEWTON_TERMS, RequestType.ADAM_EPOCH]
)
def test_site_rejects_schedule_above_max_rounds(federation, step):
    schedule = Schedule(step=step, rounds=MAX_ROUNDS[step] + 1)
    with expect_rejection("schedule-violation"):
        send_statistics_request(federation, schedule=schedule)


def test_default_round_counts_are_within_max_rounds():
    assert all(algorithm.rounds <= MAX_ROUNDS[algorithm.step] for algorithm in ALGORITHMS.values())


def test_rate_limit_counts_trainings_of_last_24_hours(store, tmp_path, monkeypatch):
    federation = LocalFederation(tmp_path, store, trainings_a_day=2)
    # A training that ends in round 1, as after another site's rejection, is not counted.
    federation.start_training("0")
    for training in "ab":
        federation.start_training(training)
        send_epoch(federation, 2, training=training)
    with expect_rejection("rate-limit"):
        federation.start_training("c")
    next_day_timestamp = time.time() + 24 * 3600 + 1
    monkeypatch.setattr(ledger.time, "time", lambda: next_day_timestamp)
    federation.start_training("c")


def test_rate_limit_prevents_polling_of_statistics(store, tmp_path):
    federation = LocalFederation(tmp_path, store, trainings_a_day=1)
    federation.start_training("a")
    federation.start_training("b")
    with expect_rejection("rate-limit"):
        federation.start_training("c")


def test_repeated_request_returns_saved_reply(federation):
    # Each epoch advances Adam's state, so a recomputed reply would differ.
    federation.start_training()
    replies = [send_epoch(federation, round_number) for round_number in (2, 3)]
    assert [send_epoch(federation, round_number) for round_number in (2, 3)] == replies


def test_site_rejects_modified_skipped_and_superseded_rounds(federation):
    federation.start_training()
    for round_number in (2, 3):
        send_epoch(federation, round_number)
    with expect_rejection("round-conflict"):
        send_epoch(federation, 3, head=1e-9)
    with expect_rejection("round-missing"):
        send_epoch(federation, 5)
    send_statistics_request(federation, training="b")
    with expect_rejection("training-superseded"):
        send_epoch(federation, 2)


def test_store_change_does_not_produce_second_reply(federation, tmp_path):
    original_reply = send_statistics_request(federation)
    site_store = federation.open_site().dataset.store
    subset = create_subset_store(site_store.photos[3:], site_store, tmp_path / "subset")
    (subset.directory / "store.sqlite").replace(site_store.directory / "store.sqlite")
    assert send_statistics_request(federation) == original_reply
    with expect_rejection("training-changed"):
        send_epoch(federation, 2)


def test_reply_is_not_sent_when_ledger_write_fails(federation, monkeypatch):
    def raise_disk_full(*arguments):
        raise sqlite3.OperationalError("database or disk is full")

    monkeypatch.setattr(ledger.Ledger, "save_reply", raise_disk_full)
    with expect_error("ledger-unusable") as raised:
        send_statistics_request(federation)
    assert "database or disk is full" in str(raised.value)
    assert not (federation.site_paths[0] / "sent.log").exists()
    assert federation.open_site().read_spending().training_count == 0


def test_reply_is_not_sent_without_ledger(federation):
    federation.open_site().ledger_path.unlink()
    with expect_error("ledger-unusable"):
        send_statistics_request(federation)


def test_site_rejects_non_finite_reply_before_masking(federation):
    federation.step = RequestType.WHITENED_STEP
    federation.start_training()
    with sqlite3.connect(federation.open_site().store_directory / "store.sqlite") as database:
        rows = database.execute("SELECT key, length(vectors) FROM features").fetchall()
        for key, byte_count in rows:
            nans = np.full(byte_count // 4, np.nan, "<f4").tobytes()
            database.execute("UPDATE features SET vectors = ? WHERE key = ?", (nans, key))
        database.execute("DELETE FROM checksums")
    with expect_rejection("reply-not-finite"):
        federation.send_request(federation.create_request(RequestType.MOMENTS, round=2))


def test_data_dependent_failure_halts_site_until_halt_file_is_deleted(federation):
    federation.step, width = RequestType.WHITENED_STEP, federation.width

    def run_first_step(curvature, training):
        step_arrays = {"heads": np.zeros((1, width)), "penalties": [0], "curvatures": [curvature]}
        step_arrays |= {"basis": np.eye(width), "variances": np.ones(width)}
        rounds = (RequestType.CENSUS, {}), (RequestType.MOMENTS, {}), (federation.step, step_arrays)
        for round_number, (request_type, arrays) in enumerate(rounds, 1):
            request = federation.create_request(request_type, arrays, training, round=round_number)
            federation.send_request(request)

    run_first_step(1, "a")
    with expect_rejection("value-out-of-range"):
        run_first_step(1e-12, "b")
    with expect_rejection("site-halted"):
        run_first_step(1, "c")
    (federation.site_paths[0] / "halted.txt").unlink()
    run_first_step(1, "c")
