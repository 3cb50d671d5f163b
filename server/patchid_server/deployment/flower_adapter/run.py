"""The control and runtime APIs, through which a run exchanges messages with the sites."""

import time
from collections.abc import Collection, Iterator, Mapping

import httpx
from flwr.app import Message, RecordDict
from flwr.common.constant import (
    SUPERLINK_NODE_ID,
    Status,
)
from flwr.common.serde import run_from_proto
from flwr.proto import control_pb2, runtime_pb2
from flwr.proto.fab_pb2 import Fab
from flwr.proto.message_pb2 import ConfirmMessageReceivedRequest, ObjectTree
from flwr.proto.node_pb2 import Node
from flwr.proto.node_pb2 import NodeInfo as NodeInfo
from flwr.proto.recorddict_pb2 import StringList
from flwr.supercore.constant import (
    TaskType,
)
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.inflatable.inflatable_object import no_object_id_recompute
from flwr.supercore.inflatable.inflatable_protobuf_utils import (
    make_pull_object_fn_protobuf,
    make_push_object_fn_protobuf,
)
from flwr.supercore.inflatable.inflatable_utils import ObjectPullError, ObjectPushError
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor
from flwr.supercore.primitives.asymmetric import (
    public_key_to_bytes,
)
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity

from patchid_common.flower_compat import (
    create_http_client,
    download_message,
    prepare_upload,
    upload_message,
)
from patchid_common.protocol.roster import PublicKeys

SUPERLINK_ERRORS = (httpx.HTTPError, ObjectPushError)
"""What `SuperLinkRun` raises if the SuperLink is unreachable or no longer knows the run."""

BUNDLE_URL_PATH = "/patchid/bundle"
"""On the control socket. The server builds the bundle once, since the builder is slow to import."""
_SUPERLINK_NODE = Node(node_id=SUPERLINK_NODE_ID)
_TASK_HEARTBEAT_INTERVAL_SECONDS = 5


def serialize_login_key(encoded_keys: str) -> bytes:
    """Convert a roster entry to the bytes by which Flower identifies the site's node."""
    return public_key_to_bytes(PublicKeys.parse(encoded_keys).login)


class SuperLinkRun:
    """A Flower run on the SuperLink, with this process as its ServerApp.

    Every method may raise one of `SUPERLINK_ERRORS`.
    """

    def __init__(self, connection: httpx.Client, bundle: bytes) -> None:
        self._control = create_http_client(ControlHttpClient, connection)
        self.stop_all_runs()
        self._control.StartRun(control_pb2.StartRunRequest(fab=Fab(content=bundle)))
        request = runtime_pb2.AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP])
        token = create_http_client(RuntimeHttpClient, connection).AcquireTask(request).token
        self._runtime = create_http_client(
            RuntimeHttpClient, connection, [RuntimeTokenHttpInterceptor(token)]
        )
        task = self._runtime.PullTaskInput(runtime_pb2.PullTaskInputRequest())
        self.run = run_from_proto(task.run)
        TaskIdentity.task_id, TaskIdentity.run_id = task.task_id, self.run.run_id
        TaskIdentity.node_id = SUPERLINK_NODE_ID
        self._last_heartbeat_time = time.monotonic()
        self._incoming_trees: dict[str, ObjectTree] = {}
        """The object trees of replies that are still being uploaded, by request id."""

    def stop_all_runs(self) -> None:
        """Stop this run, and any run left over from a killed `patchid server train`."""
        for run_id, run in self._control.ListRuns(control_pb2.ListRunsRequest()).run_dict.items():
            if run.status.status != Status.FINISHED:
                self._control.StopRun(control_pb2.StopRunRequest(run_id=run_id))

    def send_heartbeat(self) -> None:
        """Send the task heartbeat if it is due. Flower fails a run after a minute without one."""
        if time.monotonic() > self._last_heartbeat_time + _TASK_HEARTBEAT_INTERVAL_SECONDS:
            self._runtime.SendTaskHeartbeat(runtime_pb2.SendTaskHeartbeatRequest())
            self._last_heartbeat_time = time.monotonic()

    def list_online_nodes(self) -> list[NodeInfo]:
        return list(self._runtime.GetNodes(runtime_pb2.GetNodesRequest()).nodes)

    def send_messages(self, messages_by_node_id: Mapping[int, Message]) -> Iterator[str]:
        """Send each message's content to its node, and yield the ids of the sent messages."""
        with no_object_id_recompute():
            for node_id, message in messages_by_node_id.items():
                outgoing = Message(message.content, node_id, message.metadata.message_type)
                header, tree = prepare_upload(outgoing)
                response = self._runtime.PushMessages(
                    runtime_pb2.PushAppMessagesRequest(
                        messages_list=[header], message_object_trees=[tree]
                    )
                )
                push_object = make_push_object_fn_protobuf(
                    self._runtime.PushObject, _SUPERLINK_NODE, self.run.run_id, response.session_id
                )
                upload_message(outgoing, response.objects_to_push, push_object)
                yield outgoing.metadata.message_id

    def receive_replies(self, request_ids: Collection[str]) -> Iterator[tuple[str, Message | None]]:
        """Yield `(request_id, reply)` for each complete reply, with None for a lost reply."""
        self._incoming_trees = {
            request_id: tree
            for request_id, tree in self._incoming_trees.items()
            if request_id in request_ids
        }
        unanswered_ids = StringList(vals=set(request_ids) - self._incoming_trees.keys())
        response = self._runtime.PullMessages(
            runtime_pb2.PullAppMessagesRequest(reply_to_message_ids=unanswered_ids)
        )
        for header, tree in zip(response.messages_list, response.message_object_trees, strict=True):
            if (request_id := header.metadata.reply_to_message_id) not in request_ids:
                continue
            if header.metadata.src_node_id == SUPERLINK_NODE_ID:
                yield request_id, None
            else:
                self._incoming_trees[request_id] = tree

        pull_object = make_pull_object_fn_protobuf(
            self._runtime.PullObject, _SUPERLINK_NODE, self.run.run_id
        )
        for request_id, tree in list(self._incoming_trees.items()):
            try:
                if (reply := download_message(tree, pull_object)) is None:
                    continue
            except ObjectPullError:
                reply = None
            except httpx.HTTPError:
                raise
            except Exception:
                # A site can upload arbitrary bytes. The caller treats an empty reply as malformed.
                reply = Message(RecordDict(), SUPERLINK_NODE_ID, "query")
            self._runtime.ConfirmMessageReceived(
                ConfirmMessageReceivedRequest(
                    node=_SUPERLINK_NODE, run_id=self.run.run_id, message_object_id=tree.object_id
                )
            )
            del self._incoming_trees[request_id]
            yield request_id, reply
