"""A temporary database for one run. It keeps a job of millions of rows out of memory."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

from tandem.batch.errors import BatchStopped

_CACHE_KB = 32_000


@contextmanager
def temporary_database() -> Iterator[sqlite3.Connection]:
    """SQLite unlinks the file when it opens it, so a kill leaves nothing behind."""
    try:
        with closing(sqlite3.connect("")) as database:
            database.executescript(f"PRAGMA cache_size = -{_CACHE_KB}; PRAGMA journal_mode = OFF")
            yield database
    except sqlite3.OperationalError as error:
        raise BatchStopped(
            f"Cannot write a temporary file: {error}. Make room, or set TMPDIR to another folder."
        ) from error
