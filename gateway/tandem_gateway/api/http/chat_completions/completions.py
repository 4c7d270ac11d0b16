"""The responses of /v1/chat/completions and /tokenize. A disconnect cancels the work."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Mapping
from contextlib import aclosing

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from tandem_core.rpc.status import as_tandem_error
from tandem_core.v1 import gateway_pb2 as pb
from tandem_core.v1.media_pb2 import Source
from tandem_gateway.admission import Charge
from tandem_gateway.api.backend import Backend
from tandem_gateway.api.http.chat_completions.requests import (
    InlineFiles,
    completion_of,
    file_ids_in,
)
from tandem_gateway.api.http.chat_completions.responses import Reply, WholeChoice, tokenize_body
from tandem_gateway.api.http.errors import error_response
from tandem_gateway.api.http.events import HEADERS, events_of, last_events
from tandem_gateway.api.http.schema import ChatBody
from tandem_gateway.auth import Tenant
from tandem_gateway.inputs import limits, threads
from tandem_gateway.media.files import StoredFile
from tandem_gateway.media.items import ReadSource
from tandem_gateway.telemetry.request_record import Operation

_COUNT_EVERY_BYTES = 128 << 10  # A smaller answer is covered by each request's overhead.


class CancellableResponse(Response):
    def __init__(self, backend: Backend, operation: Operation, body: ChatBody) -> None:
        super().__init__()
        self._backend = backend
        self._operation = operation
        self._request = body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with asyncio.TaskGroup() as tasks:
            answering = tasks.create_task(self._answer(scope, receive, send))
            watching = tasks.create_task(_until_disconnected(receive))
            answering.add_done_callback(lambda _: watching.cancel())
            watching.add_done_callback(lambda _: answering.cancel())

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        tenant, charge, inline = scope["auth"], scope["charge"], InlineFiles()
        try:
            with self._backend.files.use(file_ids_in(self._request), tenant) as files:
                completion = await self._convert(tenant, charge, files, inline)
                stored = {file.source.digest: file for file in files.values()}

                def read_file(source: Source) -> AsyncGenerator[bytes, None]:
                    file = stored.get(source.digest)
                    return file.chunks() if file else inline.chunks(source)

                async with self._backend.resolve(completion, tenant, read_file) as read:
                    result = await self._work(completion, tenant, charge, read, send)
        except Exception as error:
            await error_response(as_tandem_error(error))(scope, receive, send)
            return
        finally:
            inline.pieces.clear()  # An error's traceback could keep them for much longer.
        if result is not None:
            await result(scope, receive, send)

    async def _convert(
        self, tenant: Tenant, charge: Charge, files: Mapping[str, StoredFile], inline: InlineFiles
    ) -> pb.Completion:
        body = self._request
        values = sum(1 + len(each.content) for each in body.messages) + len(body.logit_bias)
        estimate_s = values * threads.VALUE_S + charge.body_size * threads.BYTE_S
        try:
            completion = await threads.run(
                tenant.id, estimate_s, lambda: completion_of(body, files, inline)
            )
        finally:
            body.messages = []  # This frees the data: URLs.
        # In base64 and with room to be decoded, a file counted for 5/3 of its size.
        charge.set_body_size(charge.body_size - inline.size * 2 // 3)
        return completion

    async def _work(
        self,
        completion: pb.Completion,
        tenant: Tenant,
        charge: Charge,
        read: ReadSource,
        send: Send,
    ) -> Response | None:
        """Returns None if it has streamed the response itself."""
        if self._operation == "tokenize":
            tokenized = await self._backend.chat.tokenize(completion, tenant, read)
            return JSONResponse(tokenize_body(tokenized))
        async with aclosing(
            self._backend.chat.complete(completion, tenant, charge, read)
        ) as events:
            # The HTTP status waits for the first token, so a refused stream gets an error status.
            reply = Reply(self._request, (await anext(events)).started)
            if not self._request.stream:
                return await _whole(reply, events, charge)
            await _stream(reply, events, send)
            return None


async def _until_disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _whole(reply: Reply, events: AsyncIterator[pb.ChatResponse], charge: Charge) -> Response:
    choices = [WholeChoice() for _ in range(reply.n)]
    size = counted = 0
    try:
        while (event := await anext(events)).HasField("delta"):
            size += choices[event.delta.choice].add(event.delta)
            if size - counted > _COUNT_EVERY_BYTES:
                limits.check_answer(size)
                charge.add_answer(2 * (size - counted))  # The response is a second copy.
                counted = size
        return Response(reply.whole(choices, event.finished), media_type="application/json")
    finally:
        choices.clear()  # An error's traceback could keep them for much longer.


async def _stream(reply: Reply, events: AsyncIterator[pb.ChatResponse], send: Send) -> None:
    def emit(body: bytes) -> Awaitable[None]:
        return send({"type": "http.response.body", "body": body, "more_body": True})

    await send({"type": "http.response.start", "status": 200, "headers": HEADERS})
    failure = None
    try:
        opening = events_of(*reply.first_chunks())  # Sent in one write with the first token.
        while (event := await anext(events)).HasField("delta"):
            await emit(opening + reply.events(event.delta))
            opening = b""
        await emit(events_of(*reply.last_chunks(event.finished)))
    except Exception as error:
        failure = as_tandem_error(error)
    await send({"type": "http.response.body", "body": last_events(failure)})
