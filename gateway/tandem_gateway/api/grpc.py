"""The gRPC API: tandem.v1.Gateway."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import ExitStack, aclosing, asynccontextmanager, suppress
from functools import partial
from operator import methodcaller
from typing import Any

import grpc
from grpc.aio import BaseError, ServerInterceptor, ServicerContext
from grpc_health.v1 import health as grpc_health

from tandem_core.errors import DeadlineExceeded, InvalidApiKey, TandemError
from tandem_core.rpc import uploads
from tandem_core.rpc.status import reporting_errors
from tandem_core.runtime.deadlines import Deadline, time_limit
from tandem_core.v1 import gateway_pb2 as pb
from tandem_core.v1.media_pb2 import Source, UploadRequest
from tandem_gateway.admission import Charge
from tandem_gateway.api import wire
from tandem_gateway.api.backend import Backend
from tandem_gateway.api.first_messages import FirstMessages
from tandem_gateway.auth import ApiKeys, Tenant
from tandem_gateway.inputs import limits, threads
from tandem_gateway.media.items import ReadSource
from tandem_gateway.telemetry.request_record import Operation, recording

_OPERATIONS: dict[str, Operation] = {
    "/tandem.v1.Gateway/Chat": "chat",
    "/tandem.v1.Gateway/Tokenize": "tokenize",
}
_LOOK_EVERY_S = 1.0
_COPIES = 3  # Of a message: gRPC's buffers, its bytes, and the parsed form.
_UNCOUNTED_CHUNK_BYTES = 4 << 20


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


def add_to_server(servicer: "GatewayServicer", server: grpc.aio.Server) -> None:
    """Unlike the generated function, this leaves requests as bytes, for `wire` to check."""
    serialize = methodcaller("SerializeToString")
    streaming = partial(grpc.stream_stream_rpc_method_handler, response_serializer=serialize)
    handlers: dict[str, Any] = {
        "DescribeModel": grpc.unary_unary_rpc_method_handler(
            servicer.DescribeModel, response_serializer=serialize
        ),
        "Chat": streaming(servicer.Chat),
        "Tokenize": streaming(servicer.Tokenize),
    }
    service = grpc.method_handlers_generic_handler("tandem.v1.Gateway", handlers)
    server.add_generic_rpc_handlers([service])


class GatewayServicer:
    def __init__(self, backend: Backend, first_messages: FirstMessages) -> None:
        self._first_messages = first_messages
        self._backend = backend

    async def DescribeModel(
        self, _: object, context: ServicerContext[Any, Any]
    ) -> pb.DescribeModelResponse:
        async with reporting_errors(context):
            return self._backend.describe()

    async def Chat(self, _: object, context: ServicerContext[Any, pb.ChatResponse]) -> None:
        stream = _ClientStream(context, self._backend.keys, pb.ChatRequest, pb.ChatResponse)
        async with self._receive("chat", context, stream) as (completion, read):
            responses = self._backend.chat.complete(
                completion, stream.tenant, stream.charge, read, stream.deadline
            )
            async with aclosing(responses):
                async for response in responses:
                    await stream.write(response)

    async def Tokenize(self, _: object, context: ServicerContext[Any, pb.TokenizeResponse]) -> None:
        stream = _ClientStream(context, self._backend.keys, pb.TokenizeRequest, pb.TokenizeResponse)
        async with self._receive("tokenize", context, stream) as (completion, read):
            chat = self._backend.chat
            tokenized = await chat.tokenize(completion, stream.tenant, read, stream.deadline)
            await stream.write(pb.TokenizeResponse(tokenized=tokenized))

    @asynccontextmanager
    async def _receive(
        self, operation: Operation, context: ServicerContext[Any, Any], stream: "_ClientStream"
    ) -> AsyncIterator[tuple[pb.Completion, ReadSource]]:
        async with reporting_errors(context):
            with (
                recording(operation, "grpc", context.invocation_metadata()) as record,
                ExitStack() as held,
            ):
                record.key_label = label = stream.tenant.label
                size = await self._first_messages.receive(label, stream.receive_completion)
                held.callback(stream.drop_completion)
                # It is not known yet whether the request is resumed. If not, it is checked again.
                admit = self._backend.admission.admit(label, _COPIES * size, is_resumed=True)
                async with admit as stream.charge:
                    completion = await stream.parse_completion()
                    if not limits.resumed_tokens(completion):
                        stream.charge.is_resumed = False
                        stream.charge.check()
                    async with (
                        self._backend.resolve(completion, stream.tenant, stream.upload) as read,
                        stream.serving(),
                    ):
                        yield completion, read


class _ClientStream:
    """A client's stream. It has locks, because any choice may need an upload at any time."""

    charge: Charge  # Set when the request is admitted.

    def __init__(
        self,
        context: ServicerContext[Any, Any],
        keys: ApiKeys,
        request_type: Any,
        response_type: Any,
    ) -> None:
        self.tenant = _tenant_of(context.invocation_metadata(), keys)
        self._request_type = request_type
        self._unparsed = b""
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

    async def receive_completion(self) -> int:
        """Returns the size of the first message."""
        async with time_limit(uploads.IDLE_TIMEOUT_S, "The caller sent no completion"):
            # gRPC never frees a message that arrives after its read was cancelled. So the read
            # goes on until the call is aborted, and its error is then dropped.
            reading = asyncio.ensure_future(self._context.read())
            reading.add_done_callback(lambda done: done.cancelled() or done.exception())
            data: Any = await asyncio.shield(reading)
        await uploads.check_not_ended(data, "completion")
        self._unparsed = data
        return len(data)

    def drop_completion(self) -> None:
        """The traceback of a refusal could keep this object for a long time."""
        self._unparsed = b""

    async def parse_completion(self) -> pb.Completion:
        data, self._unparsed = self._unparsed, b""
        parsed = await self._parse(data)
        self.charge.set_body_size(self.charge.body_size + parsed.extra_bytes)
        completion: pb.Completion = uploads.field_of(parsed.message, "completion")
        estimate_s = parsed.values * threads.VALUE_S / 10
        await threads.run(self.tenant.id, estimate_s, lambda: limits.check(completion))
        return completion

    async def read(self) -> Any:
        """Returns the next message of an upload."""
        data: Any = await self._context.read()
        if data is grpc.aio.EOF:
            return data
        if len(data) > _UNCOUNTED_CHUNK_BYTES:
            self.charge.set_body_size(max(self.charge.body_size, _COPIES * len(data)))
        return (await self._parse(data)).message

    async def _parse(self, data: bytes) -> wire.Parsed:
        if parsed := wire.parse_if_quick(self._request_type, data):
            return parsed
        work = partial(wire.parse, self._request_type, data)
        return await threads.run(self.tenant.id, len(data) * threads.VALUE_S / 10, work)

    async def write(self, response: object) -> None:
        async with self._writing:
            await self._context.write(response)

    async def upload(self, source: Source) -> AsyncGenerator[bytes, None]:
        async with self._uploading:
            if self._discarding:
                await self._discarding
            await self.write(self._response_type(upload=UploadRequest(source=source)))
            chunks = uploads.read_chunks(self, source)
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
