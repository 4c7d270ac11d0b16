"""Taking turns at something scarce, small requests first and yet none for ever last."""

import asyncio
import heapq
import itertools
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

Rank = tuple[float, int]


class FairOrder:
    """Ranks requests by when each would end if all shared the tower equally.

    A photo goes ahead of long videos, and equal videos go in order, so that the first can be
    generating while later ones are encoded.
    """

    def __init__(self) -> None:
        self.requests = 0
        self._arrivals = itertools.count()
        self._tiles_each = 0.0  # What a request that had always been here would have been given.

    @contextmanager
    def ranked(self, tiles: int) -> Iterator[Rank]:
        self.requests += 1
        try:
            yield self._tiles_each + tiles, next(self._arrivals)
        finally:
            self.requests -= 1

    def note_done(self, tiles: int) -> None:
        self._tiles_each += tiles / max(self.requests, 1)


class PrioritySemaphore:
    """A semaphore that serves the lowest rank first."""

    def __init__(self, count: int) -> None:
        self._free = count
        self._arrivals = itertools.count()
        self._waiting: list[tuple[Rank, int, asyncio.Future[None]]] = []

    @asynccontextmanager
    async def take(self, rank: Rank) -> AsyncIterator[None]:
        turn = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (rank, next(self._arrivals), turn))
        try:
            self._hand_out()
            await turn
            yield
        finally:
            if not turn.cancelled():
                self._free += 1
                self._hand_out()

    def _hand_out(self) -> None:
        while self._free and self._waiting:
            if not (turn := heapq.heappop(self._waiting)[2]).cancelled():
                self._free -= 1
                turn.set_result(None)
