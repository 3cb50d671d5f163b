"""Maps a function over manifest entries on an existing Ray cluster.

Photos are sent as bytes, so the nodes need no shared file system.
"""

import logging
import os
import pickle
import socket
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import cv2
import torch

from patchid_client.datasets.entries import ManifestEntry
from patchid_client.imaging.errors import UnusablePhotoError
from patchid_client.preprocessing.workers import EntryFunction, catch_rejection, track_progress
from patchid_common.errors import PatchIDError
from patchid_common.installation import get_release
from patchid_common.protocol.federation_file import parse_address

MAX_REMOTE_FILE_BYTES = 200 * 10**6
"""Larger files, and directories of patches, are processed locally."""
MAX_PENDING_TASKS_PER_CORE, MAX_PENDING_BYTES = 3, 10**9
"""Limits on photos in flight. Beyond them, Ray would spill photos to disk."""
MAX_TASK_RETRIES = 3
RETRY_DELAY_SECONDS = 1
"""Gives a node time to release the memory of a killed worker."""
CONNECT_TIMEOUT_SECONDS = 10
NO_WORKER_TIMEOUT_SECONDS = 60
"""How long to wait for a new worker after the cluster has lost its last one."""


class _WorkerLostError(Exception):
    """A task's worker or node died, or its result was lost with the node."""


class _PendingTask(NamedTuple):
    entry: ManifestEntry
    result_ref: Any
    """The Ray object reference, or None if the entry is to be processed locally."""
    size_bytes: int


def map_on_cluster[Result](
    address: str,
    create_worker: Callable[[], EntryFunction[Result]],
    entries: Sequence[ManifestEntry],
    progress_title: str | None,
) -> Iterator[Result | UnusablePhotoError]:
    """Yield each entry's result or rejection, in order. The tasks of a lost worker are retried.

    Args:
        create_worker: A picklable factory, which is called once per worker process.

    Raises:
        PatchIDError: If the cluster is unreachable, rejects the token, has no workers or runs
            another release.
    """
    with _connect_to_cluster(address) as ray:
        if not (core_count := int(ray.cluster_resources().get("CPU", 0))):
            raise PatchIDError(
                f"The Ray cluster at {address} has no workers. Add a worker node.",
                code="cluster-no-workers",
            )
        pickled_factory = pickle.dumps(create_worker)
        factory_ref = ray.put(pickled_factory)
        # With any other max_retries, Ray retries a task that its memory monitor kills forever.
        remote_function = ray.remote(num_cpus=1, max_retries=0)(_run_remote_task)

        def submit_task(entry: ManifestEntry) -> _PendingTask:
            if (content := _read_content(entry)) is None:
                return _PendingTask(entry, None, 0)
            remote_entry = replace(entry, content=content)
            result_ref = remote_function.remote(get_release(), factory_ref, remote_entry)
            return _PendingTask(entry, result_ref, len(content))

        unsubmitted, pending = deque(entries), deque[_PendingTask]()
        for _ in track_progress(entries, progress_title):
            while (
                unsubmitted
                and len(pending) < MAX_PENDING_TASKS_PER_CORE * core_count
                and sum(task.size_bytes for task in pending) <= MAX_PENDING_BYTES
            ):
                pending.append(submit_task(unsubmitted.popleft()))
            task = pending.popleft()
            if task.result_ref is None:
                yield catch_rejection(_load_worker(pickled_factory), task.entry)
            else:
                yield _retry_until_complete(ray, task, submit_task)


