"""The default algorithm: FedAvg of one local Newton step, in five communication rounds.

The sites' replies about their training cardholders do not depend on any choice of the server,
except for the step, which is an exactly linear function of an earlier reply.
"""

from dataclasses import dataclass

import numpy as np
from flwr.app import ConfigRecord

from patchid_common.arrays import FloatArray
from patchid_common.config.splits import CLASS_NAMES
from patchid_common.errors import PatchIDError
from patchid_common.model.closed_form import PENALTY, NewtonStep
from patchid_common.protocol import requests
from patchid_common.protocol.config import MIN_GROUP_SIZE, TrainingConfig
from patchid_common.protocol.schedule import Schedule
from patchid_server.aggregation.aggregator import Aggregator
from patchid_server.algorithms.base import Algorithm, NonPrivateAlgorithm
from patchid_server.algorithms.lbfgs import CENTRALIZED_LBFGS
from patchid_server.algorithms.results import SelectedHead
from patchid_server.algorithms.selection import ModelSelector
from patchid_server.algorithms.strategy_runner import RequestGrid, WeightedUpdate, run_strategy
from patchid_server.algorithms.strategy_spec import parse_strategy_spec


@dataclass(frozen=True, kw_only=True)
class OneStepFedAvg(NonPrivateAlgorithm):
    step = requests.RequestType.LOCAL_STEP
    rounds: int = 1

    @property
    def centralized(self) -> Algorithm:
        return CENTRALIZED_LBFGS

    @property
    def schedule(self) -> Schedule:
        """`rounds` is an upper limit, and one step reaches the solution."""
        return Schedule(step=self.step, rounds=1)

    def fit_head(self, aggregator: Aggregator, config: TrainingConfig) -> SelectedHead:
        moments = aggregator.broadcast_and_aggregate(requests.GroupMomentsRequest(), config)
        for class_name, photo_count in zip(CLASS_NAMES, moments.class_sums[:, -1], strict=True):
            if not photo_count:
                raise PatchIDError(
                    f"No {class_name} photo is left for training, because each group of them has "
                    f"fewer than {MIN_GROUP_SIZE} training cardholders. Add cardholders, or merge "
                    "rare species.",
                    code="groups-too-small",
                )
        step = NewtonStep.from_aggregates(moments.products, moments.class_sums)

        def run_round(head: FloatArray, _: ConfigRecord) -> list[WeightedUpdate]:
            request = requests.LocalStepRequest(inverse_hessian=step.scaled_inverse_hessian)
            return [
                WeightedUpdate(*step.decode_update(reply.steps, reply.photo_counts), {})
                for reply in aggregator.broadcast_and_collect(request, config)
            ]

        averages: list[FloatArray] = []
        strategy, grid = parse_strategy_spec("FedAvg")(), RequestGrid(aggregator, run_round)
        initial_head = np.zeros(config.recipe.feature_dim + 1)
        run_strategy(strategy, grid, initial_head, 1, config.split.seed, averages.append)
        heads = step.calibrate_head(averages[0])[None]

        selector = ModelSelector(aggregator, config, "last")
        scores = aggregator.broadcast_and_aggregate(requests.ValidationRequest(heads=heads), config)
        selector.update_best(heads, np.array([PENALTY]), scores)
        # The probes expect the attacks to have a total weight of 1.
        species_sums = moments.group_sums[1:] / moments.class_sums[1, -1]
        return selector.get_selected_head().add_probes(
            config, step.whitening, step.moments, species_sums, moments.species_counts
        )
