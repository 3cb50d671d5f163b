"""`--ray`, against a real three-node Ray cluster on the loopback interface."""

import os
import subprocess
import sys

import pytest

from deployed import CliProcess, find_free_port, wait_until
from patchid_client.backbones.weights import locate_weights
from patchid_client.feature_store.reader import Store, is_store
from patchid_common.config.recipe import BACKBONES

# Prints the cluster's address, removes a worker node on each of two input lines, and exits on the
# third line.
CLUSTER_SCRIPT = """
from ray.cluster_utils import Cluster
memory = {"object_store_memory": 10**8}
cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False, **memory})
try:
    nodes = [cluster.add_node(num_cpus=1, **memory) for _ in range(2)]
    print(cluster.address, flush=True)
    for node in nodes:
        input()
        cluster.remove_node(node, allow_graceful=False)
        print("removed", flush=True)
    input()
finally:
    cluster.shutdown()
"""
# Runs the CLI with a short worker timeout, and prints the code of any error to stderr.
SHORT_TIMEOUT_CLI_SCRIPT = """
import logging, sys
from patchid.cli import main
from patchid_client.preprocessing import cluster

def print_error_code(record):
    if hasattr(record, "error"):
        print(record.error.code, file=sys.stderr)
    return True

logging.getLogger("patchid").addFilter(print_error_code)
cluster.NO_WORKER_TIMEOUT_SECONDS = 1
sys.exit(main())
"""
# Runs one task on the cluster at argv[1], and prints the code of its rejection or of the error.
DRIVER_SCRIPT = """
import functools, sys, time
from pathlib import Path
from patchid_client.datasets.entries import Labels, ManifestEntry
from patchid_client.preprocessing.cluster import map_on_cluster
from patchid_common.errors import PatchIDError

entry = ManifestEntry("photo", Path("photo.jpg"), Labels(), content=b"photo")
try:
    (outcome,) = map_on_cluster(sys.argv[1], functools.partial(time.sleep, 60), [entry], None)
except PatchIDError as error:
    outcome = error
print(outcome.code)
"""
TEXT_PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


def read_store_contents(store_directory):
    store = Store(store_directory)
    photo_views = store.read_views(store.photos, include_augmentations=True)
    features = [[view.features.tobytes() for view in views] for views in photo_views]
    return store.list_records(), store.photos, features


@pytest.fixture
def manifest_path(specimen_directory, tmp_path):
    """A manifest of 24 specimens and a corrupt file, `broken.jpg`."""
    header, *rows = (specimen_directory / "manifest.csv").read_text().splitlines()
    (tmp_path / "broken.jpg").write_bytes(b"not an image")
    rows = [f"{specimen_directory}/{row}" for row in rows[:24]]
    (path := tmp_path / "manifest.csv").write_text(
        "\n".join([header, *rows, "broken.jpg,real,,nobody"])
    )
    return path


@pytest.fixture
def offline_variables(tmp_path):
    """Environment variables with which neither Ray nor PatchID contacts another host."""
    (weights_directory := tmp_path / "weights").mkdir()
    (weights_directory / "dino.safetensors").symlink_to(locate_weights(BACKBONES["dinov2"], None))
    # Without this file in HOME, Ray queries cloud metadata endpoints to detect its environment.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(tmp_path),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "PATCHID_WEIGHTS": str(weights_directory),
    }


def test_unreachable_cluster_address_is_rejected(run_cli_expect_error, manifest_path, tmp_path):
    for address in (f"127.0.0.1:{find_free_port()}", "local"):
        options = "--out", tmp_path / "store", "--ray", address
        assert (
            run_cli_expect_error("prepare", manifest_path, *options).code == "cluster-unreachable"
        )


def test_cluster_with_gpu_device_is_rejected(run_cli_expect_error, manifest_path, tmp_path):
    options = "--out", tmp_path / "store", "--ray", "127.0.0.1:1", "--device", "cuda"
    error = run_cli_expect_error("prepare", manifest_path, *options)
    assert error.code == "settings-invalid"
    assert "--ray" in str(error)


@pytest.mark.slow
def test_cluster_matches_local_results_despite_node_loss(
    run_cli, specimen_directory, model_file, manifest_path, offline_variables, tmp_path
):
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    environment |= offline_variables
    cluster_store, local_store = tmp_path / "cluster-store", tmp_path / "local-store"
    prepare_arguments = "prepare", manifest_path, "--max-patches", 24, "--out"
    photo_paths = [*sorted(specimen_directory.glob("*/**/00001-*.jpg")), tmp_path / "broken.jpg"]
    score_arguments = "score", model_file, *photo_paths, "--json"

    cluster_command = sys.executable, "-c", CLUSTER_SCRIPT
    with subprocess.Popen(cluster_command, env=environment, **TEXT_PIPES) as cluster:
        ray_option = "--ray", cluster.stdout.readline().strip()
        prepare_process = CliProcess(
            tmp_path / "prepare.log",
            *prepare_arguments,
            cluster_store,
            *ray_option,
            **offline_variables,
        )
        database_path = cluster_store / "store.sqlite"
        wait_until(
            lambda: (
                prepare_process.poll() is not None
                or (is_store(cluster_store) and database_path.stat().st_size > 10**6)
            )
        )
        print(file=cluster.stdin, flush=True)
        assert cluster.stdout.readline() == "removed\n"
        assert prepare_process.poll() is None, prepare_process.output
        assert prepare_process.wait(180) == 0, prepare_process.output
        score_process = CliProcess(
            tmp_path / "score.log", *score_arguments, *ray_option, **offline_variables
        )
        assert score_process.wait(120) == 0, score_process.output

        # Removing the last worker must end a running command with an error.
        arguments = "score", model_file, manifest_path, "--json", *ray_option
        with subprocess.Popen(
            [sys.executable, "-c", SHORT_TIMEOUT_CLI_SCRIPT, *arguments],
            env=environment,
            stderr=subprocess.PIPE,
            **TEXT_PIPES,
        ) as interrupted_process:
            assert interrupted_process.stdout.readline().startswith("{")
            print(file=cluster.stdin, flush=True)
            try:
                assert "cluster-no-workers" in interrupted_process.communicate(timeout=120)[1]
            finally:
                interrupted_process.kill()
        print(file=cluster.stdin, flush=True)

    run_cli(*prepare_arguments, local_store)
    assert read_store_contents(cluster_store) == read_store_contents(local_store)
    verdicts = [line for line in score_process.output.splitlines() if line.startswith("{")]
    assert verdicts == run_cli(*score_arguments).splitlines()


@pytest.mark.slow
def test_wrong_token_and_memory_kills_give_clear_errors(offline_variables):
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    environment |= offline_variables | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "test-token"}
    # At this threshold, Ray's memory monitor kills every task.
    cluster_environment = environment | {"RAY_memory_usage_threshold": "0.001"}

    def run_driver(address, token):
        return subprocess.run(
            [sys.executable, "-c", DRIVER_SCRIPT, address],
            env=environment | {"RAY_AUTH_TOKEN": token, "RAY_NUM_REDIS_GET_RETRIES": "1"},
            stdout=subprocess.PIPE,
            text=True,
            timeout=120,
            check=True,
        ).stdout.split()

    cluster_command = sys.executable, "-c", CLUSTER_SCRIPT
    with subprocess.Popen(cluster_command, env=cluster_environment, **TEXT_PIPES) as cluster:
        address = cluster.stdout.readline().strip()
        for token in ("", "wrong-token"):
            assert run_driver(address, token)[-1] == "cluster-authentication-failed"
        assert run_driver(address, "test-token")[-1] == "too-large"
