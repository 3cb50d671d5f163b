"""The Python API of PatchID. Each name is imported on first use, so `import patchid` is fast.

Import it before Flower: it disables Flower's telemetry and update check.
"""

import ast
from functools import cache
from pathlib import Path
from pkgutil import resolve_name

from patchid_common.installation import Extra, get_release, is_installed, require_extra


@cache
def _read_exports() -> dict[str, str]:
    """Map each public name to its module, from the imports in `__init__.pyi`."""
    stub = ast.parse(Path(__file__).with_suffix(".pyi").read_bytes())
    return {
        alias.name: statement.module
        for statement in stub.body
        if isinstance(statement, ast.ImportFrom) and statement.module
        for alias in statement.names
        if alias.asname  # In a stub, only `import name as name` is an export.
    }


def _get_required_extra(module_name: str) -> Extra | None:
    """Return the extra that importing `module_name` requires. Only `flwr run` requires Ray."""
    return "client" if module_name.startswith(("patchid_client", "patchid_simulations")) else None


__all__ = sorted(_read_exports())


def __getattr__(name: str) -> object:
    if name == "__version__":
        return get_release()
    if name not in __all__:
        raise AttributeError(f"module 'patchid' has no attribute {name!r}")
    module_name = _read_exports()[name]
    require_extra(f"patchid.{name}", _get_required_extra(module_name))
    return resolve_name(f"{module_name}:{name}")


def __dir__() -> list[str]:
    """Omit the names whose extra is not installed, because `help` imports every listed name."""
    exports = _read_exports()
    return [name for name in __all__ if is_installed(_get_required_extra(exports[name]))]
