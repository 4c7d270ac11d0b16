"""Reads files from a shard that can only be read in order: a compressed tar, or a Parquet file.

A job asks for files in roughly the input's order. So one shard stays open, and the files that were
just passed wait on disk, in case the job still asks for them.
"""

import hashlib
import shutil
import tempfile
import threading
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from typing import IO

from tandem.batch.files.types import Stat
from tandem.batch.inputs.formats.types import InputFile, ShardFile

Position = tuple[int, int]  # The row or the member, and the file's number within it.
Item = tuple[Position, Iterable[bytes]]
# It yields a shard's files in order. It may skip the rows before the one that its function gives.
Scan = Callable[[InputFile, Callable[[], int]], Generator[Item, None, None]]

_KEPT_FILES = 32
_KEPT_BYTES = 256 * 1024 * 1024


def stat_of(chunks: Iterable[bytes], copy: IO[bytes] | None = None) -> Stat:
    """Every byte of such a shard is read anyway, so a file's tag is its hash."""
    digest, size = hashlib.sha256(), 0
    for chunk in chunks:
        digest.update(chunk)
        size += len(chunk)
        if copy:
            copy.write(chunk)
    return Stat(size, digest.hexdigest(), None)


@dataclass(slots=True)
class _Cursor:
    shard: InputFile | None = None
    items: Generator[Item, None, None] | None = None
    at: Position = (-1, 0)
    goal: int = 0  # The first row that is worth keeping.
    kept: dict[tuple[InputFile, Position], tuple[Stat, IO[bytes]]] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def copy(self, file: ShardFile, position: Position, scan: Scan, target: IO[bytes]) -> None:
        key = file.shard, position
        with self.lock:
            if key not in self.kept or self.kept[key][0] != file.stat:
                try:
                    self._fetch(file.shard, position, scan)
                except BaseException:
                    self._close_shard()
                    raise
            stat, data = self.kept.get(key, (None, None))
            if data is None or stat != file.stat:
                raise file.changed()
            data.seek(0)
            shutil.copyfileobj(data, target)

    def close(self) -> None:
        with self.lock:
            self._close_shard()
            while self.kept:
                self.kept.popitem()[1][1].close()

    def _fetch(self, shard: InputFile, position: Position, scan: Scan) -> None:
        if self.items is None or shard != self.shard or position <= self.at:
            self._close_shard()
            self.shard, self.items = shard, scan(shard, lambda: self.goal)
        self.goal = position[0] - _KEPT_FILES // 2
        for at, chunks in self.items:
            self.at = at
            if at[0] >= self.goal:
                self._keep((shard, at), chunks)
            if at >= position:
                break

    def _keep(self, key: tuple[InputFile, Position], chunks: Iterable[bytes]) -> None:
        data = tempfile.TemporaryFile()  # noqa: SIM115
        stat = stat_of(chunks, data)
        size = stat.size + sum(kept.size for kept, _ in self.kept.values())
        for old in list(self.kept):
            is_full = size > _KEPT_BYTES or len(self.kept) >= _KEPT_FILES
            if old == key or is_full:
                dropped, its_data = self.kept.pop(old)
                size -= dropped.size
                its_data.close()
        self.kept[key] = stat, data

    def _close_shard(self) -> None:
        if self.items:
            self.items.close()
        self.shard, self.items, self.at = None, None, (-1, 0)


_CURSOR = _Cursor()  # Rows are pickled, so they cannot hold it.
copy, close = _CURSOR.copy, _CURSOR.close
