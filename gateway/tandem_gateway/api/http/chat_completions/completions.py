"""The responses of /v1/chat/completions and /tokenize. A disconnect cancels the work."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from tandem_core.errors import TandemError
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
from tandem_gateway.api.http.events import DONE, EventStream, events_of
from tandem_gateway.api.http.schema import ChatBody, TokenizeBody
from tandem_gateway.auth import Tenant
from tandem_gateway.inputs import limits, threads
from tandem_gateway.media.files import StoredFile
from tandem_gateway.media.items import ReadSource

_COUNT_EVERY_BYTES = 128 << 10  # A smaller answer is covered by each request's overhead.


class CancellableResponse(Response):
    """Answers a chat request. Subclasses give other routes' responses."""

    def __init__(self, backend: Backend, body: ChatBody) -> None:
        super().__init__()
        self._backend = backend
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
            await self._prepare(tenant)
            with self._backend.files.use(file_ids_in(self._request), tenant) as files:
                completion = await self._convert(tenant, charge, files, inline)
                stored = {file.source.digest: file for file in files.values()}

                def read_file(source: Source) -> AsyncGenerator[bytes, None]:
                    file = stored.get(source.digest)
                    return file.chunks() if file else inline.chunks(source)

                async with self._backend.resolve(completion, tenant, read_file) as read:
                    result = await self._work(completion, read, scope, send)
        except Exception as error:
            await error_response(self._explained(as_tandem_error(error)))(scope, receive, send)
            return
        finally:
            inline.pieces.clear()  # An error's traceback could keep them for much longer.
        if result is not None:
            await result(scope, receive, send)

    async def _prepare(self, tenant: Tenant) -> None:
        """A route with another kind of body sets the chat request here."""

    def _explained(self, error: TandemError) -> TandemError:
        return error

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
        self, completion: pb.Completion, read: ReadSource, scope: Scope, send: Send
    ) -> Response | None:
        """Returns None if it has streamed the response itself."""
        answer = self._backend.chat.complete(completion, scope["auth"], scope["charge"], read)
        async with aclosing(answer):
            # The HTTP status waits for the first token, so a refused stream gets an error status.
            started = (await anext(answer)).started
            events = answer if self._request.include_reasoning else _WithoutReasoning(answer)
            return await self._reply(started, events, scope, send)

    async def _reply(
        self, started: pb.Started, events: AsyncIterator[pb.ChatResponse], scope: Scope, send: Send
    ) -> Response | None:
        reply = Reply(self._request, started)
        if not self._request.stream:
            return await _whole(reply, events, AnswerMemory(scope["charge"]))
        async with EventStream(scope, send) as stream:
            opening = events_of(*reply.first_chunks())  # Sent in one write with the first token.
            while (event := await anext(events)).HasField("delta"):
                await stream.write(opening + reply.events(event.delta))
                opening = b""
            stream.ending = events_of(*reply.last_chunks(event.finished)) + DONE
        return None


class TokenizeResponse(CancellableResponse):
    _request: TokenizeBody

    async def _work(
        self, completion: pb.Completion, read: ReadSource, scope: Scope, send: Send
    ) -> Response:
        tokenized = await self._backend.chat.tokenize(
            completion,
            scope["auth"],
            read,
            is_plain=self._request.prompt is not None,
            adds_bos=self._request.add_special_tokens is not False,
        )
        return JSONResponse(tokenize_body(tokenized))


class AnswerMemory:
    """Counts an answer that is held until it ends."""

    def __init__(self, charge: Charge) -> None:
        self._charge = charge
        self._counted = 0

    def count(self, size: int) -> None:
        if size - self._counted > _COUNT_EVERY_BYTES:
            limits.check_answer(size)
            self._charge.add_answer(2 * (size - self._counted))  # The response is a second copy.
            self._counted = size


class _WithoutReasoning(AsyncIterator[pb.ChatResponse]):
    def __init__(self, events: AsyncIterator[pb.ChatResponse]) -> None:
        self._events = events

    async def __anext__(self) -> pb.ChatResponse:
        event = await anext(self._events)
        if event.delta.reasoning_content:
            event.delta.reasoning_content = ""
        return event


async def _until_disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _whole(
    reply: Reply, events: AsyncIterator[pb.ChatResponse], memory: AnswerMemory
) -> Response:
    choices = [WholeChoice() for _ in range(reply.n)]
    size = 0
    try:
        while (event := await anext(events)).HasField("delta"):
            size += choices[event.delta.choice].add(event.delta)
            memory.count(size)
        return Response(reply.whole(choices, event.finished), media_type="application/json")
    finally:
        choices.clear()  # An error's traceback could keep them for much longer.
