"""Opens, tests and lists a job's input, on this machine or at a URL. Errors are BatchErrors."""

import glob as local_glob
import io
import os
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from itertools import count
from pathlib import Path
from stat import S_ISREG
from typing import Any, TypeVar

from tandem.batch.errors import BatchError
from tandem.batch.files import local, remote
from tandem.batch.files.stores import base
from tandem.batch.files.stores.base import Store
from tandem.batch.files.types import Stat
from tandem.batch.files.url import Url, as_url

T = TypeVar("T")
Location = (
    Path | Url
)  # Both have `name`, `suffix`, `stem`, `parent` and `/`, and are safe to print.

_BLOCK_BYTES = 1024 * 1024
_outage_timeout = ContextVar("outage_timeout", default=0.0)


class NotFound(BatchError):
    pass


def absolute(name: str | os.PathLike[str]) -> Location:
    return location.absolute() if isinstance(location := parse(name), Path) else location


def parse(name: str | os.PathLike[str] | Url) -> Location:
    if isinstance(name, str) and (url := as_url(name)):
        return local.path_of(url) if url.scheme == "file" else url
    return name if isinstance(name, Url) else Path(name)


@contextmanager
def waiting_for_outages(timeout_s: float) -> Iterator[None]:
    """Outside it, a store that does not answer gets only a few tries."""
    token = _outage_timeout.set(timeout_s)
    try:
        yield
    finally:
        _outage_timeout.reset(token)


def open_binary(location: Location) -> io.BufferedReader:
    """Only a pipe is not seekable. Reading fails if an object is replaced while it is open."""
    if isinstance(location, Url):
        return io.BufferedReader(_open_url(location), _BLOCK_BYTES // 16)
    with _local_errors(location):
        return location.open("rb")


def stat(location: Location) -> Stat:
    if isinstance(location, Url):
        return _call(location, lambda store: store.stat(location))
    with _local_errors(location):
        return local.stat_of(location.stat())


def is_file(location: Location) -> bool:
    """False for a pipe."""
    if isinstance(location, Url):
        with suppress(NotFound):
            if location.is_http or location.key.rpartition("/")[2]:
                stat(location)
                return True
        return False
    with suppress(OSError, ValueError):
        return S_ISREG(location.stat().st_mode)
    return False


def is_folder(location: Location) -> bool:
    """In an object store, a folder is a prefix that has objects. HTTP has no folders."""
    if isinstance(location, Path):
        return os.path.isdir(location)  # noqa: PTH112 (Path.is_dir can raise)
    # A user may be allowed to read a file but not to list its bucket.
    if location.is_http or is_file(location):
        return False
    return next(_keys(location, _prefix(location)), None) is not None


def walk(folder: Url) -> Iterator[str]:
    """Yields the relative path of each object under a prefix, sorted, in bounded memory."""
    prefix = _prefix(folder)
    return (key.removeprefix(prefix) for key in _keys(folder, prefix) if not key.endswith("/"))


def glob(pattern: Location) -> list[Location]:
    """The sorted files that match `*`, `?`, `[]` and `**`. HTTP cannot list, so it has no globs."""
    if isinstance(pattern, Path):
        names = sorted(local_glob.glob(str(pattern), recursive=True))  # noqa: PTH207
        return [path for path in map(Path, names) if is_file(path)]
    if pattern.is_http or not local_glob.has_magic(pattern.key):
        return [pattern] if is_file(pattern) else []
    from fsspec.utils import glob_translate

    matches = re.compile(glob_translate(pattern.key)).match
    keys = _keys(pattern, re.split(r"[*?\[]", pattern.key)[0])
    bucket = f"{pattern.scheme}://{pattern.host}"
    return [Url(f"{bucket}/{key}") for key in keys if matches(key) and not key.endswith("/")]


def _prefix(folder: Url) -> str:
    return f"{folder.key.rstrip('/')}/".lstrip("/")


def _keys(url: Url, prefix: str) -> Iterator[str]:
    token = ""

    async def next_page(store: Store) -> tuple[list[str], str]:
        return await store.list_page(url.host, prefix, token)

    while True:
        keys, token = _call(url, next_page)
        yield from keys
        if not token:
            return


def _open_url(url: Url) -> io.RawIOBase:
    async def begin(store: Store) -> io.RawIOBase:
        if not url.is_http:
            return _RangeReader(url, await store.stat(url))
        async with store.get(url, range(1)) as response:
            if response.is_range and response.stat.size:
                return _RangeReader(url, response.stat)
        async with store.get(url) as response:  # This server can only send the whole file.
            with _local_errors(url):
                copy = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            async for chunk in response.chunks:
                with _local_errors(url), open(copy.fileno(), "wb", closefd=False) as writer:
                    writer.write(chunk)
        copy.seek(0)
        return copy

    return _call(url, begin)


class _RangeReader(io.RawIOBase):
    def __init__(self, url: Url, version: Stat) -> None:
        self._url, self._version, self._position = url, version, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = (0, self._position, self._version.size)[whence] + offset
        if position < 0:
            raise OSError("Cannot seek to before the start.")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if (start := self._position) >= self._version.size:
            return 0
        if len(buffer) >= _BLOCK_BYTES:
            data = _read(self._url, self._version, start, len(buffer))
        else:
            # Without a tag, a block from an earlier job may be of another version.
            owner, skipped = None if self._version.tag else self, start % _BLOCK_BYTES
            block = _block(self._url, self._version, start - skipped, owner)
            data = block[skipped : skipped + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


@lru_cache(4)
def _block(url: Url, version: Stat, start: int, owner: object) -> bytes:
    """The cache outlives a reader, because a tar is opened again for each of its small members."""
    return _read(url, version, start, _BLOCK_BYTES)


def _read(url: Url, version: Stat, start: int, size: int) -> bytes:
    async def read(store: Store) -> bytes:
        async with store.get(url, range(start, min(start + size, version.size))) as response:
            # Copies of a file on several web servers may differ in their time.
            is_same = (response.stat.size, response.stat.tag) == (version.size, version.tag)
            if not (is_same and response.is_range):
                raise BatchError(f"{url} changed while it was read. Run the job again.")
            return b"".join([chunk async for chunk in response.chunks])

    return _call(url, read)


def _call(url: Url, action: remote.Action[T]) -> T:
    deadline = time.monotonic() + _outage_timeout.get()
    tries = count(1)
    while True:
        try:
            return remote.start(remote.call(url, action)).result()
        except base.Unavailable as fault:
            if (tried := next(tries)) >= base.MIN_TRIES and time.monotonic() >= deadline:
                raise remote.StoreOutage(f"Cannot read {url}: {fault}.") from None
            if tried == base.MIN_TRIES:
                remote.log_outage(url, fault, _outage_timeout.get())
            time.sleep(base.pause_after(tried))
        except base.Missing:
            raise NotFound(f"{url} does not exist.") from None
        except base.Unreadable as fault:
            raise BatchError(f"Cannot read {url}: {fault}.") from None
        except base.Fault as fault:
            raise remote.refused(url, fault) from None


@contextmanager
def _local_errors(location: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = NotFound if isinstance(error, FileNotFoundError) else BatchError
        raise kind(f"Cannot read {location}: {error.strerror}.") from error
