import os
from pathlib import Path

from patchid_common.io.files import write_atomically


def test_atomic_write_syncs_file_before_rename_and_directory_after(tmp_path, monkeypatch):
    fsync_calls, target_path = [], tmp_path / "ledger"

    def record_fsync(descriptor):
        fsync_calls.append((Path(f"/proc/self/fd/{descriptor}").resolve(), target_path.exists()))

    monkeypatch.setattr(os, "fsync", record_fsync)
    write_atomically(target_path, b"content")
    assert [target_exists for _, target_exists in fsync_calls] == [False, True]
    assert fsync_calls[1][0] == tmp_path
