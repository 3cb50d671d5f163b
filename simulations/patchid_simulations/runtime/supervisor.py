"""Runs a command, and kills it and all its descendants when standard input closes.

    python -m patchid_simulations.runtime.supervisor TEMPORARY_DIRECTORY COMMAND...

Flower and Ray start their children in new sessions, which a process-group signal does not reach.
The pipe closes however the parent terminates, including by SIGKILL, so one code path handles all
cleanup. TEMPORARY_DIRECTORY is removed last.
"""

import os
import shutil
import subprocess
import sys
import threading
from contextlib import suppress

import psutil

POLL_INTERVAL_SECONDS = 0.2
KILL_TIMEOUT_SECONDS = 2


def supervise_command(temporary_directory: str, command: list[str]) -> None:
    """Run `command` until it exits or standard input closes, then clean up."""
    stdin_reader = threading.Thread(target=os.read, args=(0, 1), daemon=True)
    stdin_reader.start()
    descendants: set[psutil.Process] = set()
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        # Record descendants continuously, because an orphan can no longer be traced to its parent.
        while stdin_reader.is_alive() and child.poll() is None:
            descendants.update(psutil.Process().children(recursive=True))
            stdin_reader.join(POLL_INTERVAL_SECONDS)
    finally:
        _kill_descendants(descendants)
        shutil.rmtree(temporary_directory, ignore_errors=True)


def _kill_descendants(known_descendants: set[psutil.Process]) -> None:
    """Kill all descendants. Each is suspended before its children are listed, so none can fork."""
    suspended: set[psutil.Process] = set()
    descendants = known_descendants | set(psutil.Process().children())
    while running := descendants - suspended:
        suspended |= running
        for process in running:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
                descendants.update(process.children())
    for process in suspended:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(suspended, timeout=KILL_TIMEOUT_SECONDS)


if __name__ == "__main__":
    supervise_command(sys.argv[1], sys.argv[2:])
