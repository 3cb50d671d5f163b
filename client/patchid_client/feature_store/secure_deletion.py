"""Overwrites the deleted data that SQLite's `secure_delete` leaves on disk.

With that pragma alone, deleted rows remain in three places:

- The rollback journal, which SQLite unlinks without overwriting it.
- Free pages that a transaction filled before it was rolled back. They are not journaled.
- The unallocated region of a b-tree page, after its cells were moved to balance the tree.

`VACUUM` would copy the whole database, and release the old blocks without overwriting them. The
offsets in this module are those of https://www.sqlite.org/fileformat2.html.
"""

import os
import sqlite3
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

from patchid_common.io.files import wipe_file

_DATABASE_HEADER_BYTES = 100
_FREELIST_POINTER_OFFSET = 32
_INTERIOR_PAGE_TYPES = 2, 5

type _PageReader = Callable[[int], bytes]
type _Region = tuple[int, int, int]
"""A page number, counted from 1, and the start and end offsets within that page."""


def enable_secure_deletion(database: sqlite3.Connection) -> None:
    """Make a new connection zero deleted content, and keep its journal for `wipe_deleted_data`."""
    # Setting `journal_mode` first recovers from a crash, which would unlink the journal in any
    # other locking mode. The read of `user_version` releases the lock.
    database.executescript(
        "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = PERSIST;"
        "PRAGMA locking_mode = NORMAL; PRAGMA user_version;"
        "PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY;"
    )


def check_integrity(database: sqlite3.Connection) -> None:
    """Raise `sqlite3.DatabaseError` if the structure of the database is corrupt."""
    if database.execute("PRAGMA integrity_check(1)").fetchone() != ("ok",):
        raise sqlite3.DatabaseError("the integrity check failed")


def wipe_deleted_data(database: sqlite3.Connection, path: Path) -> None:
    """Roll back any open transaction, then zero the journal and all unused space in the file.

    Args:
        database: Must have passed `check_integrity`, because the file's pointers are trusted. Close
            it afterwards, because its page cache still has the previous content.
        path: The database file.
    """
    # If the rollback or the lock fails, recovery still needs the journal, so it is not wiped.
    database.rollback()
    database.execute("BEGIN EXCLUSIVE")
    wipe_file(path.with_name(f"{path.name}-journal"))
    if not path.stat().st_size:
        return
    (page_size,) = database.execute("PRAGMA page_size").fetchone()
    root_rows = database.execute("SELECT rootpage FROM sqlite_schema WHERE rootpage")
    root_pages = [1, *(number for (number,) in root_rows)]
    # Closing any descriptor of a file releases the process's POSIX locks, so this step is last.
    with path.open("r+b", buffering=0) as file:

        def read_page(number: int) -> bytes:
            return os.pread(file.fileno(), page_size, (number - 1) * page_size)

        regions = *_find_free_pages(read_page), *_find_unallocated_regions(read_page, root_pages)
        for page_number, start, end in regions:
            offset, zeros = (page_number - 1) * page_size + start, bytes(end - start)
            if os.pread(file.fileno(), len(zeros), offset) != zeros:
                os.pwrite(file.fileno(), zeros, offset)
        os.fsync(file.fileno())
    database.rollback()


def _find_free_pages(read_page: _PageReader) -> Iterator[_Region]:
    """Yield the freelist's leaf pages, and the unused end of each of its trunk pages."""
    (trunk_number,) = struct.unpack_from(">I", read_page(1), _FREELIST_POINTER_OFFSET)
    while trunk_number:
        trunk = read_page(trunk_number)
        next_number, leaf_count = struct.unpack_from(">II", trunk)
        yield trunk_number, 8 + 4 * leaf_count, len(trunk)
        for leaf_number in struct.unpack_from(f">{leaf_count}I", trunk, 8):
            yield leaf_number, 0, len(trunk)
        trunk_number = next_number


def _find_unallocated_regions(read_page: _PageReader, root_pages: list[int]) -> Iterator[_Region]:
    """Yield the region between the cell pointers and the cells of every b-tree page."""
    pending_pages = list(root_pages)
    while pending_pages:
        page = read_page(page_number := pending_pages.pop())
        header_offset = _DATABASE_HEADER_BYTES if page_number == 1 else 0
        page_type, cell_count, content_offset = struct.unpack_from(">B2xHH", page, header_offset)
        pointers_offset = header_offset + 8
        if page_type in _INTERIOR_PAGE_TYPES:
            # The header ends with the number of the last child, and each cell starts with one.
            cell_offsets = struct.unpack_from(f">{cell_count}H", page, pointers_offset + 4)
            for offset in (pointers_offset, *cell_offsets):
                pending_pages += struct.unpack_from(">I", page, offset)
            pointers_offset += 4
        yield page_number, pointers_offset + 2 * cell_count, content_offset or len(page)
