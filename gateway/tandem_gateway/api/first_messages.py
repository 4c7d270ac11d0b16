"""Bounds the memory of gRPC calls whose first message is still arriving.

gRPC collects a message of up to 64 MiB before it shows any of it, so admission control cannot count
it. The only signs of such messages are the growth of the process's memory, and a key's earlier
messages.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager

from tandem_core.errors import Overloaded
from tandem_core.rpc.channels import MAX_MESSAGE_BYTES
from tandem_core.runtime import memory

_KEPT_PER_KEY = 2
_LOOK_EVERY_S = 0.02
# For a while after a key has sent a large message, its calls take turns to receive. A turn is
# short, so that a call on a slow network does not hold up the others.
_LARGE_BYTES, _TAKE_TURNS_FOR_S, _TURN_S = 8 << 20, 10.0, 1.0


class FirstMessages:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max(max_bytes, MAX_MESSAGE_BYTES)
        self._waiting: dict[asyncio.Timeout, str] = {}  # With each key's label. Oldest first.
        self._watching: asyncio.Task[None] | None = None
        self._takes_turns_until: dict[str, float] = {}
        self._turns: defaultdict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_KEPT_PER_KEY)
        )

    async def receive(self, label: str, read: Callable[[], Awaitable[int]]) -> int:
        """`read` receives the message, and returns its size. This returns the same."""
        with ExitStack() as turn:
            if time.monotonic() < self._takes_turns_until.get(label, 0):
                await self._turns[label].acquire()
                turn.callback(self._turns[label].release)
                turn.callback(asyncio.get_running_loop().call_later(_TURN_S, turn.close).cancel)
            async with self._interruptible(label):
                size = await read()
        if size > _LARGE_BYTES:
            self._takes_turns_until[label] = time.monotonic() + _TAKE_TURNS_FOR_S
        return size

    @asynccontextmanager
    async def _interruptible(self, label: str) -> AsyncIterator[None]:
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
