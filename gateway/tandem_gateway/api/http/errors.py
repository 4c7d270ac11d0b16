"""Errors in OpenAI's shape, and pydantic's complaints in the caller's words."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import BaseModel
from starlette.responses import JSONResponse

from tandem_core.errors import Draining, InvalidRequest, TandemError
from tandem_core.model.checkpoint import Json
from tandem_gateway.telemetry import request_record

_PART_TYPES = ("text", "image_url", "video_url", "file")


class ErrorDetails(BaseModel):
    message: str
    type: Literal["invalid_request_error", "server_error"]
    param: str | None
    code: str


class ErrorBody(BaseModel):
    error: ErrorDetails


def error_body(error: TandemError) -> Json:
    request_record.note_error(error)  # Every error that is sent passes through here.
    details = ErrorDetails(
        message=_encodable(str(error)),
        type="invalid_request_error" if error.http_status < 500 else "server_error",
        param=_encodable(error.param) or None,
        code=error.code,
    )
    return ErrorBody(error=details).model_dump()


def error_response(error: TandemError, status: int | None = None) -> JSONResponse:
    headers = {"Retry-After": str(math.ceil(error.retry_after_s))} if error.retry_after_s else {}
    if isinstance(error, Draining):  # Or a load balancer would bring the next try here again.
        headers["Connection"] = "close"
    return JSONResponse(error_body(error), status or error.http_status, headers)


def first_fault(faults: Sequence[Mapping[str, Any]]) -> InvalidRequest:
    """One of pydantic's complaints, naming the field as the caller wrote it."""
    fault, path = faults[0], ""
    if fault["type"] == "json_invalid":
        return InvalidRequest(f"The body is not valid JSON: {fault['ctx']['error']}.")
    steps = [step for step in fault["loc"] if step != "body"]
    if fault["type"] == "refused_field":
        steps.append(fault["ctx"]["field"])
    for before, step in zip([None, *steps], steps, strict=False):
        if isinstance(step, int):
            path += f"[{step}]"
        elif not (isinstance(before, int) and step in _PART_TYPES):  # Pydantic's name for a type.
            path += f".{step}" if path else step
    if not path:
        return InvalidRequest("The body must be a JSON object, sent as application/json.")
    message = f"{path}{' ' if fault['type'] == 'refused_field' else ': '}{fault['msg']}"
    return InvalidRequest(message if message.endswith("?") else f"{message}.", param=path)


def _encodable(text: str) -> str:
    """A message may quote the caller, whose JSON can hold half of a surrogate pair."""
    return text.encode(errors="replace").decode()
