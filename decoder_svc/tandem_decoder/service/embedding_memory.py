"""Bounds the embeddings that open requests hold."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from tandem_core.errors import MediaTooLarge


@dataclass(slots=True, eq=False)
class _Claim:
    size: int
    granted: asyncio.Event = field(default_factory=asyncio.Event)


class EmbeddingMemory:
    """Reservations are all or nothing, and in order, but for those that delay nobody by passing."""

    def __init__(self, capacity: int) -> None:
        self.reserved = 0
        self._capacity = capacity
        self._claims: list[_Claim] = []  # Oldest first, granted or not.

    @asynccontextmanager
    async def reserve(self, size: int) -> AsyncIterator[None]:
        if size > self._capacity:
            raise MediaTooLarge(
                f"The media needs {size:,} bytes of embeddings, over the limit of "
                f"{self._capacity:,}. Send less of it, or raise --embedding-budget-gb."
            )
        if not size:
            yield
            return
        self._claims.append(claim := _Claim(size))
        try:
            self._grant()
            await claim.granted.wait()
            yield
        finally:
            self._claims.remove(claim)
            self.reserved -= size * claim.granted.is_set()
            self._grant()

    def _grant(self) -> None:
        waiting = [claim for claim in self._claims if not claim.granted.is_set()]
        while waiting and self._take(waiting[0], self._capacity):
            del waiting[0]
        if not waiting:
            return
        # Those that pass must leave the first one room, for when all before it have ended.
        first, *others = waiting
        passed = self._claims[self._claims.index(first) :]
        spare = self._capacity - first.size - sum(c.size for c in passed if c.granted.is_set())
        for claim in others:
            spare -= claim.size * self._take(claim, spare)

    def _take(self, claim: _Claim, most: int) -> bool:
        if claim.size <= min(most, self._capacity - self.reserved):
            self.reserved += claim.size
            claim.granted.set()
        return claim.granted.is_set()
