"""The Gateway service."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, closing, suppress
from typing import Any

from grpc.aio import BaseError, ServicerContext

from tandem_core import rpc, uploads
from tandem_core.deadlines import Deadline
from tandem_core.errors import TandemError
from tandem_core.v1 import gateway_pb2 as pb
from tandem_core.v1.media_pb2 import Source, UploadRequest
from tandem_gateway.chat import Chat
from tandem_gateway.door import Door


class GatewayService:
    def __init__(self, chat: Chat, door: Door) -> None:
        self._chat = chat
        self._door = door

    async def DescribeModel(
        self, _: object, context: ServicerContext[Any, Any]
    ) -> pb.DescribeModelResponse:
        async with rpc.reporting_errors(context):
            self._door.vitals.check_not_draining()
            return self._chat.describe()

    async def Chat(self, _: object, context: ServicerContext[Any, pb.ChatResponse]) -> None:
        caller = _Caller(context, pb.ChatResponse)
        async with self._admitted(context, caller) as completion:
            answering = self._chat.complete(completion, caller.upload, caller.deadline)
            async with aclosing(answering) as responses:
                async for response in responses:
                    await caller.write(response)

    async def Tokenize(self, _: object, context: ServicerContext[Any, pb.TokenizeResponse]) -> None:
        caller = _Caller(context, pb.TokenizeResponse)
        async with self._admitted(context, caller) as completion:
            tokenized = await self._chat.tokenize(completion, caller.upload, caller.deadline)
            await caller.write(pb.TokenizeResponse(tokenized=tokenized))

    @asynccontextmanager
    async def _admitted(
        self, context: ServicerContext[Any, Any], caller: "_Caller"
    ) -> AsyncIterator[pb.Completion]:
        async with rpc.reporting_errors(context):
            completion: pb.Completion = await uploads.read_message(context, "completion")
            is_resumed = completion.HasField("resume")
            async with self._door.admitting(completion.ByteSize(), is_admitted=is_resumed):
                with closing(caller):
                    yield completion


class _Caller:
    """A client's stream. Any of a request's answers may need its media again, at any time."""

    def __init__(self, context: ServicerContext[Any, Any], envelope: Any) -> None:
        self.deadline = Deadline.after(context.time_remaining())
        self._context = context
        self._envelope = envelope
        self._writing = asyncio.Lock()
        self._uploading = asyncio.Lock()
        self._discarding: asyncio.Task[None] | None = None

    async def write(self, response: object) -> None:
        async with self._writing, rpc.deadline(uploads.IDLE_TIMEOUT_S, "The client read nothing"):
            await self._context.write(response)

    async def upload(self, source: Source) -> AsyncGenerator[bytes, None]:
        async with self._uploading:
            if self._discarding:
                await self._discarding
            await self.write(self._envelope(upload=UploadRequest(source=source)))
            chunks = uploads.read_chunks(self._context, source)
            try:
                async for chunk in chunks:
                    yield chunk
            except GeneratorExit:
                # The client sends all of a file, even if the encoder that asked for it has gone.
                self._discarding = asyncio.create_task(_discard(chunks))
                raise

    def close(self) -> None:
        if self._discarding:
            self._discarding.cancel()


async def _discard(chunks: AsyncGenerator[bytes, None]) -> None:
    with suppress(TandemError, BaseError):  # Whoever next uses the stream will find that out.
        async for _ in chunks:
            pass
