"""The HTTP routes."""

import time
from http import HTTPStatus

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import PlainTextResponse

from tandem_core import __version__
from tandem_core.errors import InvalidRequest, ModelNotFound, TandemError
from tandem_core.model.checkpoint import Json
from tandem_core.runtime.health import METRICS_CONTENT_TYPE
from tandem_gateway.admission import AdmissionController
from tandem_gateway.api.backend import Intake
from tandem_gateway.api.http.admission import Admitting
from tandem_gateway.api.http.auth import KeyCheck
from tandem_gateway.api.http.completions import CompletionResponse, TokenizeResponse
from tandem_gateway.api.http.errors import ErrorBody, error_response, first_fault
from tandem_gateway.api.http.file_routes import file_routes
from tandem_gateway.api.http.page_routes import page_routes
from tandem_gateway.api.http.schema import ChatBody
from tandem_gateway.chat import Chat
from tandem_gateway.telemetry.tier_metrics import Scraper


def create_app(
    chat: Chat,
    admission: AdmissionController,
    scraper: Scraper,
    intake: Intake,
    max_body_bytes: int,
) -> FastAPI:
    app = FastAPI(
        title="Tandem",
        version=__version__,
        redoc_url=None,
        # Only so that /docs offers a field for the key.
        dependencies=[Depends(HTTPBearer(auto_error=False))] * intake.keys.are_needed,
        responses={status: {"model": ErrorBody} for status in ("4XX", "5XX")},
    )
    app.add_middleware(Admitting, admission=admission, max_body_bytes=max_body_bytes)
    app.add_middleware(KeyCheck, keys=intake.keys)  # The last to be added is the first to run.
    model = {"id": chat.name, "object": "model", "created": int(time.time()), "owned_by": "tandem"}

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody) -> Response:
        """Answers a conversation, which may hold images and videos."""
        return CompletionResponse(chat, intake, body)

    @app.post("/tokenize")
    async def tokenize(body: ChatBody) -> Response:
        """Counts a conversation's tokens, in all and for each media item, without answering."""
        return TokenizeResponse(chat, intake, body)

    @app.get("/v1/models")
    async def list_models() -> Json:
        """Lists the model that is served."""
        return {"object": "list", "data": [model]}

    @app.get("/v1/models/{name:path}")
    async def describe_model(name: str) -> Json:
        """The model that is served, if that is its name."""
        if name != chat.name:
            raise ModelNotFound.instead_of(name, chat.name)
        return model

    @app.get("/health")
    async def health() -> Json:
        """200 while the gateway is alive."""
        return {"status": "alive"}

    @app.get("/metrics", response_class=PlainTextResponse)
    async def export_metrics() -> Response:
        """Metrics in Prometheus's text format."""
        return Response(await scraper.text(), media_type=METRICS_CONTENT_TYPE)

    @app.get("/ready", response_model=Json)
    async def ready() -> Json | Response:
        """200 if every tier can serve, or else 503 with the reason."""
        try:
            admission.health.check_not_draining()
            described = chat.describe()
        except TandemError as error:
            return error_response(error, HTTPStatus.SERVICE_UNAVAILABLE)
        return {
            "status": "ready",
            "max_model_len": described.max_model_len,
            "encoders": described.encoders,
            "decoders": described.decoders,
        }

    app.include_router(file_routes(intake.files))
    app.include_router(page_routes())
    _answer_errors_as_openai_does(app)
    return app


def _answer_errors_as_openai_does(app: FastAPI) -> None:
    @app.exception_handler(TandemError)
    async def failed(request: Request, error: TandemError) -> Response:
        return error_response(error)

    @app.exception_handler(RequestValidationError)
    async def bad_body(request: Request, error: RequestValidationError) -> Response:
        return error_response(first_fault(error.errors()))

    @app.exception_handler(ClientDisconnect)
    async def abandoned(request: Request, error: ClientDisconnect) -> Response:
        return error_response(InvalidRequest("The body is cut short."))

    @app.exception_handler(HTTPException)
    async def refused(request: Request, error: HTTPException) -> Response:
        if isinstance(error.__cause__, TandemError):
            return error_response(error.__cause__)
        message = error.detail
        if error.status_code in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED):
            message = f"There is no {request.method} {request.scope['path'][:100]}. See /docs."
        response = error_response(InvalidRequest(message), error.status_code)
        response.headers.update(error.headers or {})
        return response
