import threading
import time
from concurrent.futures import CancelledError

import pytest

from patchid_simulations.runtime.executor import create_training_executor, raise_if_cancelled

TIMEOUT_SECONDS = 10


def test_interrupt_cancels_runs_in_progress():
    started, cancellations = threading.Event(), []

    def train(_):
        started.set()
        deadline = time.monotonic() + TIMEOUT_SECONDS
        try:
            while time.monotonic() < deadline:
                raise_if_cancelled()
        except CancelledError as error:
            cancellations.append(error)

    with pytest.raises(KeyboardInterrupt), create_training_executor(parallel=True) as map_runs:
        map_runs(train, [0])
        assert started.wait(TIMEOUT_SECONDS)
        raise KeyboardInterrupt
    assert len(cancellations) == 1
