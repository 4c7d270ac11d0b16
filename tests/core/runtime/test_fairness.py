"""One tenant can use all of a queue or a semaphore, and cannot keep another tenant out."""

import asyncio
from contextlib import ExitStack

import pytest

from tandem_core.errors import Overloaded
from tandem_core.runtime.admission import AdmissionLimit
from tandem_core.runtime.fairness import FairSemaphore, Owner, current_owner


def test_a_full_queue_admits_each_other_tenant_up_to_an_equal_share():
    limit = AdmissionLimit(12, "requests", "--flag")
    with ExitStack() as queued:

        def fill(tenant, cost=1):
            before = limit.used
            with pytest.raises(Overloaded):
                for _ in range(99):
                    queued.enter_context(limit.holding(cost, tenant=tenant))
            return limit.used - before

        assert [fill(tenant) for tenant in (b"a", b"b", b"a", b"c", b"d")] == [12, 6, 0, 4, 3]
        assert fill(b"e", cost=3) == 3, "a tenant's first request may be over its share"
    with ExitStack() as queued:
        assert fill(b"e") == 12


class Holders:
    """A name such as "a1x" means tenant a, its request 1, and that request's call x."""

    def __init__(self, count, spare):
        self._semaphore, self._tasks, self._started = FairSemaphore(count, spare), {}, []

    async def add(self, *names, priority=()):
        for name in names:
            self._tasks[name] = asyncio.create_task(self._hold(name, priority))
        return await self._newly_started()

    async def end(self, *names):
        for name in names:
            self._tasks[name].cancel()
        return await self._newly_started()

    async def _hold(self, name, priority):
        current_owner.set(Owner(name[:1].encode(), name[:2]))
        async with self._semaphore.take(priority):
            self._started.append(name)
            await asyncio.Event().wait()

    async def _newly_started(self):
        for _ in range(4):
            await asyncio.sleep(0)
        started, self._started = self._started, []
        return started


def test_places_go_to_tenants_in_turn_and_then_to_their_requests_in_turn():
    async def scenario():
        holders = Holders(2, spare=0)
        assert await holders.add("a1x", "a1y", "a1z", "a2", "b1", "b2", "c1") == ["a1x", "a1y"]
        order = [await holders.end(name) for name in ("a1x", "b1", "c1", "b2", "a1y")]
        assert order == [["b1"], ["c1"], ["b2"], ["a2"], ["a1z"]]

    asyncio.run(scenario())


def test_a_spare_place_is_only_for_a_tenant_that_has_none():
    async def scenario():
        holders = Holders(2, spare=1)
        assert await holders.add("a1", "a2", "a3") == ["a1", "a2"]
        assert await holders.add("b1", "b2") == ["b1"]
        assert await holders.end("a1") == [], "the spare place is free again"
        assert await holders.add("c1", "d1") == ["c1"]

    asyncio.run(scenario())


def test_a_tenants_places_go_by_priority_and_survive_cancelling():
    async def scenario():
        holders = Holders(1, spare=0)
        for rank in (0, 9, 2, 5, 1, 3):
            await holders.add(f"a{rank}", priority=(rank,))
        assert await holders.end("a2") == []
        assert await holders.end("a0", "a1") == ["a3"]  # a1 is cancelled as it gets the place.
        assert [await holders.end(name) for name in ("a3", "a5")] == [["a5"], ["a9"]]

    asyncio.run(scenario())
