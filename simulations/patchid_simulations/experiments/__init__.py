"""Compares federated training with baselines that require pooled data."""
