"""L-BFGS as a server optimizer for FedAvg in whitened coordinates.

One round of feature moments gives all sites the same coordinates. In each further round every site
takes one full-batch gradient step in them, and the server averages the heads. That average equals
the step on pooled data for any partition, even with one class per site.
"""

from collections import deque

import numpy as np

from patchid_common.arrays import FloatArray
from patchid_common.model.whitening import Whitening

HISTORY_SIZE = 30
PENALTIES = np.array([1, 0.3, 0.1, 0.03, 0.01, 0.003])
"""The candidate L2 penalties, on standardized features. One head is trained for each."""
DECREMENT_TOLERANCE, FLOAT32_DECREMENT_TOLERANCE = 1e-18, 1e-9
"""Training stops when the squared Newton decrement falls below this."""
OBJECTIVE_TOLERANCE, FLOAT32_OBJECTIVE_TOLERANCE = 1e-12, 1e-7
"""An increase of the objective up to this size may be a rounding error in the sites' sums."""
MIN_CURVATURE = 1e-4
"""Keeps the bias step finite when the training patches are linearly separable."""


class LBFGS:
    """L-BFGS with a diagonal initial Hessian (Nocedal and Wright, Numerical Optimization, 7.2).

    The caller evaluates the objective, since each evaluation is a communication round.
    """

    def __init__(self, objective_tolerance: float = OBJECTIVE_TOLERANCE) -> None:
        self._objective_tolerance = objective_tolerance
        self._history: deque[tuple[FloatArray, FloatArray]] = deque(maxlen=HISTORY_SIZE)
        self._accepted: tuple[FloatArray, float, FloatArray] | None = None

    def compute_next_point(
        self,
        point: FloatArray,
        objective: float,
        gradient: FloatArray,
        hessian_diagonal: FloatArray,
    ) -> FloatArray:
        """Return the next point to evaluate, given the objective and its gradient at `point`."""
        if self._accepted:
            last_point, last_objective, last_gradient = self._accepted
            if objective > last_objective + self._objective_tolerance:
                return (point + last_point) / 2  # Backtracking line search.
            s, y = point - last_point, gradient - last_gradient
            # The curvature condition keeps the approximate Hessian positive definite.
            if s @ y > 1e-28:
                self._history.append((s, y))
        self._accepted = point, objective, gradient

        # The two-loop recursion multiplies the gradient by the approximate inverse Hessian.
        alphas = []
        for s, y in reversed(self._history):
            alphas.append(s @ gradient / (s @ y))
            gradient = gradient - alphas[-1] * y
        step = gradient / hessian_diagonal
        for (s, y), alpha in zip(self._history, reversed(alphas), strict=True):
            step += (alpha - y @ step / (s @ y)) * s
        return point - step


class WhitenedLBFGS:
    """Optimizes one head per penalty. A site also runs it, for its local baseline.

    Attributes:
        heads: [penalty, coordinate], in the coordinates of `whitening`.
        curvatures: The mean loss curvature that preconditions each head's next step.
    """

    def __init__(self, moments: FloatArray, gradient: FloatArray, *, uses_float32: bool) -> None:
        """Take the first step, from the packed second moments and the loss gradient at zero."""
        self.whitening = Whitening.from_moments(moments)
        self._ridge = self.whitening.compute_ridge_penalties(PENALTIES)
        self._tolerance = FLOAT32_DECREMENT_TOLERANCE if uses_float32 else DECREMENT_TOLERANCE
        objective_tolerance = FLOAT32_OBJECTIVE_TOLERANCE if uses_float32 else OBJECTIVE_TOLERANCE
        self._optimizers = [LBFGS(objective_tolerance) for _ in PENALTIES]
        # At zero every score is one half, so the loss is log 2 and the curvature one quarter.
        ones, self.heads = np.ones_like(PENALTIES), np.zeros_like(self._ridge)
        gradients = np.outer(ones, gradient @ self.whitening.basis.T)
        self._take_step(ones * np.log(2), gradients, ones / 4)
        self.has_converged = False

    def update_heads(self, average: FloatArray, loss: FloatArray, curvatures: FloatArray) -> None:
        """Take a step. `average` is one preconditioned step away, so it gives the gradient."""
        step = self.heads - average
        gradients = step * self.whitening.compute_hessian_diagonal(self.curvatures, PENALTIES)
        self.has_converged = bool((gradients * step).sum(axis=1).max() < self._tolerance)
        self._take_step(loss, gradients, np.maximum(curvatures, MIN_CURVATURE))

    def _take_step(self, loss: FloatArray, gradients: FloatArray, curvatures: FloatArray) -> None:
        objectives = loss + (self._ridge * self.heads**2).sum(axis=1) / 2
        diagonals = self.whitening.compute_hessian_diagonal(curvatures, PENALTIES)
        rows = zip(self._optimizers, self.heads, objectives, gradients, diagonals, strict=True)
        self.heads = np.stack([LBFGS.compute_next_point(*row) for row in rows])
        self.curvatures: FloatArray = curvatures
