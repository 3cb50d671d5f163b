"""Resumable training and evaluation jobs with the sites of a deployment."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from flwr.serverapp import Grid
from threadpoolctl import threadpool_limits

from patchid_common.errors import CommunicationRoundError, PatchIDError
from patchid_common.io.console import logger
from patchid_common.io.files import acquire_exclusive_lock
from patchid_common.protocol.config import TrainingConfig
from patchid_server.aggregation.aggregator import Aggregator
from patchid_server.aggregation.checkpoint import Checkpoint, Job, load_interrupted_job
from patchid_server.deployment.server_directory import ServerDirectory
from patchid_server.deployment.settings import DeploymentSettings


def run_with_sites[Result](
    settings: DeploymentSettings, run_job: Callable[[Grid], Result]
) -> Result:
    """Call `run_job` with all sites or, if a quorum is set, with the sites that are ready.

    A masked aggregate cannot be decoded without all of its sites, so the job restarts if a site is
    lost. A differentially private job fails instead, because a restart would spend more budget.
    """
    # Flower's SuperLink modules are slow to import, and most server commands do not need them.
    from patchid_server.deployment.grid import SiteLostError, open_grid

    directory = ServerDirectory(settings.directory)
    federation = directory.load_federation()
    # Invalid settings are reported before waiting for the server or for any site.
    settings.create_training_config(federation, len(federation.roster))
    directory.log_expiry_warning()
    with acquire_exclusive_lock(
        directory.path / "train.lock",
        f"A job is already running in {directory.path}. Wait for it to finish.",
        code="job-already-running",
    ):
        while True:
            with open_grid(directory) as grid:
                previous_job = (
                    None
                    if settings.restart
                    else load_interrupted_job(directory.checkpoint_directory)
                )
                if (
                    previous_job
                    and previous_job.private
                    and previous_job.roster == federation.fingerprint
                ):
                    grid.select_sites(previous_job.sites or federation.roster)
                elif federation.quorum:
                    grid.wait_for_quorum(settings.wait, settings.timeout)
                try:
                    return run_job(grid)
                except SiteLostError as error:
                    if settings.epsilon:
                        raise CommunicationRoundError(
                            f"{error} Run this command again when the site is online, or pass "
                            "--restart to forfeit the privacy budget spent so far.",
                            code=error.code,
                        ) from None
                    logger.warning(f"{error} Restarting with the remaining sites.")


@contextmanager
def open_job(
    grid: Grid, settings: DeploymentSettings, job_options: Mapping[str, object]
) -> Iterator[tuple[Aggregator, TrainingConfig]]:
    """Start or resume a job. Its checkpoint is kept for as long as the job can be resumed.

    Args:
        grid: The participating sites.
        settings: The command's settings.
        job_options: The options that identify the job. A checkpoint is resumed only if they match.
    """
    directory = ServerDirectory(settings.directory)
    federation = directory.load_federation()
    site_names = tuple(node.name for node in grid.get_nodes())
    config = settings.create_training_config(federation, len(site_names))
    job = Job(
        roster=federation.fingerprint,
        sites=site_names,
        plan=config.model_dump_json(),
        options=", ".join(f"{name} {value}" for name, value in job_options.items()),
        private=bool(config.privacy),
    )
    checkpoint = Checkpoint(directory.checkpoint_directory, job, restart=settings.restart)
    aggregator = Aggregator(
        grid,
        len(site_names),
        roster_fingerprint=federation.fingerprint if settings.secure_aggregation else None,
        is_partial_roster=len(site_names) < len(federation.roster),
        checkpoint=checkpoint,
        timeout_seconds=settings.timeout,
    )
    try:
        # A resumed job must send byte-identical requests, and BLAS results vary with thread count.
        with threadpool_limits(1):
            yield aggregator, config
    except PatchIDError as error:
        # Replaying the saved aggregates would reproduce any error other than a failed round.
        if not isinstance(error, CommunicationRoundError):
            checkpoint.discard()
        raise
    checkpoint.discard()
