"""The Gateway service."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from grpc.aio import ServicerContext

from tandem_core import rpc, uploads
from tandem_core.v1 import gateway_pb2 as pb
from tandem_core.v1.media_pb2 import Source, UploadRequest
from tandem_gateway.chat import Chat


class GatewayService:
    def __init__(self, chat: Chat) -> None:
        self._chat = chat

    async def DescribeModel(
        self, _: object, context: ServicerContext[Any, Any]
    ) -> pb.DescribeModelResponse:
        async with rpc.reporting_errors(context):
            return await self._chat.describe()

    async def Chat(self, _: object, context: ServicerContext[Any, pb.ChatResponse]) -> None:
        caller = _Caller(context, pb.ChatResponse)
        async with rpc.reporting_errors(context):
            completion = await uploads.read_message(context, "completion")
            async with aclosing(self._chat.complete(completion, caller.upload)) as responses:
                async for response in responses:
                    await caller.write(response)

    async def Tokenize(self, _: object, context: ServicerContext[Any, pb.TokenizeResponse]) -> None:
        caller = _Caller(context, pb.TokenizeResponse)
        async with rpc.reporting_errors(context):
            completion = await uploads.read_message(context, "completion")
            tokenized = await self._chat.tokenize(completion, caller.upload)
            await caller.write(pb.TokenizeResponse(tokenized=tokenized))


class _Caller:
    """A client's stream. Any of a request's answers may need its media again, at any time."""

    def __init__(self, context: ServicerContext[Any, Any], envelope: Any) -> None:
        self._context = context
        self._envelope = envelope
        self._writing = asyncio.Lock()
        self._uploading = asyncio.Lock()
        self._latest_upload: AsyncGenerator[bytes, None] | None = None

    async def write(self, response: object) -> None:
        async with self._writing:
            await self._context.write(response)

    async def upload(self, source: Source) -> AsyncGenerator[bytes, None]:
        async with self._uploading:
            if self._latest_upload:
                # The client sends all of a file, even if the encoder that asked for it has gone.
                async for _ in self._latest_upload:
                    pass
            await self.write(self._envelope(upload=UploadRequest(source=source)))
            self._latest_upload = uploads.read_chunks(self._context, source)
            async for chunk in self._latest_upload:
                yield chunk
