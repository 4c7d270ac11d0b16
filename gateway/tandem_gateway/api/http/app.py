"""The HTTP routes."""

from contextlib import suppress
from http import HTTPStatus

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import PlainTextResponse

from tandem_core import __version__
from tandem_core.errors import InvalidRequest, ModelNotFound, TandemError
from tandem_core.model.checkpoint import Json
from tandem_core.rpc.status import as_tandem_error
from tandem_core.runtime.health import METRICS_CONTENT_TYPE
from tandem_gateway.api.backend import Backend
from tandem_gateway.api.http.body.chat_body import ChatRoute
from tandem_gateway.api.http.chat_completions.completions import (
    CancellableResponse,
    TokenizeResponse,
)
from tandem_gateway.api.http.chat_completions.response_schema import ResponseWithMedia
from tandem_gateway.api.http.errors import ErrorBody, error_response
from tandem_gateway.api.http.file_routes import file_routes
from tandem_gateway.api.http.middleware.admission import AdmissionMiddleware
from tandem_gateway.api.http.middleware.auth import ApiKeyMiddleware
from tandem_gateway.api.http.page_routes import page_routes
from tandem_gateway.api.http.responses.route import ResponsesResponse
from tandem_gateway.api.http.responses.schema import ResponsesBody
from tandem_gateway.api.http.schema import ChatBody, TokenizeBody
from tandem_gateway.telemetry.tier_metrics import Scraper


def create_app(backend: Backend, scraper: Scraper, max_body_bytes: int) -> FastAPI:
    admission, served = backend.admission, backend.chat.model_names
    app = FastAPI(
        title="Tandem",
        version=__version__,
        redoc_url=None,
        # This checks nothing. It only makes /docs show a field for the key.
        dependencies=[Depends(HTTPBearer(auto_error=False))] if backend.keys.are_required else [],
        responses={status: {"model": ErrorBody} for status in ("4XX", "5XX")},
    )
    app.add_middleware(AdmissionMiddleware, admission=admission, max_body_bytes=max_body_bytes)
    app.add_middleware(ApiKeyMiddleware, keys=backend.keys)  # Added last, so it runs first.

    def model(name: str) -> Json:
        max_model_len = None  # Only a decoder knows it.
        with suppress(TandemError):
            max_model_len = backend.chat.describe().max_model_len
        return {
            "id": name,
            "object": "model",
            "created": int(backend.state.started_at),
            "owned_by": "tandem",
            "max_model_len": max_model_len,
        }

    chat_routes = APIRouter(route_class=ChatRoute)

    @chat_routes.post("/v1/chat/completions", response_model=ResponseWithMedia)
    async def chat_completions(body: ChatBody) -> Response:
        """Answers a conversation, which may hold images and videos."""
        return CancellableResponse(backend, body)

    @chat_routes.post("/v1/responses", response_model=ResponseWithMedia)
    async def responses(body: ResponsesBody) -> Response:
        """Answers a conversation in the form of OpenAI's Responses API. Nothing is stored."""
        return ResponsesResponse(backend, body)

    @chat_routes.post("/tokenize", response_model=ResponseWithMedia)
    async def tokenize(body: TokenizeBody) -> Response:
        """Counts a conversation's tokens, in all and for each media item, without answering."""
        return TokenizeResponse(backend, body)

    app.include_router(chat_routes)

    @app.get("/v1/models")
    async def list_models() -> Json:
        """Lists the model that is served, once for each of its names."""
        return {"object": "list", "data": [model(name) for name in served]}

    @app.get("/v1/models/{name:path}")
    async def describe_model(name: str) -> Json:
        """Describes the model that is served. Any other name gets 404."""
        if name not in served:
            raise ModelNotFound.instead_of(name, served[0])
        return model(name)

    @app.get("/health")
    async def health() -> Json:
        """200 while the gateway is alive."""
        return {"status": "alive"}

    @app.get("/metrics", response_class=PlainTextResponse)
    async def export_metrics() -> Response:
        """Metrics in Prometheus's text format."""
        own = await backend.state.collect_metrics()
        return Response(await scraper.text(own), media_type=METRICS_CONTENT_TYPE)

    @app.get("/ready", response_model=Json)
    async def ready() -> Json | Response:
        """200 if every tier can serve, or else 503 with the reason."""
        try:
            described = backend.describe()
        except TandemError as error:
            return error_response(error, HTTPStatus.SERVICE_UNAVAILABLE)
        return {
            "status": "ready",
            "max_model_len": described.max_model_len,
            "encoders": described.encoders,
            "decoders": described.decoders,
        }

    app.include_router(file_routes(backend.files))
    app.include_router(page_routes())
    for kind in (TandemError, ClientDisconnect, HTTPException):
        app.add_exception_handler(kind, _handle_error)
    return app


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return error_response(InvalidRequest("The body is cut short."))
    if not isinstance(error, HTTPException):
        return error_response(as_tandem_error(error))
    message = error.detail
    if error.status_code in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED):
        message = f"There is no {request.method} {request.scope['path'][:100]}. See /docs."
    response = error_response(InvalidRequest(message), error.status_code)
    response.headers.update(error.headers or {})
    return response
