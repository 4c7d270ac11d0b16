"""Bounds the memory of gRPC calls whose first message is still arriving.

gRPC collects a message of up to 64 MiB before it shows any of it, so admission control cannot count
it. The growth of the process's memory is the only sign of such messages.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tandem_core.errors import Overloaded
from tandem_core.rpc.channels import MAX_MESSAGE_BYTES
from tandem_core.runtime import memory

_KEPT_PER_KEY = 2
_LOOK_EVERY_S = 0.02


class FirstMessages:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max(max_bytes, MAX_MESSAGE_BYTES)
        self._waiting: dict[asyncio.Timeout, str] = {}  # With each key's label. Oldest first.
        self._watching: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def receiving(self, label: str) -> AsyncIterator[None]:
        """Interrupts the block with Overloaded if the arriving messages take too much memory."""
        try:
            async with asyncio.timeout(None) as interruption:
                self._waiting[interruption] = label
                if len(self._waiting) > _KEPT_PER_KEY and not self._watching:
                    self._watching = asyncio.create_task(self._watch())
                try:
                    yield
                finally:
                    self._waiting.pop(interruption, None)
        except TimeoutError:
            raise Overloaded(
                "The server is busy receiving large messages (--max-inflight-mb). Try again in "
                "1 s, or send files by their Source.",
                retry_after_s=1,
            ) from None

    async def _watch(self) -> None:
        lowest = memory.resident_bytes()
        while len(self._waiting) > _KEPT_PER_KEY:
            earlier = list(self._waiting)  # A small message does not wait for a whole interval.
            await asyncio.sleep(_LOOK_EVERY_S)
            resident = memory.resident_bytes()
            lowest = min(lowest, resident)
            if resident - lowest > self._max_bytes:
                self._interrupt([each for each in earlier if each in self._waiting])
                lowest = resident
        self._watching = None

    def _interrupt(self, calls: list[asyncio.Timeout]) -> None:
        counts: Counter[str] = Counter()
        for call in calls:
            counts[label := self._waiting[call]] += 1
            if counts[label] > _KEPT_PER_KEY:
                del self._waiting[call]
                call.reschedule(0)
