"""Benchmark of a deployment: a server and three sites on one machine, over TLS on loopback."""

import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.speed.harness import (
    PATCHID_EXECUTABLE,
    TableRows,
    Workspace,
    run_patchid,
    start_process,
    wait_for_log,
)

SITE_NAMES = ("a", "b", "c")
TIMED_ROUND_COUNT = 10
ADAM_ROUND_COUNT = 150

CONNECTED_LOG_TEXT = "Connected to"
ROUND_LOG_TEXT = " Round "
LOCAL_REPORT_LOG_TEXT = "The federation's model"


def measure_deployment(workspace: Workspace) -> TableRows:
    """Measure training with and without secure aggregation, and with `fedavg-adam`.

    The duration of `ADAM_ROUND_COUNT` rounds is extrapolated from `TIMED_ROUND_COUNT` rounds.
    """
    adam_header = [f"{ADAM_ROUND_COUNT} rounds of Adam, s", "Adam / masked"]
    yield ["Deployment, patches per site", "Masked, s", "Unmasked, s", "Ratio", *adam_header]
    for patch_count in (4_000, 40_000):
        with _start_deployment(workspace, patch_count) as (server_directory, site_log_paths):
            time_training = partial(_time_training, server_directory, site_log_paths)
            timings = [
                (time_training()[-1], time_training("--no-secure-aggregation")[-1])
                for _ in range(3)
            ]
            timestamps = time_training("--strategy", "fedavg-adam", "--rounds", TIMED_ROUND_COUNT)
        masked_seconds, unmasked_seconds = map(median, zip(*timings, strict=True))
        round_seconds = (timestamps[2 + TIMED_ROUND_COUNT] - timestamps[2]) / TIMED_ROUND_COUNT
        adam_seconds = timestamps[-1] + (ADAM_ROUND_COUNT - TIMED_ROUND_COUNT) * round_seconds
        yield [
            f"{patch_count:,}",
            f"{masked_seconds:.1f}",
            f"{unmasked_seconds:.1f}",
            f"{masked_seconds / unmasked_seconds:.2f}",
            f"{adam_seconds:.0f}",
            f"{adam_seconds / masked_seconds:.1f}",
        ]


def _time_training(
    server_directory: Path, site_log_paths: list[Path], *options: object
) -> list[float]:
    """Run `server train`, and return the elapsed seconds at each round and at its exit."""
    output_options = "--out", server_directory / "run", "--overwrite", "--previous", "none"
    arguments = "server", "train", server_directory, *output_options, *options
    command = list(map(str, (PATCHID_EXECUTABLE, *arguments)))
    report_count = site_log_paths[0].read_text().count(LOCAL_REPORT_LOG_TEXT)
    start_time = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        lines = process.stderr or ()
        timestamps = [time.perf_counter() - start_time for line in lines if ROUND_LOG_TEXT in line]
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    timestamps.append(time.perf_counter() - start_time)
    # Each site now trains its local baseline, which would slow down the next measurement.
    for log_path in site_log_paths:
        wait_for_log(log_path, LOCAL_REPORT_LOG_TEXT, report_count + 1)
    return timestamps


@contextmanager
def _start_deployment(workspace: Workspace, patch_count: int) -> Iterator[tuple[Path, list[Path]]]:
    """Yield the server directory and the sites' log paths once all sites are connected."""
    directory = workspace.generate_unique_path()
    server_directory = directory / "server"
    federation_path = server_directory / "federation.toml"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    run_patchid("server", "init", server_directory, "--address", address)
    policy = "--allow-unmasked", "--allow-adaptive", "--min-cardholders", 1
    for name in SITE_NAMES:
        store_directory = workspace.replicate_store(patch_count, name)
        run_patchid("client", "init", directory / name, federation_path, store_directory, *policy)
        run_patchid("server", "enrol", server_directory, directory / name / "public-key.txt")
    # One BLAS thread per site: unlike real sites, these compete for the same cores.
    site_executable = "env", "OPENBLAS_NUM_THREADS=1", "no_proxy=127.0.0.1", PATCHID_EXECUTABLE
    with ExitStack() as stack:
        stack.enter_context(start_process(PATCHID_EXECUTABLE, "server", "start", server_directory))
        log_paths = []
        for name in SITE_NAMES:
            run_patchid("client", "accept", directory / name, federation_path)
            site_process = start_process(*site_executable, "client", "start", directory / name)
            log_paths.append(stack.enter_context(site_process)[1])
        for log_path in log_paths:
            wait_for_log(log_path, CONNECTED_LOG_TEXT)
        yield server_directory, log_paths
