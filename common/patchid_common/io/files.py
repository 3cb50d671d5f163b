"""Atomic writes, file locks, and checks that protect existing files from being overwritten."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from patchid_common.errors import PatchIDError

_WIPE_CHUNK_BYTES = 2**20


def write_atomically(path: Path, content: bytes) -> None:
    """Write a file with mode 0600. After a crash, `path` has either its old or its new content."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as temporary_directory:
        temporary_path = Path(temporary_directory, path.name)
        temporary_path.touch(mode=0o600)
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    # The rename is durable only after the parent directory is synced too.
    directory_descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory_descriptor)
    finally:
        os.close(directory_descriptor)


def symlink_atomically(link: Path, target: Path) -> None:
    """Create or replace a symbolic link. It is relative, so that its directory can be moved."""
    with tempfile.TemporaryDirectory(dir=link.parent, prefix=".partial-") as temporary_directory:
        temporary_link = Path(temporary_directory, link.name)
        temporary_link.symlink_to(os.path.relpath(target, link.parent))
        temporary_link.replace(link)


def wipe_file(path: Path) -> None:
    """Overwrite a file with zeros and delete it. A missing file is ignored."""
    with suppress(FileNotFoundError), path.open("r+b") as file:
        for remaining_bytes in range(path.stat().st_size, 0, -_WIPE_CHUNK_BYTES):
            file.write(bytes(min(remaining_bytes, _WIPE_CHUNK_BYTES)))
        file.flush()
        os.fsync(file.fileno())
        path.unlink()


def create_private_directory(directory: Path) -> None:
    """Create `directory` if it does not exist, and set its mode to 0700."""
    directory.mkdir(parents=True, exist_ok=True)
    directory.chmod(0o700)


def claim_directory(directory: Path, job_key: str) -> None:
    """Mark a new or empty directory as the output of a job, so that only that job can reuse it.

    Raises:
        PatchIDError: If `directory` is not empty and was not claimed with the same `job_key`.
    """
    marker_path = directory / ".patchid"
    job_digest = hashlib.sha256(os.fsencode(job_key)).hexdigest().encode()
    if marker_path.is_file() and marker_path.read_bytes() == job_digest:
        return
    require_empty_directory(directory)
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    marker_path.write_bytes(job_digest)


def require_empty_directory(directory: Path) -> None:
    """Raise `PatchIDError` unless `directory` is empty or does not exist."""
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise PatchIDError(
            f"{directory} exists and is not an empty directory. Choose a new or empty directory.",
            code="directory-not-empty",
        )


def require_writable_directory(directory: Path) -> None:
    """Check that `directory` can be created and written, without creating it.

    Raises:
        PatchIDError: If `directory` or one of its ancestors is a file.
        OSError: If its nearest existing ancestor is not writable.
    """
    existing_path = next(
        path for path in (directory, *directory.absolute().parents) if path.exists()
    )
    if not existing_path.is_dir():
        raise PatchIDError(
            f"{existing_path} is a file, not a directory. Choose another --out.",
            code="not-a-directory",
        )
    tempfile.TemporaryFile(dir=existing_path).close()


@contextmanager
def acquire_exclusive_lock(
    lock_path: Path, error_message: str, timeout_seconds: float = 0, *, code: str = "lock-held"
) -> Iterator[None]:
    """Hold an exclusive file lock. The operating system releases it if the process terminates.

    Raises:
        PatchIDError: If another process still holds `lock_path` after `timeout_seconds`.
    """
    try:
        lock = FileLock(lock_path, timeout=timeout_seconds, mode=0o600).acquire()
    except Timeout:
        raise PatchIDError(error_message, code=code) from None
    with lock:
        yield
