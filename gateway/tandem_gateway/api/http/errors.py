"""Errors in OpenAI's format."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, Literal

from pydantic import BaseModel
from starlette.responses import JSONResponse

from tandem_core.errors import Draining, InvalidRequest, TandemError
from tandem_core.model.checkpoint import Json
from tandem_gateway.telemetry import request_record

NOT_AN_OBJECT = "The body must be a JSON object, sent as application/json."
_MAX_MESSAGE_CHARACTERS = 4000
_UNIONS = ("guided_json", "json")
_CHOICE_TYPES = ("mode", "named", "allowed_tools")
_PART_TYPES = ("text", "image_url", "video_url", "file")


class ErrorDetails(BaseModel):
    message: str
    type: Literal["invalid_request_error", "server_error"]
    param: str | None
    code: str


class ErrorBody(BaseModel):
    error: ErrorDetails


def error_body(error: TandemError) -> Json:
    # Record the error here. It becomes a response, so recording.py never sees an exception.
    if record := request_record.current.get(None):
        record.note_error(error)
    return describe_error(error).model_dump()


def describe_error(error: TandemError) -> ErrorBody:
    details = ErrorDetails(
        message=_sendable(str(error)),
        type="invalid_request_error" if error.http_status < 500 else "server_error",
        param=_sendable(error.param) or None,
        code=error.code,
    )
    return ErrorBody(error=details)


def error_response(error: TandemError, status: int | None = None) -> JSONResponse:
    headers = {"Retry-After": str(math.ceil(error.retry_after_s))} if error.retry_after_s else {}
    if isinstance(error, Draining):  # A retry on this connection would reach this gateway again.
        headers["Connection"] = "close"
    return JSONResponse(error_body(error), status or error.http_status, headers)


def from_validation_errors(errors: Sequence[Mapping[str, Any]]) -> InvalidRequest:
    """Reports the first of pydantic's errors, with a path such as messages[0].content."""
    error = errors[0]
    steps = list(error["loc"])
    separator = ": "
    if error["type"] == "refused_field":  # From schema.py. Its message follows the field's name.
        steps.append(error["ctx"]["field"])
        separator = " "
    path = ""
    for previous, step in pairwise([None, *steps]):
        tags = _PART_TYPES if isinstance(previous, int) else ()
        if isinstance(step, int):
            path += f"[{step}]"
        elif previous in _UNIONS or step in (_CHOICE_TYPES if previous == "tool_choice" else tags):
            continue  # Pydantic adds the tag of a union, which is not a field of the request.
        else:
            path += f".{step}" if path else str(step)
    if not path:
        return InvalidRequest(NOT_AN_OBJECT)
    message = f"{path}{separator}{error['msg']}"
    return InvalidRequest(message if message.endswith("?") else f"{message}.", param=path)


def _sendable(text: str) -> str:
    """A message may quote the request, whose strings can be huge or have a lone surrogate."""
    if len(text) > _MAX_MESSAGE_CHARACTERS:
        half = _MAX_MESSAGE_CHARACTERS // 2
        text = f"{text[:half]} [...] {text[-half:]}"
    return text.encode(errors="replace").decode()
