"""Deleted rows that SQLite's `secure_delete` misses are overwritten, and live rows are not."""

import random
import sqlite3
from contextlib import closing

import pytest

from patchid_client.feature_store.secure_deletion import (
    check_integrity,
    enable_secure_deletion,
    wipe_deleted_data,
)

DELETED, RETAINED = b"<deleted>", b"<retained>"


@pytest.fixture(params=["NONE", "INCREMENTAL"])
def database(request, tmp_path):
    with closing(sqlite3.connect(tmp_path / "test.sqlite")) as connection:
        enable_secure_deletion(connection)
        connection.executescript(
            f"PRAGMA auto_vacuum = {request.param}; PRAGMA synchronous = OFF;"
            "CREATE TABLE rows (id INTEGER PRIMARY KEY, value BLOB)"
        )
        yield connection


def assert_wipe_removes_only_deleted_rows(database, path):
    assert DELETED in path.read_bytes()
    expected_rows = database.execute("SELECT * FROM rows").fetchall()
    wipe_deleted_data(database, path)
    assert DELETED not in path.read_bytes()
    assert list(path.parent.iterdir()) == [path]
    with closing(sqlite3.connect(path)) as reopened_database:
        check_integrity(reopened_database)
        assert reopened_database.execute("SELECT * FROM rows").fetchall() == expected_rows


def test_wipe_overwrites_free_pages_of_rolled_back_transaction(database, tmp_path):
    with database:
        database.execute("INSERT INTO rows VALUES (1, zeroblob(5000000)), (2, ?)", [RETAINED])
        database.execute("DELETE FROM rows WHERE id = 1")
    database.execute("PRAGMA cache_size = 1")
    database.execute("INSERT INTO rows VALUES (3, ?)", [DELETED * 500_000])
    database.rollback()
    assert_wipe_removes_only_deleted_rows(database, tmp_path / "test.sqlite")


def test_wipe_overwrites_cells_that_balancing_left_behind(database, tmp_path):
    generator = random.Random(0)
    rows = [
        (row_id, (DELETED if row_id % 3 == 0 else RETAINED) * generator.randint(1, 60))
        for row_id in generator.sample(range(10_000), 10_000)
    ]
    with database:
        database.executemany("INSERT INTO rows VALUES (?, ?)", rows)
        database.execute("DELETE FROM rows WHERE id % 3 = 0")
    assert_wipe_removes_only_deleted_rows(database, tmp_path / "test.sqlite")


def test_idle_connection_holds_no_lock(database, tmp_path):
    with closing(sqlite3.connect(tmp_path / "test.sqlite")) as reader:
        enable_secure_deletion(reader)
        database.execute("PRAGMA busy_timeout = 0")
        with database:
            database.execute("INSERT INTO rows VALUES (1, ?)", [RETAINED])
        assert reader.execute("SELECT value FROM rows").fetchall() == [(RETAINED,)]
