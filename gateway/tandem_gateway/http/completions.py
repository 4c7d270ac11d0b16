"""Sending an answer over HTTP, for as long as somebody is there to read it."""

import asyncio
import json
import math
from collections.abc import AsyncIterator
from contextlib import aclosing

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from tandem_core.checkpoint import Json
from tandem_core.errors import TandemError
from tandem_core.rpc import as_tandem_error
from tandem_core.v1 import gateway_pb2 as pb
from tandem_gateway.chat import Chat
from tandem_gateway.http.requests import completion_of
from tandem_gateway.http.responses import Reply, error_body
from tandem_gateway.http.schema import ChatBody

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def error_response(error: TandemError, status: int | None = None) -> JSONResponse:
    wait = {"Retry-After": str(math.ceil(error.retry_after_s))} if error.retry_after_s else None
    return JSONResponse(error_body(error), status or error.http_status, wait)


class CompletionResponse(Response):
    """The status line waits for the first token, so that a refusal has its own, streamed or not."""

    def __init__(self, chat: Chat, body: ChatBody) -> None:
        super().__init__()
        self._chat = chat
        self._request = body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with asyncio.TaskGroup() as tasks:
            answering = tasks.create_task(self._answer(scope, receive, send))
            watching = tasks.create_task(_until_disconnected(receive))
            answering.add_done_callback(lambda _: watching.cancel())
            watching.add_done_callback(lambda _: answering.cancel())

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            completion = await asyncio.to_thread(completion_of, self._request)
            async with aclosing(self._chat.complete(completion)) as events:
                reply = Reply(self._request, (await anext(events)).started)
                if self._request.stream:
                    await _stream(reply, events, send)
                    return
                response = JSONResponse(await _whole(reply, events))
        except Exception as error:
            response = error_response(as_tandem_error(error))
        await response(scope, receive, send)


async def _until_disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _whole(reply: Reply, events: AsyncIterator[pb.ChatResponse]) -> Json:
    answer, texts = pb.Delta(), []
    while (event := await anext(events)).HasField("delta"):
        answer.MergeFrom(event.delta)
        texts.append(event.delta.text)
    answer.text = "".join(texts)
    return reply.whole(answer, event.finished)


async def _stream(reply: Reply, events: AsyncIterator[pb.ChatResponse], send: Send) -> None:
    async def emit(*chunks: Json) -> None:
        # Escaped to ASCII: some clients also split lines at U+2028 and its like.
        lines = "".join(f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n" for chunk in chunks)
        await send({"type": "http.response.body", "body": lines.encode(), "more_body": True})

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        await emit(reply.first_chunk())
        while (event := await anext(events)).HasField("delta"):
            await emit(reply.chunk(event.delta))
        await emit(*reply.last_chunks(event.finished))
    except Exception as error:
        await emit(error_body(as_tandem_error(error)))
    await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
