"""What a site retains between the rounds of one training."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context
from pydantic import BaseModel, ConfigDict, SkipValidation

from patchid_common.arrays import FloatArray
from patchid_common.protocol.config import LocalTrainingConfig, TrainingConfig

type _OptionalArray = SkipValidation[FloatArray | None]


class ClientState(BaseModel):
    """Arrays are replaced and never modified in place, so unchanged ones need not be saved."""

    model_config = ConfigDict(arbitrary_types_allowed=True, extra="forbid")

    transcript_digest: str = ""
    """A hash chain over the training's requests, in hexadecimal."""
    config: TrainingConfig | None = None
    """From the setup request, for Flower's standard messages."""
    local_config: LocalTrainingConfig = LocalTrainingConfig()
    class_sums: _OptionalArray = None
    """As the group moments reply sent them."""
    basis: _OptionalArray = None
    """This and `variances` are the persistent request inputs of the same names."""
    variances: _OptionalArray = None
    whitening_axes: _OptionalArray = None
    """If set, Adam's heads are in these coordinates."""
    ridge: _OptionalArray = None
    adam_step_count: int = 0
    adam_first_moment: _OptionalArray = None
    adam_second_moment: _OptionalArray = None
    baseline_error_counts: _OptionalArray = None
    """The error counts per test cardholder, under the first model that was evaluated."""

    def serialize(self) -> tuple[str, dict[str, FloatArray]]:
        """Return the scalar fields as JSON, and the arrays by field name."""
        arrays = {name: value for name, value in self if isinstance(value, np.ndarray)}
        return self.model_dump_json(exclude=set(arrays), exclude_defaults=True), arrays

    @classmethod
    def deserialize(cls, scalars_json: str, arrays: Mapping[str, Any]) -> Self:
        return cls.model_validate_json(scalars_json).model_copy(update=arrays)

    def convert_to_feature_space(self, heads: FloatArray) -> FloatArray:
        return heads if self.whitening_axes is None else heads @ self.whitening_axes


@contextmanager
def restore_client_state(context: Context) -> Iterator[ClientState]:
    """Load the state from a Flower context, and save it there when the block succeeds.

    Arrays are kept as raw bytes, so that an unchanged one is not copied for every message.
    """
    scalars = context.state.config_records.get("scalars", ConfigRecord({"json": "{}"}))
    record = context.state.array_records.get("arrays", ArrayRecord())
    loaded = {
        name: np.frombuffer(array.data, array.dtype).reshape(array.shape)
        for name, array in record.items()
    }
    yield (state := ClientState.deserialize(str(scalars["json"]), loaded))
    scalars["json"], arrays = state.serialize()
    for name, values in arrays.items():
        if values is not loaded.get(name):
            record[name] = Array(str(values.dtype), values.shape, "raw", values.tobytes())
    context.state["scalars"], context.state["arrays"] = scalars, record
