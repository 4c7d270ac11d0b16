"""The SQLite database that a gateway's processes share. It survives a kill of any of them."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

# A transaction takes microseconds. If a frozen process keeps the lock, the watchdog ends the wait.
_LOCK_TIMEOUT_S = 10**6

_SCHEMA = """
PRAGMA journal_mode = WAL;

CREATE TABLE processes (process INTEGER PRIMARY KEY, has_been_ready INTEGER);
CREATE TABLE in_flight (
    process INTEGER, label TEXT, bytes INTEGER, requests INTEGER, PRIMARY KEY (process, label)
) WITHOUT ROWID;
CREATE TABLE token_buckets (label TEXT PRIMARY KEY, refilled_at REAL) WITHOUT ROWID;
CREATE TABLE quarantine (key BLOB PRIMARY KEY, expires_at REAL, message TEXT);
CREATE TABLE metrics (process INTEGER PRIMARY KEY, families TEXT);

-- A file that is still arriving, or was deleted, has an expires_at of 0.
CREATE TABLE files (id TEXT PRIMARY KEY, label TEXT, bytes INTEGER, expires_at REAL) WITHOUT ROWID;
CREATE INDEX files_by_expiry ON files (expires_at);
-- One row for each request that reads or writes a file.
CREATE TABLE uses (file TEXT, process INTEGER);
CREATE INDEX uses_by_file ON uses (file);

-- Each label's sum of files.bytes. Adding them up for each chunk of an upload would be slow.
CREATE TABLE disk (label TEXT PRIMARY KEY, bytes INTEGER) WITHOUT ROWID;
CREATE TRIGGER file_added AFTER INSERT ON files
    BEGIN INSERT OR IGNORE INTO disk VALUES (new.label, 0); END;
CREATE TRIGGER file_grew AFTER UPDATE OF bytes ON files
    BEGIN UPDATE disk SET bytes = bytes + new.bytes - old.bytes WHERE label = old.label; END;
CREATE TRIGGER file_removed AFTER DELETE ON files
    BEGIN UPDATE disk SET bytes = bytes - old.bytes WHERE label = old.label; END;
"""


def create(folder: Path) -> Path:
    path = folder / "gateway.db"
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(_SCHEMA)
    return path


class Database:
    """One process's connection. Use it only on the event loop."""

    def __init__(self, path: str, process: int) -> None:
        self.process = process
        self._connection = sqlite3.connect(path, _LOCK_TIMEOUT_S, isolation_level=None)
        self.run("PRAGMA synchronous = OFF")  # The data need not survive a power cut.

    def run(self, statement: str, *values: object) -> list[Any]:
        return self._connection.execute(statement, values).fetchall()

    def value(self, query: str, *values: object) -> Any:
        """The first column of the first row, or None if there is no row."""
        rows = self.run(query, *values)
        return rows[0][0] if rows else None

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """No other process writes during the block, so it must be short and must not await."""
        with self._connection:
            self.run("BEGIN IMMEDIATE")
            yield
