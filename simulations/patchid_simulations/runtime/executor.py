"""Runs independent training runs concurrently, since a single run uses about one CPU core."""

import random
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Protocol

from threadpoolctl import threadpool_limits

from patchid_common.resources import compute_worker_count

MAX_CONCURRENT_RUNS = 4
"""Each run keeps its features in memory, and more threads would only contend for the GIL."""
MEMORY_PER_RUN_BYTES = 10**9

_thread_state = threading.local()


class MapFunction(Protocol):
    """A `map` that may call `function` eagerly, or only when its result is consumed."""

    def __call__[T, R](self, function: Callable[[T], R], items: Iterable[T], /) -> Iterator[R]: ...


@contextmanager
def create_training_executor(*, parallel: bool) -> Iterator[MapFunction]:
    """Yield a thread pool's `map` if `parallel` is set, otherwise the built-in `map`.

    Runs that are still in progress when the context exits are cancelled at their next message.
    """
    if not parallel:
        yield map
        return
    cancel_event, random_state = threading.Event(), random.getstate()
    pool = ThreadPoolExecutor(
        max_workers=compute_worker_count(MAX_CONCURRENT_RUNS, MEMORY_PER_RUN_BYTES),
        thread_name_prefix="training",
        initializer=setattr,
        initargs=(_thread_state, "cancel_event", cancel_event),
    )
    with threadpool_limits(1):
        try:
            yield pool.map
        finally:
            cancel_event.set()
            pool.shutdown(cancel_futures=True)
            # Each run seeds the global generator for Flower and restores it afterwards, so
            # concurrent runs can restore each other's seeded state.
            random.setstate(random_state)


def raise_if_cancelled() -> None:
    """Raise `CancelledError` if the executor that owns the current thread is shutting down."""
    cancel_event = getattr(_thread_state, "cancel_event", None)
    if cancel_event and cancel_event.is_set():
        raise CancelledError