@contextmanager
def _connect_to_cluster(address: str) -> Iterator[Any]:
    """Yield the `ray` module, connected to `address` unless the host application has connected."""
    if not find_spec("ray"):
        raise PatchIDError(
            '--ray requires the cluster extra. Run: pip install -c constraints.txt ".[cluster]"',
            code="extra-missing",
        )
    # ray.init starts a new cluster for some addresses, and retries an unreachable one for minutes.
    try:
        if address != "auto":
            endpoint = parse_address(address.removeprefix("ray://"))
            socket.create_connection(endpoint, CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise PatchIDError(
            f"No Ray cluster is reachable at {address} ({error}). Check the --ray address.",
            code="cluster-unreachable",
        ) from None
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    if ray.is_initialized():
        yield ray
        return
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        # For a wrong token, Ray keeps only the text of the AuthenticationError's traceback.
        if "AuthenticationError" in "".join(traceback.format_exception(error)):
            raise PatchIDError(
                f"Authentication with the Ray cluster at {address} failed. Set RAY_AUTH_MODE="
                "token, and RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH to the cluster's token.",
                code="cluster-authentication-failed",
            ) from None
        cause = str(error).strip().partition("\n")[0]
        raise PatchIDError(
            f"Cannot connect to the Ray cluster at {address}: {cause}", code="cluster-unreachable"
        ) from None
    try:
        yield ray
    finally:
        ray.shutdown()


def _read_content(entry: ManifestEntry) -> bytes | None:
    """Read the bytes to send. None leaves the entry, and any read error, to local processing."""
    with suppress(OSError):
        if entry.path.is_file() and entry.path.stat().st_size <= MAX_REMOTE_FILE_BYTES:
            return entry.path.read_bytes()
    return entry.content


def _retry_until_complete(
    ray: Any, task: _PendingTask, submit_task: Callable[[ManifestEntry], _PendingTask]
) -> Any:
    """Return the task's result, or a rejection if its worker is lost in every attempt."""
    for attempt_index in range(MAX_TASK_RETRIES + 1):
        if attempt_index:
            time.sleep(RETRY_DELAY_SECONDS)
            task = submit_task(task.entry)
        if task.result_ref is None:
            return UnusablePhotoError("unreadable", "The file can no longer be read. Restore it.")
        with suppress(_WorkerLostError):
            return _wait_for_result(ray, task.result_ref)
    return UnusablePhotoError(
        "too-large",
        f"The worker crashed or ran out of memory in all {MAX_TASK_RETRIES + 1} attempts to "
        "process the image. Give the workers more memory.",
    )


def _wait_for_result(ray: Any, result_ref: Any) -> Any:
    deadline = time.monotonic() + NO_WORKER_TIMEOUT_SECONDS
    while not ray.wait([result_ref], timeout=1)[0]:
        if ray.cluster_resources().get("CPU"):
            deadline = time.monotonic() + NO_WORKER_TIMEOUT_SECONDS
        elif time.monotonic() > deadline:
            raise PatchIDError(
                f"The Ray cluster has had no workers for {NO_WORKER_TIMEOUT_SECONDS} s. "
                "Add a worker node and run the command again.",
                code="cluster-no-workers",
            )
    try:
        return ray.get(result_ref)
    except (
        ray.exceptions.WorkerCrashedError,
        ray.exceptions.OutOfMemoryError,
        ray.exceptions.NodeDiedError,
        ray.exceptions.LocalRayletDiedError,
        ray.exceptions.ObjectLostError,
    ):
        raise _WorkerLostError from None
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", error)
        if isinstance(cause, PatchIDError):
            raise PatchIDError(f"On a cluster node: {cause}", code=cause.code) from None
        last_line = str(cause).strip().rpartition("\n")[2]
        raise PatchIDError(
            f"A cluster task failed ({last_line}). "
            f"Check that every node has PatchID {get_release()} installed.",
            code="cluster-failed",
        ) from None


def _run_remote_task(driver_release: str, pickled_factory: bytes, entry: ManifestEntry) -> object:
    """Process one entry in a worker process, which is allocated one core."""
    if driver_release != get_release():
        raise PatchIDError(
            f"PatchID {get_release()} is installed, but {driver_release} is required. Install it.",
            code="cluster-version-mismatch",
        )
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    return catch_rejection(_load_worker(pickled_factory), entry)


@lru_cache(maxsize=1)
def _load_worker(pickled_factory: bytes) -> EntryFunction[Any]:
    worker: EntryFunction[Any] = pickle.loads(pickled_factory)()
    return worker
