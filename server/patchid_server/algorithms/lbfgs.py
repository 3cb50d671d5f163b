"""FedAvg of one whitened full-batch step per round, with L-BFGS as the server optimizer."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp.strategy import FedAvg

from patchid_common.arrays import FloatArray
from patchid_common.model.optimizers import PENALTIES, WhitenedLBFGS
from patchid_common.protocol.config import TrainingConfig
from patchid_common.protocol.replies import WhitenedStepUpdate
from patchid_common.protocol.requests import MomentsRequest, RequestType, WhitenedStepRequest
from patchid_server.aggregation.aggregator import Aggregator
from patchid_server.algorithms import strategy_runner
from patchid_server.algorithms.base import Algorithm, NonPrivateAlgorithm
from patchid_server.algorithms.results import SelectedHead
from patchid_server.algorithms.selection import Criterion, ModelSelector
from patchid_server.algorithms.strategy_runner import RequestGrid, WeightedUpdate


class WhitenedFedAvg(FedAvg):
    """Flower's FedAvg averages the sites' heads, and L-BFGS computes the next ones."""

    def __init__(self, optimizer: WhitenedLBFGS) -> None:
        super().__init__(fraction_evaluate=0, min_train_nodes=1, min_available_nodes=1)
        self._optimizer = optimizer

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        average, metrics = super().aggregate_train(server_round, replies)
        assert average and metrics
        loss, curvatures = np.array(metrics["loss"]), np.array(metrics["curvature"])
        self._optimizer.update_heads(strategy_runner.unpack_head(average), loss, curvatures)
        return strategy_runner.pack_head(self._optimizer.heads), metrics


@dataclass(frozen=True, kw_only=True)
class FedAvgLBFGS(NonPrivateAlgorithm):
    step = RequestType.WHITENED_STEP
    criterion: Criterion = "auc"

    @property
    def centralized(self) -> Algorithm:
        return CENTRALIZED_LBFGS

    def fit_head(self, aggregator: Aggregator, config: TrainingConfig) -> SelectedHead:
        selector = ModelSelector(aggregator, config, self.criterion)
        moments = aggregator.broadcast_and_aggregate(MomentsRequest(), config)
        optimizer = WhitenedLBFGS(
            moments.moments, moments.gradient, uses_float32=config.uses_float32
        )

        def run_round(heads: FloatArray, _: ConfigRecord) -> list[WeightedUpdate]:
            request = WhitenedStepRequest.from_optimizer(optimizer)
            replies = aggregator.broadcast_and_collect(request, config)
            total = WhitenedStepUpdate.sum_all(replies)
            selector.update_best(heads @ optimizer.whitening.basis, PENALTIES, total)
            return [
                WeightedUpdate(
                    reply.heads,
                    reply.aggregation_weight.item(),
                    {"loss": reply.loss, "curvature": reply.curvature},
                )
                for reply in replies
            ]

        def stop_if_converged(_: FloatArray) -> None:
            if optimizer.has_converged:
                raise strategy_runner.EarlyStopSignal

        with strategy_runner.capture_flower_logs():
            strategy = WhitenedFedAvg(optimizer)
        grid = RequestGrid(aggregator, run_round)
        strategy_runner.run_strategy(
            strategy, grid, optimizer.heads, self.rounds, config.split.seed, stop_if_converged
        )
        return selector.get_selected_head().add_probes_from_moments(
            config, moments, optimizer.whitening
        )


# Rounds with a single site are free, and training stops at convergence.
CENTRALIZED_LBFGS = FedAvgLBFGS(
    name="lbfgs",
    description="L-BFGS in whitened coordinates, run to the optimum",
    rounds=500,
    criterion="last",
)
