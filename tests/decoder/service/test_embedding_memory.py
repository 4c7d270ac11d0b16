import asyncio
import math

from tandem_core.runtime.fairness import NOBODY, Owner
from tandem_decoder.service.embedding_memory import EmbeddingMemory


def test_a_reservation_skips_the_queue_only_if_it_delays_nobody_and_cancelling_frees_all():
    async def scenario():
        memory, holders = EmbeddingMemory(10), []

        async def hold(name, size):
            async with memory.reserve(size, NOBODY, arrived_at=0):
                holders.append(name)
                await asyncio.Event().wait()

        async def cancel(*names):
            for name in names:
                tasks[name].cancel()
            for _ in range(3):
                await asyncio.sleep(0)

        sizes = {"first": 6, "large": 8, "small": 3, "tiny": 1, "text": 0, "late": 2, "last": 9}
        tasks = {name: asyncio.create_task(hold(name, size)) for name, size in sizes.items()}
        await cancel()
        assert holders == ["first", "tiny", "text"]
        await cancel("large")
        assert (holders[3:], memory.reserved) == (["small"], 10)
        await cancel(*sizes)
        assert memory.reserved == 0

    asyncio.run(scenario())


def test_a_preempted_request_goes_before_those_that_arrived_after_it():
    async def scenario():
        memory, order = EmbeddingMemory(10), []

        async def hold(arrived_at):
            async with memory.reserve(6, NOBODY, arrived_at):
                order.append(arrived_at)

        async with memory.reserve(6, NOBODY, arrived_at=3):
            waiting = asyncio.gather(*map(hold, (4, 5, 1, 2)))
            await asyncio.sleep(0)
        await waiting
        assert (order, memory.reserved) == ([1, 2, 4, 5], 0)

    asyncio.run(scenario())


class Holders:
    """A name such as "a1x" means tenant a, its request 1, and that request's choice x."""

    def __init__(self, capacity):
        self.memory, self.holding, self.revoked = EmbeddingMemory(capacity), set(), []
        self._tasks = {}

    async def add(self, *names, size=3, arrived_at=0):
        for name in names:
            self._tasks[name] = asyncio.create_task(self._hold(name, size, arrived_at))
        await self._settle()

    async def end(self, name):
        self.holding.remove(name)
        self._tasks[name].cancel()
        await self._settle()

    async def _hold(self, name, size, arrived_at):
        owner = Owner(name[:1].encode(), name[:2])
        while True:
            async with self.memory.reserve(size, owner, arrived_at) as reservation:
                self.holding.add(name)
                async with reservation.until_revoked():
                    await asyncio.Event().wait()
                self.holding.remove(name)
                self.revoked.append(name)

    async def _settle(self):
        for _ in range(50):
            await asyncio.sleep(0)


def test_memory_is_revoked_from_a_tenant_or_request_that_has_more_and_never_back():
    async def scenario():
        holders = Holders(12)
        await holders.add("a1w", "a1x", "a1y", "a1z", "a1v")
        await holders.add("a2")
        assert holders.holding == {"a1w", "a1x", "a1y", "a2"}
        await holders.add("b1", "b2", "b3")
        assert holders.holding == {"a1w", "a2", "b1", "b2"}
        assert holders.revoked == ["a1z", "a1y", "a1x"] and holders.memory.reserved == 12

    asyncio.run(scenario())


def test_nothing_is_revoked_in_vain_and_resumed_answers_do_not_pass_another_tenant():
    async def scenario():
        holders = Holders(12)
        await holders.add("a1", "a2", size=6)
        await holders.add("a3", "a4", size=12, arrived_at=-math.inf)
        await holders.add("b1", size=12, arrived_at=9)
        assert (holders.holding, holders.revoked) == ({"a1", "a2"}, [])
        await holders.end("a1")
        await holders.end("a2")
        assert holders.holding == {"a3"}
        await holders.end("a3")
        assert holders.holding == {"b1"}

    asyncio.run(scenario())
