"""Runs one federated training through `flwr run`, on a private SuperLink."""

import json
import logging
import pickle
import subprocess
import time
from collections.abc import Iterable
from pathlib import Path

from patchid_common.errors import PatchIDError
from patchid_common.installation import require_extra
from patchid_common.io.console import LOG_RELAY_ENV, logger
from patchid_common.resources import compute_worker_count
from patchid_server.algorithms.results import RunResult
from patchid_simulations.runtime.bundle import write_app_directory
from patchid_simulations.runtime.executor import MEMORY_PER_RUN_BYTES
from patchid_simulations.runtime.settings import SimulationSettings
from patchid_simulations.runtime.superlink import (
    POLL_INTERVAL_SECONDS,
    RESULT_PATH_ENV,
    SuperLink,
    start_private_superlink,
)


def train_with_flwr_run(settings: SimulationSettings, site_count: int) -> RunResult:
    """Run the full protocol in Flower's simulation runtime, and relay the apps' log records.

    Raises:
        PatchIDError: If `settings.strategy` is an object, or the run fails.
    """
    if not isinstance(settings.strategy, str | None):
        raise PatchIDError(
            "flwr_run=True cannot pass a strategy object to another process. Specify the strategy "
            "as a 'module:Class' string.",
            code="strategy-object-needs-in-process",
        )

    require_extra("simulate without --in-process", "simulation")
    logger.info(f"Starting Flower with {site_count} simulated sites")
    with start_private_superlink() as superlink:
        app_directory = superlink.directory / "patchid"
        result_path = Path(superlink.environment[RESULT_PATH_ENV])
        paths = {"store": settings.store_directory.absolute(), "out": result_path}
        write_app_directory(app_directory, settings.model_copy(update=paths))
        _run_app(superlink, _build_command(app_directory, site_count), result_path)
        result: RunResult = pickle.loads(result_path.read_bytes())
        return result


def _build_command(app_directory: Path, site_count: int) -> list[str]:
    # Flower starts one worker per Ray CPU, even if there are fewer sites.
    cpu_count = compute_worker_count(site_count, MEMORY_PER_RUN_BYTES)
    federation_config = (
        f"num-supernodes={site_count} client-resources-num-cpus=1 init-args-num-cpus={cpu_count}"
    )
    return ["flwr", "run", str(app_directory), "--stream", "--federation-config", federation_config]


def _run_app(superlink: SuperLink, command: list[str], result_path: Path) -> None:
    """Run `command` until `result_path` exists, without waiting seconds for Ray to shut down."""
    output_path = superlink.directory / "flwr.log"
    relay_path = Path(superlink.environment[LOG_RELAY_ENV])
    relay_path.touch()
    with (
        output_path.open("wb") as output_file,
        relay_path.open() as relay_file,
        subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output_file,
            stderr=output_file,
            env=superlink.environment,
        ) as process,
    ):
        try:
            is_running = True
            while is_running:
                time.sleep(POLL_INTERVAL_SECONDS)
                is_running = process.poll() is None and not result_path.exists()
                _relay_log_records(relay_file)
        finally:
            process.kill()
    # `flwr run` exits with status 0 even if the run fails.
    if not result_path.exists():
        for line in output_path.read_text(errors="replace").splitlines():
            logger.error(line)
        raise PatchIDError("The Flower run failed. See its log above.", code="flower-run-failed")


def _relay_log_records(lines: Iterable[str]) -> None:
    """Log the apps' records in this process. A critical record is raised as the run's error."""
    for level, message in map(json.loads, lines):
        if level == logging.CRITICAL:
            raise PatchIDError(message, code="flower-run-failed")
        logger.log(level, message)
