"""The wire format of requests and replies inside Flower messages."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, cast

import numpy as np
from flwr.app import ConfigRecord, RecordDict
from numpy.typing import NDArray
from pydantic import Field, PositiveInt, ValidationError
from safetensors.numpy import load, save

from patchid_common.arrays import FloatArray
from patchid_common.config.settings import Settings
from patchid_common.errors import RequestRejectedError
from patchid_common.protocol.config import TrainingConfig
from patchid_common.protocol.requests import REQUEST_CLASSES, Request, RequestType
from patchid_common.protocol.schedule import Schedule

PROTOCOL_VERSION = 4
CHUNK_BYTES = 2**20
"""Each chunk is one HTTP request, which even a slow link completes within Flower's timeouts."""


class MalformedRequestError(RequestRejectedError):
    def __init__(self) -> None:
        super().__init__("The request does not match PatchID's schema.", code="malformed-request")


class RequestHeader(Settings):
    request_type: RequestType
    training_id: str = Field(pattern=r"^[0-9a-f]{32}$")
    """Random, and unchanged when an interrupted training resumes."""
    round: PositiveInt
    roster_fingerprint: str | None
    """None requests a reply without secure aggregation."""
    participants: tuple[str, ...] | None = None
    """Under a quorum, the participating sites. None means the whole roster."""
    schedule: Schedule
    config: TrainingConfig
    noise_multiplier: float | None = Field(default=None, gt=1e-3, lt=1e6)
    """The standard deviation of a noisy reply's noise, divided by the request's sensitivity."""

    @property
    def request_class(self) -> type[Request[Any]]:
        return REQUEST_CLASSES[self.request_type]


@dataclass(frozen=True)
class SerializedRequest:
    """A request as it is transmitted, so that both sides hash the same bytes."""

    header_json: str
    payload: bytes

    @classmethod
    def create(cls, header: RequestHeader, arrays: Mapping[str, FloatArray]) -> Self:
        return cls(header.model_dump_json(), serialize_arrays(arrays))

    @cached_property
    def header(self) -> RequestHeader:
        try:
            return RequestHeader.model_validate_json(self.header_json)
        except ValidationError:
            raise MalformedRequestError from None

    @cached_property
    def arrays(self) -> dict[str, FloatArray]:
        return load(self.payload)

    @cached_property
    def digest(self) -> bytes:
        payload_digest = hashlib.sha256(self.payload).digest()
        return hashlib.sha256(payload_digest + self.header_json.encode()).digest()


def serialize_arrays(arrays: Mapping[str, NDArray[Any]]) -> bytes:
    """Serialize as safetensors, a format that cannot contain code."""
    return save({name: np.ascontiguousarray(values) for name, values in arrays.items()})


def pack_request(request: SerializedRequest) -> RecordDict:
    config = ConfigRecord({"protocol": PROTOCOL_VERSION, "header": request.header_json})
    return RecordDict({"config": config, **_split_chunks(request.payload)})


def unpack_request(content: RecordDict) -> SerializedRequest:
    record = content.config_records["config"]
    if record["protocol"] != PROTOCOL_VERSION:
        raise RequestRejectedError(
            f"The site uses protocol version {PROTOCOL_VERSION} and the server uses another. "
            "Install the same PatchID release on both.",
            code="protocol-mismatch",
        )
    return SerializedRequest(str(record["header"]), _join_chunks(content))


def pack_reply(payload: bytes) -> RecordDict:
    return RecordDict(dict(_split_chunks(payload)))


def unpack_reply(content: RecordDict) -> dict[str, NDArray[Any]]:
    return load(_join_chunks(content))


def _split_chunks(payload: bytes) -> dict[str, ConfigRecord]:
    """Use ConfigRecords, since Flower makes two HTTP requests per array of an ArrayRecord."""
    return {
        f"part-{index:04}": ConfigRecord({"bytes": payload[start : start + CHUNK_BYTES]})
        for index, start in enumerate(range(0, len(payload), CHUNK_BYTES))
    }


def _join_chunks(content: RecordDict) -> bytes:
    names = sorted(name for name in content if name.startswith("part-"))
    return b"".join(cast(bytes, content.config_records[name]["bytes"]) for name in names)
