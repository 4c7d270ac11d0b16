"""Bounds on request bodies, applied while they arrive."""

import asyncio
from http import HTTPStatus

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tandem_core.uploads import IDLE_TIMEOUT_S
from tandem_gateway.http.file_routes import FILES_PATH


class BodyLimits:
    def __init__(self, app: ASGIApp, limit: int) -> None:
        self._app = app
        self._limit = limit

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        goes_to_disk = scope["path"] == FILES_PATH
        received, has_more = 0, True

        async def bounded() -> Message:
            nonlocal received, has_more
            message = await (_unless_silent(receive) if has_more else receive())
            has_more = message.get("more_body", False)
            received += len(message.get("body", b""))
            if received > self._limit and not goes_to_disk:
                raise HTTPException(
                    HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
                    f"The body is over the limit of {self._limit:,} bytes. Send large files to "
                    f"{FILES_PATH} or over gRPC, or raise --max-body-mb.",
                )
            return message

        await self._app(scope, bounded, send)


async def _unless_silent(receive: Receive) -> Message:
    try:
        async with asyncio.timeout(IDLE_TIMEOUT_S):
            return await receive()
    except TimeoutError:
        raise HTTPException(
            HTTPStatus.REQUEST_TIMEOUT, f"No more of the body came for {IDLE_TIMEOUT_S:g} s."
        ) from None
