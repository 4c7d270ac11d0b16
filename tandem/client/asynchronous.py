"""The asyncio client."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from functools import partial
from typing import Any, Self, Unpack

import grpc

from tandem.client import replies
from tandem.client.inputs import Attachment, Options, Prompt
from tandem.client.requests import Request
from tandem.client.results import Answer, Delta, MediaReport, ModelInfo, TokenCount
from tandem.client.target import DEFAULT_ADDRESS, Route, Target
from tandem_core.errors import TandemError, Unavailable
from tandem_core.rpc import uploads
from tandem_core.rpc.channels import open_channel
from tandem_core.rpc.status import translating_errors
from tandem_core.runtime.tasks import task_is_cancelled
from tandem_core.v1 import gateway_pb2 as pb
from tandem_core.v1.gateway_pb2_grpc import GatewayStub


class AsyncClient:
    """`Client` for asyncio. Files are read and hashed in threads, off the event loop."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        timeout: float | None = None,
        api_key: str | None = None,
        ssl_ca_certs: str | os.PathLike[str] | None = None,
        ssl_server_name: str | None = None,
    ) -> None:
        self._target = Target(address, timeout, api_key, ssl_ca_certs, ssl_server_name)
        # A channel belongs to one event loop, but a client may be used in several loops in turn.
        self._channels: dict[tuple[asyncio.AbstractEventLoop, str], grpc.aio.Channel] = {}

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
        """Like `ask`, but streams the answer. The request is sent when reading starts."""
        prepare = partial(Request, prompt, media, options)
        return AsyncStream(_Call("Chat", self._stub, self._target.route(timeout), prepare))

    async def tokenize(
        self,
        prompt: Prompt,
        *media: Attachment,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> TokenCount:
        """Counts the prompt's tokens, in all and per media item, without running the model."""
        prepare = partial(Request, prompt, media, options)
        call = _Call("Tokenize", self._stub, self._target.route(timeout), prepare)
        return replies.token_count([response async for response in call.responses()])

    async def describe(self, *, timeout: float | None = None) -> ModelInfo:
        """Describes the served model. Raises unless every tier can serve."""
        route, request = self._target.route(timeout), pb.DescribeModelRequest()
        while True:
            try:
                with translating_errors(route.peer):
                    call = self._stub(route.address).DescribeModel
                    return replies.model_info(await call(request, **route.call_options))
            except TandemError as error:
                route.fail_over(error)

    async def close(self) -> None:
        """Closes this event loop's connections. Their unfinished calls raise Unavailable."""
        for address in self._target.addresses:
            if channel := self._channels.pop((asyncio.get_running_loop(), address), None):
                await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _stub(self, address: str) -> Any:
        key = asyncio.get_running_loop(), address
        if key not in self._channels:
            for stale in [other for other in list(self._channels) if other[0].is_closed()]:
                self._channels.pop(stale, None)
            self._channels[key] = open_channel(address, trust=self._target.trust)
        return GatewayStub(self._channels[key])


class AsyncStream:
    """Yields an answer's deltas. Closing it, or leaving its `async with`, cancels the request."""

    def __init__(self, call: "_Call") -> None:
        self._call = call
        self._collector = replies.ResponseCollector()

    async def __aiter__(self) -> AsyncIterator[Delta]:
        async with aclosing(self._call.responses()) as responses:
            async for response in responses:
                if delta := self._collector.add(response):
                    yield delta
        if not self._call.is_cancelled:
            self._collector.check_finished()

    @property
    def media(self) -> tuple[MediaReport, ...]:
        """The size and token count of each media item. Available from the first delta on."""
        return self._collector.media

    @property
    def answer(self) -> Answer:
        """The whole answer. Available once the stream has been read to its end."""
        return self._collector.answer()

    async def close(self) -> None:
        self._call.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


class _Call:
    """One Chat or Tokenize call, which fails over to the next gateway."""

    def __init__(
        self, method: str, stub: Callable[[str], Any], route: Route, prepare: Callable[[], Request]
    ) -> None:
        self.is_cancelled = False
        self._method = method
        self._request_type = getattr(pb, f"{method}Request")
        self._stub = stub
        self._route = route
        self._prepare = prepare
        self._call: Any = None

    async def responses(self) -> AsyncGenerator[Any, None]:
        """Yields the gateway's responses. Upload requests are answered here and not yielded."""
        if self._call:
            return
        request = await asyncio.to_thread(self._prepare)
        while not self.is_cancelled:
            try:
                async with aclosing(self._attempt(request)) as responses:
                    async for response in responses:
                        yield response
                return
            except TandemError as error:
                self._route.fail_over(error)
            except asyncio.CancelledError:
                if task_is_cancelled():
                    raise
                if not self.is_cancelled:
                    raise Unavailable("The client was closed during the call.") from None

    async def _attempt(self, request: Request) -> AsyncGenerator[Any, None]:
        method = getattr(self._stub(self._route.address), self._method)
        self._call = call = method(**self._route.call_options)
        try:
            with translating_errors(self._route.peer):
                await uploads.write_quietly(call, self._request_type(completion=request.completion))
                while (response := await call.read()) is not grpc.aio.EOF:
                    if response.HasField("upload"):
                        await self._upload(request, response)
                        continue
                    if isinstance(response, pb.ChatResponse):
                        request.record_for_resume(response)
                        if response.HasField("delta"):
                            self._route.note_progress()
                    yield response
        finally:
            call.cancel()

    def cancel(self) -> None:
        self.is_cancelled = True
        if self._call:
            self._call.cancel()

    async def _upload(self, request: Request, response: Any) -> None:
        chunks = request.chunks_of(response.upload.source)
        while chunk := await asyncio.to_thread(next, chunks, None):
            if not await uploads.write_quietly(self._call, self._request_type(chunk=chunk)):
                return
