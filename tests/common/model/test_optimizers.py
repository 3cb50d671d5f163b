import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit, log_expit

from patchid_common.model import head
from patchid_common.model.optimizers import HISTORY_SIZE, LBFGS, PENALTIES, WhitenedLBFGS


def run_lbfgs(evaluate, initial_point, iteration_count):
    """Minimize `evaluate(point) -> (objective, gradient)`, from an identity initial Hessian."""
    optimizer, point = LBFGS(), initial_point
    for _ in range(iteration_count):
        point = optimizer.compute_next_point(point, *evaluate(point), np.ones_like(point))
    return point


def take_step(optimizer, point, objective, gradient):
    point, gradient = np.array(point, float), np.array(gradient, float)
    return optimizer.compute_next_point(point, objective, gradient, np.ones_like(point))


def minimize_with_scipy(evaluate, dimension):
    return minimize(evaluate, np.zeros(dimension), jac=True, method="BFGS", tol=1e-11).x


def create_logistic_objective(features, is_attack, penalty):
    """Return the mean logistic loss with an L2 penalty. The last coordinate is the free bias."""
    design, signs = np.column_stack([features, np.ones(len(features))]), 2 * is_attack - 1

    def evaluate(point):
        margins, ridge = signs * (design @ point), penalty * np.append(point[:-1], 0)
        gradient = -(signs * expit(-margins)) @ design / len(design)
        return -log_expit(margins).mean() + ridge @ point / 2, gradient + ridge

    return evaluate


@pytest.fixture
def batch():
    generator, is_attack = np.random.default_rng(0), np.arange(400) % 2 == 1
    latent = generator.normal(size=(400, 6)) + 0.5 * is_attack[:, None]
    features = latent @ generator.normal(size=(6, 6)) + 3
    return head.WeightedBatch(features, is_attack, np.full(400, 1 / 400))


def test_first_step_is_exact_for_diagonal_quadratic():
    diagonal, optimum = np.array([0.01, 1, 100]), np.array([3.0, -2, 1])
    objective, gradient = diagonal @ optimum**2 / 2, -diagonal * optimum
    point = LBFGS().compute_next_point(np.zeros(3), objective, gradient, diagonal)
    assert point == pytest.approx(optimum, abs=1e-12)


@pytest.mark.parametrize("dimension", [2, 10, 2 * HISTORY_SIZE])
def test_lbfgs_converges_to_optimum_of_ill_conditioned_quadratic(dimension):
    generator = np.random.default_rng(0)
    rotation = np.linalg.qr(generator.normal(size=(dimension, dimension))).Q
    hessian = rotation * np.geomspace(0.05, 20, dimension) @ rotation.T
    optimum = generator.normal(size=dimension)

    def evaluate(point):
        gradient = hessian @ (point - optimum)
        return gradient @ (point - optimum) / 2, gradient

    assert run_lbfgs(evaluate, np.zeros(dimension), 500) == pytest.approx(optimum, abs=1e-5)


def test_lbfgs_matches_scipy_on_logistic_loss(batch):
    evaluate = create_logistic_objective(batch.features, batch.attack, penalty=0.01)
    expected = minimize_with_scipy(evaluate, 7)
    assert run_lbfgs(evaluate, np.zeros(7), 100) == pytest.approx(expected, abs=1e-5)


def test_backtracking_halves_step_until_objective_decreases():
    optimizer = LBFGS()
    assert take_step(optimizer, [0], 1, [-8]) == [8]
    assert take_step(optimizer, [8], 49, [14]) == [4]
    assert take_step(optimizer, [4], 9, [6]) == [2]
    # The secant uses the accepted points 0 and 2 only, which gives a curvature of 3.
    assert take_step(optimizer, [2], 0.5, [-2]) == pytest.approx([2 + 2 / 3])


@pytest.mark.parametrize(("increase", "expected"), [(0.9e-7, 2), (1.1e-7, 0.5)])
def test_backtracking_ignores_increase_within_tolerance(increase, expected):
    optimizer = LBFGS(objective_tolerance=1e-7)
    assert take_step(optimizer, [0], 1, [-1]) == [1]
    assert take_step(optimizer, [1], 1 + increase, [-0.5]) == [expected]


@pytest.mark.parametrize("gradient", [-3, -1], ids=["negative-curvature", "zero-curvature"])
def test_pair_that_violates_curvature_condition_is_skipped(gradient):
    optimizer = LBFGS()
    take_step(optimizer, [0], 1, [-1])
    # With an empty history, the step is one of gradient descent.
    assert take_step(optimizer, [1], 0, [gradient]) == [1 - gradient]


def test_whitened_lbfgs_converges_to_optimum_for_each_penalty(batch):
    moments = head.compute_second_moments(batch.features, batch.weights)
    initial_gradient = head.compute_gradient(np.zeros((1, len(batch.weights))), batch)
    optimizer = WhitenedLBFGS(
        head.pack_upper_triangle(moments), initial_gradient, uses_float32=False
    )
    whitening = optimizer.whitening
    for _ in range(50):
        logits = head.compute_logits(optimizer.heads @ whitening.basis, batch.features)
        gradients = head.compute_gradient(logits, batch) @ whitening.basis.T
        gradients += whitening.compute_ridge_penalties(PENALTIES) * optimizer.heads
        step = gradients / whitening.compute_hessian_diagonal(optimizer.curvatures, PENALTIES)
        curvatures = head.compute_curvature(logits, batch).sum(axis=1)
        optimizer.update_heads(optimizer.heads - step, head.compute_loss(logits, batch), curvatures)
        if optimizer.has_converged:
            break
    assert optimizer.has_converged

    standardized = (batch.features - batch.features.mean(axis=0)) / batch.features.std(axis=0)
    for actual, penalty in zip(logits, PENALTIES, strict=True):
        point = minimize_with_scipy(
            create_logistic_objective(standardized, batch.attack, penalty), 7
        )
        assert actual == pytest.approx(standardized @ point[:-1] + point[-1], abs=1e-5)
