"""Three deployed sites of this checkout or of release 0.2.0, as a deviating server sees them.

The sites have real directories, keys, ledgers and the default policy, and run in a child process
with that version's code. The server sees only the sum of their masked replies, or a rejection.
"""

import json
import os
import pickle
import secrets
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load

from patchid_client.feature_store.reader import PhotoRecord, Store, StoredPhoto
from patchid_client.feature_store.schema import connect_database
from patchid_client.feature_store.writer import open_store_writer
from patchid_common.arrays import FloatArray
from patchid_common.protocol.federation_file import FederationFile
from patchid_common.protocol.messages import serialize_arrays

SITE_NAMES = ("bank", "lab", "exchange")
_WORKER = """
import contextlib, pickle, sys
from pathlib import Path
{imports}
output, sys.stdout = sys.stdout.buffer, sys.stderr
while True:
    action, *arguments = pickle.load(sys.stdin.buffer)
    try:
        with contextlib.redirect_stdout(None):
            result = main(arguments) if action == "command" else handle(*arguments)
    except Exception as error:
        result = getattr(error, "code", str(error))
    pickle.dump(result, output)
    output.flush()
"""
_CURRENT_IMPORTS = """
from patchid.cli import main
from patchid_client.node.request_handler import RequestHandler, SerializedRequest, SiteDirectory
handle = lambda path, *r: RequestHandler(SiteDirectory(Path(path))).handle(SerializedRequest(*r))
"""
_RELEASE_IMPORTS = """
from patchid_common.cli import main
from patchid_client.node.membership import Membership, Question
handle = lambda path, *request: Membership(Path(path)).respond(Question(*request))
"""
_RELEASE_HEADER_KEYS = {
    "request_type": "request",
    "training_id": "training",
    "roster_fingerprint": "roster",
    "config": "plan",
}
_STORE_DOWNGRADE = """
ALTER TABLE photos RENAME COLUMN labels_since TO cardholder_since;
PRAGMA user_version = 3;
"""
_COUNT_ARRAYS = {"photos", "documents", "patches", "group_sums", "photo_counts"}


class RejectedError(Exception):
    """A site rejected a request."""


class DeployedSites:
    """A federation of three sites.

    Args:
        directory: An empty directory for the stores and site directories.
        store: The source of the features.
        partitions: Each site's photos, possibly relabelled.
        release: A checkout of release 0.2.0, or None for this checkout.
    """

    def __init__(
        self,
        directory: Path,
        store: Store,
        partitions: Sequence[Sequence[StoredPhoto]],
        release: Path | None,
    ) -> None:
        self.is_release, self.directory = release is not None, directory
        self._source = store
        environment = dict(os.environ)
        if release:
            packages = (release / name for name in ("common", "client", "server", "simulations"))
            environment["PYTHONPATH"] = os.pathsep.join(map(str, packages))
        script = _WORKER.format(imports=_RELEASE_IMPORTS if release else _CURRENT_IMPORTS)
        self._worker = subprocess.Popen(
            [sys.executable, "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
        )
        self.run_command("server", "init", server := directory / "server", "--address", "a:1")
        path = server / "federation.toml"
        FederationFile.load(path).model_copy(update={"recipe": store.recipe}).save(path)
        for name, photos in zip(SITE_NAMES, partitions, strict=True):
            self.write_store(name, photos)
            self.run_command("client", "init", directory / name, path, directory / f"{name}-store")
            self.run_command("server", "enrol", server, directory / name / "public-key.txt")
        for name in SITE_NAMES:
            self.run_command("client", "accept", directory / name, path)
        self.federation = FederationFile.load(path)
        self._header: dict[str, Any] = {}
        self.config: dict[str, Any] = {}

    def close(self) -> None:
        self._worker.kill()
        self._worker.wait()

    def write_store(self, name: str, photos: Sequence[StoredPhoto]) -> None:
        """Make the store of the site `name` contain `photos`, in a format that the site reads."""
        directory = self.directory / f"{name}-store"
        if self.is_release and directory.exists():
            shutil.rmtree(directory)
        _write_store(self._source, photos, directory)
        if self.is_release:
            with connect_database(directory) as database:
                database.executescript(_STORE_DOWNGRADE)

    def run_command(self, *arguments: object) -> None:
        if self._call_worker("command", *map(str, arguments)) != 0:
            raise RuntimeError(f"patchid {arguments} failed")

    def start_training(self, step: str, round_count: int, **config: Any) -> None:
        """Announce a training and run its first round. `config` overrides the training config."""
        self._header = {
            "training_id": secrets.token_hex(16),
            "round": 0,
            "roster_fingerprint": self.federation.fingerprint,
            "schedule": {"step": step, "rounds": round_count},
        }
        self.config = {
            "recipe": self.federation.recipe.model_dump(mode="json"),
            "species": self.federation.species,
            "split": self.federation.split.model_dump(),
            "copies": True,
        } | config
        if "privacy" in config:
            self.send_request("query.consent")
        else:
            photo_counts = self.send_request("query.census")["photos"][0, 0]
            self.config.setdefault("photos", photo_counts.astype(int).tolist())

    def send_request(
        self, request_type: str, noise_multiplier: float | None = None, **arrays: FloatArray
    ) -> dict[str, Any]:
        """Run one round, and return the decoded sum of the replies."""
        self._header["round"] += 1
        header = self._header | {"request_type": request_type, "config": self.config}
        header["noise_multiplier"] = noise_multiplier
        if self.is_release:
            header = {_RELEASE_HEADER_KEYS.get(key, key): value for key, value in header.items()}
        request = json.dumps(header), serialize_arrays(arrays)
        replies = []
        for name in SITE_NAMES:
            reply = self._call_worker("request", str(self.directory / name), *request)
            if not isinstance(reply, bytes):
                raise RejectedError(reply)
            replies.append(load(reply))
        return _decode_sum(replies)

    def _call_worker(self, *message: object) -> object:
        assert self._worker.stdin and self._worker.stdout
        pickle.dump(message, self._worker.stdin)
        self._worker.stdin.flush()
        return pickle.load(self._worker.stdout)


def _write_store(source: Store, photos: Sequence[StoredPhoto], directory: Path) -> None:
    """Create a store of `photos`, or update an existing one to them."""
    views_by_photo = source.read_views(photos, include_augmentations=True)
    with open_store_writer(directory, source.recipe, directory) as writer:
        stored_keys = {record.key for record in writer.list_records()}
        for photo, (original, *views) in zip(photos, views_by_photo, strict=True):
            if photo.key not in stored_keys:
                writer.add_features(photo.key, original.features, photo.metadata, views)
        writer.commit_index(directory, [PhotoRecord(p.key, p.key, p.labels) for p in photos])


def _decode_sum(replies: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    totals = {}
    for name in replies[0]:
        total = np.sum([reply[name] for reply in replies], axis=0).view(np.int64)
        fractional_bits = 16 if name in _COUNT_ARRAYS else 24 if name == "products" else 40
        totals[name] = total if name == "steps" else total / 2.0**fractional_bits
    return totals
