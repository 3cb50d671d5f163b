"""Faults injected during a communication round must not change the trained model."""

import math
import signal
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from deployed import DeploymentFixture, ThrottlingProxy, find_free_port, run_command, wait_until
from patchid_common.config.recipe import RecipeOptions
from stores import create_gaussian_store

pytestmark = pytest.mark.slow
RETRANSMISSION_PHRASE = "sent again"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return create_gaussian_store(tmp_path_factory.mktemp("faults") / "store")


@pytest.fixture
def deployment(store, tmp_path):
    with DeploymentFixture(tmp_path, store, "--allow-adaptive") as deployment:
        yield deployment.start_all()


def assert_matches_fault_free_model(model, deployment, *options):
    training = deployment.start_training(*options, run_name="reference")
    expected = deployment.wait_for_model(training, "reference")
    assert np.array_equal(model.head, expected.head)
    assert model.description == expected.description


def start_stalled_training(deployment, *options):
    """Start training, and suspend the lab's process during a round that the others complete."""
    training = deployment.start_training(*options)
    training.wait_for_round(3)
    deployment.sites["lab"].send_signal(signal.SIGSTOP)
    return training


def resume_lab(deployment):
    deployment.sites["lab"].send_signal(signal.SIGCONT)


def read_audit_logs(directory):
    return "".join(map(Path.read_text, directory.glob("*/sent.log")))


@pytest.mark.parametrize("options", [(), ("--strategy", "fedavg-adam", "--rounds", 12)])
def test_training_tolerates_site_restart(deployment, options):
    training = start_stalled_training(deployment, *options)
    for name in ("bank", "lab"):
        deployment.sites[name].stop()
        deployment.start_site(name)
    assert_matches_fault_free_model(deployment.wait_for_model(training), deployment, *options)


def test_training_tolerates_server_restart(deployment):
    training = start_stalled_training(deployment)
    deployment.server.stop()
    training.wait_for_log("server is unreachable")
    deployment.start_server()
    resume_lab(deployment)
    assert_matches_fault_free_model(deployment.wait_for_model(training), deployment)


def test_training_resumes_after_server_and_training_are_killed(deployment):
    start_stalled_training(deployment).stop()
    deployment.server.stop()
    deployment.start_server()
    resume_lab(deployment)
    deployment.thread_count = 2
    resumed_training = deployment.start_training()
    model = deployment.wait_for_model(resumed_training)
    assert "Resuming" in resumed_training.output
    assert "Round 2 " not in resumed_training.output
    assert_matches_fault_free_model(model, deployment)


def test_training_tolerates_disconnect_during_upload(store, tmp_path):
    with (
        closing(ThrottlingProxy(server_port := find_free_port())) as proxy,
        DeploymentFixture(tmp_path, store, port=proxy.port) as deployment,
    ):
        deployment.start_all("--listen", f"127.0.0.1:{server_port}")
        training = deployment.start_training()
        training.wait_for_round(2)
        proxy.upload_quota_bytes = 1_000_000
        for site in deployment.sites.values():
            wait_until(
                lambda site=site: "No connection" in site.output.partition("Sent a reply")[2]
            )
        assert training.poll() is None
        proxy.upload_quota_bytes = math.inf
        assert_matches_fault_free_model(deployment.wait_for_model(training), deployment)
        assert RETRANSMISSION_PHRASE in read_audit_logs(tmp_path)


def test_round_timeout_names_site_and_allows_resuming(deployment):
    training = start_stalled_training(deployment, "--timeout", 6)
    deployment.sites["lab"].stop()
    assert training.wait(60) == 1
    error_line = training.output.splitlines()[-1]
    assert " lab" in error_line
    assert "6 s" in error_line
    assert not (deployment.directory / "run").exists()
    deployment.start_site("lab")
    resumed_training = deployment.start_training()
    assert_matches_fault_free_model(deployment.wait_for_model(resumed_training), deployment)
    assert "Resuming" in resumed_training.output


def test_site_removal_requires_acceptance_by_remaining_sites(deployment, run_cli_expect_error):
    run_command("server", "remove", deployment.server_directory, "lab")
    deployment.sites["lab"].wait_for_log("HTTP 401")
    assert deployment.train_expect_error(run_cli_expect_error).code == "roster-not-accepted"
    deployment.accept_federation(["bank", "exchange"])
    del deployment.stores["lab"]
    model = deployment.wait_for_model(deployment.start_training())
    assert model.head == pytest.approx(deployment.train_in_simulation().head, abs=1e-4)


def test_private_training_spends_budget_once_across_restarts(
    tmp_path, run_cli, run_cli_expect_error
):
    def get_error_code(*options):
        return deployment.train_expect_error(run_cli_expect_error, *options).code

    # The store is large enough for the noisy photo counts of both classes to differ from zero.
    store = create_gaussian_store(tmp_path / "store", cardholder_count=120, species=("", "print"))
    with DeploymentFixture(tmp_path, store, "--budget", 5) as deployment:
        dp_options = "--epsilon", 4, "--sites-per-cardholder", 1, "--rounds", 8
        training = start_stalled_training(deployment.start_all(), *dp_options)
        for process in (training, deployment.sites["bank"], deployment.sites["lab"]):
            process.stop()
        for name in ("bank", "lab"):
            deployment.start_site(name)
        assert get_error_code() == "private-training-interrupted"
        model = deployment.wait_for_model(deployment.start_training(*dp_options))
        assert model.description.privacy.epsilon == 4
        for name in deployment.sites:
            assert "epsilon 4, delta 1e-05" in run_cli("client", "status", tmp_path / name)
        assert get_error_code(*dp_options) == "budget-exceeded"
        assert get_error_code() == "privacy-required"
        assert "epsilon 4, delta 1e-05" in run_cli("client", "status", tmp_path / "bank")


def test_upload_longer_than_heartbeat_timeout_succeeds(tmp_path):
    """With the default recipe, each site uploads 5.3 MB of second moments, here at 1 Mbit/s."""
    store = create_gaussian_store(tmp_path / "store", recipe=RecipeOptions().resolve())
    with (
        closing(ThrottlingProxy(server_port := find_free_port())) as proxy,
        DeploymentFixture(tmp_path, store, port=proxy.port) as deployment,
    ):
        deployment.start_all("--listen", f"127.0.0.1:{server_port}")
        proxy.bits_per_second = 3e6
        training = deployment.start_training()
        training.wait_for_round(2)
        start_time = time.monotonic()
        training.wait_for_round(3)
        assert time.monotonic() - start_time > 35, "the proxy did not throttle the upload"
        proxy.bits_per_second = math.inf
        deployment.wait_for_model(training)
        assert "disconnected" not in deployment.server.output
        assert RETRANSMISSION_PHRASE not in read_audit_logs(tmp_path)
