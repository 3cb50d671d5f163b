"""Writes the Flower app that `patchid simulate` runs, and verifies the one of `flwr run .`."""

import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from patchid_common.errors import PatchIDError
from patchid_common.flower_compat import render_project_file
from patchid_simulations.runtime.settings import SimulationSettings

APP_COMPONENTS = {
    "serverapp": "patchid_simulations.server_app:app",
    "clientapp": "patchid_simulations.client_app:app",
}
PACKAGE_PATHS = (
    "common/patchid_common",
    "client/patchid_client",
    "server/patchid_server",
    "simulations/patchid_simulations",
)


def write_app_directory(app_directory: Path, settings: SimulationSettings) -> None:
    """Write a Flower app that only references the installed code, so it needs no checkout."""
    run_config = settings.model_dump(mode="json", exclude_none=True)
    app_directory.mkdir()
    (app_directory / "pyproject.toml").write_bytes(render_project_file(APP_COMPONENTS, run_config))


@cache
def require_bundle_matches_installation() -> None:
    """Verify that `flwr run .` runs the checkout's code, and not another installed version.

    Flower unpacks the bundle into a directory on `sys.path`. A bundle without PatchID's source
    files, such as that of `patchid simulate`, has nothing to compare.

    Raises:
        PatchIDError: If a bundled source file differs from the imported one or is not installed.
    """
    for package_path in PACKAGE_PATHS:
        spec = find_spec(Path(package_path).name)
        assert spec and spec.origin
        installed_directory = Path(spec.origin).parent
        for bundled_directory in (Path(entry, package_path) for entry in sys.path if entry):
            for bundled in bundled_directory.rglob("*.py"):
                relative_path = bundled.relative_to(bundled_directory)
                installed = installed_directory / relative_path
                if not installed.is_file() or installed.read_bytes() != bundled.read_bytes():
                    raise PatchIDError(
                        f"The checkout's {package_path}/{relative_path} differs from the installed "
                        f"{installed}, so this run would ignore the edit. In the checkout, run: "
                        'pip install -e ".[simulation]". Then stop any SuperLink that was started '
                        "from another environment.",
                        code="bundle-mismatch",
                    )
