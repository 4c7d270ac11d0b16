import asyncio

from tandem_decoder.service.embedding_memory import EmbeddingMemory


def test_a_reservation_skips_the_queue_only_if_it_delays_nobody_and_cancelling_frees_all():
    async def scenario():
        memory, holders = EmbeddingMemory(10), []

        async def hold(name, size):
            async with memory.reserve(size, arrived_at=0):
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
            async with memory.reserve(6, arrived_at):
                order.append(arrived_at)

        async with memory.reserve(6, arrived_at=3):
            waiting = asyncio.gather(*map(hold, (4, 5, 1, 2)))
            await asyncio.sleep(0)
        await waiting
        assert (order, memory.reserved) == ([1, 2, 4, 5], 0)

    asyncio.run(scenario())
