"""Answers /v1/responses with the code that answers a chat request."""

from collections.abc import AsyncIterator

from starlette.responses import Response
from starlette.types import Scope, Send

from tandem_core.errors import TandemError
from tandem_core.v1 import gateway_pb2 as pb
from tandem_gateway.api.backend import Backend
from tandem_gateway.api.http.chat_completions.completions import AnswerMemory, CancellableResponse
from tandem_gateway.api.http.events import EventStream
from tandem_gateway.api.http.responses.output import Output
from tandem_gateway.api.http.responses.requests import chat_body_of, in_own_terms
from tandem_gateway.api.http.responses.schema import ResponsesBody
from tandem_gateway.api.http.schema import ChatBody
from tandem_gateway.auth import Tenant
from tandem_gateway.inputs import threads


class ResponsesResponse(CancellableResponse):
    def __init__(self, backend: Backend, body: ResponsesBody) -> None:
        super().__init__(backend, ChatBody(messages=[]))
        self._given = body
        self._paths: list[str] = []

    async def _prepare(self, tenant: Tenant) -> None:
        body = self._given
        estimate_s = (len(body.input) + len(body.tools)) * threads.VALUE_S
        try:
            translated = await threads.run(tenant.id, estimate_s, lambda: chat_body_of(body))
        finally:
            body.input = []  # The data: URLs are freed with the chat request's messages.
        self._request, self._paths = translated

    def _explained(self, error: TandemError) -> TandemError:
        return in_own_terms(error, self._paths)

    async def _reply(
        self, started: pb.Started, events: AsyncIterator[pb.ChatResponse], scope: Scope, send: Send
    ) -> Response | None:
        # A stream's last event has the whole answer, so a stream holds it too.
        output, memory = Output(self._given, started), AnswerMemory(scope["charge"])
        if not self._given.stream:
            while (event := await anext(events)).HasField("delta"):
                output.add(event.delta)
                memory.count(output.size)
            output.finish(event.finished)
            return Response(output.whole(), media_type="application/json")
        async with EventStream(scope, send, output.last_events) as stream:
            while (event := await anext(events)).HasField("delta"):
                output.add(event.delta)
                memory.count(output.size)
                await stream.write(output.take_events())
            output.finish(event.finished)
            stream.ending = output.take_events()
        return None
