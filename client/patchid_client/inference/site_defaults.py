"""The model and the zones that scoring takes from a site directory."""

import os
from pathlib import Path

from patchid_client.datasets.zones import Zone
from patchid_client.feature_store.reader import is_store
from patchid_client.feature_store.zones import read_store_zones
from patchid_client.node.policy import POLICY_FILE, resolve_store_directory
from patchid_client.node.runs import RunRegistry
from patchid_common.io.console import logger
from patchid_common.model.model_file import BEST_MODEL_FILE
from patchid_common.protocol.federation_file import FEDERATION_FILE

_MAX_MODEL_DEPTH = 3
"""A site's models are at most this far below its directory: `runs/N/FILE`."""


def resolve_model_path(model_path: str | os.PathLike[str]) -> Path:
    """Return the best model of a site directory. Any other path only has its `~` expanded."""
    path = Path(os.path.expanduser(model_path))  # noqa: PTH111
    return RunRegistry(path).latest / BEST_MODEL_FILE if (path / POLICY_FILE).is_file() else path


def read_site_zones(model_path: str | os.PathLike[str]) -> list[Zone]:
    """Read the zones of the site whose directory contains the model, if there is one."""
    path = resolve_model_path(model_path)
    # A link may lead into a site, and a site's `runs` may be a link that leads out of it.
    paths = path.resolve(), Path(os.path.abspath(path))  # noqa: PTH100
    for directory in (parent for form in paths for parent in form.parents[:_MAX_MODEL_DEPTH]):
        # Another application's directory may also have a file named `POLICY_FILE`.
        if not all((directory / name).is_file() for name in (POLICY_FILE, FEDERATION_FILE)):
            continue
        if is_store(store_directory := resolve_store_directory(directory)):
            return read_store_zones(store_directory) or []
        logger.warning(
            f"The site's store {store_directory} is inaccessible, so its zones are not applied. If "
            "it has any, pass --zones."
        )
        break
    return []
