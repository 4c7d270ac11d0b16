"""Serving API keys in turn, and the requests of one key in turn."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple


class Owner(NamedTuple):
    """The request that some work is for. All of a request's choices have the same owner."""

    tenant: bytes = b""  # Stands for the API key. It is empty without keys, or from an older peer.
    request_id: str = ""


NOBODY = Owner()
# A servicer sets this for each call. The tasks that the call starts inherit it.
current_owner = ContextVar("owner", default=NOBODY)


@dataclass(slots=True, eq=False)
class _Waiter:
    owner: Owner
    priority: tuple[float, ...]
    granted: asyncio.Event = field(default_factory=asyncio.Event)


class FairSemaphore:
    """A free place goes to the tenant that has the fewest, and then to its request with the fewest.

    A place cannot be taken back. So there are also `spare` places, for tenants that have none.
    """

    def __init__(self, count: int, spare: int) -> None:
        self._count = count
        self._spare = spare
        self._waiters: dict[bytes, list[_Waiter]] = {}  # The tenant that was served last is last.
        self._held_by_tenant: Counter[bytes] = Counter()
        self._held_by_request: Counter[Owner] = Counter()

    @asynccontextmanager
    async def take(self, priority: tuple[float, ...] = ()) -> AsyncIterator[None]:
        owner = await self.acquire(priority)
        try:
            yield
        finally:
            self.release(owner)

    async def acquire(self, priority: tuple[float, ...] = ()) -> Owner:
        """Takes a place for `current_owner`. Within a tenant, the lowest priority value wins."""
        waiter = _Waiter(current_owner.get(), priority)
        self._waiters.setdefault(waiter.owner.tenant, []).append(waiter)
        self._grant()
        try:
            await waiter.granted.wait()
        except asyncio.CancelledError:
            if waiter.granted.is_set():
                self.release(waiter.owner)
            else:
                self._dequeue(waiter)
            raise
        return waiter.owner

    def release(self, owner: Owner) -> None:
        self._held_by_tenant -= Counter([owner.tenant])
        self._held_by_request -= Counter([owner])
        self._grant()

    def _grant(self) -> None:
        while self._waiters:
            tenant = min(self._waiters, key=lambda each: self._held_by_tenant[each])
            places = self._count + (0 if self._held_by_tenant[tenant] else self._spare)
            if self._held_by_tenant.total() >= places:
                return
            waiters = self._waiters[tenant] = self._waiters.pop(tenant)
            held = self._held_by_request
            waiter = min(waiters, key=lambda each: (each.priority, held.get(each.owner, 0)))
            self._dequeue(waiter)
            self._held_by_tenant[tenant] += 1
            held[waiter.owner] += 1
            waiter.granted.set()

    def _dequeue(self, waiter: _Waiter) -> None:
        waiters = self._waiters[waiter.owner.tenant]
        waiters.remove(waiter)
        if not waiters:
            del self._waiters[waiter.owner.tenant]
