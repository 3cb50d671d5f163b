"""The site's code: all processing of ID photos, and the ClientApp that trains on their features."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from patchid_common.errors import PatchIDError

if TYPE_CHECKING:
    from patchid_client.inference.detector import Detector
    from patchid_common.model.verdict import Result

__all__ = ["Detector", "PatchIDError", "Result"]

_LAZY_MODULES = {
    "Detector": "patchid_client.inference.detector",
    "Result": "patchid_common.model.verdict",
}


def __getattr__(name: str) -> object:
    """Import on first use: `Detector` requires torch, which the ClientApp must not load."""
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return resolve_name(f"{_LAZY_MODULES[name]}:{name}")
