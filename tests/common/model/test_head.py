import numpy as np
import pytest

from patchid_common.metrics.scores import sigmoid
from patchid_common.model import head


def test_float32_moments_preserve_small_variance_with_large_mean():
    features = np.random.default_rng(0).normal(size=(500, 3)) * [1, 0.01, 0] + 100
    features = features.astype(np.float32)
    moments = head.compute_second_moments(features, np.full(500, 1 / 500))
    variances = np.diag(moments)[:-1] - moments[-1, :-1] ** 2
    assert variances == pytest.approx(features.var(axis=0, dtype=float), rel=1e-3, abs=1e-7)


def test_sigmoid_and_loss_are_accurate_for_extreme_logits():
    logits = np.array([[-800.0, -40, 0, 40, 800]])
    assert sigmoid(logits)[0] == pytest.approx([0, np.exp(-40), 0.5, 1, 1], rel=1e-12, abs=0)
    batch = head.WeightedBatch(np.empty(0), np.zeros(5, bool), np.eye(5))
    expected = [0, np.exp(-40), np.log(2), 40, 800]
    assert head.compute_loss(logits, batch)[0] == pytest.approx(expected, rel=1e-12, abs=0)
