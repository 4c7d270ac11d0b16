"""Turns a request's URLs into sources, within its limits of bytes and time."""

import asyncio
import hashlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, aclosing, asynccontextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import httpx

from tandem_core.errors import InvalidMedia, InvalidRequest, MediaTooLarge, naming
from tandem_core.runtime.deadlines import time_limit
from tandem_core.v1.gateway_pb2 import Completion, Media
from tandem_core.v1.media_pb2 import Source
from tandem_gateway.media.files import Files
from tandem_gateway.media.items import ReadSource, media_in
from tandem_gateway.media.urls.folder import Folder
from tandem_gateway.media.urls.web import Web
from tandem_gateway.telemetry import request_record

_MAX_URLS = 1024
_AT_ONCE = 4
_SEND_BYTES = "Send the file's bytes (over HTTP as data:<type>;base64,<bytes>, or to /v1/files)"

_Chunks = AsyncGenerator[bytes, None]


@dataclass(frozen=True, slots=True)
class Limits:
    """For all the URLs of one request together."""

    size_bytes: int
    timeout_s: float


@dataclass(frozen=True, slots=True)
class _Content:
    source: Source
    chunks: Callable[[], _Chunks]


class UrlReader:
    def __init__(self, web: Web | None, folder: Folder | None, limits: Limits) -> None:
        self._web = web
        self._folder = folder
        self._limits = limits

    @asynccontextmanager
    async def reading(
        self, completion: Completion, files: Files, others: ReadSource
    ) -> AsyncIterator[ReadSource]:
        """Puts a source in each URL's place. Yields what reads those, and `others` the rest."""
        items = [(name, media) for name, media in media_in(completion) if media.HasField("url")]
        if not items:
            yield others
            return
        with ExitStack() as held:
            reading = _Reading(self._limits.size_bytes, files, held)
            record = request_record.current.get(None)
            with record.span.child("download") if record else nullcontext():
                contents = await self._read_all(items, reading)
            by_digest = {content.source.digest: content for content in contents.values()}
            for _, media in items:
                media.source.CopyFrom(contents[media.url].source)

            def read_source(source: Source) -> _Chunks:
                content = by_digest.get(source.digest)
                return content.chunks() if content and content.source == source else others(source)

            yield read_source

    async def _read_all(
        self, items: list[tuple[str, Media]], reading: "_Reading"
    ) -> dict[str, _Content]:
        names = {media.url: name for name, media in reversed(items)}
        if len(names) > _MAX_URLS:
            raise InvalidRequest(
                f"The request has {len(names)} URLs, over the limit of {_MAX_URLS}."
            )
        contents: dict[str, _Content] = {}

        async def work(ways: Iterator[tuple[str, Callable[[], Awaitable[_Content]]]]) -> None:
            for url, read in ways:
                with naming(names[url]):
                    contents[url] = await read()

        late = "The request's URLs have reached --url-timeout, after being read"
        async with (
            time_limit(self._limits.timeout_s, late),
            self._web.session() if self._web else nullcontext() as session,
        ):
            # Every URL is judged before any is fetched.
            ways = iter([(u, self._way_to(u, names[u], reading, session)) for u in reversed(names)])
            try:
                async with asyncio.TaskGroup() as workers:
                    for _ in range(_AT_ONCE):
                        workers.create_task(work(ways))
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
        return contents

    def _way_to(
        self, url: str, name: str, reading: "_Reading", session: Any
    ) -> Callable[[], Awaitable[_Content]]:
        scheme = url[:8].partition(":")[0].lower()
        with naming(name):
            if scheme in ("http", "https") and self._web:
                return partial(reading.download, self._web, session, self._web.allowed(url))
            if scheme == "file" and self._folder:
                return partial(reading.look_at, self._folder, url)
            raise InvalidRequest(self._why_not(scheme))

    def _why_not(self, scheme: str) -> str:
        if not (self._web or self._folder):
            return (
                f"This server does not fetch URLs or read paths. {_SEND_BYTES}, or start it with "
                "--allowed-media-domains or --allowed-local-media-path."
            )
        if scheme in ("http", "https", "file"):
            flag = "--allowed-local-media-path" if scheme == "file" else "--allowed-media-domains"
            return f"This server reads no {scheme}: URLs. {_SEND_BYTES}, or start it with {flag}."
        known = ["http://", "https://"] * bool(self._web) + ["file:///"] * bool(self._folder)
        return f"The URL does not start with {' or '.join(known)}. {_SEND_BYTES}, or such a URL."


class _Reading:
    """What one request has read, and the disk that it holds."""

    def __init__(self, limit: int, files: Files, held: ExitStack) -> None:
        self._limit = limit
        self._files = files
        self._held = held
        self._size = 0

    async def download(
        self, web: Web, session: httpx.AsyncHTTPTransport, url: httpx.URL
    ) -> _Content:
        file = self._held.enter_context(self._files.lending())
        async with aclosing(web.chunks(session, url, self._check_room)) as chunks:
            await self._files.fill(file, (self._counted(chunk) async for chunk in chunks))
        return _Content(file.source, file.chunks)

    async def look_at(self, folder: Folder, url: str) -> _Content:
        """The file is not copied. If the encoder lacks it, it is read a second time."""
        digest, size = hashlib.sha256(), 0
        async with aclosing(folder.chunks(url, self._check_room)) as chunks:
            async for chunk in chunks:
                size += len(self._counted(chunk))
                await asyncio.to_thread(digest.update, chunk)
        if not size:
            raise InvalidMedia("The file is empty.")
        source = Source(digest=digest.digest(), size_bytes=size)
        return _Content(source, lambda: _as_long_as(size, folder.chunks(url)))

    def _counted(self, chunk: bytes) -> bytes:
        self._check_room(len(chunk))
        self._size += len(chunk)
        return chunk

    def _check_room(self, size: int) -> None:
        if self._size + size > self._limit:
            raise MediaTooLarge(
                f"The request's URLs hold more than the limit of {self._limit:,} bytes. "
                f"{_SEND_BYTES}, or raise --max-url-mb."
            )


async def _as_long_as(size: int, chunks: _Chunks) -> _Chunks:
    """Or the encoder would wait for the rest of a file that has become shorter."""
    async with aclosing(chunks):
        async for chunk in chunks:
            if (size := size - len(chunk)) < 0:
                break
            yield chunk
    if size:
        raise InvalidMedia("The file changed while it was being read.")
