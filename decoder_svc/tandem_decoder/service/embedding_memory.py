"""Limits the memory for embeddings that are not yet in the KV cache."""

import asyncio
import bisect
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from tandem_core.errors import MediaTooLarge


@dataclass(slots=True, eq=False)
class _Reservation:
    size: int
    arrived_at: float
    granted: asyncio.Event = field(default_factory=asyncio.Event)


class EmbeddingMemory:
    """Grants whole reservations in order. One may skip the queue if that delays no other."""

    def __init__(self, capacity: int) -> None:
        self.reserved = 0
        self._capacity = capacity
        self._reservations: list[_Reservation] = []  # Granted and waiting ones, oldest first.

    @asynccontextmanager
    async def reserve(self, size: int, arrived_at: float) -> AsyncIterator[None]:
        """`arrived_at` is the request's, so a preempted answer does not wait for the queue."""
        if size > self._capacity:
            raise MediaTooLarge(
                f"The media needs {size:,} bytes of embeddings, over the limit of "
                f"{self._capacity:,}. Send less of it, or raise --embedding-budget-gb."
            )
        if not size:
            yield
            return
        reservation = _Reservation(size, arrived_at)
        bisect.insort(self._reservations, reservation, key=lambda each: each.arrived_at)
        try:
            self._grant_waiting()
            await reservation.granted.wait()
            yield
        finally:
            self._reservations.remove(reservation)
            if reservation.granted.is_set():
                self.reserved -= size
            self._grant_waiting()

    def _grant_waiting(self) -> None:
        waiting = [each for each in self._reservations if not each.granted.is_set()]
        while waiting and self._try_grant(waiting[0]):
            del waiting[0]
        if not waiting:
            return
        # The first waiting reservation must fit as soon as all older ones have ended. So the newer
        # ones may use only the capacity that it leaves.
        first, *others = waiting
        newer = self._reservations[self._reservations.index(first) :]
        room = self._capacity - first.size - sum(r.size for r in newer if r.granted.is_set())
        for reservation in others:
            if reservation.size <= room and self._try_grant(reservation):
                room -= reservation.size

    def _try_grant(self, reservation: _Reservation) -> bool:
        if self.reserved + reservation.size > self._capacity:
            return False
        self.reserved += reservation.size
        reservation.granted.set()
        return True
