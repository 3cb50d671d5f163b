"""Runs a Flower strategy on top of an aggregator."""

import logging
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import NamedTuple

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.exception import AggregationError, InconsistentMessageReplies
from flwr.serverapp.strategy import Strategy

from patchid_common.arrays import FloatArray
from patchid_common.errors import PatchIDError
from patchid_common.flower_compat import BaseGrid
from patchid_common.protocol.config import WEIGHT_KEY
from patchid_server.aggregation.aggregator import Aggregator

HEAD_KEY = "head"
_captured_warnings = ContextVar[list[str] | None]("captured_warnings", default=None)


class EarlyStopSignal(Exception):
    """Ends a strategy's `start` before its last round, also from inside a round."""


class WeightedUpdate(NamedTuple):
    """One site's update, or the sum over all. Values are multiplied by `weight`, so they add."""

    heads: FloatArray
    weight: float
    metrics: Mapping[str, FloatArray]


class RelayGrid(BaseGrid):
    """Sends the strategy's messages unchanged to the sites that it sampled."""

    def __init__(self, aggregator: Aggregator) -> None:
        super().__init__()
        self._aggregator = aggregator

    def get_node_ids(self) -> Iterable[int]:
        return list(self._aggregator.node_ids)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        replies = self._aggregator.relay_messages(outgoing) if (outgoing := list(messages)) else []
        # Flower would divide by zero if no sampled site has a photo in the split.
        metrics = (record for reply in replies for record in reply.content.metric_records.values())
        return replies if any(record.get(WEIGHT_KEY) for record in metrics) else []


class RequestGrid(RelayGrid):
    """Turns each train round into a PatchID request, which a deployed site can validate and mask.

    The strategy receives each site's update, or under secure aggregation their weighted average as
    a single reply. Evaluate messages are not sent, since the requests include validation.
    """

    def __init__(
        self,
        aggregator: Aggregator,
        run_round: Callable[[FloatArray, ConfigRecord], Sequence[WeightedUpdate]],
    ) -> None:
        super().__init__(aggregator)
        self._run_round = run_round

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        by_node = {message.metadata.dst_node_id: message for message in messages}
        first = next(iter(by_node.values()), None)
        if not first or not first.metadata.message_type.startswith("train"):
            return []
        if len(by_node) < self._aggregator.site_count or any(
            message.content is not first.content for message in by_node.values()
        ):
            raise PatchIDError(
                "With secure aggregation or in a deployment, a strategy must send the same message "
                "to all sites. Train without sampling.",
                code="sampling-unsupported",
            )
        ((key, arrays),) = first.content.array_records.items()
        (config,) = first.content.config_records.values()
        updates = self._run_round(head := unpack_head(arrays), config)
        replies = []
        for node_id, update in zip(self._aggregator.node_ids, updates, strict=False):
            if weight := update.weight:
                metrics = {
                    name: (total / weight).tolist() for name, total in update.metrics.items()
                }
                content = RecordDict({key: pack_head((update.heads / weight).reshape(head.shape))})
                content["metrics"] = MetricRecord({WEIGHT_KEY: weight, **metrics})
                replies.append(Message(content, reply_to=by_node[node_id]))
        return replies


def pack_head(head: FloatArray) -> ArrayRecord:
    return ArrayRecord({HEAD_KEY: Array(head)})


def unpack_head(arrays: ArrayRecord) -> FloatArray:
    (head,) = arrays.to_numpy_ndarrays()
    return head.astype(float)


def run_strategy(
    strategy: Strategy,
    grid: RelayGrid,
    initial_head: FloatArray,
    round_count: int,
    seed: int,
    on_round_end: Callable[[FloatArray], None],
) -> list[str]:
    """Call `strategy.start` with seeded site sampling, and return Flower's warnings."""

    def observe_round(round_number: int, arrays: ArrayRecord) -> None:
        if round_number:
            on_round_end(unpack_head(arrays))

    random_state = random.getstate()
    random.seed(seed)
    try:
        with capture_flower_logs() as warnings, suppress(EarlyStopSignal):
            strategy.start(grid, pack_head(initial_head), round_count, evaluate_fn=observe_round)
    except (AggregationError, InconsistentMessageReplies) as error:
        raise PatchIDError(
            f"{type(strategy).__name__} cannot aggregate the replies: {error}",
            code="aggregation-failed",
        ) from None
    finally:
        random.setstate(random_state)
    return warnings


@contextmanager
def capture_flower_logs() -> Iterator[list[str]]:
    """Suppress Flower's per-round log lines in this thread, and collect its warnings."""
    logging.getLogger("flwr").addFilter(_filter_log_record)
    token = _captured_warnings.set(warnings := list[str]())
    try:
        yield warnings
    finally:
        _captured_warnings.reset(token)


def _filter_log_record(record: logging.LogRecord) -> bool:
    if (warnings := _captured_warnings.get()) is None:
        return True
    if record.levelno == logging.WARNING:
        warnings.append(record.getMessage())
    return record.levelno > logging.WARNING
