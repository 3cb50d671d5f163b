"""Flower's standard train and evaluate messages: an ArrayRecord in, arrays and metrics out.

The arrays, flattened in order, are the head: one weight per feature, then the bias.
"""

import numpy as np
from flwr.app import Array, ArrayRecord, MetricRecord, RecordDict

from patchid_client.training.adam import train_locally
from patchid_client.training.batch import PhotoBatch
from patchid_client.training.dataset import FeatureDataset
from patchid_client.training.state import ClientState
from patchid_common.arrays import FloatArray
from patchid_common.config.splits import TRAIN, VALIDATION
from patchid_common.errors import RequestRejectedError
from patchid_common.metrics.scores import fuse_patch_scores, sigmoid
from patchid_common.model import head
from patchid_common.protocol.config import WEIGHT_KEY, TrainingConfig


def handle_train_message(
    dataset: FeatureDataset, config: TrainingConfig, content: RecordDict, state: ClientState
) -> RecordDict:
    records = content.config_records.values()
    overrides = {key: value for record in records for key, value in record.items()}
    if "clipping_norm" in overrides:
        raise RequestRejectedError(
            "The site does not support clipping_norm. For differential privacy, set epsilon.",
            code="clipping-unsupported",
        )
    local_config = state.local_config.apply_overrides(overrides)
    update = train_locally(dataset, config, _read_heads(content, config), local_config, state)
    ((key, input_arrays),) = content.array_records.items()
    arrays, remaining = ArrayRecord(), update.heads[0]
    for name, array in input_arrays.items():
        values, remaining = np.split(remaining, [int(np.prod(array.shape))])
        arrays[name] = Array(values.reshape(array.shape))
    example_count = update.aggregation_weight * sum(config.photos[TRAIN])
    metrics = MetricRecord({WEIGHT_KEY: example_count, "train_loss": update.initial_loss})
    return RecordDict({key: arrays, "metrics": metrics})


def handle_evaluate_message(
    dataset: FeatureDataset, config: TrainingConfig, content: RecordDict, state: ClientState
) -> RecordDict:
    """Evaluate on the original validation photos. The test split never informs a choice."""
    heads = state.convert_to_feature_space(_read_heads(content, config))

    def evaluate_batch(batch: PhotoBatch) -> list[float]:
        logits, stored = batch.compute_logits(heads), batch.stored
        is_flagged = fuse_patch_scores(sigmoid(logits[0]), batch.photo_of_patch) >= 0.5
        correct_weight = stored.weights @ (is_flagged[batch.photo_of_patch] == stored.attack)
        return [stored.weights.sum(), head.compute_loss(logits, stored).item(), correct_weight]

    unaugmented_config = config.model_copy(update={"copies": False})
    batch_results = dataset.map_batches(VALIDATION, unaugmented_config, evaluate_batch)
    weight, loss, correct_weight = np.sum([[0.0] * 3, *batch_results], axis=0).tolist()
    metrics = {"eval_loss": loss / (weight or 1), "eval_accuracy": correct_weight / (weight or 1)}
    metrics[WEIGHT_KEY] = weight * sum(config.photos[VALIDATION])
    return RecordDict({"metrics": MetricRecord(dict(metrics))})


def _read_heads(content: RecordDict, config: TrainingConfig) -> FloatArray:
    records, parameter_count = list(content.array_records.values()), config.recipe.feature_dim + 1
    arrays = [array.numpy().ravel() for record in records for array in record.values()]
    if len(records) != 1 or sum(map(len, arrays)) != parameter_count:
        raise RequestRejectedError(
            f"Expected one ArrayRecord of {parameter_count} values: the weights, then the bias.",
            code="head-size-mismatch",
        )
    return np.concatenate(arrays, dtype=np.float64)[None]
