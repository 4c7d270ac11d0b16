"""Reads a request's URLs, within limits of size and time, and replaces each with a Source."""

import asyncio
import hashlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, aclosing, asynccontextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import httpx

from tandem_core.errors import InvalidMedia, InvalidRequest, MediaTooLarge, naming_media_item
from tandem_core.rpc import uploads
from tandem_core.runtime.deadlines import time_limit
from tandem_core.v1.gateway_pb2 import Completion, Media
from tandem_core.v1.media_pb2 import Source
from tandem_gateway.media.files import FileStore
from tandem_gateway.media.items import ReadSource, named_media
from tandem_gateway.media.urls.folder import LocalFolder
from tandem_gateway.media.urls.web import WebFetcher
from tandem_gateway.telemetry import request_record

_MAX_URLS = 1024
_CONCURRENT_READS = 4
_SEND_BYTES = "Send the file's bytes (over HTTP as data:<type>;base64,<bytes>, or to /v1/files)"

_Chunks = AsyncGenerator[bytes, None]
_Read = Callable[[], Awaitable["_Content"]]


@dataclass(frozen=True, slots=True)
class _Content:
    source: Source
    chunks: Callable[[], _Chunks]


@dataclass(frozen=True, slots=True)
class UrlReader:
    web: WebFetcher | None
    folder: LocalFolder | None
    max_bytes: int  # Both limits apply to all the URLs of one request together.
    timeout_s: float

    @asynccontextmanager
    async def resolve(
        self, completion: Completion, files: FileStore, read_other: ReadSource, label: str = ""
    ) -> AsyncIterator[ReadSource]:
        """Changes `completion` in place. Yields a reader of the URLs and the other files."""
        items = [(name, media) for name, media in named_media(completion) if _urls_of(media)]
        if not items:
            yield read_other
            return
        with ExitStack() as held:
            downloads = _Downloads(self.max_bytes, files, label, held)
            with request_record.current.get().span.child("download"):
                contents = await self._read_all(items, downloads)
                by_digest = await self._set_sources([media for _, media in items], contents)

            def read_source(source: Source) -> _Chunks:
                content = by_digest.get(source.digest)
                if content and content.source == source:
                    return content.chunks()
                return read_other(source)

            yield read_source

    async def _set_sources(
        self, items: list[Media], contents: dict[str, _Content]
    ) -> dict[bytes, _Content]:
        """Returns each item's content, by its digest."""
        by_digest = {}
        # A frame that is listed twice was read once, but the encoder gets it twice.
        listed = (contents[url] for media in items for url in media.frame_urls)
        _check_size(sum(frame.source.size_bytes for frame in listed), self.max_bytes)
        for media in items:
            content, *others = frames = [contents[url] for url in _urls_of(media)]
            if others:
                media.frame_sizes.extend(frame.source.size_bytes for frame in frames)
                content = await _joined(frames)
            media.ClearField("frame_urls")
            media.source.CopyFrom(content.source)
            by_digest[content.source.digest] = content
        return by_digest

    async def _read_all(
        self, items: list[tuple[str, Media]], downloads: "_Downloads"
    ) -> dict[str, _Content]:
        # A URL that appears twice is read once. Errors use the name of its first item.
        names = {url: name for name, media in reversed(items) for url in _urls_of(media)}
        if len(names) > _MAX_URLS:
            raise InvalidRequest(
                f"The request has {len(names)} URLs, over the limit of {_MAX_URLS}."
            )
        contents: dict[str, _Content] = {}

        async def worker(queue: Iterator[tuple[str, _Read]]) -> None:
            for url, read in queue:
                with naming_media_item(names[url]):
                    contents[url] = await read()

        timeout_message = "The request's URLs have reached --url-timeout, after being read"
        async with (
            time_limit(self.timeout_s, timeout_message),
            self.web.transport() if self.web else nullcontext() as transport,
        ):
            reads = {}
            for url in reversed(names):  # Check every URL before any is fetched.
                with naming_media_item(names[url]):
                    reads[url] = self._checked_read(url, downloads, transport)
            queue = iter(reads.items())
            try:
                async with asyncio.TaskGroup() as workers:
                    for _ in range(_CONCURRENT_READS):
                        workers.create_task(worker(queue))
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
        return contents

    def _checked_read(
        self, url: str, downloads: "_Downloads", transport: httpx.AsyncHTTPTransport | None
    ) -> _Read:
        scheme = url[:8].partition(":")[0].lower()
        if scheme in ("http", "https") and self.web and transport:
            return partial(downloads.download, self.web, transport, self.web.check_url(url))
        if scheme == "file" and self.folder:
            return partial(downloads.hash_file, self.folder, url)
        raise InvalidRequest(self._refusal_message(scheme))

    def _refusal_message(self, scheme: str) -> str:
        if not (self.web or self.folder):
            return (
                f"This server does not fetch URLs or read paths. {_SEND_BYTES}, or start it with "
                "--allowed-media-domains or --allowed-local-media-path."
            )
        if scheme in ("http", "https", "file"):
            flag = "--allowed-local-media-path" if scheme == "file" else "--allowed-media-domains"
            return f"This server reads no {scheme}: URLs. {_SEND_BYTES}, or start it with {flag}."
        known = ["http://", "https://"] if self.web else []
        if self.folder:
            known.append("file:///")
        return f"The URL does not start with {' or '.join(known)}. {_SEND_BYTES}, or such a URL."


