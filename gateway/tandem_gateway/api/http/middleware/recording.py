"""Opens a RequestRecord for each chat or tokenize request, and sends its id as x-request-id."""

from collections.abc import Awaitable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tandem_gateway.api.http.middleware.proxies import route_of
from tandem_gateway.telemetry.request_record import Operation, recording

_OPERATIONS: dict[str, Operation] = {
    "/v1/chat/completions": "chat",
    "/v1/responses": "chat",
    "/tokenize": "tokenize",
}
_ID_PREFIXES = {"/v1/chat/completions": "chatcmpl-", "/v1/responses": "resp_"}


class RecordingMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        operation = _OPERATIONS.get(route_of(scope))
        if scope["method"] != "POST" or not operation:
            await self._app(scope, receive, send)
            return
        with recording(operation, "http", Headers(scope=scope).items()) as record:
            record.response_id = _ID_PREFIXES.get(route_of(scope), "") + record.id

            def send_with_id(message: Message) -> Awaitable[None]:
                if message["type"] == "http.response.start":
                    headers = [*message["headers"], (b"x-request-id", record.id.encode())]
                    message = {**message, "headers": headers}
                return send(message)

            await self._app(scope, receive, send_with_id)
