"""Copies one row's remote and embedded files to this machine."""

import asyncio
import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import IO

from tandem.batch.errors import BatchStopped
from tandem.batch.files import remote
from tandem.batch.files.disk import DiskBudget
from tandem.batch.files.retries import Retries
from tandem.batch.files.stores import base
from tandem.batch.files.stores.base import Store
from tandem.batch.files.types import Embedded, LocalFile, Stat
from tandem.batch.files.url import Url

# A reply with no length may be a camera's endless stream, which would fill the disk.
_MAX_UNSIZED_BYTES = 4 * 1024**3


@dataclass(frozen=True, slots=True)
class Workspace:
    """What all copies of a job share."""

    folder: Path
    disk: DiskBudget
    retries: Retries
    # One thread and one row at a time, so that embedded files are read in the input's order.
    reader: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))
    reading: asyncio.Lock = field(default_factory=asyncio.Lock)
    numbers: Iterator[int] = field(default_factory=count)


class Copies:
    """Its methods run in fsspec's event loop."""

    def __init__(self, workspace: Workspace, sources: Sequence[Url | Embedded]) -> None:
        self.is_retrying = False
        self._shared, self._sources = workspace, sources
        self._paths: list[Path] = []
        self._held = self._finished_bytes = 0

    async def make(self) -> list[LocalFile]:
        # A single download tells its size when it starts, which saves a request.
        is_one_url = len(self._sources) == 1 and isinstance(self._sources[0], Url)
        needed = 0 if is_one_url else sum([(await self._stat(each)).size for each in self._sources])
        is_embedded = all(isinstance(source, Embedded) for source in self._sources)
        while True:
            if needed:
                await self._shared.disk.take(needed)
                self._held = needed
            try:
                async with self._shared.reading if is_embedded else nullcontext():
                    return [await self._copy(source) for source in self._sources]
            except remote.NoRoom as shortage:
                self.remove()
                needed = shortage.size

    def remove(self) -> None:
        while self._paths:
            with suppress(OSError):
                self._paths.pop().unlink()
        self._shared.disk.give_back(self._held)
        self._held = self._finished_bytes = 0

    async def _stat(self, source: Url | Embedded) -> Stat:
        if isinstance(source, Embedded):
            return source.stat
        return await self._shared.retries.call(source, lambda s: s.stat(source), self._on_retry)

    async def _copy(self, source: Url | Embedded) -> LocalFile:
        # Only the suffix is kept, because some formats are known by it alone.
        suffix = re.search(r"(\.[A-Za-z0-9]{1,8})?\Z", source.name)
        path = self._shared.folder / f"{next(self._shared.numbers)}{suffix[0] if suffix else ''}"
        self._paths.append(path)
        if isinstance(source, Embedded):
            with _writing(path), path.open("wb") as file:
                await self._read(source, file)
                self._finished_bytes += file.tell()
            return LocalFile(path, source.name, source.stat)
        download = partial(self._download, source, path)
        stat = await self._shared.retries.call(source, download, self._on_retry)
        return LocalFile(path, str(source), stat)

    async def _download(self, url: Url, path: Path, store: Store) -> Stat:
        async with store.get(url) as response:
            self._make_room(response.stat.size, response.stat.size)
            size = 0
            with _writing(path):
                path.write_bytes(b"")
            async for chunk in response.chunks:
                size += len(chunk)
                if size > max(
                    response.stat.size, self._shared.disk.limit_bytes, _MAX_UNSIZED_BYTES
                ):
                    raise base.Unreadable("it seems to be an endless stream")
                self._make_room(size, 2 * size)
                with _writing(path), path.open("ab") as file:
                    file.write(chunk)
        self._finished_bytes += size
        return replace(response.stat, size=size)

    def _make_room(self, size: int, next_guess: int) -> None:
        if (lacking := self._finished_bytes + size - self._held) > 0:
            if not self._shared.disk.try_take(lacking, self._held):
                raise remote.NoRoom(self._finished_bytes + next_guess)
            self._held += lacking

    async def _read(self, source: Embedded, file: IO[bytes]) -> None:
        retries, started = self._shared.retries, time.monotonic()
        while True:
            try:
                return await asyncio.wrap_future(self._shared.reader.submit(source.copy_to, file))
            except remote.StoreOutage as error:  # The input is remote. `read` has paused already.
                if time.monotonic() - started >= retries.timeout_s:
                    raise retries.outage(str(error)) from None
                file.seek(0)

    def _on_retry(self) -> None:
        self.is_retrying = True


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BatchStopped(
            f"Cannot write to {path.parent.parent}: {error.strerror}. Lower --prefetch-gb, or set "
            "TMPDIR to a larger disk, and then run the job again."
        ) from None
