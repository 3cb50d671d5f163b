"""Code shared by all components: configuration, metrics, the model, privacy and the protocol."""

import os

from patchid_common.resources import get_cpu_count

# Disable telemetry and update checks in dependencies. They read these variables at import time,
# so every PatchID package imports this package first.
os.environ.update(
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    ORT_DISABLE_TELEMETRY="1",
)

# OpenMP, OpenBLAS and MKL size their pools by the host's CPUs, and ignore a CPU quota.
if get_cpu_count() < (os.cpu_count() or 1):
    os.environ.setdefault("OMP_NUM_THREADS", str(get_cpu_count()))
