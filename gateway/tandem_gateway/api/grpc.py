"""The Gateway service."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, closing, nullcontext, suppress
from functools import partial
from typing import Any

import grpc
from grpc.aio import BaseError, ServerInterceptor, ServicerContext
from grpc_health.v1 import health as grpc_health

from tandem_core.errors import InvalidApiKey, TandemError
from tandem_core.rpc import uploads
from tandem_core.rpc.status import reporting_errors
from tandem_core.runtime.deadlines import Deadline, time_limit
from tandem_core.v1 import gateway_pb2 as pb
from tandem_core.v1.media_pb2 import Source, UploadRequest
from tandem_gateway.admission import AdmissionController
from tandem_gateway.api.backend import Intake
from tandem_gateway.auth import Keys, Tenant
from tandem_gateway.chat import Chat
from tandem_gateway.media.items import ReadSource
from tandem_gateway.telemetry.request_record import Operation, recording

_OPERATIONS: dict[str, Operation] = {
    "/tandem.v1.Gateway/Chat": "chat",
    "/tandem.v1.Gateway/Tokenize": "tokenize",
}


class KeyCheck(ServerInterceptor):
    """Refuses all calls but health checks without a right key, before any message is read."""

    def __init__(self, keys: Keys) -> None:
        self._keys = keys

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        try:
            if not handler_call_details.method.startswith(f"/{grpc_health.SERVICE_NAME}/"):
                _tenant_of(handler_call_details.invocation_metadata, self._keys)
        except InvalidApiKey as error:
            operation = _OPERATIONS.get(handler_call_details.method)
            return grpc.stream_stream_rpc_method_handler(partial(_refuse, error, operation))
        return await continuation(handler_call_details)


async def _refuse(
    error: TandemError, operation: Operation | None, _: object, context: ServicerContext[Any, Any]
) -> None:
    async with reporting_errors(context):
        headers = context.invocation_metadata()
        with recording(operation, "grpc", headers) if operation else nullcontext():
            raise error


def _tenant_of(metadata: Any, keys: Keys) -> Tenant:
    return keys.tenant_of([value for name, value in metadata or () if name == "authorization"])


class GatewayService:
    def __init__(self, chat: Chat, admission: AdmissionController, intake: Intake) -> None:
        self._chat = chat
        self._admission = admission
        self._intake = intake

    async def DescribeModel(
        self, _: object, context: ServicerContext[Any, Any]
    ) -> pb.DescribeModelResponse:
        async with reporting_errors(context):
            self._admission.health.check_not_draining()
            return self._chat.describe()

    async def Chat(self, _: object, context: ServicerContext[Any, pb.ChatResponse]) -> None:
        caller = _Caller(context, pb.ChatResponse)
        async with self._admitted("chat", context, caller) as (completion, read):
            answering = self._chat.complete(completion, read, caller.deadline)
            async with aclosing(answering) as responses:
                async for response in responses:
                    await caller.write(response)

    async def Tokenize(self, _: object, context: ServicerContext[Any, pb.TokenizeResponse]) -> None:
        caller = _Caller(context, pb.TokenizeResponse)
        async with self._admitted("tokenize", context, caller) as (completion, read):
            tokenized = await self._chat.tokenize(completion, read, caller.deadline)
            await caller.write(pb.TokenizeResponse(tokenized=tokenized))

    @asynccontextmanager
    async def _admitted(
        self, operation: Operation, context: ServicerContext[Any, Any], caller: "_Caller"
    ) -> AsyncIterator[tuple[pb.Completion, ReadSource]]:
        async with reporting_errors(context):
            with recording(operation, "grpc", context.invocation_metadata()):
                completion: pb.Completion = await uploads.read_message(context, "completion")
                tenant = _tenant_of(context.invocation_metadata(), self._intake.keys)
                is_resumed = completion.HasField("resume")
                async with (
                    self._admission.admitting(completion.ByteSize(), is_admitted=is_resumed),
                    self._intake.taking(completion, tenant, caller.upload) as read,
                ):
                    with closing(caller):
                        yield completion, read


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
        async with self._writing, time_limit(uploads.IDLE_TIMEOUT_S, "The client read nothing"):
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
