"""The SQLite files that a node must never forget: each call has a connection of its own.

Processes exclude each other through SQLite's file locks. Many network file systems do not keep
those locks, so these files belong on a local disk.
"""

import os
import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

from .._base.errors import StorageError
from .._base.files import patiently
from .._base.system import system

LOCK_WAIT_SECONDS = 60
# For a file that is not yet in its place. A draft that fails is thrown away.
DRAFT = "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;"

T = TypeVar("T")
Work = Callable[[sqlite3.Connection], T]
Unusable = Callable[[Exception], StorageError]  # words SQLite's error for the file's owner


def connected(path: Path, work: Work[T], unusable: Unusable) -> T:
    """Do `work` on a file that exists. None is ever made here."""
    # No context manager. An interrupt inside one can leave the connection, and its lock, alive in
    # the traceback, and the next call would then wait for it in vain.
    database = None
    try:
        try:
            # Not `as_uri`: that makes a host of the server in \\server\share, which SQLite refuses.
            uri = f"file:{quote(os.fsencode(path.absolute()), safe='')}?mode=rw"
            database = sqlite3.connect(
                uri, uri=True, timeout=LOCK_WAIT_SECONDS, isolation_level=None
            )
            # Some builds of SQLite leave deleted rows in the file, and a node's rows hold keys.
            database.execute("PRAGMA secure_delete = ON")
            return work(database)
        finally:
            if database is not None:
                database.close()
    except (sqlite3.Error, UnicodeDecodeError) as error:
        raise unusable(error) from None


def transaction(path: Path, work: Work[T], unusable: Unusable, *, changes: bool) -> T:
    """As `connected`, all or nothing. Its `changes` are on the disk when it returns."""

    def whole(database: sqlite3.Connection) -> T:
        # EXTRA also syncs the journal's removal; without it a power cut could undo a commit.
        # macOS needs fullfsync for any sync to reach the disk.
        database.execute("PRAGMA synchronous = EXTRA")
        database.execute("PRAGMA fullfsync = ON")
        if changes:  # If some tool has switched the file to WAL, old pages would linger there.
            database.execute(f"PRAGMA journal_mode = {system.JOURNAL_MODE}")
        database.execute("BEGIN IMMEDIATE" if changes else "BEGIN")
        if changes:
            try:
                patiently(system.prepare_journal, Path(f"{path}-journal"))
            except OSError as error:
                raise unusable(error) from None
        result = work(database)
        database.execute("COMMIT")
        return result

    return connected(path, whole, unusable)


def pragma(database: sqlite3.Connection, name: str) -> int:
    return int(database.execute(f"PRAGMA {name}").fetchone()[0])
