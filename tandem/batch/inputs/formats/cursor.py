"""Reads files from a shard that can only be read in order: a compressed tar, or a Parquet file.

A job asks for files in roughly the input's order. So one shard stays open, and the files that were
just passed wait on disk, in case the job still asks for them. If that is not enough, as in a tar
that has a row's members far apart, the shard is opened once more and all its files are kept.
"""

import hashlib
import os
import sqlite3
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import IO

from tandem.batch.files.types import Stat
from tandem.batch.inputs.formats.streams import CHUNK_BYTES
from tandem.batch.inputs.formats.types import InputFile, ShardFile

Position = tuple[int, int]  # The row or the member, and the file's number within it.
Item = tuple[Position, Iterable[bytes]]
# It yields a shard's files in order. It may skip the rows before the one that its function gives.
Scan = Callable[[InputFile, Callable[[], int]], Generator[Item, None, None]]

_ROWS_BEHIND = 16
_SPOOL_BYTES = 128 * 1024 * 1024


def stat_of(chunks: Iterable[bytes], copy: IO[bytes] | None = None) -> Stat:
    """Every byte of such a shard is read anyway, so a file's tag is its hash."""
    digest, size = hashlib.sha256(), 0
    for chunk in chunks:
        digest.update(chunk)
        size += len(chunk)
        if copy:
            copy.write(chunk)
    return Stat(size, digest.hexdigest(), None, is_hash=True)


class _Spool:
    """Files by their hash, in one temporary file."""

    def __init__(self) -> None:
        self.size = 0
        self._data = tempfile.TemporaryFile()  # noqa: SIM115
        self._index = sqlite3.connect("", check_same_thread=False)
        self._index.execute("CREATE TABLE files (tag PRIMARY KEY, offset) WITHOUT ROWID")

    def add(self, chunks: Iterable[bytes]) -> None:
        stat = stat_of(chunks, self._data)
        self._index.execute("INSERT OR IGNORE INTO files VALUES (?, ?)", (stat.tag, self.size))
        self.size += stat.size

    def copy(self, stat: Stat, target: IO[bytes]) -> bool:
        """Returns False if it does not have the file."""
        found = self._index.execute("SELECT offset FROM files WHERE tag = ?", [stat.tag]).fetchone()
        if found:
            self._data.flush()
            for at in range(found[0], end := found[0] + stat.size, CHUNK_BYTES):
                target.write(os.pread(self._data.fileno(), min(CHUNK_BYTES, end - at), at))
        return bool(found)

    def close(self) -> None:
        self._index.close()
        self._data.close()


@dataclass(slots=True)
class _Cursor:
    shard: InputFile | None = None
    items: Generator[Item, None, None] | None = None
    at: Position = (-1, 0)
    # The first row that is worth keeping. The scan shares this list, and must not hold the cursor.
    goal: list[int] = field(default_factory=lambda: [0])
    keeps_all: bool = False
    spools: deque[_Spool] = field(default_factory=deque)  # The newest is last.

    def __del__(self) -> None:
        self._clear()

    def copy(self, file: ShardFile, position: Position, scan: Scan, target: IO[bytes]) -> None:
        if any(spool.copy(file.stat, target) for spool in self.spools):
            return
        try:
            self._fetch(file.shard, position, scan)
        except BaseException:
            self._clear()  # A spool may end with a part of a file.
            raise
        if not any(spool.copy(file.stat, target) for spool in self.spools):
            raise file.changed()

    def _fetch(self, shard: InputFile, position: Position, scan: Scan) -> None:
        is_restarted = shard != self.shard or position <= self.at
        if is_restarted:
            self.keeps_all = shard == self.shard
            self._close_shard()
            self.shard, self.items = shard, scan(shard, partial(self.goal.__getitem__, 0))
        if is_restarted or not self.keeps_all:
            self.goal[0] = position[0] - _ROWS_BEHIND
        for at, chunks in self.items or ():
            if at[0] >= self.goal[0]:
                self._spool(is_new_row=at[0] != self.at[0]).add(chunks)
            self.at = at
            if at >= position:
                break

    def _spool(self, *, is_new_row: bool) -> _Spool:
        may_drop = is_new_row and not self.keeps_all
        if not self.spools or (may_drop and self.spools[-1].size >= _SPOOL_BYTES):
            if len(self.spools) > 1:
                self.spools.popleft().close()
            self.spools.append(_Spool())
        return self.spools[-1]

    def _close_shard(self) -> None:
        if self.items:
            self.items.close()
        self.shard, self.items, self.at = None, None, (-1, 0)

    def _clear(self) -> None:
        self._close_shard()
        while self.spools:
            self.spools.pop().close()


class _PerThread(threading.local):
    """Each job reads on one thread of its own. When that ends, its cursor is closed."""

    def __init__(self) -> None:
        self.cursor = _Cursor()


_per_thread = _PerThread()  # Rows are pickled, so they cannot hold a cursor.


def copy(file: ShardFile, position: Position, scan: Scan, target: IO[bytes]) -> None:
    _per_thread.cursor.copy(file, position, scan, target)
