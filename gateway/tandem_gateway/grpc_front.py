"""The Gateway service."""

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
        async def ask_client(source: Source) -> AsyncGenerator[bytes, None]:
            await context.write(pb.ChatResponse(upload=UploadRequest(source=source)))
            async for chunk in uploads.read_chunks(context, source):
                yield chunk

        async with rpc.reporting_errors(context):
            completion = await uploads.read_message(context, "completion")
            async with aclosing(self._chat.complete(completion, ask_client)) as responses:
                async for response in responses:
                    await context.write(response)
