"""Admission control for POST requests, and limits on the size and the pauses of their bodies."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tandem_core.errors import Draining, Overloaded
from tandem_core.rpc import uploads
from tandem_gateway.admission import AdmissionController
from tandem_gateway.api.http.errors import error_response
from tandem_gateway.api.http.events import last_events
from tandem_gateway.api.http.file_routes import FILES_PATH


class AdmissionMiddleware:
    def __init__(self, app: ASGIApp, admission: AdmissionController, max_body_bytes: int) -> None:
        self._app = app
        self._admission = admission
        self._max_body_bytes = max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST":
            await self._app(scope, receive, send)
            return
        # An upload goes to disk, so it has no limit here and does not count as memory.
        limit = None if scope["path"] == FILES_PATH else self._max_body_bytes
        length = Headers(scope=scope).get("content-length")
        counted = ExitStack()

        def count(size: int) -> None:
            """A body without a Content-Length is counted as it arrives."""
            if limit and length is None:
                counted.enter_context(self._admission.in_flight.holding(size))

        exchange = _Exchange(receive, send, limit, count)
        try:
            async with self._admission.admit(min(int(length or 0), limit or 0)):
                with counted:
                    await self._app(scope, exchange.receive, exchange.send)
        except (Overloaded, Draining) as error:
            if not exchange.has_responded:
                await error_response(error)(scope, receive, send)
            elif exchange.is_streaming:
                await send({"type": "http.response.body", "body": last_events(error)})


class _Exchange:
    """Wraps the ASGI `receive` and `send` of one request."""

    def __init__(
        self, receive: Receive, send: Send, limit: int | None, count: Callable[[int], None]
    ) -> None:
        self.has_responded = False
        self.is_streaming = False
        self._receive = receive
        self._send = send
        self._limit = limit
        self._count = count
        self._received = 0
        self._has_more = True

    async def receive(self) -> Message:
        try:
            async with asyncio.timeout(uploads.IDLE_TIMEOUT_S if self._has_more else None):
                message = await self._receive()
        except TimeoutError:
            raise HTTPException(
                HTTPStatus.REQUEST_TIMEOUT,
                f"No more of the body came for {uploads.IDLE_TIMEOUT_S:g} s.",
            ) from None
        self._has_more = message.get("more_body", False)
        size = len(message.get("body", b""))
        self._received += size
        if self._limit is not None and self._received > self._limit:
            raise HTTPException(
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
                f"The body is over the limit of {self._limit:,} bytes. Send large files to "
                f"{FILES_PATH} or over gRPC, or raise --max-body-mb.",
            )
        try:
            self._count(size)
        except Overloaded as error:  # FastAPI turns any other exception here into a 400.
            raise HTTPException(error.http_status) from error
        return message

    async def send(self, message: Message) -> None:
        is_last = message["type"] == "http.response.body" and not message.get("more_body")
        await self._send({**message, "more_body": True} if is_last else message)
        self.has_responded = True
        self.is_streaming = message.get("more_body", False)
        if is_last:
            # An extra, empty send waits until the write buffer drains. Without it, a shutdown
            # could count the response as sent too early.
            await self._send({"type": "http.response.body"})
