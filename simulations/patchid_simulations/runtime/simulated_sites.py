"""The production ClientApp on partitions of one store, and a Grid that calls it without Ray.

A simulated site has no policy or ledger, and its masking keys are not secret.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from patchid_client.node.client_app import create_client_app
from patchid_client.training.dataset import FeatureDataset
from patchid_client.training.dispatch import handle_request
from patchid_client.training.flower_messages import handle_evaluate_message, handle_train_message
from patchid_client.training.state import restore_client_state
from patchid_common.flower_compat import BaseGrid
from patchid_common.privacy.secure_aggregation import PairwiseMasker
from patchid_common.protocol.messages import SerializedRequest
from patchid_simulations.runtime.executor import raise_if_cancelled
from patchid_simulations.runtime.settings import SimulationSettings

ROSTER_FINGERPRINT = "simulated"


class SimulatedSite(NamedTuple):
    """The datasets of all sites, and the index of the one that a node serves."""

    datasets: Sequence[FeatureDataset]
    site_index: int
    settings: SimulationSettings = SimulationSettings()

    @property
    def dataset(self) -> FeatureDataset:
        return self.datasets[self.site_index]


def create_simulated_client_app(get_site: Callable[[Context], SimulatedSite]) -> ClientApp:
    """Create a ClientApp that serves the site that `get_site` returns for each node."""

    def handle_patchid_request(request: SerializedRequest, context: Context) -> bytes:
        site, header = get_site(context), request.header
        masker = _create_masker(header.training_id, site) if header.roster_fingerprint else None
        with restore_client_state(context) as state:
            _, payload = handle_request(site.dataset, request, state, masker)
            return payload

    def handle_flower_message(message: Message, context: Context) -> RecordDict:
        site = get_site(context)
        is_train_message = message.metadata.message_type.startswith("train")
        handler = handle_train_message if is_train_message else handle_evaluate_message
        with restore_client_state(context) as state:
            # A third-party ServerApp sends no training config.
            config = state.config or site.settings.create_config_with_split(site.datasets)
            return handler(site.dataset, config, message.content, state)

    return create_client_app(handle_patchid_request, handle_flower_message)


def _create_masker(training_id: str, site: SimulatedSite) -> PairwiseMasker:
    """Derive all sites' keys from `training_id`. A simulation can read all the data anyway."""
    private_keys = [
        X25519PrivateKey.from_private_bytes(
            hashlib.sha256(f"{training_id} {index}".encode()).digest()
        )
        for index in range(len(site.datasets))
    ]
    return PairwiseMasker(private_keys[site.site_index], [key.public_key() for key in private_keys])


class LocalGrid(BaseGrid):
    """A Grid that calls the ClientApp in the current thread. Node ids start at 1."""

    def __init__(self, datasets: Sequence[FeatureDataset]) -> None:
        super().__init__()
        self._app = create_simulated_client_app(
            lambda context: SimulatedSite(datasets, context.node_id - 1)
        )
        self._contexts = {
            node_id: Context(0, node_id, {}, RecordDict(), {})
            for node_id in range(1, len(datasets) + 1)
        }

    def get_node_ids(self) -> Iterable[int]:
        return list(self._contexts)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        for message in messages:
            raise_if_cancelled()
            yield self._app(message, self._contexts[message.metadata.dst_node_id])
