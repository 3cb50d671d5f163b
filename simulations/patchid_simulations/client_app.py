"""The ClientApp of `flwr run`. Each node serves one partition of a single feature store."""

from functools import lru_cache

from flwr.app import ConfigRecord, Context, Message, RecordDict

from patchid_client.feature_store.reader import Store, open_store
from patchid_client.training.dataset import FeatureDataset
from patchid_common.io.console import configure_logging
from patchid_simulations.runtime.bundle import require_bundle_matches_installation
from patchid_simulations.runtime.settings import SimulationSettings
from patchid_simulations.runtime.simulated_sites import SimulatedSite, create_simulated_client_app

NODE_CONFIG_KEYS = ("partition-id", "num-partitions")


def _load_site(context: Context) -> SimulatedSite:
    configure_logging()
    require_bundle_matches_installation()
    # `from_options` ignores unknown keys, which may belong to a third-party ServerApp.
    settings = SimulationSettings.from_options(context.run_config)
    site_index, site_count = (int(context.node_config[key]) for key in NODE_CONFIG_KEYS)
    datasets = _partition_store(settings, open_store(settings.store_directory), site_count)
    return SimulatedSite(datasets, site_index, settings)


@lru_cache(maxsize=1)
def _partition_store(
    settings: SimulationSettings, store: Store, site_count: int
) -> list[FeatureDataset]:
    """Partition `store` once, so that the datasets keep their cached batches across messages."""
    return list(settings.partition_store(store, site_count).values())


app = create_simulated_client_app(_load_site)


@app.query("node_config")
def get_node_config(message: Message, context: Context) -> Message:
    """Reply with the partition index and count, which Flower does not give the ServerApp."""
    config = ConfigRecord({key: context.node_config[key] for key in NODE_CONFIG_KEYS})
    return Message(RecordDict({"config": config}), reply_to=message)
