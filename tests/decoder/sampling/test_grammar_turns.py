"""One tenant's slow schemas do not keep another tenant's from compiling."""

import asyncio
import threading

from tandem_core.runtime.fairness import Owner, current_owner
from tandem_decoder.sampling.grammar import Grammars
from tests.support.patience import PATIENCE_S


def test_slow_schemas_keep_their_turns_when_cancelled_and_leave_a_thread_for_another_tenant():
    grammars, may_end, started = Grammars(None, 0), threading.Event(), []

    def compile_in_thread(schema, *_):
        started.append(schema)
        assert schema == "quick" or may_end.wait(PATIENCE_S)
        return schema

    grammars._compile = compile_in_thread

    async def compile_for(tenant, schema):
        current_owner.set(Owner(tenant))
        return await grammars.compile(schema, (), ())

    async def scenario():
        for _ in range(5):
            slow = [asyncio.create_task(compile_for(b"a", "slow")) for _ in range(4)]
            await asyncio.sleep(0)
            for task in slow:
                task.cancel()
        last = asyncio.create_task(compile_for(b"a", "last"))
        try:
            assert await compile_for(b"b", "quick") == "quick" and "last" not in started
        finally:
            may_end.set()
        assert await last == "last" and started.count("slow") == 4

    asyncio.run(scenario())
