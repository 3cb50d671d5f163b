"""Locates a backbone's pinned weights, in a local directory or on the Hugging Face Hub."""

import hashlib
import os
from pathlib import Path

from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

from patchid_common.config.recipe import BackboneWeights
from patchid_common.errors import PatchIDError

MAX_HUB_TIMEOUT_SECONDS = 24 * 3600
_WEIGHTS_FILE = "model.safetensors"

# Environments set these to a huge value to mean "no timeout", but the hub's HTTP client passes them
# to epoll, which raises OverflowError above 24 days.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_HUB_TIMEOUT_SECONDS)
constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_HUB_TIMEOUT_SECONDS)


def resolve_weights_directory(weights_directory: Path | None) -> Path | None:
    """Return `weights_directory`, or else the directory in `PATCHID_WEIGHTS`, if that is set."""
    directory = weights_directory or os.environ.get("PATCHID_WEIGHTS")
    return Path(directory) if directory else None


def locate_weights(weights: BackboneWeights, weights_directory: Path | None) -> Path:
    """Find the file whose SHA-256 is `weights.sha256`.

    The network is used only if no weights directory is configured and the file is not cached.

    Raises:
        PatchIDError: If the file is missing, corrupt or cannot be downloaded.
    """
    if directory := resolve_weights_directory(weights_directory):
        for path in sorted(directory.rglob("*.safetensors")):
            if compute_sha256(path) == weights.sha256:
                return path
        raise PatchIDError(
            f"{directory} does not contain the weights of {weights.timm_name}. "
            f"Download {_get_download_url(weights.timm_name, weights.revision)} into it.",
            code="weights-not-found",
        )
    path = download_weights(weights.timm_name, weights.revision)
    if compute_sha256(path) != weights.sha256:
        raise PatchIDError(
            f"The cached weights {path} do not match their pinned SHA-256. "
            "Delete the file and run the command again.",
            code="weights-corrupt",
        )
    return path


def download_weights(timm_name: str, revision: str) -> Path:
    """Download a weights file unless it is cached. Its parent directory's name is the commit hash.

    Raises:
        PatchIDError: If the download fails.
    """
    repository = f"timm/{timm_name}"
    cached_path = try_to_load_from_cache(repository, _WEIGHTS_FILE, revision=revision)
    if isinstance(cached_path, str):
        return Path(cached_path)
    try:
        return Path(hf_hub_download(repository, _WEIGHTS_FILE, revision=revision))
    except Exception as error:  # Proxy failures raise exception types from several libraries.
        cause = " ".join(str(error.__cause__ or error).split()) or type(error).__name__
        raise PatchIDError(
            f"The weights of {repository} are not cached, and the download failed ({cause:.120}). "
            "Check the connection and the proxy settings, or download "
            f"{_get_download_url(timm_name, revision)} into a directory and set --weights or "
            "PATCHID_WEIGHTS to it.",
            code="weights-download-failed",
        ) from None


def compute_sha256(path: Path) -> str:
    """Compute a file's SHA-256 as a hexadecimal string."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _get_download_url(timm_name: str, revision: str) -> str:
    return f"https://huggingface.co/timm/{timm_name}/resolve/{revision}/{_WEIGHTS_FILE}"
