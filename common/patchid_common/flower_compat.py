"""Wrappers around the private Flower APIs that more than one PatchID package needs.

The module covers app bundles, HTTP clients, message transfer through a SuperLink, and a base class
for custom grids. Review it, and the two `flower_adapter` modules, on every Flower upgrade.
"""

import uuid
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import cache
from typing import cast

import httpx
import tomli_w
from flwr.app import Error, Message, RecordDict
from flwr.app.message import remove_content_from_message
from flwr.common.serde import message_to_proto
from flwr.proto import message_pb2
from flwr.serverapp import Grid
from flwr.supercore.inflatable import inflatable_object
from flwr.supercore.inflatable.inflatable_utils import (
    ObjectUnavailableError,
    inflate_object_from_contents,
)
from flwr.supercore.protobuf.client import ProtobufClient, ProtobufClientInterceptor
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

MIN_POLL_INTERVAL_SECONDS = 0.03
MAX_POLL_INTERVAL_SECONDS = 0.5


def render_project_file(components: Mapping[str, str], config: Mapping[str, object]) -> bytes:
    """Render the `pyproject.toml` of a Flower app.

    The version is constant, because message headers carry the protocol version.
    """
    app = {"publisher": "patchid", "components": components, "config": config}
    project = {"project": {"name": "patchid", "version": "1.0.0"}, "tool": {"flwr": {"app": app}}}
    return tomli_w.dumps(project).encode()


def build_bundle(components: Mapping[str, str]) -> bytes:
    """Build a reproducible Flower app bundle (FAB) that names `components` and contains no code."""
    return _build_bundle_from_project_file(render_project_file(components, {}))


@cache
def _build_bundle_from_project_file(project_file: bytes) -> bytes:
    from flwr.cli.build import build_fab_from_files

    return build_fab_from_files({"pyproject.toml": project_file})[0]


def create_http_client[Client: ProtobufClient](
    client_class: type[Client],
    connection: httpx.Client,
    interceptors: Sequence[ProtobufClientInterceptor] = (),
) -> Client:
    """Create a Flower HTTP client on an existing connection.

    Flower's constructor is bypassed. It creates a connection that follows redirects, and that fails
    on proxy settings which httpx cannot parse, even if no proxy is needed.
    """
    client = client_class.__new__(client_class)
    client._client, client._base_url = connection, str(connection.base_url).rstrip("/")
    client._interceptors, client._retry_invoker = tuple(interceptors), None
    return client


def prepare_upload(message: Message) -> tuple[message_pb2.Message, message_pb2.ObjectTree]:
    """Assign the message's id, and return the header and object tree that precede its upload.

    A SuperLink stores a message as a tree of content-addressed objects.
    """
    _set_message_id(message, message.object_id)
    header = message_to_proto(remove_content_from_message(message))
    return header, inflatable_object.get_object_tree(message)


def upload_message(
    message: Message, missing_ids: Container[str], push_object: Callable[[str, bytes], None]
) -> None:
    """Push the objects in `missing_ids`. The root is last, so it marks the upload as complete."""
    objects = inflatable_object.get_all_nested_objects(message)
    for subtree in inflatable_object.iterate_object_tree(
        inflatable_object.get_object_tree(message)
    ):
        if subtree.object_id in missing_ids:
            push_object(subtree.object_id, objects[subtree.object_id].deflate())


def download_message(
    tree: message_pb2.ObjectTree, pull_object: Callable[[str], bytes]
) -> Message | None:
    """Pull a message, or return None if the sender is still uploading it.

    Flower's own helper blocks instead: it sleeps for a second per retry, for up to several hours.
    """
    object_ids = [subtree.object_id for subtree in inflatable_object.iterate_object_tree(tree)]
    try:
        contents = {object_id: pull_object(object_id) for object_id in reversed(object_ids)}
    except ObjectUnavailableError:
        return None
    message = cast(Message, inflate_object_from_contents(tree.object_id, contents))
    _set_message_id(message, tree.object_id)
    return message


def compute_poll_interval(idle_seconds: float) -> float:
    """Return the seconds to sleep before the next poll, which grow with the idle time."""
    return min(max(idle_seconds / 16, MIN_POLL_INTERVAL_SECONDS), MAX_POLL_INTERVAL_SECONDS)


def _set_message_id(message: Message, message_id: str) -> None:
    message.metadata.__dict__["_message_id"] = message_id


class BaseGrid(Grid):
    """Base class for grids that implement `send_and_receive` and node discovery only."""

    def __init__(self) -> None:
        self.set_run(Run.create_empty(run_id=0))
        self._pending_messages: dict[str, Message] = {}
        try:
            TaskIdentity.run_id  # noqa: B018
        except RuntimeError:
            # `Message()` requires a task identity, which Flower sets only in its own runtimes.
            TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 0

    @property
    def run(self) -> Run:
        return self._run

    def set_run(self, run: Run) -> None:
        self._run = run

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        """Queue the messages and return their ids. `pull_messages` sends them."""
        queued = {uuid.uuid4().hex: message for message in messages}
        for message_id, message in queued.items():
            _set_message_id(message, message_id)
        self._pending_messages.update(queued)
        return list(queued)

    def pull_messages(
        self,
        reply_to_message_ids: Iterable[str] | None = None,
        *,
        message_ids: Iterable[str] | None = None,
    ) -> Iterable[Message]:
        """Send the queued messages and return one reply for each.

        A missing reply becomes an error reply. Otherwise Flower would poll until its timeout.
        """
        requested_ids = message_ids if reply_to_message_ids is None else reply_to_message_ids
        ids = list(self._pending_messages if requested_ids is None else requested_ids)
        messages = [self._pending_messages.pop(message_id) for message_id in ids]
        received = {reply.metadata.src_node_id: reply for reply in self.send_and_receive(messages)}
        replies = []
        for message_id, message in zip(ids, messages, strict=True):
            reply = received.get(message.metadata.dst_node_id)
            reply = reply or Message(
                Error(0, "The node sent no individual reply."), reply_to=message
            )
            # An underlying Flower grid assigns its own id to a message that it relays.
            reply.metadata.__dict__["_reply_to_message_id"] = message_id
            replies.append(reply)
        return replies

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)
