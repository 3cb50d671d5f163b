"""Maps a function over manifest entries in a thread pool, with progress reporting."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cv2
import torch
from tqdm import tqdm

from patchid_client.datasets.entries import ManifestEntry
from patchid_client.imaging.errors import UnusablePhotoError, reject_on_memory_error
from patchid_common.io.console import logger
from patchid_common.resources import get_cpu_count

type EntryFunction[Result] = Callable[[ManifestEntry], Result]

PROGRESS_LOG_INTERVAL_SECONDS = 60
PREFETCH_PER_WORKER = 4
"""Bounds the results that accumulate in memory when the consumer is slow."""


def limit_thread_counts() -> int:
    """Lower torch's and OpenCV's thread counts to the usable CPUs, and return torch's."""
    cpu_count = get_cpu_count()
    if cv2.getNumThreads() > cpu_count:
        cv2.setNumThreads(cpu_count)
    if torch.get_num_threads() > cpu_count:
        torch.set_num_threads(cpu_count)
    return torch.get_num_threads()


def map_in_threads[Result](
    function: EntryFunction[Result],
    entries: Sequence[ManifestEntry],
    progress_title: str | None,
    *,
    worker_count: int,
    threads_per_worker: int,
) -> Iterator[Result | UnusablePhotoError]:
    """Yield each entry's result or rejection, in order.

    torch's and OpenCV's thread counts are set to `threads_per_worker`, and restored afterwards.
    """
    torch_thread_count, opencv_thread_count = torch.get_num_threads(), cv2.getNumThreads()
    cv2.setNumThreads(threads_per_worker)
    executor = ThreadPoolExecutor(
        worker_count, "photo", initializer=torch.set_num_threads, initargs=(threads_per_worker,)
    )
    try:
        results = executor.map(
            partial(catch_rejection, function),
            entries,
            buffersize=PREFETCH_PER_WORKER * worker_count,
        )
        for _ in track_progress(entries, progress_title):
            yield next(results)
    finally:
        executor.shutdown(cancel_futures=True)
        torch.set_num_threads(torch_thread_count)
        cv2.setNumThreads(opencv_thread_count)


def catch_rejection[Result](
    function: EntryFunction[Result], entry: ManifestEntry
) -> Result | UnusablePhotoError:
    """Call `function`, and return an `UnusablePhotoError` instead of raising it."""
    try:
        with reject_on_memory_error():
            return function(entry)
    except UnusablePhotoError as error:
        # A new instance, because the traceback would keep the photo's pixels in memory.
        return UnusablePhotoError(error.code, error.reason, error.option_hint)


def track_progress(entries: Sequence[ManifestEntry], title: str | None) -> Iterator[ManifestEntry]:
    """Yield `entries`. With a `title`, show a progress bar on a terminal, or log periodically."""
    if title and sys.stderr.isatty():
        yield from tqdm(entries, title, unit="photo")
        return
    last_log_time = time.monotonic()
    for completed_count, entry in enumerate(entries):
        if title and time.monotonic() > last_log_time + PROGRESS_LOG_INTERVAL_SECONDS:
            logger.info(f"{title}: {completed_count} of {len(entries)} photos")
            last_log_time = time.monotonic()
        yield entry
