"""Reads http:// and https:// URLs."""

import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from email.utils import parsedate_to_datetime
from urllib.parse import quote

import aiohttp
import fsspec
from fsspec.implementations.http import HTTPFileSystem

from tandem.batch.files.stores import base
from tandem.batch.files.stores.base import Fault, Response, Store, Unavailable, Unreadable
from tandem.batch.files.types import Stat
from tandem.batch.files.url import Url


class Http(Store):
    """It uses only fsspec's session, as fsspec's `info` reports every fault as a missing file."""

    def __init__(self) -> None:
        configured = fsspec.config.conf.get("http", {}).get("client_kwargs", {})
        client = {"timeout": timeouts(), "trust_env": True, **configured}
        # Without `encoded`, aiohttp rewrites percent-encoding, which breaks a signature.
        self._fs = HTTPFileSystem(client_kwargs=client, encoded=True, skip_instance_cache=True)

    @asynccontextmanager
    async def get(self, url: Url, span: range | None = None) -> AsyncIterator[Response]:
        headers = {**self._fs.kwargs.get("headers", {}), "Accept-Encoding": "identity"}
        if span:
            headers["Range"] = base.range_header(span)
        address = self._fs.encode_url(quote(url.full, safe="%/:?#[]@!$&'()*+,;="))
        session = await self._fs.set_session()
        async with session.get(address, **self._fs.kwargs | {"headers": headers}) as reply:
            if reply.status != 416:  # An empty file has no first byte.
                reply.raise_for_status()
                chunks = reply.content.iter_chunked(base.CHUNK_BYTES)
                yield Response(_stat(reply), chunks, reply.status == 206)
                return
        if not span:
            raise base.fault_of_status(reply.status)
        async with self.get(url) as whole:
            yield whole

    async def stat(self, url: Url) -> Stat:
        async with self.get(url, range(1)) as response:  # A signed URL does not allow HEAD.
            return response.stat

    async def list_page(self, bucket: str, prefix: str, token: str) -> tuple[list[str], str]:
        raise Unreadable("HTTP cannot list files. Name them in a manifest")

    def fault(self, error: Exception) -> Fault:
        return network_fault(error)


def timeouts() -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(
        sock_connect=base.CONNECT_TIMEOUT_S, sock_read=base.STALL_TIMEOUT_S
    )


def network_fault(error: BaseException) -> Fault:
    match error:
        case aiohttp.TooManyRedirects():
            return Unreadable("too many redirects")
        case aiohttp.ClientResponseError():
            return base.fault_of_status(error.status)
        case aiohttp.ClientConnectorCertificateError():
            return Unavailable("its TLS certificate is not trusted")
        case aiohttp.ClientSSLError():
            return Unavailable("the TLS handshake failed")
        case aiohttp.ClientConnectorError(os_error=socket.gaierror()):
            return Unavailable("the host name is unknown")
        case aiohttp.InvalidURL() | aiohttp.NonHttpUrlClientError() | ValueError():
            return Unreadable("the URL, or one that it redirects to, is not valid")
        case TimeoutError():
            return Unavailable("timed out")
        case aiohttp.ClientPayloadError() | aiohttp.ServerDisconnectedError():
            return Unavailable("the connection was cut")
        case OSError(errno=int(number)):
            return Unavailable(os.strerror(number))
    return Unavailable(type(error).__name__)


def _stat(reply: aiohttp.ClientResponse) -> Stat:
    headers = reply.headers
    size = headers.get("Content-Range" if reply.status == 206 else "Content-Length", "")
    size = size.rpartition("/")[2]
    modified, modified_at = headers.get("Last-Modified", ""), None
    with suppress(ValueError):
        modified_at = parsedate_to_datetime(modified).timestamp()
    return Stat(int(size) if size.isdecimal() else 0, headers.get("ETag", modified), modified_at)
