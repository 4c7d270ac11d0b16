"""Reads gs:// URLs."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import datetime
from typing import Any

from gcsfs.core import GCSFileSystem
from gcsfs.retry import HttpError
from google.auth import exceptions

from tandem.batch.files.stores import base
from tandem.batch.files.stores.base import BadCredentials, Fault, Response, Store
from tandem.batch.files.stores.http import network_fault, timeouts
from tandem.batch.files.types import Stat
from tandem.batch.files.url import Url

_BLOCK_BYTES = 4 * 1024 * 1024  # gcsfs holds each reply in memory.


class Gcs(Store):
    """It makes the JSON API's own calls, so that lists are paged and a read has one generation."""

    def __init__(self) -> None:
        self._fs = GCSFileSystem(requests_timeout=timeouts(), skip_instance_cache=True)

    @asynccontextmanager
    async def get(self, url: Url, span: range | None = None) -> AsyncIterator[Response]:
        stat = await self.stat(url)
        start, stop = (span.start, min(span.stop, stat.size)) if span else (0, stat.size)

        async def chunks() -> AsyncIterator[bytes]:
            for at in range(start, stop, _BLOCK_BYTES):
                headers = {"Range": base.range_header(range(at, min(at + _BLOCK_BYTES, stop)))}
                try:
                    _, data = await self._call(
                        url, alt="media", generation=stat.tag, headers=headers
                    )
                except FileNotFoundError:
                    raise base.Unavailable("it was replaced while it was read") from None
                yield data

        yield Response(stat, chunks(), bool(span))

    async def stat(self, url: Url) -> Stat:
        found = await self._call(url, json_out=True)
        modified_at = datetime.fromisoformat(found["updated"]).timestamp()
        return Stat(int(found["size"]), str(found["generation"]), modified_at)

    async def list_page(self, bucket: str, prefix: str, token: str) -> tuple[list[str], str]:
        page = await self._fs._call(
            "GET", "b/{}/o", bucket, prefix=prefix, pageToken=token or None, json_out=True
        )
        return [entry["name"] for entry in page.get("items", [])], page.get("nextPageToken", "")

    def fault(self, error: Exception) -> Fault:
        match error:
            case FileNotFoundError():
                return base.fault_of_status(404)
            case OSError() if str(error).startswith("Forbidden"):
                return base.fault_of_status(403)
            case HttpError(code=int(status)):
                return base.fault_of_status(status)
            case exceptions.GoogleAuthError() if not isinstance(error, exceptions.TransportError):
                return BadCredentials(type(error).__name__)
        return network_fault(error)

    async def _call(self, url: Url, **arguments: Any) -> Any:
        if not url.key:
            raise FileNotFoundError
        return await self._fs._call("GET", "b/{}/o/{}", url.host, url.key, **arguments)
