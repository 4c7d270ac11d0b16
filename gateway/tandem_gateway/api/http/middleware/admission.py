"""Admission control for POST requests, and limits on the size and the speed of their bodies."""

import asyncio
from collections import defaultdict
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tandem_core.errors import Draining, InvalidRequest, Overloaded
from tandem_core.rpc import uploads
from tandem_gateway.admission import AdmissionController, Charge
from tandem_gateway.api.http.errors import error_response
from tandem_gateway.api.http.file_routes import FILES_PATH
from tandem_gateway.api.http.middleware.proxies import route_of

# A key's large bodies read this many pieces in one turn of the event loop. With a hundred bodies,
# each turn would otherwise be so long that all other requests wait.
_LARGE_BODY_BYTES, _PIECES_PER_TURN = 64 << 10, 4


class AdmissionMiddleware:
    """Stores the request's Charge in the scope. A route that keeps the body adds its size."""

    def __init__(self, app: ASGIApp, admission: AdmissionController, max_body_bytes: int) -> None:
        self._app = app
        self._admission = admission
        self._max_body_bytes = max_body_bytes
        self._turns: defaultdict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_PIECES_PER_TURN)
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST":
            await self._app(scope, receive, send)
            return
        # An upload goes to disk, so it has no limit here.
        limit = None if route_of(scope) == FILES_PATH else self._max_body_bytes
        length, exchange = int(Headers(scope=scope).get("content-length", 0)), None
        label = scope["auth"].label
        try:
            _check_size(length, limit)
            async with self._admission.admit(label) as scope["charge"]:
                exchange = _Exchange(receive, send, limit, scope["charge"], self._turns[label])
                await self._app(scope, exchange.receive, exchange.send)
        except HTTPException as error:
            refusal = error_response(InvalidRequest(error.detail), error.status_code)
            await refusal(scope, receive, send)
        except (Overloaded, Draining) as error:
            if not (exchange and exchange.has_responded):
                await error_response(error)(scope, receive, send)
            elif exchange.is_streaming:
                events = scope["state"]["last_events"](error)
                await send({"type": "http.response.body", "body": events})


def _check_size(size: int, limit: int | None) -> None:
    if limit is not None and size > limit:
        raise HTTPException(
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
            f"The body is over the limit of {limit:,} bytes. Send large files to {FILES_PATH} or "
            "over gRPC, or raise --max-body-mb.",
        )


class _Exchange:
    """Wraps the ASGI `receive` and `send` of one request."""

    def __init__(
        self,
        receive: Receive,
        send: Send,
        limit: int | None,
        charge: Charge,
        turns: asyncio.Semaphore,
    ) -> None:
        self._turns = turns
        self.has_responded = False
        self.is_streaming = False
        self._receive = receive
        self._send = send
        self._limit = limit
        self._charge = charge
        self._received = 0
        self._has_more = True

    async def receive(self) -> Message:
        """Each piece of the body but the last has at least uploads.MIN_PROGRESS_BYTES."""
        if not self._has_more:
            return await self._receive()
        if self._received > _LARGE_BODY_BYTES:
            async with self._turns:
                await asyncio.sleep(0)
        body = b""
        try:
            async with asyncio.timeout(uploads.IDLE_TIMEOUT_S):
                while self._has_more and len(body) < uploads.MIN_PROGRESS_BYTES:
                    message = await self._receive()
                    body += message.get("body", b"")
                    self._has_more = message.get("more_body", False)
        except TimeoutError:
            raise HTTPException(
                HTTPStatus.REQUEST_TIMEOUT,
                f"Under {uploads.MIN_PROGRESS_BYTES:,} bytes of the body came in "
                f"{uploads.IDLE_TIMEOUT_S:g} s.",
                {"Connection": "close"},
            ) from None
        self._received += len(body)
        _check_size(self._received, self._limit)
        return {**message, "body": body}

    async def send(self, message: Message) -> None:
        is_last = message["type"] == "http.response.body" and not message.get("more_body")
        if is_last:  # The client may send its next request as soon as it has this message.
            self._charge.end_request()
        await self._send({**message, "more_body": True} if is_last else message)
        self.has_responded = True
        self.is_streaming = message.get("more_body", False)
        if is_last:
            # An extra, empty send waits until the write buffer drains. Without it, a shutdown
            # could count the response as sent too early.
            await self._send({"type": "http.response.body"})
