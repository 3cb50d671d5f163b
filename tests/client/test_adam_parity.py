"""Compares the NumPy Adam with torch's. It imports torch, so it is outside the light suite."""

import numpy as np
import pytest
import torch

from patchid_client.training.adam import Adam
from patchid_client.training.state import ClientState
from patchid_common.model.head import WeightedBatch


def test_adam_matches_torch():
    generator = np.random.default_rng(0)
    features, is_attack = generator.normal(size=(32, 5)), generator.random(32) < 0.5
    batch = WeightedBatch(features, is_attack, np.ones(32) / 32)
    weights = torch.zeros(6, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.Adam([weights], lr=1.5e-4, betas=(0.9, 0.999))
    heads, state = np.zeros((1, 6)), ClientState()
    for _ in range(40):
        heads = Adam(state, heads.shape).train_epochs(heads, batch, generator)
        optimizer.zero_grad()
        scores = torch.sigmoid(torch.tensor(features) @ weights[:-1] + weights[-1])
        torch.nn.BCELoss()(scores, torch.tensor(is_attack).double()).backward()
        optimizer.step()
    assert heads[0] == pytest.approx(weights.detach().numpy(), abs=1e-9)
