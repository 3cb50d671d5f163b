"""The ServerApp, its algorithms and reporting. It receives only aggregates, and needs no torch."""

import patchid_common  # noqa: F401  (sets the environment variables for offline operation)
