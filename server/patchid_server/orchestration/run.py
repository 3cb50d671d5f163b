"""Runs one job through an aggregator: a training with its test, or an evaluation."""

from collections.abc import Sequence

from threadpoolctl import threadpool_limits

from patchid_common.model.model_file import Model
from patchid_common.protocol.config import TrainingConfig
from patchid_server.aggregation.aggregator import Aggregator
from patchid_server.algorithms.base import NonPrivateAlgorithm
from patchid_server.algorithms.dp_gradient_descent import DPGradientDescent
from patchid_server.algorithms.results import ModelEvaluation, RunResult
from patchid_server.orchestration.settings import TrainingSettings


def run_training(
    aggregator: Aggregator,
    config: TrainingConfig,
    settings: TrainingSettings,
    previous: Model | None = None,
) -> RunResult:
    """Train a model, then evaluate it. The test split is read only after every choice is made."""
    algorithm = settings.create_algorithm()
    schedule = algorithm.schedule
    aggregator.schedule = schedule.model_copy(update={"evaluates_previous": bool(previous)})
    # The model id hashes the head, and the last digits of `eigh` depend on the thread count.
    with threadpool_limits(1):
        trained = algorithm.train(aggregator, config)
        test, baseline = algorithm.evaluate_trained(aggregator, trained, previous)
    return RunResult(trained, test, aggregator.round_count, aggregator.byte_count, baseline)


def evaluate_models(
    aggregator: Aggregator, config: TrainingConfig, models: Sequence[Model]
) -> list[ModelEvaluation]:
    """Evaluate existing models on the sites' test splits."""
    algorithm_class = DPGradientDescent if config.privacy else NonPrivateAlgorithm
    return algorithm_class.evaluate_models(aggregator, config, models)
