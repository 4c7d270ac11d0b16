"""Limits the memory for embeddings that are not yet in the KV cache."""

import asyncio
import bisect
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from tandem_core.errors import MediaTooLarge
from tandem_core.runtime.fairness import Owner


@dataclass(slots=True, eq=False)
class Reservation:
    size: int
    owner: Owner
    arrived_at: float
    granted: asyncio.Event = field(default_factory=asyncio.Event)
    has_skipped: bool = False  # It was granted before its turn.
    is_revoked: bool = False  # Another request needs the memory, so the holder should release it.
    _interruption: asyncio.Timeout | None = None

    @asynccontextmanager
    async def until_revoked(self) -> AsyncIterator[None]:
        """Ends the block early, with no exception, if the reservation is revoked."""
        interruption = asyncio.timeout(0 if self.is_revoked else None)
        try:
            async with interruption as self._interruption:
                yield
        except TimeoutError:
            if not interruption.expired():
                raise
        finally:
            self._interruption = None

    def revoke(self) -> None:
        self.is_revoked = True
        if self._interruption:
            self._interruption.reschedule(0)


class EmbeddingMemory:
    """Grants whole reservations to tenants in turn, and to a tenant's requests in order.

    A reservation may skip the queue if that delays no other.
    """

    def __init__(self, capacity: int) -> None:
        self.reserved = 0
        self._capacity = capacity
        # Each tenant's are oldest first. The tenant that was served last is last.
        self._waiting: dict[bytes, list[Reservation]] = {}
        self._granted: list[Reservation] = []

    @asynccontextmanager
    async def reserve(
        self, size: int, owner: Owner, arrived_at: float
    ) -> AsyncIterator[Reservation]:
        """`arrived_at` is the request's, so a preempted answer goes first within its tenant."""
        if size > self._capacity:
            raise MediaTooLarge(
                f"The media needs {size:,} bytes of embeddings, over the limit of "
                f"{self._capacity:,}. Send less of it, or raise --embedding-budget-gb."
            )
        reservation = Reservation(size, owner, arrived_at)
        if not size:
            yield reservation
            return
        queue = self._waiting.setdefault(owner.tenant, [])
        bisect.insort(queue, reservation, key=lambda each: each.arrived_at)
        try:
            self._grant_waiting()
            await reservation.granted.wait()
            yield reservation
        finally:
            if reservation.granted.is_set():
                self._granted.remove(reservation)
                self.reserved -= size
            else:
                self._dequeue(reservation)
            self._grant_waiting()

    def _grant_waiting(self) -> None:
        while (first := self._next_in_turn()) and self._try_grant(first):
            pass
        if first is None or self._revoke_for(first):
            return
        # The first must fit as soon as all that were granted in turn have ended. So the others may
        # use only the capacity that it leaves.
        room = self._capacity - first.size - sum(r.size for r in self._granted if r.has_skipped)
        for reservation in [each for queue in self._waiting.values() for each in queue]:
            if reservation.size <= room and self._try_grant(reservation):
                reservation.has_skipped = True
                room -= reservation.size

    def _next_in_turn(self) -> Reservation | None:
        if not self._waiting:
            return None
        by_tenant, by_request = _counts(self._granted)
        tenant = min(self._waiting, key=lambda each: by_tenant[each])
        return min(self._waiting[tenant], key=lambda each: by_request.get(each.owner, 0))

    def _try_grant(self, reservation: Reservation) -> bool:
        if self.reserved + reservation.size > self._capacity:
            return False
        tenant = reservation.owner.tenant
        self._waiting[tenant] = self._waiting.pop(tenant)
        self._dequeue(reservation)
        self._granted.append(reservation)
        self.reserved += reservation.size
        reservation.granted.set()
        return True

    def _revoke_for(self, waiting: Reservation) -> bool:
        """Returns True if enough memory will soon be free. Otherwise it revokes nothing.

        A request can hold memory for minutes, while it waits for the tower or for a running slot.
        """
        kept, victims = [each for each in self._granted if not each.is_revoked], []
        while sum(each.size for each in kept) + waiting.size > self._capacity:
            if (victim := _victim_for(waiting.owner, kept)) is None:
                return False
            kept.remove(victim)
            victims.append(victim)
        for victim in victims:
            victim.revoke()
        return True

    def _dequeue(self, reservation: Reservation) -> None:
        queue = self._waiting[reservation.owner.tenant]
        queue.remove(reservation)
        if not queue:
            del self._waiting[reservation.owner.tenant]


def _victim_for(owner: Owner, granted: list[Reservation]) -> Reservation | None:
    """The victim's tenant or request keeps at least as many reservations as `owner` then has."""
    by_tenant, by_request = _counts(granted)
    [(tenant, most)] = by_tenant.most_common(1)
    if most <= by_tenant[owner.tenant] + 1:
        tenant = owner.tenant
    candidates = [
        each
        for each in reversed(granted)
        if each.owner.tenant == tenant
        and (tenant != owner.tenant or by_request[each.owner] > by_request[owner] + 1)
    ]
    return max(candidates, key=lambda each: by_request[each.owner], default=None)


def _counts(granted: list[Reservation]) -> tuple[Counter[bytes], Counter[Owner]]:
    return Counter(each.owner.tenant for each in granted), Counter(each.owner for each in granted)
