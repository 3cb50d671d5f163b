"""Deployed sites, with real directories, ledgers and keys, that are called in the test process."""

import numpy as np
import pytest
from flwr.proto.node_pb2 import NodeInfo
from safetensors.numpy import load

from patchid_client.node.client_app import create_client_app
from patchid_client.node.policy import Policy
from patchid_client.node.request_handler import RequestHandler
from patchid_client.node.site_directory import SiteDirectory
from patchid_client.training.dataset import FeatureDataset
from patchid_common.errors import PatchIDError, RequestRejectedError
from patchid_common.privacy.accounting import DPGuarantee
from patchid_common.protocol.config import LocalTrainingConfig
from patchid_common.protocol.federation_file import FederationFile
from patchid_common.protocol.messages import RequestHeader, SerializedRequest
from patchid_common.protocol.requests import RequestType
from patchid_common.protocol.roster import compute_roster_fingerprint
from patchid_common.protocol.schedule import MAX_ROUNDS, Schedule
from patchid_server.aggregation.aggregator import Aggregator
from patchid_server.deployment.certificates import issue_certificates
from patchid_server.orchestration.run import run_training
from patchid_simulations.partitioning import partition_photos
from patchid_simulations.runtime.simulated_sites import LocalGrid
from stores import create_subset_store, create_training_config

SITE_COUNT = 3
PERMISSIVE_POLICY = {
    "min_cardholders": 1,
    "allow_adaptive": True,
    "max_epsilon": 100,
    "max_total_epsilon": 1000,
}


def expect_error(code, error_type=PatchIDError):
    """Like `pytest.raises`, for an error with this `code`."""
    return pytest.raises(error_type, check=lambda error: error.code == code)


def expect_rejection(code):
    return expect_error(code, RequestRejectedError)


def add_privacy(config, epsilon):
    return config.model_copy(update={"privacy": DPGuarantee(epsilon=epsilon)})


def partition_store(store, scheme, site_count, **options):
    partitions = partition_photos(store.photos, scheme, site_count, 0, **options)
    return [FeatureDataset(store, photos) for photos in partitions.values()]


class LocalFederation:
    """Three sites that have accepted one roster. Further keywords are `Policy` fields.

    Attributes:
        step: The request type that the schedule of `create_request` repeats.
        width: The length of a head, including its bias.
    """

    def __init__(self, directory, store, step=RequestType.ADAM_EPOCH, partition="iid", **policy):
        self.step, self.width = step, store.recipe.feature_dim + 1
        config = create_training_config(store, draws=1)
        self.config = config.model_copy(update={"photos": ((20, 40),) * 3})
        self.federation_file = FederationFile(
            address="a:1",
            authority=issue_certificates("a").authority,
            species=store.species,
            recipe=store.recipe,
        )
        self.site_paths, self.roster = [], {}
        for name, photos in partition_photos(store.photos, partition, SITE_COUNT, 0).items():
            site_store = create_subset_store(photos, store, directory / f"{name}-store")
            site_policy = Policy(store=site_store.directory, **PERMISSIVE_POLICY | policy)
            site = SiteDirectory.create(directory / name, name, self.federation_file, site_policy)
            self.roster[name] = site.keys.public.encoded
            self.site_paths.append(site.path)
        self.accept_roster(self.roster)

    def accept_roster(self, roster):
        """Give every site the current federation file, with `roster`."""
        for path in self.site_paths:
            accepted = self.federation_file.model_copy(update={"roster": roster})
            accepted.save(path / "federation.toml")

    def open_site(self, site_index=0):
        return SiteDirectory(self.site_paths[site_index])

    def create_request(self, request_type=RequestType.CENSUS, arrays=None, training="a", **header):
        """Build a request of the training whose id repeats the hexadecimal digit `training`."""
        is_private = header.get("config", self.config).privacy
        defaults = {
            "training_id": training * 32,
            "round": 1,
            "config": self.config,
            "schedule": Schedule(
                step=(step := RequestType.NOISY_STEP if is_private else self.step),
                rounds=min(7, MAX_ROUNDS[step]),
            ),
            "roster_fingerprint": compute_roster_fingerprint(self.roster),
        }
        arrays = {name: np.asarray(values, float) for name, values in (arrays or {}).items()}
        request_header = RequestHeader(request_type=request_type, **defaults | header)
        return SerializedRequest.create(request_header, arrays)

    def create_adam_request(self, head=0, **header):
        """Build an epoch request, by default for round 2. A scalar `head` is broadcast."""
        arrays = {
            "heads": np.full((1, self.width), head),
            "local_config": LocalTrainingConfig().to_array(),
        }
        return self.create_request(RequestType.ADAM_EPOCH, arrays, **{"round": 2} | header)

    def send_request(self, request, site_index=0):
        """Return the reply's payload. The site has only its state on disk, as after a restart."""
        return RequestHandler(self.open_site(site_index)).handle(request)

    def sum_replies(self, requests):
        """Send one request to each site, and return the sum of the masked replies."""
        replies = [load(self.send_request(request, i)) for i, request in enumerate(requests)]
        return {name: np.sum([reply[name] for reply in replies], axis=0) for name in replies[0]}

    def start_training(self, training="a"):
        """Run round 1, the dataset statistics, at every site."""
        return self.sum_replies([self.create_request(training=training)] * SITE_COUNT)

    def create_aggregator(self, before_request=lambda request: None):
        """Connect the production aggregator to the sites, with secure aggregation."""

        def handle_request(request, context):
            before_request(request)
            return self.send_request(request, context.node_id - 1)

        nodes = [NodeInfo(node_id=i, name=name) for i, name in enumerate(self.roster, 1)]
        grid = LocalGrid([None] * SITE_COUNT)
        grid._app, grid.get_nodes = create_client_app(handle_request, None), lambda: nodes
        fingerprint = compute_roster_fingerprint(self.roster)
        return Aggregator(grid, SITE_COUNT, roster_fingerprint=fingerprint, log_progress=False)

    def train(self, settings, config=None):
        return run_training(self.create_aggregator(), config or self.config, settings)