def _urls_of(media: Media) -> Sequence[str]:
    if media.frame_urls and (media.WhichOneof("content") or media.frame_sizes):
        raise InvalidRequest("Media with frame_urls takes no other content.", param="frame_urls")
    return [media.url] if media.HasField("url") else media.frame_urls


async def _joined(frames: Sequence[_Content]) -> _Content:
    async def of_each_frame() -> _Chunks:
        for frame in frames:
            async with aclosing(frame.chunks()) as pieces:
                async for piece in pieces:
                    yield piece

    def chunks() -> _Chunks:
        return uploads.without_small_chunks(of_each_frame())

    digest = hashlib.sha256()
    async with aclosing(chunks()) as whole:
        async for chunk in whole:
            await asyncio.to_thread(digest.update, chunk)
    size = sum(frame.source.size_bytes for frame in frames)
    return _Content(Source(digest=digest.digest(), size_bytes=size), chunks)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise MediaTooLarge(
            f"The request's URLs hold more than the limit of {limit:,} bytes. "
            f"{_SEND_BYTES}, or raise --max-url-mb."
        )


@dataclass(slots=True)
class _Downloads:
    """Counts the bytes that one request reads. Its downloads stay on disk until `held` closes."""

    limit: int
    files: FileStore
    label: str  # The API key's.
    held: ExitStack
    size: int = 0

    async def download(
        self, web: WebFetcher, transport: httpx.AsyncHTTPTransport, url: httpx.URL
    ) -> _Content:
        file = self.held.enter_context(self.files.temporary(self.label))
        async with aclosing(web.chunks(transport, url, self._check_room)) as chunks:
            await self.files.fill(file, (self._counted(chunk) async for chunk in chunks))
        return _Content(file.source, file.chunks)

    async def hash_file(self, folder: LocalFolder, url: str) -> _Content:
        """Makes no copy. If the encoder does not have the file, it is read a second time."""
        digest, size = hashlib.sha256(), 0
        async with aclosing(folder.chunks(url, self._check_room)) as chunks:
            async for chunk in chunks:
                size += len(self._counted(chunk))
                await asyncio.to_thread(digest.update, chunk)
        if not size:
            raise InvalidMedia("The file is empty.")
        source = Source(digest=digest.digest(), size_bytes=size)
        return _Content(source, lambda: _expect_size(size, folder.chunks(url)))

    def _counted(self, chunk: bytes) -> bytes:
        self._check_room(len(chunk))
        self.size += len(chunk)
        return chunk

    def _check_room(self, size: int) -> None:
        _check_size(self.size + size, self.limit)


async def _expect_size(size: int, chunks: _Chunks) -> _Chunks:
    """Raises if the size has changed. The encoder would wait for the rest of a shorter file."""
    async with aclosing(chunks):
        async for chunk in chunks:
            size -= len(chunk)
            if size < 0:
                break
            yield chunk
    if size:
        raise InvalidMedia("The file changed while it was being read.")
