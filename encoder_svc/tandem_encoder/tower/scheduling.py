"""Decides which request uses the tower next. Small requests go first, and none starves."""

import asyncio
import heapq
import itertools
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

Priority = tuple[float, int]  # Virtual finish time, then order of arrival. The lowest goes first.


class FairShare:
    """Fair queueing: orders requests by when each would finish if all shared the tower equally.

    A photo goes ahead of long videos. Videos of equal size go in order of arrival, so that the
    first can generate its answer while the later ones are encoded.
    """

    def __init__(self) -> None:
        self.requests = 0
        self._arrivals = itertools.count()
        self._virtual_time = 0.0  # Tiles encoded so far, divided among the open requests.

    @contextmanager
    def add_request(self, tiles: int) -> Iterator[Priority]:
        self.requests += 1
        try:
            yield self._virtual_time + tiles, next(self._arrivals)
        finally:
            self.requests -= 1

    def record_encoded(self, tiles: int) -> None:
        self._virtual_time += tiles / max(self.requests, 1)


class PrioritySemaphore:
    """A semaphore that wakes the waiter with the lowest priority value first."""

    def __init__(self, count: int) -> None:
        self._free = count
        self._arrivals = itertools.count()
        self._waiters: list[tuple[Priority, int, asyncio.Future[None]]] = []

    @asynccontextmanager
    async def take(self, priority: Priority) -> AsyncIterator[None]:
        granted = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiters, (priority, next(self._arrivals), granted))
        try:
            self._wake_waiters()
            await granted
            yield
        finally:
            if not granted.cancelled():
                self._free += 1
                self._wake_waiters()

    def _wake_waiters(self) -> None:
        while self._free and self._waiters:
            _, _, granted = heapq.heappop(self._waiters)
            if not granted.cancelled():
                self._free -= 1
                granted.set_result(None)
