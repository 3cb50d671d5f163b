"""Broadcasts a request to all sites, validates their replies and sums them."""

import re
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from flwr.app import Message
from flwr.serverapp import Grid
from numpy.typing import NDArray
from safetensors import SafetensorError

from patchid_common.arrays import FloatArray
from patchid_common.errors import CommunicationRoundError, PatchIDError
from patchid_common.io.console import logger
from patchid_common.model.metadata import Provenance, get_utc_date
from patchid_common.privacy import secure_aggregation
from patchid_common.protocol import messages
from patchid_common.protocol.config import TrainingConfig
from patchid_common.protocol.messages import RequestHeader, SerializedRequest
from patchid_common.protocol.replies import Reply
from patchid_common.protocol.requests import Request, RequestType
from patchid_common.protocol.schedule import Schedule
from patchid_server.aggregation.checkpoint import Checkpoint

DEFAULT_TIMEOUT_SECONDS = 3600
MAX_REASON_LENGTH = 1000

type _Shapes = Mapping[str, tuple[int, ...]]


class Aggregator:
    """Every site participates in every round. A missing or invalid reply stops the training.

    Args:
        grid: The Flower grid of the participating sites.
        site_count: The number of sites to wait for.
        roster_fingerprint: If set, sites mask their replies, and only the sum can be decoded.
        is_partial_roster: Whether `grid` has only some of the roster's sites.
        checkpoint: Saves each round, and replays the saved ones.
        timeout_seconds: For each round.
        log_progress: Whether to log each round.

    Attributes:
        schedule: Must be set before the first round.
        byte_count: The array bytes sent to and received from one site.
    """

    def __init__(
        self,
        grid: Grid,
        site_count: int,
        *,
        roster_fingerprint: str | None = None,
        is_partial_roster: bool = False,
        checkpoint: Checkpoint | None = None,
        timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS,
        log_progress: bool = True,
    ) -> None:
        self.grid, self._timeout_seconds, self.log_progress = grid, timeout_seconds, log_progress
        self._roster_fingerprint, self._checkpoint = roster_fingerprint, checkpoint
        self._training_id = checkpoint.training_id if checkpoint else secrets.token_hex(16)
        wait_for_nodes(grid, site_count, timeout_seconds)
        self._names = {node.node_id: node.name or str(node.node_id) for node in grid.get_nodes()}
        self.node_ids, self.site_count = sorted(self._names), len(self._names)
        self._participants = tuple(sorted(self._names.values())) if is_partial_roster else None
        self._sent_types: set[RequestType] = set()
        self.schedule: Schedule | None = None
        self.round_count = self.byte_count = 0

    def create_provenance(self, config: TrainingConfig) -> Provenance:
        date = self._checkpoint.start_date if self._checkpoint else get_utc_date()
        return Provenance(date=date, roster=tuple(sorted(self._names.values())), split=config.split)

    def broadcast_and_aggregate[ReplyT: Reply](
        self,
        request: Request[ReplyT],
        config: TrainingConfig,
        noise_multiplier: float | None = None,
    ) -> ReplyT:
        """Run one communication round, and return the sum of the sites' replies."""
        (total,) = self._run_round(request, config, noise_multiplier, per_site=False)
        return total

    def broadcast_and_collect[ReplyT: Reply](
        self, request: Request[ReplyT], config: TrainingConfig
    ) -> list[ReplyT]:
        """Return each site's reply in node order, or only their sum under secure aggregation."""
        return self._run_round(request, config, None, per_site=not self._roster_fingerprint)

    def relay_messages(self, outgoing: Sequence[Message]) -> list[Message]:
        """Send a Flower strategy's messages unchanged, and return the replies in node order."""
        assert not self._roster_fingerprint
        self.round_count += 1
        self._log_round(outgoing[0].metadata.message_type)
        replies = list(self._send_and_receive(outgoing))
        replies.sort(key=lambda reply: self.node_ids.index(reply.metadata.src_node_id))
        for message in (outgoing[0], replies[0]):
            records = message.content.array_records.values()
            self.byte_count += sum(record.count_bytes() for record in records)
        return replies

    def _run_round[ReplyT: Reply](
        self,
        request: Request[ReplyT],
        config: TrainingConfig,
        noise_multiplier: float | None,
        *,
        per_site: bool,
    ) -> list[ReplyT]:
        assert self.schedule
        self.round_count += 1
        header = RequestHeader(
            request_type=request.request_type,
            training_id=self._training_id,
            round=self.round_count,
            roster_fingerprint=self._roster_fingerprint,
            participants=self._participants,
            schedule=self.schedule,
            config=config,
            noise_multiplier=noise_multiplier,
        )
        is_repeated, specs = request.request_type in self._sent_types, request.get_specs()
        self._sent_types.add(request.request_type)
        inputs = {
            name: values
            for name, values in request.to_arrays().items()
            if not (is_repeated and specs[name].is_persistent)
        }
        serialized = SerializedRequest.create(header, inputs)
        # Each array has a leading axis: the sites, or the single total.
        stacked = self._checkpoint.load_round(serialized) if self._checkpoint else None
        if stacked is None:
            self._log_round(request.request_type.label)
            receive = self._stack_replies if per_site else self._sum_replies
            stacked = receive(serialized, request.resolve_reply_shapes(config))
            if self._checkpoint:
                self._checkpoint.save_round(serialized, stacked)
        self.byte_count += sum(values.nbytes for values in inputs.values())
        self.byte_count += sum(values[0].nbytes for values in stacked.values())
        rows = zip(*stacked.values(), strict=True)
        return [request.reply_class(**dict(zip(stacked, row, strict=True))) for row in rows]

    def _stack_replies(self, request: SerializedRequest, shapes: _Shapes) -> dict[str, FloatArray]:
        replies = dict(self._receive_arrays(request, shapes, self._get_dtypes(request)))
        return {name: np.stack([replies[node][name] for node in self.node_ids]) for name in shapes}

    def _sum_replies(self, request: SerializedRequest, shapes: _Shapes) -> dict[str, FloatArray]:
        dtypes = self._get_dtypes(request)
        if self._roster_fingerprint:
            shapes = {**shapes, secure_aggregation.CHECK_ARRAY_NAME: (1,)}
            dtypes = dict.fromkeys(shapes, np.uint64)
        total: Any = {name: np.zeros(shape, dtypes[name]) for name, shape in shapes.items()}
        for _, arrays in self._receive_arrays(request, shapes, dtypes):
            with np.errstate(over="ignore"):
                for name, values in arrays.items():
                    total[name] += values
        if self._roster_fingerprint:
            fractional_bits = request.header.request_class.reply_class.get_fractional_bits()
            total = secure_aggregation.decode_aggregate(total, fractional_bits)
        if total is None or not all(np.isfinite(values).all() for values in total.values()):
            raise CommunicationRoundError(
                "The sum of the replies is invalid, so at least one reply is malformed. Check each "
                "site's PatchID release, then train again with --restart.",
                code="invalid-aggregate",
            )
        return {name: values[None] for name, values in total.items()}

    @staticmethod
    def _get_dtypes(request: SerializedRequest) -> dict[str, type]:
        specs = request.header.request_class.reply_class.get_specs()
        return {name: spec.dtype for name, spec in specs.items()}

    def _receive_arrays(
        self, request: SerializedRequest, shapes: _Shapes, dtypes: Mapping[str, type]
    ) -> Iterator[tuple[int, dict[str, NDArray[Any]]]]:
        """Broadcast `request`, and yield each site's node id and validated arrays."""
        content, message_type = messages.pack_request(request), request.header.request_type.value
        outgoing = [Message(content, node_id, message_type) for node_id in self.node_ids]
        for reply in self._send_and_receive(outgoing):
            try:
                arrays = messages.unpack_reply(reply.content)
            except KeyError, TypeError, ValueError, SafetensorError:
                arrays = {}
            if arrays.keys() != shapes.keys() or not all(
                values.shape == shapes[name]
                and values.dtype == dtypes[name]
                and np.isfinite(values).all()
                for name, values in arrays.items()
            ):
                raise CommunicationRoundError(
                    f"Site {self._names[reply.metadata.src_node_id]} sent a malformed or "
                    "non-finite reply. Check its PatchID release and its store, then train again.",
                    code="malformed-reply",
                )
            yield reply.metadata.src_node_id, arrays

    def _send_and_receive(self, outgoing: Sequence[Message]) -> Iterator[Message]:
        node_ids = (message.metadata.dst_node_id for message in outgoing)
        pending = {node_id: self._names[node_id] for node_id in node_ids}
        for reply in self.grid.send_and_receive(outgoing, timeout=self._timeout_seconds):
            site_name = pending.pop(reply.metadata.src_node_id, "(disconnected)")
            if reply.has_error():
                reason = f"{reply.error.reason!s:.{MAX_REASON_LENGTH}}"
                code = re.match(r"[a-z-]+(?=: )", reason)
                raise CommunicationRoundError(
                    f"Site {site_name} rejected the request: {reason}",
                    code=code[0] if code else "site-error",
                )
            yield reply
        if pending:
            raise CommunicationRoundError(
                f"Site {', '.join(pending.values())} did not reply within "
                f"{self._timeout_seconds:.0f} s. Check that it is running, then train again.",
                code="round-timeout",
            )

    def _log_round(self, label: str) -> None:
        if self.log_progress and self.schedule:
            max_count = self.schedule.max_round_count
            logger.info(f"Round {self.round_count} of at most {max_count}: {label}")


def wait_for_nodes(grid: Grid, node_count: int, timeout_seconds: float) -> Sequence[int]:
    deadline = time.monotonic() + timeout_seconds
    while len(node_ids := sorted(grid.get_node_ids())) < node_count:
        if time.monotonic() > deadline:
            raise PatchIDError(
                f"Only {len(node_ids)} of {node_count} sites connected within "
                f"{timeout_seconds:.0f} s. Start the others, then train again.",
                code="connection-timeout",
            )
        time.sleep(0.1)
    return node_ids
