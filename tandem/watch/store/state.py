"""What a watch has come to, in SQLite, so that resuming reads few lines and takes little memory.

A line is written first, and then one transaction records all that follows from it. So after a kill,
the next run only has to take up the lines that this file does not cover yet.
"""

import json
import os
import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from tandem.batch.errors import BatchStopped
from tandem.batch.questions.intervals import Interval
from tandem.watch.sources.types import Position

# With an exclusive lock, the write-ahead log needs no shared memory, and works on a network disk.
_TABLES = """
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    PRAGMA wal_autocheckpoint = 100;
    CREATE TABLE IF NOT EXISTS origin (time);
    CREATE TABLE IF NOT EXISTS covered (file PRIMARY KEY, size, last_size, last_crc) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS positions (source PRIMARY KEY, end_s, is_finished, version)
        WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS raised (stream PRIMARY KEY, intervals) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS undelivered (number INTEGER PRIMARY KEY, body);
"""
_ADVANCE = """
    INSERT INTO positions VALUES (?, ?, ?, ?) ON CONFLICT (source) DO UPDATE SET
        end_s = max(end_s, excluded.end_s),
        is_finished = excluded.is_finished OR (is_finished AND end_s >= excluded.end_s),
        version = CASE WHEN excluded.is_finished OR excluded.end_s >= end_s
            THEN excluded.version ELSE version END
"""


class Covered(NamedTuple):
    """The bytes of a file of lines that the state covers, and the last line in them."""

    size: int = 0
    last_size: int = 0
    last_crc: int = 0


class State(Mapping[str, Position]):
    """As a mapping, it has each source's position. Names are bytes, as they may not be UTF-8."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._explaining_errors():
            self._database = sqlite3.connect(path, check_same_thread=False)
            self._database.executescript(_TABLES)
        self._execute = self._database.execute

    def __getitem__(self, source: str) -> Position:
        query = "SELECT end_s, is_finished, version FROM positions WHERE source = ?"
        if (row := self._execute(query, (os.fsencode(source),)).fetchone()) is None:
            raise KeyError(source)
        return Position(row[0], bool(row[1]), row[2])

    def __iter__(self) -> Iterator[str]:
        return (os.fsdecode(source) for [source] in self._execute("SELECT source FROM positions"))

    def __len__(self) -> int:
        return int(self._execute("SELECT count(*) FROM positions").fetchone()[0])

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._explaining_errors(), self._database:
            yield

    def origin(self, default: float | None = None) -> float:
        """The first call sets it, by default to now."""
        if row := self._execute("SELECT time FROM origin").fetchone():
            return float(row[0])
        self._execute("INSERT INTO origin VALUES (?)", (round(default or time.time(), 3),))
        return self.origin()

    def advance(self, source: str, to: Position) -> None:
        self._execute(_ADVANCE, (os.fsencode(source), to.end_s, to.is_finished, to.version))

    def covered(self, file: str) -> Covered | None:
        row = self._execute("SELECT * FROM covered WHERE file = ?", (file,)).fetchone()
        return Covered(*row[1:]) if row else None

    def cover(self, file: str, covered: Covered) -> None:
        self._execute("REPLACE INTO covered VALUES (?, ?, ?, ?)", (file, *covered))

    def forget_lines(self) -> None:
        for table in ("origin", "covered", "positions"):
            self._execute(f"DELETE FROM {table}")

    def streams_with_alerts(self) -> list[str]:
        return [os.fsdecode(stream) for [stream] in self._execute("SELECT stream FROM raised")]

    def raised(self, stream: str) -> list[Interval]:
        query = "SELECT intervals FROM raised WHERE stream = ?"
        row = self._execute(query, (os.fsencode(stream),)).fetchone()
        return [Interval(**fields) for fields in json.loads(row[0])] if row else []

    def set_raised(self, stream: str, intervals: list[Interval]) -> None:
        if intervals:
            text = json.dumps([asdict(interval) for interval in intervals])
            self._execute("REPLACE INTO raised VALUES (?, ?)", (os.fsencode(stream), text))
        else:
            self._execute("DELETE FROM raised WHERE stream = ?", (os.fsencode(stream),))

    def add_undelivered(self, event: Mapping[str, Any]) -> None:
        self._execute("INSERT INTO undelivered (body) VALUES (?)", (json.dumps(event),))

    def next_undelivered(self) -> str | None:
        row = self._execute("SELECT body FROM undelivered ORDER BY number LIMIT 1").fetchone()
        return row[0] if row else None

    def count_undelivered(self) -> int:
        return int(self._execute("SELECT count(*) FROM undelivered").fetchone()[0])

    def remove_next_undelivered(self) -> None:
        with self.transaction():
            self._execute(
                "DELETE FROM undelivered WHERE number = (SELECT min(number) FROM undelivered)"
            )

    def close(self) -> None:
        self._database.close()

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise BatchStopped(
                f"Cannot write {self._path}: {error}. Fix that and run the same command again."
            ) from error
        except sqlite3.DatabaseError as error:
            raise BatchStopped(
                f"{self._path} is damaged: {error}. Delete it and run the same command again."
            ) from error
