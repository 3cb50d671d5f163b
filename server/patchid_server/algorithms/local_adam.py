"""A Flower strategy at the server, with local epochs of the paper's Adam at each site."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from flwr.app import ConfigRecord
from flwr.serverapp.strategy import Strategy

from patchid_common.arrays import FloatArray
from patchid_common.errors import PatchIDError
from patchid_common.model.whitening import Whitening
from patchid_common.protocol import requests
from patchid_common.protocol.config import LocalTrainingConfig, TrainingConfig
from patchid_common.protocol.replies import AdamUpdate
from patchid_common.protocol.schedule import Schedule
from patchid_server.aggregation.aggregator import Aggregator
from patchid_server.algorithms import strategy_runner
from patchid_server.algorithms.base import Algorithm, NonPrivateAlgorithm
from patchid_server.algorithms.lbfgs import CENTRALIZED_LBFGS
from patchid_server.algorithms.results import HeadSnapshot, SelectedHead
from patchid_server.algorithms.selection import PRIOR_PENALTY, ModelSelector
from patchid_server.algorithms.strategy_runner import RelayGrid, RequestGrid, WeightedUpdate
from patchid_server.algorithms.strategy_spec import parse_strategy_spec

DEFAULT_ROUNDS, WHITENED_ROUNDS = 150, 10
PATIENCE = 12
"""The paper stops this many epochs after the best validation loss."""
WHITENING_DAMPING = 1.0
"""Added to each variance, so that whitening does not amplify the axes that hold only noise."""


@dataclass(frozen=True, kw_only=True)
class LocalAdam(NonPrivateAlgorithm):
    step = requests.RequestType.ADAM_EPOCH
    rounds: int = DEFAULT_ROUNDS
    create_strategy: Callable[[], Strategy]
    local_config: LocalTrainingConfig = LocalTrainingConfig()
    stops_early: bool = False
    """As in the paper. Otherwise the last round's head is the model, as is usual in Flower."""
    whiten: bool = False
    relays_messages: bool = False

    @property
    def centralized(self) -> Algorithm:
        if self.whiten:
            return CENTRALIZED_LBFGS
        return LocalAdam(
            name="adam",
            description="the paper's Adam with early stopping, and no penalty",
            create_strategy=parse_strategy_spec("FedAvg"),
            local_config=self.local_config,
            stops_early=True,
        )

    @property
    def relays_flower_messages(self) -> bool:
        return self.relays_messages

    @property
    def schedule(self) -> Schedule:
        has_setup = self.relays_messages or self.whiten
        return Schedule(step=self.step, rounds=self.rounds, has_setup=has_setup)

    def fit_head(self, aggregator: Aggregator, config: TrainingConfig) -> SelectedHead:
        with strategy_runner.capture_flower_logs():
            strategy = self.create_strategy()
        _validate_node_counts(strategy, aggregator.site_count)
        selector = ModelSelector(aggregator, config, "loss" if self.stops_early else "last")
        penalties, history = np.array([PRIOR_PENALTY * self.whiten]), list[HeadSnapshot]()
        moments, whitening = None, None
        if self.whiten:
            moments = aggregator.broadcast_and_aggregate(requests.MomentsRequest(), config)
            whitening = Whitening.from_moments(moments.moments)
        to_feature_space = self._send_setup(aggregator, config, whitening)
        latest_head = np.zeros(config.recipe.feature_dim + 1)

        def create_request(head: FloatArray, overrides: ConfigRecord) -> requests.AdamEpochRequest:
            local_config = self.local_config.apply_overrides(overrides).to_array()
            return requests.AdamEpochRequest(heads=head[None], local_config=local_config)

        def run_round(head: FloatArray, overrides: ConfigRecord) -> list[WeightedUpdate]:
            replies = aggregator.broadcast_and_collect(create_request(head, overrides), config)
            # The replies validate the head that this round started from.
            if history and self.stops_early:
                total = AdamUpdate.sum_all(replies)
                selector.update_best(to_feature_space(head)[None], penalties, total)
            if self._should_stop(aggregator, selector):
                raise strategy_runner.EarlyStopSignal
            return [
                WeightedUpdate(reply.heads, reply.aggregation_weight.item(), {})
                for reply in replies
            ]

        def record_head(head: FloatArray) -> None:
            nonlocal latest_head
            if not np.isfinite(latest_head := head).all():
                raise PatchIDError(
                    "Training diverged: the head is not finite. Lower the learning rate.",
                    code="training-diverged",
                )
            communication = aggregator.round_count + 1, aggregator.byte_count
            history.append(HeadSnapshot(to_feature_space(head), *communication))

        grid = RelayGrid(aggregator) if self.relays_messages else RequestGrid(aggregator, run_round)
        warnings = strategy_runner.run_strategy(
            strategy, grid, latest_head, self.rounds, config.split.seed, record_head
        )
        if not latest_head.any():
            remedy = warnings[-1] if warnings else "Check that it trains and returns arrays."
            raise PatchIDError(
                f"{type(strategy).__name__} left the head at zero. {remedy}", code="head-unchanged"
            )
        if not self._should_stop(aggregator, selector):
            request = create_request(latest_head, ConfigRecord({"local-epochs": 0}))
            scores = aggregator.broadcast_and_aggregate(request, config)
            selector.update_best(to_feature_space(latest_head)[None], penalties, scores)
        selected = selector.get_selected_head()
        if not self.stops_early:
            selected = replace(selected, snapshots=history[:-1] + selected.snapshots)
        if moments and whitening:
            return selected.add_probes_from_moments(config, moments, whitening)
        return selected

    def _send_setup(
        self, aggregator: Aggregator, config: TrainingConfig, whitening: Whitening | None
    ) -> Callable[[FloatArray], FloatArray]:
        """Send the setup request if needed. Return the map from a strategy's head to features."""
        axes, ridge = np.empty((0, config.recipe.feature_dim + 1)), np.empty(0)
        if whitening:
            scales = np.append((whitening.variances[:-1] + WHITENING_DAMPING) ** -0.5, 1)
            axes = whitening.basis * scales[:, None]
            ridge = whitening.compute_ridge_penalties(np.array([PRIOR_PENALTY]))[0] * scales**2
        if self.schedule.has_setup:
            local_config = self.local_config.to_array()
            request = requests.SetupRequest(local_config=local_config, axes=axes, ridge=ridge)
            aggregator.broadcast_and_aggregate(request, config)
        return lambda head: head @ axes if whitening else head

    def _should_stop(self, aggregator: Aggregator, selector: ModelSelector) -> bool:
        if not (self.stops_early and selector.snapshots):
            return False
        return aggregator.round_count - selector.snapshots[-1].round_count >= PATIENCE


def _validate_node_counts(strategy: Strategy, site_count: int) -> None:
    """Reject minimums above `site_count`, for which Flower would wait indefinitely."""
    node_minimums = "min_available_nodes", "min_train_nodes", "min_evaluate_nodes"
    limits = dict.fromkeys(node_minimums, site_count) | {
        "fraction_train": 1,
        "fraction_evaluate": 1,
    }
    for name, limit in limits.items():
        if getattr(strategy, name, 0) > limit:
            raise PatchIDError(
                f"{type(strategy).__name__} has {name}={getattr(strategy, name)}, but with "
                f"{site_count} sites the maximum is {limit}.",
                code="strategy-needs-more-sites",
            )
