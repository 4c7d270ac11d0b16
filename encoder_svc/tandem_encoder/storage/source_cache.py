"""Uploaded sources, kept on bounded disk for as long as they are pinned or there is room."""

import asyncio
import hashlib
import itertools
import shutil
from collections import OrderedDict
from collections.abc import AsyncIterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tandem_core.contract import CHUNK_BYTES
from tandem_core.errors import InvalidRequest, MediaTooLarge, Overloaded
from tandem_core.v1.media_pb2 import Source

_Key = tuple[bytes, bytes, int]  # Namespace, digest, size.
# What even a tiny file takes of a disk. It also bounds the number of files.
_LEAST_BYTES = 64 << 10
# Files that are merely kept give way before the disk fills, however large the capacity.
_SPARE_DISK_BYTES = 256 << 20
_UPLOAD_PATIENCE_S = 2.0


@dataclass(slots=True, eq=False)
class CachedSource:
    key: _Key
    path: Path
    is_complete: bool = False
    received: int = 0
    settled: asyncio.Event = field(default_factory=asyncio.Event)  # Complete, or given up.
    pins: int = 0


class SourceCache:
    def __init__(self, folder: Path, capacity: int) -> None:
        self.used = 0
        self._folder = folder
        self._capacity = capacity
        self._paths = (folder / str(number) for number in itertools.count())
        self._kept: OrderedDict[_Key, CachedSource] = OrderedDict()  # Least recently used first.
        self._arriving: dict[_Key, CachedSource] = {}

    async def let_uploads_end(self, namespace: bytes, sources: Sequence[Source]) -> None:
        """Waits for others who are uploading these, so that a file sent by many goes up once.

        A slow one is not waited for: the caller then uploads a copy of its own.
        """
        for source in sources:
            while file := self._arriving.get((namespace, source.digest, source.size_bytes)):
                before = file.received
                try:
                    await asyncio.wait_for(file.settled.wait(), _UPLOAD_PATIENCE_S)
                except TimeoutError:
                    if file.received - before < CHUNK_BYTES:
                        return

    @contextmanager
    def reserve(self, namespace: bytes, sources: Sequence[Source]) -> Iterator[list[CachedSource]]:
        """Pins a file for every source, or for none. Incomplete ones are the caller's to fill."""
        keys = [(namespace, source.digest, source.size_bytes) for source in sources]
        if (total := sum(map(_cost, set(keys)))) > self._capacity:
            raise MediaTooLarge(
                f"The media is {total:,} bytes in all, over the limit of {self._capacity:,}. "
                "Send less at once, or raise --spool-gb."
            )
        for key in keys:
            if key in self._kept and not self._kept[key].path.exists():
                self._forget(self._kept[key])
        known = {key: self._kept[key] for key in keys if key in self._kept}
        with self.pin(list(known.values())):
            fresh = {key: CachedSource(key, next(self._paths)) for key in set(keys) - set(known)}
            self._claim(sum(map(_cost, fresh)))
            with self.pin(list(fresh.values())):
                files = known | fresh
                self._arriving |= fresh
                try:
                    yield [files[key] for key in keys]
                finally:
                    for file in fresh.values():
                        self._settle(file)

    @contextmanager
    def pin(self, files: Sequence[CachedSource]) -> Iterator[None]:
        for file in files:
            file.pins += 1
        try:
            yield
        finally:
            for file in files:
                file.pins -= 1
                if self._kept.get(file.key) is file:
                    self._kept.move_to_end(file.key)
                elif not file.pins:
                    self._delete(file)

    async def fill(self, file: CachedSource, chunks: AsyncIterable[bytes]) -> None:
        digest = hashlib.sha256()
        try:
            with file.path.open("wb") as stream:

                def absorb(chunk: bytes) -> None:
                    digest.update(chunk)
                    stream.write(chunk)

                async for chunk in chunks:
                    await asyncio.to_thread(absorb, chunk)
                    file.received += len(chunk)
        except OSError as error:
            raise Overloaded(
                f"The encoder cannot store the upload: {error.strerror}.", retry_after_s=5
            ) from error
        if digest.digest() != file.key[1]:
            raise InvalidRequest(
                f"The bytes have SHA-256 {digest.hexdigest()}, but were offered as "
                f"{file.key[1].hex()}. Did the file change meanwhile?"
            )
        file.is_complete = True
        self._kept.setdefault(file.key, file)
        self._settle(file)

    def _settle(self, file: CachedSource) -> None:
        file.settled.set()
        if self._arriving.get(file.key) is file:
            del self._arriving[file.key]

    def _claim(self, size: int) -> None:
        # A cleaner of temporary files may have taken the folder.
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        over_capacity = self.used + size - self._capacity
        over_disk = size + _SPARE_DISK_BYTES - shutil.disk_usage(self._folder).free if size else 0
        freed, evicted = 0, []
        for file in self._kept.values():
            if freed >= max(over_capacity, over_disk):
                break
            if not file.pins:
                freed += _cost(file.key)
                evicted.append(file)
        if freed < over_capacity:
            raise Overloaded(
                "The encoder's spool is full of other requests' media.", retry_after_s=5
            )
        for file in evicted:
            self._forget(file)
        self.used += size

    def _forget(self, file: CachedSource) -> None:
        del self._kept[file.key]
        if not file.pins:
            self._delete(file)

    def _delete(self, file: CachedSource) -> None:
        file.path.unlink(missing_ok=True)
        self.used -= _cost(file.key)


def _cost(key: _Key) -> int:
    return max(key[2], _LEAST_BYTES)
