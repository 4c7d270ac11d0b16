"""Picks the store for a URL, and runs its calls in fsspec's event loop."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from tandem.batch.errors import BatchError, BatchStopped, printable
from tandem.batch.extras import require
from tandem.batch.files.stores.base import BadCredentials, Fault, Store, Unreadable
from tandem.batch.files.url import Url
from tandem_core.errors import TandemError

T = TypeVar("T")
Action = Callable[[Store], Awaitable[T]]

# fsspec never sees a scheme, so a row cannot choose one of its chained or other protocols.
_KINDS = {"s3": "s3", "gs": "gs", "http": "http", "https": "http"}
# These log signed URLs, keys and session tokens.
_LOGGERS = ("aiobotocore", "botocore", "fsspec", "gcsfs", "google.auth", "s3fs")
_stores: dict[str, "asyncio.Future[Store]"] = {}

log = logging.getLogger(__name__)


class StoreOutage(BatchStopped):
    """A store did not answer. It may answer later."""


class NoRoom(Exception):
    """A download must wait for disk space."""

    def __init__(self, size: int) -> None:
        self.size = size


def start(work: Coroutine[Any, Any, T]) -> Future[T]:
    from fsspec.asyn import get_loop

    return asyncio.run_coroutine_threadsafe(work, get_loop())


async def call(url: Url, action: Action[T]) -> T:
    """Tries once. Raises a Fault or a BatchError, which hold no part of the library's error."""
    if url.scheme not in _KINDS:
        raise Unreadable("a URL must start with s3://, gs://, http://, https:// or file://")
    if url.has_login and not url.is_http:
        raise Unreadable("a URL cannot hold a store's keys. Put them in the environment")
    if (kind := _KINDS[url.scheme]) not in _stores:
        _stores[kind] = asyncio.ensure_future(asyncio.to_thread(_connect, kind))
    try:
        store = await asyncio.shield(_stores[kind])
    except Exception:
        forget_clients()
        raise
    try:
        return await action(store)
    except (Fault, NoRoom, BatchError, TandemError):
        raise
    except Exception as error:
        fault = store.fault(error)
    raise fault


def forget_clients() -> None:
    """The next call reads the credentials again, which the program may have corrected."""
    _stores.clear()


def refused(url: Url, fault: Fault) -> BatchError:
    forget_clients()
    remedy = "Check the credentials"
    if url.is_http:
        remedy += ", or sign the URLs again if they have expired"
    cause = (
        "The credentials do not work for" if isinstance(fault, BadCredentials) else "Cannot read"
    )
    return BatchError(f"{cause} {url}: {fault}. {remedy}, and then run the job again.")


def log_outage(url: Url, fault: Exception, timeout_s: float) -> None:
    log.warning(
        "%s does not answer (%s). Waiting for up to %g s (--outage-timeout).",
        printable(f"{url.scheme}://{url.host}"),
        fault,
        timeout_s,
    )


def _connect(kind: str) -> Store:
    for name in _LOGGERS:
        logging.getLogger(name).setLevel(logging.CRITICAL)
    require({"s3": "s3fs", "gs": "gcsfs", "http": "aiohttp"}[kind], kind, f"Reading {kind}:// URLs")
    try:
        if kind == "s3":
            from tandem.batch.files.stores.s3 import S3

            return S3()
        if kind == "gs":
            from tandem.batch.files.stores.gcs import Gcs

            return Gcs()
        from tandem.batch.files.stores.http import Http

        return Http()
    except Exception as error:  # Its text may quote a key.
        cause = type(error).__name__
    raise BatchError(f"The settings or credentials for {kind}:// URLs do not work ({cause}).")
