"""The site's only access to Flower's private modules: node authentication and the fleet API."""

import time
from collections.abc import Iterator

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Message
from flwr.common.constant import HEARTBEAT_DEFAULT_INTERVAL
from flwr.proto import fleet_pb2
from flwr.proto.message_pb2 import ConfirmMessageReceivedRequest, ObjectTree
from flwr.proto.node_pb2 import Node
from flwr.proto.run_pb2 import GetRunRequest
from flwr.supercore.inflatable.inflatable_object import no_object_id_recompute
from flwr.supercore.inflatable.inflatable_protobuf_utils import (
    make_pull_object_fn_protobuf,
    make_push_object_fn_protobuf,
)
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.protobuf.client import ProtobufRequestContext
from flwr.supercore.task_identity import TaskIdentity
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from patchid_common.flower_compat import (
    compute_poll_interval,
    create_http_client,
    download_message,
    prepare_upload,
    upload_message,
)


class FleetClient:
    """A client for the SuperLink's fleet API that signs every request with the site's login key.

    Every method may raise `httpx.HTTPError`. All but `post_signed` require a prior `log_in`.
    """

    def __init__(self, connection: httpx.Client, login_key: ec.EllipticCurvePrivateKey) -> None:
        self._connection, self._public_key = connection, login_key.public_key()
        self._signer = NodeAuthHttpInterceptor(login_key, self._public_key)
        self._client = create_http_client(FleetHttpClient, connection, [self._signer])
        self._node = Node()

    @property
    def node_id(self) -> int:
        return self._node.node_id

    def post_signed(self, url_path: str, body: str = "") -> str:
        """POST to an endpoint outside the fleet API, with Flower's authentication headers."""
        request = self._connection.build_request("POST", url_path, content=body)
        context = ProtobufRequestContext(url_path, Node(), request)
        response = self._signer.intercept(context, lambda _: self._connection.send(request))
        return response.raise_for_status().text

    def log_in(self) -> None:
        request = fleet_pb2.ActivateNodeRequest(
            public_key=public_key_to_bytes(self._public_key),
            heartbeat_interval=HEARTBEAT_DEFAULT_INTERVAL,
        )
        self._node = Node(node_id=self._client.ActivateNode(request).node_id)

    def log_out(self) -> None:
        self._client.DeactivateNode(fleet_pb2.DeactivateNodeRequest(node_id=self.node_id))

    def fetch_bundle_hash(self, run_id: int) -> str:
        """Return the SHA-256 hex digest of the run's app bundle, without downloading the bundle."""
        return self._client.GetRun(GetRunRequest(node=self._node, run_id=run_id)).run.fab_hash

    def receive_messages(self) -> Iterator[Message]:
        """Poll once, and yield each message with Flower's task identity set for its reply."""
        response = self._client.PullMessages(fleet_pb2.PullMessagesRequest(node=self._node))
        for header, tree in zip(response.messages_list, response.message_object_trees, strict=True):
            message = self._wait_for_message(header.metadata.run_id, tree)
            TaskIdentity.task_id, TaskIdentity.run_id = 0, message.metadata.run_id
            TaskIdentity.node_id = self.node_id
            yield message

    def send_reply(self, reply: Message) -> None:
        with no_object_id_recompute():
            header, tree = prepare_upload(reply)
            response = self._client.PushMessages(
                fleet_pb2.PushMessagesRequest(
                    node=self._node, messages_list=[header], message_object_trees=[tree]
                )
            )
            push_object = make_push_object_fn_protobuf(
                self._client.PushObject, self._node, reply.metadata.run_id, response.session_id
            )
            upload_message(reply, response.objects_to_push, push_object)

    def _wait_for_message(self, run_id: int, tree: ObjectTree) -> Message:
        """Download a message once the server has uploaded all of it, and acknowledge it."""
        pull_object = make_pull_object_fn_protobuf(self._client.PullObject, self._node, run_id)
        start_time = time.monotonic()
        while (message := download_message(tree, pull_object)) is None:
            time.sleep(compute_poll_interval(time.monotonic() - start_time))
        self._client.ConfirmMessageReceived(
            ConfirmMessageReceivedRequest(
                node=self._node, run_id=run_id, message_object_id=tree.object_id
            )
        )
        return message
