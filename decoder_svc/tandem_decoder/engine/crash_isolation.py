"""Crash isolation: finding the one request that crashes replicas, without blaming the others.

When a decoder crashes, the gateway retries each of its requests with `trial_tokens` set. The next
decoder runs those requests one at a time. If it crashes too, the request that was running is the
cause, and the gateway fails only that request. notices.proto describes the handshake.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

import grpc

from tandem_core.errors import CrashedReplica, TandemError
from tandem_core.rpc.connection_errors import is_crash
from tandem_core.rpc.notices import Notices, acknowledge
from tandem_core.v1.encoder_pb2 import Heartbeat
from tandem_decoder.engine.engine import Engine
from tandem_decoder.engine.request_state import Output, RequestState


class CrashIsolation:
    """Runs a request alone, if it may have crashed another decoder."""

    def __init__(self, engine: Engine, notices: Notices) -> None:
        self._engine = engine
        self._notices = notices
        self._one_at_a_time = asyncio.Lock()

    @asynccontextmanager
    async def isolating(
        self,
        request: RequestState,
        num_tokens: int,
        fetch: Callable[[list[bytes]], Awaitable[None]],
    ) -> AsyncIterator[None]:
        """Runs the block, and then the request's next `num_tokens`, with all other requests paused.

        The block must submit the request. If `num_tokens` is 0, nothing is paused.
        """
        if not num_tokens:
            yield
            return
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


class EncoderCrashDetector:
    """Tells whether an encoder crashed while its vision tower was running this request."""

    def __init__(self, channel: grpc.aio.Channel) -> None:
        self._channel = channel
        self._is_in_tower = False

    async def on_heartbeat(self, heartbeat: Heartbeat) -> None:
        if heartbeat.HasField("is_in_tower"):
            self._is_in_tower = heartbeat.is_in_tower
        # This comes second, because the encoder may crash as soon as it has the acknowledgement.
        if heartbeat.notice_id:
            await acknowledge(self._channel, heartbeat.notice_id)

    def raise_if_crashed(self, error: TandemError) -> None:
        if is_crash(error) and self._is_in_tower:
            raise CrashedReplica.of("encoder") from None
