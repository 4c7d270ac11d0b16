"""Reading file: URLs under one folder."""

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

_STEP = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
_LAST_STEP = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_THREADS = 16

_Result = TypeVar("_Result")


class Folder:
    def __init__(self, path: str) -> None:
        self._root = Path(abspath(path))  # noqa: PTH100 (Path.absolute leaves `..` in)
        if not self._root.is_dir():
            raise StartupError(f"--allowed-local-media-path is {path}, which is not a folder.")
        # Its own, so that a network mount which hangs cannot take those that all requests need.
        self._threads = ThreadPoolExecutor(_THREADS, "media folder")

    async def chunks(
        self, url: str, check_size: Callable[[int], None] = lambda _: None
    ) -> AsyncGenerator[bytes, None]:
        """One message serves for every refusal, so that none tells what exists."""
        try:
            file = await self._from_disk(self._open, _path_of(url))
            try:
                check_size((await self._from_disk(os.fstat, file.fileno())).st_size)
                while chunk := await self._from_disk(file.read, CHUNK_BYTES):
                    yield chunk
            finally:
                self._threads.submit(file.close)  # It waits for a read that was given up on.
        except (OSError, ValueError):
            raise InvalidMedia(
                "The URL names no regular file that the server can read under its "
                "--allowed-local-media-path."
            ) from None

    async def _from_disk(self, call: Callable[..., _Result], argument: object) -> _Result:
        async with time_limit(uploads.IDLE_TIMEOUT_S, "The file's disk did not answer"):
            return await asyncio.wrap_future(self._threads.submit(call, argument))

    def _open(self, path: Path) -> BinaryIO:
        root = Path(realpath(self._root))
        # Before the disk is asked, or a way out and back in would show what lies outside.
        if not (path.is_relative_to(self._root) or path.is_relative_to(root)):
            raise PermissionError
        *folders, name = Path(realpath(path)).relative_to(root).parts
        # Step by step and following no link, since one may have been put there by now.
        with ExitStack() as opened:
            at = None
            for folder in (str(root), *folders):
                at = os.open(folder, _STEP, dir_fd=at)
                opened.callback(os.close, at)
            _require_regular(os.stat(name, dir_fd=at))  # Merely opening a device can set it off.
            file = os.open(name, _LAST_STEP, dir_fd=at)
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
