"""The asyncio client."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from functools import partial
from typing import Any, Self, Unpack

import grpc

from tandem.client import replies
from tandem.client.inputs import Attachment, Options, Prompt
from tandem.client.requests import Request
from tandem.client.results import Answer, Delta, MediaReport, ModelInfo, TokenCount
from tandem.client.target import DEFAULT_ADDRESS, Deadline, Target
from tandem_core import rpc, uploads
from tandem_core.errors import Unavailable
from tandem_core.v1 import gateway_pb2 as pb
from tandem_core.v1.gateway_pb2_grpc import GatewayStub


class AsyncClient:
    """`Client` for asyncio. Files are read and hashed off the event loop."""

    def __init__(self, address: str = DEFAULT_ADDRESS, *, timeout: float | None = None) -> None:
        self._target = Target(address, timeout)
        # A channel belongs to one event loop, and a client may be made before any, or outlive one.
        self._channels: dict[asyncio.AbstractEventLoop, grpc.aio.Channel] = {}

    @property
    def address(self) -> str:
        return self._target.address

    async def ask(
        self,
        prompt: Prompt,
        *media: Attachment,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> Answer:
        """Answers a question or a conversation. `media` goes before the last message's text."""
        async with self.stream(prompt, *media, timeout=timeout, **options) as stream:
            async for _ in stream:
                pass
            return stream.answer

    def stream(
        self,
        prompt: Prompt,
        *media: Attachment,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> "AsyncStream":
        """As `ask`, piece by piece. The request is sent when it is first read."""
        prepare, deadline = partial(Request, prompt, media, options), self._target.deadline(timeout)
        return AsyncStream(
            _Call(self._stub().Chat, pb.ChatRequest, prepare, self._target, deadline)
        )

    async def tokenize(
        self,
        prompt: Prompt,
        *media: Attachment,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> TokenCount:
        """What `ask` would cost, and what the model would see, without running the model."""
        prepare, deadline = partial(Request, prompt, media, options), self._target.deadline(timeout)
        call = _Call(self._stub().Tokenize, pb.TokenizeRequest, prepare, self._target, deadline)
        return replies.token_count([response async for response in call.responses()])

    async def describe(self, *, timeout: float | None = None) -> ModelInfo:
        """The model that is served. Raises unless every tier can serve."""
        seconds = self._target.deadline(timeout).remaining_s
        with rpc.calling(self._target.name):
            described = await self._stub().DescribeModel(pb.DescribeModelRequest(), timeout=seconds)
        return replies.model_info(described)

    async def close(self) -> None:
        """Closes this event loop's connection. Calls still under way on it raise Unavailable."""
        if channel := self._channels.pop(asyncio.get_running_loop(), None):
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _stub(self) -> Any:
        loop = asyncio.get_running_loop()
        if loop not in self._channels:
            for closed in [other for other in list(self._channels) if other.is_closed()]:
                self._channels.pop(closed, None)
            self._channels[loop] = rpc.channel(self.address)
        return GatewayStub(self._channels[loop])


class AsyncStream:
    """An answer's deltas. Leaving its `async with`, or closing it, cancels the request."""

    def __init__(self, call: "_Call") -> None:
        self._call = call
        self._transcript = replies.Transcript()

    async def __aiter__(self) -> AsyncIterator[Delta]:
        async with aclosing(self._call.responses()) as responses:
            async for response in responses:
                if delta := self._transcript.add(response):
                    yield delta
        if not self._call.is_cancelled:
            self._transcript.check_finished()

    @property
    def media(self) -> tuple[MediaReport, ...]:
        """What the model saw, from the first delta on."""
        return self._transcript.media

    @property
    def answer(self) -> Answer:
        """All of it, once the stream has been read to its end."""
        return self._transcript.answer()

    async def close(self) -> None:
        self._call.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


class _Call:
    def __init__(
        self,
        method: Any,
        envelope: Any,
        prepare: Callable[[], Request],
        target: Target,
        deadline: Deadline,
    ) -> None:
        self.is_cancelled = False
        self._method = method
        self._envelope = envelope
        self._prepare = prepare
        self._peer = target.name
        self._deadline = deadline
        self._call: Any = None

    async def responses(self) -> AsyncGenerator[Any, None]:
        """All but requests to upload, which it answers."""
        request = await asyncio.to_thread(self._prepare)
        if self.is_cancelled or self._call:
            return
        self._call = call = self._method(timeout=self._deadline.remaining_s)
        try:
            with rpc.calling(self._peer):
                await uploads.write_quietly(call, self._envelope(completion=request.completion))
                while (response := await call.read()) is not grpc.aio.EOF:
                    if response.HasField("upload"):
                        await self._upload(request, response)
                    else:
                        yield response
        except asyncio.CancelledError:
            if rpc.task_is_cancelled():
                raise
            if not self.is_cancelled:
                raise Unavailable("The client was closed during the call.") from None
        finally:
            call.cancel()

    def cancel(self) -> None:
        self.is_cancelled = True
        if self._call:
            self._call.cancel()

    async def _upload(self, request: Request, response: Any) -> None:
        chunks = request.chunks_of(response.upload.source)
        while chunk := await asyncio.to_thread(next, chunks, None):
            if not await uploads.write_quietly(self._call, self._envelope(chunk=chunk)):
                return
