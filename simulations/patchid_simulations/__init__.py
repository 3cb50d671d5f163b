"""Simulated federations, baseline comparisons, the paper's experiments and synthetic data."""

import patchid_common  # noqa: F401  (disables Flower's telemetry and update checks)
