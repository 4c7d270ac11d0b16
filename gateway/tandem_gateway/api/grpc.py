"""The gRPC API: tandem.v1.Gateway."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from typing import Any

import grpc
from grpc.aio import BaseError, ServerInterceptor, ServicerContext
from grpc_health.v1 import health as grpc_health

from tandem_core.errors import DeadlineExceeded, InvalidApiKey, TandemError
from tandem_core.rpc import uploads
from tandem_core.rpc.status import reporting_errors
from tandem_core.runtime.deadlines import Deadline
from tandem_core.v1 import gateway_pb2 as pb
from tandem_core.v1.media_pb2 import Source, UploadRequest
from tandem_gateway.api.backend import Backend
from tandem_gateway.auth import ApiKeys, Tenant
from tandem_gateway.media.items import ReadSource
from tandem_gateway.telemetry.request_record import Operation, recording

_OPERATIONS: dict[str, Operation] = {
    "/tandem.v1.Gateway/Chat": "chat",
    "/tandem.v1.Gateway/Tokenize": "tokenize",
}
_LOOK_EVERY_S = 1.0


class ApiKeyInterceptor(ServerInterceptor):
    """Refuses a call without a valid API key, before reading it. Health checks need no key."""

    def __init__(self, keys: ApiKeys) -> None:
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
        if operation is None:
            raise error
        with recording(operation, "grpc", context.invocation_metadata()):
            raise error


def _tenant_of(metadata: Any, keys: ApiKeys) -> Tenant:
    return keys.authenticate([value for name, value in metadata or () if name == "authorization"])


class GatewayServicer:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    async def DescribeModel(
        self, _: object, context: ServicerContext[Any, Any]
    ) -> pb.DescribeModelResponse:
        async with reporting_errors(context):
            return self._backend.describe()

    async def Chat(self, _: object, context: ServicerContext[Any, pb.ChatResponse]) -> None:
        stream = _ClientStream(context, pb.ChatResponse)
        async with self._receive("chat", context, stream) as (completion, tenant, read):
            responses = self._backend.chat.complete(completion, tenant, read, stream.deadline)
            async with aclosing(responses):
                async for response in responses:
                    await stream.write(response)

    async def Tokenize(self, _: object, context: ServicerContext[Any, pb.TokenizeResponse]) -> None:
        stream = _ClientStream(context, pb.TokenizeResponse)
        async with self._receive("tokenize", context, stream) as (completion, tenant, read):
            tokenized = await self._backend.chat.tokenize(completion, tenant, read, stream.deadline)
            await stream.write(pb.TokenizeResponse(tokenized=tokenized))

    @asynccontextmanager
    async def _receive(
        self, operation: Operation, context: ServicerContext[Any, Any], stream: "_ClientStream"
    ) -> AsyncIterator[tuple[pb.Completion, Tenant, ReadSource]]:
        async with reporting_errors(context):
            with recording(operation, "grpc", context.invocation_metadata()):
                completion: pb.Completion = await uploads.read_message(context, "completion")
                tenant = _tenant_of(context.invocation_metadata(), self._backend.keys)
                is_resumed = completion.HasField("resume")
                async with (
                    self._backend.admission.admit(completion.ByteSize(), is_admitted=is_resumed),
                    self._backend.resolve(completion, tenant, stream.upload) as read,
                    stream.serving(),
                ):
                    yield completion, tenant, read


class _ClientStream:
    """A client's stream. It has locks, because any choice may need an upload at any time."""

    def __init__(self, context: ServicerContext[Any, Any], response_type: Any) -> None:
        self.deadline = Deadline.after(context.time_remaining())
        self._context = context
        self._response_type = response_type
        self._writing = asyncio.Lock()
        self._uploading = asyncio.Lock()
        self._discarding: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """Interrupts the block with DeadlineExceeded if the client stops reading."""
        interruption = asyncio.timeout(None)
        watching = asyncio.create_task(self._interrupt_stuck_write(interruption))
        try:
            async with interruption:
                yield
        except TimeoutError:
            if not interruption.expired():
                raise
            seconds = uploads.IDLE_TIMEOUT_S
            raise DeadlineExceeded(f"The client read nothing for {seconds:g} s.") from None
        finally:
            watching.cancel()
            if self._discarding:
                self._discarding.cancel()

    async def write(self, response: object) -> None:
        async with self._writing:
            await self._context.write(response)

    async def upload(self, source: Source) -> AsyncGenerator[bytes, None]:
        async with self._uploading:
            if self._discarding:
                await self._discarding
            await self.write(self._response_type(upload=UploadRequest(source=source)))
            chunks = uploads.read_chunks(self._context, source)
            try:
                async for chunk in chunks:
                    yield chunk
            except GeneratorExit:
                # The encoder has gone, but the client still sends the rest of the file.
                self._discarding = asyncio.create_task(_discard(chunks))
                raise

    async def _interrupt_stuck_write(self, interruption: asyncio.Timeout) -> None:
        """Looks now and then, because a timer for each write costs too much CPU time."""
        with suppress(TimeoutError):
            while True:
                await asyncio.sleep(_LOOK_EVERY_S)
                async with asyncio.timeout(uploads.IDLE_TIMEOUT_S), self._writing:
                    pass
        interruption.reschedule(0)


async def _discard(chunks: AsyncGenerator[bytes, None]) -> None:
    with suppress(TandemError, BaseError):  # The next use of the stream reports the error.
        async for _ in chunks:
            pass
