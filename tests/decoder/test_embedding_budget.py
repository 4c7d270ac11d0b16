import asyncio

from tandem_decoder.admission import EmbeddingBudget


def test_media_waits_its_turn_text_does_not_and_cancelling_returns_everything():
    async def scenario():
        budget, holders = EmbeddingBudget(10), []

        async def hold(name, size):
            async with budget.reserve(size):
                holders.append(name)
                await asyncio.Event().wait()

        async def cancel(*names):
            for name in names:
                tasks[name].cancel()
            for _ in range(3):
                await asyncio.sleep(0)

        sizes = {"first": 6, "large": 8, "small": 2, "text": 0, "last": 9}
        tasks = {name: asyncio.create_task(hold(name, size)) for name, size in sizes.items()}
        await cancel()
        assert holders == ["first", "text"]
        await cancel("large")
        assert (holders[2:], budget.reserved) == (["small"], 8)
        await cancel("first", "small", "text", "last")
        assert budget.reserved == 0

    asyncio.run(scenario())
