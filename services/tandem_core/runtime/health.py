"""A tier's health: its open calls, its threads' progress, and whether it is draining."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from tandem_core.errors import Draining
from tandem_core.v1 import replica_pb2 as pb

METRICS_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# Time for an interrupted call to send its error to the caller.
_EVICTION_GRACE_S = 1.0


@dataclass(slots=True)
class Progress:
    """One thread's progress. The watchdog finds it stalled if it has work and does not tick."""

    name: str
    has_work: Callable[[], bool]
    ticks: int = 0

    def tick(self) -> None:
        self.ticks += 1


class Health:
    def __init__(self, tier: str) -> None:
        self.threads: list[Progress] = []
        self.queues: Callable[[], str] = lambda: ""  # For the watchdog's report of a stall.
        self.metrics: Callable[[], bytes] = lambda: b""  # In Prometheus's text format.
        self.draining = asyncio.Event()
        self.is_stalled = False
        self._tier = tier
        self._calls: set[asyncio.Timeout] = set()
        self._idle = asyncio.Event()
        self._idle.set()

    @property
    def open_calls(self) -> int:
        return len(self._calls)

    @property
    def condition(self) -> pb.Condition.ValueType:
        if self.draining.is_set():
            return pb.CONDITION_DRAINING
        return pb.CONDITION_STALLED if self.is_stalled else pb.CONDITION_SERVING

    def check_not_draining(self) -> None:
        if self.draining.is_set():
            raise self._stopping()

    @asynccontextmanager
    async def call(self, *, is_new_work: bool = True) -> AsyncIterator[None]:
        """Counts the block as an open call. `drain` waits for it, and `evict` interrupts it."""
        if is_new_work:
            self.check_not_draining()
        eviction = asyncio.timeout(None)
        try:
            async with eviction:
                self._calls.add(eviction)
                self._idle.clear()
                yield
        except TimeoutError:
            if eviction.expired():
                raise self._stopping() from None
            raise
        finally:
            self._calls.discard(eviction)
            if not self._calls:
                self._idle.set()

    async def drain(self) -> None:
        """Refuses new calls, and returns when the open ones have ended."""
        self.draining.set()
        await self._idle.wait()

    async def evict(self) -> None:
        """Fails each open call with Draining, so that its caller knows that this is no crash."""
        self.draining.set()
        for eviction in self._calls:
            if not eviction.expired():
                eviction.reschedule(0)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._idle.wait(), _EVICTION_GRACE_S)

    def _stopping(self) -> Draining:
        return Draining(f"The {self._tier} is stopping.", retry_after_s=1)
