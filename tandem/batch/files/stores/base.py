"""What a job needs from a store, and the ways in which a store can fail."""

import random
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from http import HTTPStatus

from tandem.batch.files.types import Stat
from tandem.batch.files.url import Url

CONNECT_TIMEOUT_S = 10
STALL_TIMEOUT_S = 30
CHUNK_BYTES = 256 * 1024
MIN_TRIES = 4  # Even with an outage timeout of 0.
FIRST_PAUSE_S = 0.25


class Fault(Exception):
    """Its text never quotes a library or a server, because they repeat URLs and keys."""


class Unreadable(Fault):
    """Another try would give the same answer, and other objects may be fine."""


class Missing(Unreadable):
    pass


class Forbidden(Fault):
    """Either this object is protected, or the credentials are bad."""


class BadCredentials(Fault):
    pass


class Unavailable(Fault):
    """Another try may succeed."""


class Throttled(Unavailable):
    pass


@dataclass(frozen=True, slots=True)
class Response:
    stat: Stat  # Of the whole object. The size is 0 if the server does not tell it.
    chunks: AsyncIterator[bytes]
    is_range: bool


class Store(ABC):
    """Its methods run in fsspec's event loop. They raise the library's errors."""

    @abstractmethod
    def get(self, url: Url, span: range | None = None) -> AbstractAsyncContextManager[Response]: ...

    @abstractmethod
    async def stat(self, url: Url) -> Stat: ...

    @abstractmethod
    async def list_page(self, bucket: str, prefix: str, token: str) -> tuple[list[str], str]:
        """Returns sorted keys, and the token of the next page if there is one."""

    @abstractmethod
    def fault(self, error: Exception) -> Fault: ...


def pause_after(tries: int) -> float:
    """It doubles up to about 4 s. The random part keeps requests from returning all at once."""
    return FIRST_PAUSE_S * 2.0 ** min(tries - 1, 4) * random.uniform(0.75, 1.25)


def range_header(span: range) -> str:
    return f"bytes={span.start}-{span.stop - 1}"


def fault_of_status(status: int, code: str = "") -> Fault:
    phrase = next((known.phrase for known in HTTPStatus if known == status), "")
    text = f"HTTP {status} {code or phrase}".strip()
    if status in (404, 410):
        return Missing(text)
    if status in (401, 403):
        return Forbidden(text)
    if status == 429 or code == "SlowDown":
        return Throttled(text)
    if status >= 500 or status == 408 or code == "RequestTimeout":
        return Unavailable(text)
    return Unreadable(text)
