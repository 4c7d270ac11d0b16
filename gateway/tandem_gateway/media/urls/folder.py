"""Reads file: URLs, which must be inside --allowed-local-media-path."""

import asyncio
import os
import stat
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from os.path import abspath, normpath, realpath
from pathlib import Path
from typing import BinaryIO, TypeVar
from urllib.parse import unquote, urlsplit

from tandem_core.contract import CHUNK_BYTES
from tandem_core.errors import InvalidMedia, InvalidRequest, StartupError
from tandem_core.rpc import uploads
from tandem_core.runtime.deadlines import time_limit

_FOLDER_FLAGS = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
_FILE_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_THREADS = 16

_Result = TypeVar("_Result")


class LocalFolder:
    def __init__(self, path: str) -> None:
        self._root = Path(abspath(path))  # noqa: PTH100 (Path.absolute leaves `..` in)
        if not self._root.is_dir():
            raise StartupError(f"--allowed-local-media-path is {path}, which is not a folder.")
        # A separate pool, so that a hung network mount cannot block asyncio's default threads.
        self._threads = ThreadPoolExecutor(_THREADS, "media folder")

    async def chunks(
        self, url: str, check_size: Callable[[int], None] = lambda _: None
    ) -> AsyncGenerator[bytes, None]:
        """Every refusal has the same message, so that a client cannot learn which files exist."""
        try:
            file = await self._in_thread(self._open, _path_of(url))
            try:
                check_size((await self._in_thread(os.fstat, file.fileno())).st_size)
                while chunk := await self._in_thread(file.read, CHUNK_BYTES):
                    yield chunk
            finally:
                self._threads.submit(file.close)  # This blocks while a timed-out read still runs.
        except (OSError, ValueError):
            raise InvalidMedia(
                "The URL names no regular file that the server can read under its "
                "--allowed-local-media-path."
            ) from None

    async def _in_thread(self, call: Callable[..., _Result], argument: object) -> _Result:
        async with time_limit(uploads.IDLE_TIMEOUT_S, "The file's disk did not answer"):
            return await asyncio.wrap_future(self._threads.submit(call, argument))

    def _open(self, path: Path) -> BinaryIO:
        root = Path(realpath(self._root))
        # Check before resolving links. Otherwise a client could find links outside the folder
        # that point into it.
        if not (path.is_relative_to(self._root) or path.is_relative_to(root)):
            raise PermissionError
        *folders, name = Path(realpath(path)).relative_to(root).parts
        # Open each part of the path without following links. One may be added after the check.
        with ExitStack() as opened:
            parent = None
            for folder in (str(root), *folders):
                parent = os.open(folder, _FOLDER_FLAGS, dir_fd=parent)
                opened.callback(os.close, parent)
            _require_regular(os.stat(name, dir_fd=parent))  # Opening a device can have effects.
            file = os.open(name, _FILE_FLAGS, dir_fd=parent)
            opened.callback(os.close, file)
            _require_regular(os.fstat(file))
            return os.fdopen(os.dup(file), "rb")


def _path_of(url: str) -> Path:
    parts = urlsplit(url)
    if parts.netloc not in ("", "localhost") or not parts.path.startswith("/"):
        raise InvalidRequest("A file: URL needs a whole path, as in file:///data/photo.jpg.")
    if "?" in url or "#" in url:
        raise InvalidRequest("In a file: URL, write ? as %3F and # as %23.")
    return Path(normpath(unquote(parts.path, errors="surrogateescape")))


def _require_regular(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise PermissionError
