"""Working on a conversation over HTTP, for as long as somebody is there to read the result."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import aclosing

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from tandem_core.model.checkpoint import Json
from tandem_core.rpc.status import as_tandem_error
from tandem_core.v1 import gateway_pb2 as pb
from tandem_gateway.api.backend import Intake
from tandem_gateway.api.http.auth import tenant_of
from tandem_gateway.api.http.errors import error_response
from tandem_gateway.api.http.events import HEADERS, events_of, last_events
from tandem_gateway.api.http.requests import completion_of, file_ids_in
from tandem_gateway.api.http.responses import Reply, token_count
from tandem_gateway.api.http.schema import ChatBody
from tandem_gateway.chat import Chat
from tandem_gateway.media.items import ReadSource

# Converting such a body takes less time than handing it to a thread.
_SMALL_BODY_BYTES = 4096


class _CancelledByHangingUp(Response, ABC):
    def __init__(self, chat: Chat, intake: Intake, body: ChatBody) -> None:
        super().__init__()
        self._chat = chat
        self._intake = intake
        self._request = body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with asyncio.TaskGroup() as tasks:
            answering = tasks.create_task(self._answer(scope, receive, send))
            watching = tasks.create_task(_until_disconnected(receive))
            answering.add_done_callback(lambda _: watching.cancel())
            watching.add_done_callback(lambda _: answering.cancel())

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        tenant = tenant_of(scope)
        try:
            with self._intake.files.using(file_ids_in(self._request), tenant) as files:
                completion = (
                    completion_of(self._request, files)
                    if _is_small(scope)
                    else await asyncio.to_thread(completion_of, self._request, files)
                )
                by_digest = {file.source.digest: file for file in files.values()}
                taking = self._intake.taking(
                    completion, tenant, lambda s: by_digest[s.digest].chunks()
                )
                async with taking as read:
                    result = await self._work(completion, read, send)
        except Exception as error:
            await error_response(as_tandem_error(error))(scope, receive, send)
            return
        if result is not None:
            await JSONResponse(result)(scope, receive, send)

    @abstractmethod
    async def _work(self, completion: pb.Completion, read: ReadSource, send: Send) -> Json | None:
        """The response's body, or None if it has been sent."""


class TokenizeResponse(_CancelledByHangingUp):
    async def _work(self, completion: pb.Completion, read: ReadSource, send: Send) -> Json:
        return token_count(await self._chat.tokenize(completion, read))


class CompletionResponse(_CancelledByHangingUp):
    """The status line waits for the first token, so that a refusal has its own, streamed or not."""

    async def _work(self, completion: pb.Completion, read: ReadSource, send: Send) -> Json | None:
        async with aclosing(self._chat.complete(completion, read)) as events:
            reply = Reply(self._request, (await anext(events)).started)
            if not self._request.stream:
                return await _whole(reply, events)
            await _stream(reply, events, send)
            return None


def _is_small(scope: Scope) -> bool:
    length = Headers(scope=scope).get("content-length")
    return length is not None and int(length) <= _SMALL_BODY_BYTES


async def _until_disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _whole(reply: Reply, events: AsyncIterator[pb.ChatResponse]) -> Json:
    answers = [pb.Delta(choice=choice) for choice in range(reply.choices)]
    texts: list[list[str]] = [[] for _ in answers]
    thoughts: list[list[str]] = [[] for _ in answers]
    while (event := await anext(events)).HasField("delta"):
        answers[event.delta.choice].MergeFrom(event.delta)
        texts[event.delta.choice].append(event.delta.text)
        thoughts[event.delta.choice].append(event.delta.reasoning_content)
    for answer, text, thought in zip(answers, texts, thoughts, strict=True):
        answer.text, answer.reasoning_content = "".join(text), "".join(thought)
    return reply.whole(answers, event.finished)


async def _stream(reply: Reply, events: AsyncIterator[pb.ChatResponse], send: Send) -> None:
    async def emit(*chunks: Json) -> None:
        await send({"type": "http.response.body", "body": events_of(*chunks), "more_body": True})

    await send({"type": "http.response.start", "status": 200, "headers": HEADERS})
    failure = None
    try:
        opening = reply.first_chunks()  # The first token is here already, so one write takes both.
        while (event := await anext(events)).HasField("delta"):
            await emit(*opening, *reply.chunks(event.delta))
            opening = []
        await emit(*reply.last_chunks(event.finished))
    except Exception as error:
        failure = as_tandem_error(error)
    await send({"type": "http.response.body", "body": last_events(failure)})
