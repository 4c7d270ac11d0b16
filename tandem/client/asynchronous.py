"""The asyncio client."""

import asyncio
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Callable,
    Iterable,
    Mapping,
)
from contextlib import aclosing, closing, suppress
from functools import partial
from typing import Any, Self, Unpack

import grpc

from tandem.client import mapping, replies
from tandem.client.inputs import Attachment, CallOptions, MapItem, Prompt
from tandem.client.requests import Request
from tandem.client.results import Answer, Delta, ModelInfo, TokenCount
from tandem.client.target import BaseClient, Route
from tandem_core.errors import TandemError, Unavailable
from tandem_core.rpc import uploads
from tandem_core.rpc.channels import open_channel
from tandem_core.rpc.status import translating_errors
from tandem_core.runtime.tasks import task_is_cancelled
from tandem_core.v1 import gateway_pb2 as pb
from tandem_core.v1.gateway_pb2_grpc import GatewayStub


class AsyncClient(BaseClient):
    """`Client` for asyncio. Files are read and hashed in threads, off the event loop."""

    def _set_up_channels(self) -> None:
        # A channel belongs to one event loop, but a client may be used in several loops in turn.
        self._channels: dict[tuple[asyncio.AbstractEventLoop, str], grpc.aio.Channel] = {}

    async def ask(
        self, prompt: Prompt, *media: Attachment, **options: Unpack[CallOptions]
    ) -> Answer:
        """Answers a question or a conversation. `media` goes before the last message's text."""
        return await _read(self.stream(prompt, *media, **options))

    def map(
        self,
        items: Iterable[MapItem] | AsyncIterable[MapItem],
        *,
        concurrency: int = mapping.DEFAULT_CONCURRENCY,
        progress: bool | None = None,
        **options: Unpack[CallOptions],
    ) -> AsyncGenerator[Answer | TandemError, None]:
        """Like `Client.map`, for `async for`. `items` may be asynchronous too."""
        mapping.check(items, concurrency, options)
        return self._map(items, concurrency, progress, options)

    def stream(
        self, prompt: Prompt, *media: Attachment, **options: Unpack[CallOptions]
    ) -> "AsyncStream":
        """Like `ask`, but streams the answer. The request is sent when reading starts."""
        route = self._target.route(options.pop("timeout", None), options.pop("max_wait", None))
        call = _Call("Chat", self._stub, route, partial(Request, prompt, media, options))
        return AsyncStream(call)

    async def tokenize(
        self, prompt: Prompt, *media: Attachment, **options: Unpack[CallOptions]
    ) -> TokenCount:
        """Counts the prompt's tokens, in all and per media item, without running the model."""
        route = self._target.route(options.pop("timeout", None), options.pop("max_wait", None))
        call = _Call("Tokenize", self._stub, route, partial(Request, prompt, media, options))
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

    async def _map(
        self,
        items: Iterable[MapItem] | AsyncIterable[MapItem],
        concurrency: int,
        progress: bool | None,
        options: Mapping[str, Any],
    ) -> AsyncGenerator[mapping.Outcome, None]:
        async def finish(route: Route, request: Request) -> mapping.Outcome:
            try:
                return await _read(AsyncStream(_Call("Chat", self._stub, route, lambda: request)))
            except TandemError as error:
                return error

        async def start(item: MapItem) -> asyncio.Future[mapping.Outcome]:
            try:
                prepared = await asyncio.to_thread(mapping.prepare, self._target, item, options)
            except TandemError as error:
                failed = asyncio.get_running_loop().create_future()
                failed.set_result(error)
                return failed
            return asyncio.create_task(finish(*prepared))

        unread: AsyncIterator[MapItem] | None
        unread = aiter(items) if isinstance(items, AsyncIterable) else _as_asynchronous(items)
        failure: Exception | None = None
        calls = mapping.InOrder[asyncio.Future[mapping.Outcome]](items, concurrency, progress)
        with closing(calls):
            try:
                while unread is not None or calls:
                    if unread is None or not calls.has_room:
                        await asyncio.wait(calls.running, return_when=asyncio.FIRST_COMPLETED)
                    else:
                        try:
                            calls.add(await start(await anext(unread)))
                        except StopAsyncIteration:
                            unread = None
                        except Exception as error:  # The earlier items' answers come first.
                            unread, failure = None, error
                    for outcome in calls.ready():
                        yield outcome
            finally:
                for call in calls.running:
                    call.cancel()
        if failure:
            raise failure

    def _stub(self, address: str) -> Any:
        key = asyncio.get_running_loop(), address
        if key not in self._channels:
            for stale in [other for other in list(self._channels) if other[0].is_closed()]:
                self._channels.pop(stale, None)
            self._channels[key] = open_channel(address, trust=self._target.trust)
        return GatewayStub(self._channels[key])


async def _read(stream: "AsyncStream") -> Answer:
    async with stream:
        async for _ in stream:
            pass
        return stream.answer


async def _as_asynchronous(items: Iterable[MapItem]) -> AsyncIterator[MapItem]:
    for item in items:
        yield item


class AsyncStream(replies.BaseStream):
    """Yields an answer's deltas. Closing it, or leaving its `async with`, cancels the request."""

    def __init__(self, call: "_Call") -> None:
        super().__init__()
        self._call = call

    async def __aiter__(self) -> AsyncIterator[Delta]:
        async with aclosing(self._call.responses()) as responses:
            async for response in responses:
                if delta := self._add(response):
                    yield delta
        if not self._call.is_cancelled:
            self._check_finished()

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
        self._cancelled = asyncio.Event()
        self._method = method
        self._stub = stub
        self._route = route
        self._prepare = prepare
        self._call: Any = None

    @property
    def is_cancelled(self) -> bool:
        return self._cancelled.is_set()

    async def responses(self) -> AsyncGenerator[Any, None]:
        """Yields the gateway's responses. Upload requests are answered here and not yielded."""
        if self._call:
            return
        request = await asyncio.to_thread(self._prepare)
        while not self.is_cancelled:
            method = getattr(self._stub(self._route.address), self._method)
            self._call = call = method(**self._route.call_options)
            try:
                with translating_errors(self._route.peer):
                    await self._write(completion=request.completion)
                    while (response := await call.read()) is not grpc.aio.EOF:
                        if response.HasField("upload"):
                            await self._upload(request, response)
                            continue
                        request.check_options_were_used(response)
                        request.record_for_resume(response)
                        self._route.note_response(response)
                        yield response
                return
            except TandemError as error:
                if wait_s := self._route.prepare_retry(error):
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._cancelled.wait(), wait_s)
            except asyncio.CancelledError:
                if task_is_cancelled():
                    raise
                if not self.is_cancelled:
                    raise Unavailable("The client was closed during the call.") from None
            finally:
                call.cancel()

    def cancel(self) -> None:
        self._cancelled.set()
        if self._call:
            self._call.cancel()

    async def _upload(self, request: Request, response: Any) -> None:
        chunks = request.chunks_of(response.upload.source)
        while chunk := await asyncio.to_thread(next, chunks, None):
            if not await self._write(chunk=chunk):
                return

    async def _write(self, **fields: object) -> bool:
        request_type = getattr(pb, f"{self._method}Request")
        return await uploads.write_quietly(self._call, request_type(**fields))
