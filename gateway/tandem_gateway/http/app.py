"""The HTTP routes."""

import time
from http import HTTPStatus
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tandem_core.checkpoint import Json
from tandem_core.errors import InvalidRequest, TandemError
from tandem_gateway.chat import Chat
from tandem_gateway.http.completions import CompletionResponse, error_response
from tandem_gateway.http.requests import first_fault
from tandem_gateway.http.schema import ChatBody


def create_app(chat: Chat, max_body_bytes: int) -> FastAPI:
    app = FastAPI(title="Tandem", version=version("tandem-vlm"), redoc_url=None)
    app.add_middleware(_BodyLimit, limit=max_body_bytes)
    started_at = int(time.time())

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody) -> Response:
        """Answers a conversation, which may hold images and videos."""
        return CompletionResponse(chat, body)

    @app.get("/v1/models")
    async def models() -> Json:
        """Lists the model that is served."""
        model = {"id": chat.name, "object": "model", "created": started_at, "owned_by": "tandem"}
        return {"object": "list", "data": [model]}

    @app.get("/health")
    async def health() -> Json:
        """200 while the gateway is alive."""
        return {"status": "alive"}

    @app.get("/ready")
    async def ready() -> Json:
        """200 if every tier can serve, or else 503 with the reason."""
        return {"status": "ready", "max_model_len": (await chat.describe()).max_model_len}

    @app.exception_handler(TandemError)
    async def not_ready(request: Request, error: TandemError) -> Response:
        return error_response(error, HTTPStatus.SERVICE_UNAVAILABLE)

    @app.exception_handler(RequestValidationError)
    async def bad_body(request: Request, error: RequestValidationError) -> Response:
        return error_response(first_fault(error.errors()))

    @app.exception_handler(HTTPException)
    async def refused(request: Request, error: HTTPException) -> Response:
        return error_response(InvalidRequest(error.detail), error.status_code)

    return app


class _BodyLimit:
    def __init__(self, app: ASGIApp, limit: int) -> None:
        self._app = app
        self._limit = limit

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0

        async def counting() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > self._limit:
                raise HTTPException(
                    HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
                    f"The body is over the limit of {self._limit:,} bytes. Send large files over "
                    "gRPC, or raise --max-body-mb.",
                )
            return message

        await self._app(scope, counting, send)
