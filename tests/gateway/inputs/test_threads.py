"""A large request's work holds up neither the event loop nor another tenant."""

import asyncio
import threading

from tandem_gateway.inputs import threads
from tests.support.patience import PATIENCE_S


def test_others_are_served_while_one_tenants_long_work_waits():
    async def serve():
        released = threading.Event()
        flood = [  # More than asyncio has threads.
            asyncio.create_task(threads.run(b"a", 1, lambda: released.wait(PATIENCE_S)))
            for _ in range(40)
        ]
        await asyncio.sleep(0)
        try:
            for estimate_s in (0, 0.01, 1):
                assert await threads.run(b"b", estimate_s, lambda: "served") == "served"
            assert not any(task.done() for task in flood)
        finally:
            released.set()
        assert all(await asyncio.gather(*flood))

    asyncio.run(serve())
