"""Decides whether a failed read is tried again, fails its row, or stops the job.

One error cannot tell a bad object from a bad store. So after an error, the last object that the
store gave is read again. If that works, the store is fine.
"""

import asyncio
import math
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import TypeVar

from tandem.batch.errors import BatchStopped
from tandem.batch.files import remote
from tandem.batch.files.stores import base
from tandem.batch.files.stores.base import Fault, Store
from tandem.batch.files.types import Stat
from tandem.batch.files.url import Url
from tandem_core.errors import InvalidMedia

T = TypeVar("T")

_MAX_STRIKES = 7  # Errors of one object in a row, while others can be read.
_MAX_HOSTS = 4096
_MINOR_SHARE = 0.1  # A web server that gave fewer of the job's files is not waited for.
_MAX_UNANSWERED_LOOKS = 32
_PROBE_BYTES = 1024 * 1024


class Unknown(InvalidMedia):
    """The store did not say whether the file exists."""


@dataclass(slots=True)
class _Host:
    """A web server, or all buckets of an object store."""

    served: int = 0
    last_good: Url | None = None
    probe: "asyncio.Task[bool] | None" = None
    is_down: bool = False
    has_failed_a_row: bool = False
    unanswered_looks: int = 0


class Retries:
    def __init__(self, outage_timeout_s: float) -> None:
        self.local_files = 0  # They count among the job's files.
        self.timeout_s = outage_timeout_s
        self._hosts: OrderedDict[str, _Host] = OrderedDict()
        self._served = self._first_tries = 0
        self._last_served = _Host()

    async def call(
        self, url: Url, action: remote.Action[T], on_retry: Callable[[], None] = lambda: None
    ) -> T:
        """Raises InvalidMedia if the row is at fault, and a BatchError if the job must stop."""
        host, strikes, deadline = self._host(url), 0, math.inf
        for tries in count(1):
            try:
                return await self._try(url, action, host, is_first=tries == 1)
            except base.Missing:
                raise InvalidMedia(f"{url} does not exist.") from None
            except base.Unreadable as error:
                raise InvalidMedia(f"Cannot read {url}: {error}.") from None
            except Fault as error:
                fault = error
            if isinstance(fault, base.BadCredentials) and not await self._works(host):
                raise remote.refused(url, fault)
            on_retry()
            deadline = min(deadline, time.monotonic() + self.timeout_s)
            is_late = tries >= base.MIN_TRIES and time.monotonic() >= deadline
            is_forbidden = isinstance(fault, base.Forbidden)
            if await self._is_exception(url, host, fault):
                strikes += 1
                is_dead = host.has_failed_a_row and not host.served
                if is_forbidden or is_dead or is_late or strikes >= _MAX_STRIKES:
                    host.has_failed_a_row = True
                    raise InvalidMedia(f"Cannot read {url}: {fault}.")
            elif is_forbidden:
                # Another row's download may still show that the credentials are good.
                if tries >= base.MIN_TRIES and not self._first_tries:
                    raise remote.refused(url, fault)
            elif is_late:
                raise self.outage(f"Cannot read {url}: {fault}.")
            else:
                strikes = 0
                if tries >= base.MIN_TRIES - 1 and not host.is_down:
                    host.is_down = True
                    remote.log_outage(url, fault, self.timeout_s)
            await asyncio.sleep(base.pause_after(tries))
        raise AssertionError

    async def look(self, url: Url) -> Stat:
        """A stat that the job can do without, so no web server and no refusal holds it up."""
        host = self._host(url)

        async def stat(store: Store) -> Stat:
            try:
                if host.unanswered_looks >= _MAX_UNANSWERED_LOOKS:
                    raise base.Unavailable("its server does not answer")
                found = await store.stat(url)
            except Exception as error:
                fault = error if isinstance(error, Fault) else store.fault(error)
            else:
                host.unanswered_looks = 0
                return found
            is_unanswered = url.is_http and isinstance(fault, base.Unavailable)
            host.unanswered_looks += is_unanswered
            if is_unanswered or isinstance(fault, base.Forbidden):
                raise Unknown(f"Cannot read {url}: {fault}.")
            raise fault

        return await self.call(url, stat)

    def outage(self, cause: str) -> BatchStopped:
        return BatchStopped(
            f"{cause} The job has stopped after waiting for {self.timeout_s:g} s "
            "(--outage-timeout). When the store is back, run it again to resume."
        )

    async def _try(self, url: Url, action: remote.Action[T], host: _Host, is_first: bool) -> T:
        self._first_tries += is_first
        try:
            result = await remote.call(url, action)
        finally:
            self._first_tries -= is_first
        host.last_good, host.is_down, self._last_served = url, False, host
        host.served += 1
        self._served += 1
        return result

    async def _is_exception(self, url: Url, host: _Host, fault: Fault) -> bool:
        """Whether the job's other files can be read, so that the fault is this file's own."""
        if url.is_http and host.served < _MINOR_SHARE * (self._served + self.local_files):
            return not self._served or await self._works(self._last_served)
        return not isinstance(fault, base.Throttled) and await self._works(host)

    async def _works(self, host: _Host) -> bool:
        if host.last_good is None:
            return False
        if host.probe is None or host.probe.done():  # Rows that fail together share one probe.
            host.probe = asyncio.create_task(_can_read(host.last_good))
        return await asyncio.shield(host.probe)

    def _host(self, url: Url) -> _Host:
        name = url.host if url.is_http else url.scheme
        host = self._hosts.setdefault(name, _Host())
        self._hosts.move_to_end(name)
        if len(self._hosts) > _MAX_HOSTS:
            self._hosts.popitem(last=False)
        return host


async def _can_read(url: Url) -> bool:
    async def read(store: Store) -> None:
        async with store.get(url) as response:
            size = 0
            async for chunk in response.chunks:
                if (size := size + len(chunk)) >= _PROBE_BYTES:
                    return

    try:
        with suppress(base.Unreadable):  # For example, it was deleted. The store did answer.
            await remote.call(url, read)
    except Fault:
        return False
    return True
