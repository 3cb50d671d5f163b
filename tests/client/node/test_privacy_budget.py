"""A deployed site accounts for its privacy loss, and enforces its budget."""

import json

import numpy as np
import pytest

from local_federation import LocalFederation, add_privacy, expect_rejection
from patchid_common.protocol.messages import SerializedRequest
from patchid_common.protocol.requests import RequestType
from patchid_common.protocol.schedule import Schedule
from stores import create_gaussian_store


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return create_gaussian_store(tmp_path_factory.mktemp("budget") / "store", cardholder_count=24)


def spend_budget(federation, training, epsilon):
    """Spend a training's whole budget on one request. Return that request and its reply."""
    config = add_privacy(federation.config, epsilon)
    header = {"config": config, "training": training}
    federation.send_request(federation.create_request(RequestType.CONSENT, **header))
    noise_multiplier = config.privacy.site_budget_mu_squared**-0.5
    request = federation.create_request(
        RequestType.NOISY_CENSUS, noise_multiplier=noise_multiplier, round=2, **header
    )
    return request, federation.send_request(request)


def test_budget_composes_across_trainings_and_repeated_request_is_free(store, tmp_path, run_cli):
    federation = LocalFederation(tmp_path, store, budget=3)
    request, reply = spend_budget(federation, "a", 2)
    assert federation.send_request(request) == reply
    assert "epsilon 2, delta" in run_cli("client", "status", federation.site_paths[0])
    spend_budget(federation, "b", 2)
    # Two trainings at epsilon 2 compose to 2.95, so a third fits at 0.4 but not at 1.
    assert "epsilon 2.95, delta" in run_cli("client", "status", federation.site_paths[0])
    with expect_rejection("budget-exceeded"):
        spend_budget(federation, "c", 1)
    spend_budget(federation, "d", 0.4)
    with expect_rejection("privacy-required"):
        federation.send_request(federation.create_request(training="e"))


def test_status_reports_non_private_trainings_before_budget_was_set(store, tmp_path, run_cli):
    federation = LocalFederation(tmp_path, store)
    federation.start_training()
    with (federation.site_paths[0] / "policy.toml").open("a") as policy_file:
        policy_file.write("budget = 4\n")
    site = federation.open_site()
    history_note, composition_note = site.get_budget_notes(site.read_spending())
    assert "1 training" in history_note
    assert "3 sites" in composition_note
    assert "epsilon 7.6" in composition_note
    status = run_cli("client", "status", site.path)
    assert history_note in status
    assert composition_note in status


def test_site_rejects_requests_beyond_declared_epsilon(store, tmp_path):
    federation = LocalFederation(tmp_path, store, budget=100)
    spend_budget(federation, "a", 1)
    config, spending = add_privacy(federation.config, 1), federation.open_site().read_spending()

    def request_class_counts(config, noise_multiplier=1000):
        """Edit the JSON directly, since `RequestHeader` would reject an invalid multiplier."""
        request = federation.create_request(RequestType.NOISY_CLASSES, config=config, round=3)
        header = json.loads(request.header_json) | {"noise_multiplier": noise_multiplier}
        federation.send_request(SerializedRequest(json.dumps(header), request.payload))

    with expect_rejection("insufficient-noise"):
        request_class_counts(config)
    for noise_multiplier in (0, -5, np.nan, None):
        with expect_rejection("malformed-request"):
            request_class_counts(config, noise_multiplier)
    schedule = Schedule(step=RequestType.ADAM_EPOCH, rounds=1)
    noiseless_request = federation.create_request(config=config, training="b", schedule=schedule)
    with expect_rejection("malformed-request"):
        federation.send_request(noiseless_request)
    other_split = config.split.model_copy(update={"seed": 1})
    with expect_rejection("split-not-accepted"):
        request_class_counts(config.model_copy(update={"split": other_split}))
    with expect_rejection("training-changed"):
        request_class_counts(add_privacy(config, 50))
    assert federation.open_site().read_spending() == spending
