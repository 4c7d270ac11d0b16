"""Crash isolation: finding the one request that crashes replicas, without blaming the others.

When a decoder crashes, the gateway retries each of its requests with `trial_tokens` set. The next
decoder runs those requests one at a time. If it crashes too, the request that was running is the
cause, and the gateway fails only that request. notices.proto describes the handshake.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

from tandem_core.rpc.notices import Notices
from tandem_decoder.engine.engine import Engine
from tandem_decoder.engine.request_state import Output, RequestState

Fetch = Callable[[list[bytes]], Awaitable[None]]  # Fetches embeddings, given their handles.


class CrashIsolation:
    """Runs a request alone, if it may have crashed another decoder."""

    def __init__(self, engine: Engine, notices: Notices) -> None:
        self._engine = engine
        self._notices = notices
        self._one_at_a_time = asyncio.Lock()

    @asynccontextmanager
    async def isolating(
        self, request: RequestState, num_tokens: int, fetch: Fetch
    ) -> AsyncIterator[None]:
        """Runs the block, and then the request's next `num_tokens`, with all other requests paused.

        The block must submit the request. If this raises, call `Engine.cancel` before any `await`.
        The scheduler isolates only one request at a time.
        """
        # Fetch first, so that the paused requests do not wait for an encoder.
        if request.inputs.shapes:
            await fetch(list(request.inputs.shapes))

        def send_notice(notice_id: str) -> None:
            request.outputs.put_nowait(Output(None, is_alone=True, notice_id=notice_id))

        ended = asyncio.Event()
        on_end = partial(asyncio.get_running_loop().call_soon_threadsafe, ended.set)
        async with self._one_at_a_time:
            # Pause before the notice, or another request's crash could be blamed on this one.
            await self._engine.call_between_steps(
                lambda: self._engine.scheduler.run_alone(request.sequence, num_tokens, on_end)
            )
            await self._notices.deliver(send_notice)
            yield
            await ended.wait()
