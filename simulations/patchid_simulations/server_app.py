"""The ServerApp of `flwr run`: federated training, followed by the centralized baseline."""

import os
import pickle
from collections.abc import Sequence

from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid, ServerApp

from patchid_client.feature_store.reader import Store
from patchid_common.errors import PatchIDError
from patchid_common.io.console import configure_logging, logger
from patchid_common.io.files import write_atomically
from patchid_server.aggregation.aggregator import Aggregator, wait_for_nodes
from patchid_server.orchestration.run import run_training
from patchid_simulations.runtime.bundle import require_bundle_matches_installation
from patchid_simulations.runtime.in_process import train_pooled
from patchid_simulations.runtime.settings import SimulationSettings
from patchid_simulations.runtime.simulated_sites import ROSTER_FINGERPRINT
from patchid_simulations.runtime.superlink import RESULT_PATH_ENV

NODE_START_TIMEOUT_SECONDS = 600
PULL_INTERVAL_SECONDS = 0.02
"""Flower's default of 0.1 s is as long as a site needs for a reply."""

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    configure_logging()
    try:
        require_bundle_matches_installation()
        _run_simulation(grid, SimulationSettings.from_config(context.run_config))
    except PatchIDError as error:
        logger.critical(str(error))
        raise


def _run_simulation(grid: Grid, settings: SimulationSettings) -> None:
    if not settings.out:
        raise PatchIDError("Set `out` in the run config to a directory.", code="missing-output")
    if settings.store is None:
        # Imported lazily, so that a run on an existing store loads no imaging library.
        from patchid_simulations.synthetic.dataset import prepare_specimens

        prepare_specimens(settings.specimen_directory, settings.store_directory)
    store = Store(settings.store_directory)
    if hasattr(grid, "pull_interval"):
        grid.pull_interval = PULL_INTERVAL_SECONDS
    first_node_id = wait_for_nodes(grid, 1, NODE_START_TIMEOUT_SECONDS)[0]
    site_count = _query_node_config(grid, [first_node_id], "num-partitions")[first_node_id]
    datasets = settings.validate_and_partition(store, site_count)
    fingerprint = ROSTER_FINGERPRINT if settings.secure_aggregation else None
    aggregator = Aggregator(grid, site_count, roster_fingerprint=fingerprint)
    if settings.create_algorithm().relays_flower_messages:
        # Node ids are random. Sorting by partition makes a strategy's sampling reproducible.
        partition_ids = _query_node_config(grid, aggregator.node_ids, "partition-id")
        aggregator.node_ids.sort(key=partition_ids.__getitem__)
    result = run_training(aggregator, settings.create_training_config(datasets.values()), settings)
    # Each ClientApp opens the store itself, and the model log must name the revision it read.
    store.require_unchanged()
    if str(settings.out) == os.environ.get(RESULT_PATH_ENV):
        write_atomically(settings.out, pickle.dumps(result))
        return

    from patchid_simulations.experiments.comparison import Comparison

    logger.info("Training: centralized")
    centralized = train_pooled(store, settings, result.trained.config)
    run = Comparison(settings, datasets, [result], [centralized]).create_run()
    run.save(settings.out)
    print(f"{run}\n\nModel, results and report: {settings.out.absolute()}")


def _query_node_config(grid: Grid, node_ids: Sequence[int], key: str) -> dict[int, int]:
    """Return the integer node config value `key` of each node, by node id."""
    requests = [Message(RecordDict(), node_id, "query.node_config") for node_id in node_ids]
    values = {
        reply.metadata.src_node_id: int(str(reply.content.config_records["config"][key]))
        for reply in grid.send_and_receive(requests, timeout=NODE_START_TIMEOUT_SECONDS)
        if reply.has_content()
    }
    if len(values) < len(node_ids):
        raise PatchIDError(
            "The simulated sites failed to start. Reinstall the `simulation` extra and retry.",
            code="sites-start-failed",
        )
    return values
