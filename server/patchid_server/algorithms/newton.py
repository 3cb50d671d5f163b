"""Damped Newton's method on summed gradients and Hessians. It reaches the pooled optimum."""

from dataclasses import dataclass

import numpy as np

from patchid_common.arrays import FloatArray, IntArray
from patchid_common.model import head
from patchid_common.model.optimizers import PENALTIES
from patchid_common.model.whitening import compute_standard_deviations
from patchid_common.protocol.config import TrainingConfig
from patchid_common.protocol.replies import NewtonTerms
from patchid_common.protocol.requests import NewtonRequest, RequestType
from patchid_server.aggregation.aggregator import Aggregator
from patchid_server.algorithms.base import Algorithm, NonPrivateAlgorithm
from patchid_server.algorithms.lbfgs import CENTRALIZED_LBFGS
from patchid_server.algorithms.results import SelectedHead
from patchid_server.algorithms.selection import ModelSelector

DECREMENT_TOLERANCE, STALL_TOLERANCE = 1e-14, 1e-9
"""A head has converged when its squared Newton decrement is below `DECREMENT_TOLERANCE`, or stalls
below `STALL_TOLERANCE`. The fixed-point resolution of secure aggregation bounds it from below."""
OBJECTIVE_TOLERANCE = 1e-10
"""An increase of the objective up to this size may be a fixed-point rounding error."""


@dataclass(frozen=True, kw_only=True)
class Newton(NonPrivateAlgorithm):
    step = RequestType.NEWTON_TERMS

    @property
    def centralized(self) -> Algorithm:
        return CENTRALIZED_LBFGS

    def fit_head(self, aggregator: Aggregator, config: TrainingConfig) -> SelectedHead:
        head_count, parameter_count = len(PENALTIES), config.recipe.feature_dim + 1
        heads, accepted_heads, ridge = np.zeros((3, head_count, parameter_count))
        best_objectives, decrements = np.full((2, head_count), np.inf)
        selector = ModelSelector(aggregator, config, "last")
        active, latest = np.arange(head_count), None

        # A step is validated in the next round, hence the extra one.
        for round_index in range(self.rounds + 1):
            # Hessians are expensive: converged heads need none, and at zero all heads share one.
            request = NewtonRequest(heads=heads[active if round_index else [0]])
            reply = aggregator.broadcast_and_aggregate(request, config)
            latest = _merge_rows(latest, reply, active)
            if round_index:
                selector.update_best(heads, PENALTIES, latest)
            else:
                # At zero the Hessian is proportional to the second moments.
                scale = compute_standard_deviations(head.unpack_upper_triangle(reply.hessians[0]))
                ridge[:, :-1] = np.outer(PENALTIES, scale**2)

            objectives = latest.loss + (ridge * heads**2).sum(axis=1) / 2
            gradients = latest.gradient + ridge * heads
            for row in active.tolist():
                if objectives[row] > best_objectives[row] + OBJECTIVE_TOLERANCE:
                    heads[row] = (heads[row] + accepted_heads[row]) / 2  # Backtracking line search.
                    continue
                accepted_heads[row], best_objectives[row] = heads[row], objectives[row]
                hessian = head.unpack_upper_triangle(latest.hessians[row])
                hessian[np.diag_indices(parameter_count)] += ridge[row]
                step = np.linalg.solve(hessian, gradients[row])
                previous_decrement, decrements[row] = decrements[row], step @ gradients[row]
                has_stalled = previous_decrement / 2 < decrements[row] < STALL_TOLERANCE
                if round_index and (decrements[row] < DECREMENT_TOLERANCE or has_stalled):
                    active = active[active != row]
                else:
                    heads[row] -= step
            if not len(active):
                break
        return selector.get_selected_head()


def _merge_rows(latest: NewtonTerms | None, reply: NewtonTerms, rows: IntArray) -> NewtonTerms:
    """Write the per-head arrays of `reply` into `rows` of `latest`, which has every head."""
    arrays: dict[str, FloatArray] = {}
    for name, values in reply.to_arrays().items():
        arrays[name] = values
        if reply.get_specs()[name].shape[0] == "heads":
            shape = len(PENALTIES), *values.shape[1:]
            arrays[name] = getattr(latest, name) if latest else np.empty(shape)
            arrays[name][rows] = values
    return NewtonTerms(**arrays)
