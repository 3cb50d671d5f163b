"""The installed release and its optional dependencies (extras)."""

from functools import cache
from importlib.util import find_spec
from typing import Literal

from patchid_common.errors import PatchIDError

type Extra = Literal["client", "simulation"]

_MARKER_MODULES: dict[Extra, tuple[str, ...]] = {
    "client": ("timm", "rapidocr", "pillow_heif"),
    "simulation": ("ray", "psutil"),
}


@cache
def get_release() -> str:
    """Return the installed version of PatchID."""
    from importlib.metadata import version  # Importing it doubles the CLI's start-up time.

    return version("patchid")


def is_installed(extra: Extra | None) -> bool:
    """Return whether `extra` is installed, without importing it. None is the base installation."""
    return extra is None or all(map(find_spec, _MARKER_MODULES[extra]))


def require_extra(feature_name: str, extra: Extra | None) -> None:
    """Check for an extra before an import that would fail without it.

    Raises:
        PatchIDError: If `extra` is not installed. The message gives the install command.
    """
    if not is_installed(extra):
        raise PatchIDError(
            f"`{feature_name}` requires the {extra} extra. "
            f'In your PatchID checkout, run: pip install -c constraints.txt ".[{extra}]"',
            code="extra-missing",
        )
