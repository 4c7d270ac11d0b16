"""Reads the body that holds a conversation, and counts its memory as it arrives."""

from collections.abc import Callable, Coroutine
from contextlib import closing
from functools import partial
from typing import Any, get_type_hints

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import ValidationError

from tandem_core.errors import InvalidRequest
from tandem_gateway.admission import Charge
from tandem_gateway.api.http.body import json_reader
from tandem_gateway.api.http.errors import NOT_AN_OBJECT, from_validation_errors
from tandem_gateway.api.http.schema import AnswerSettings
from tandem_gateway.inputs import limits, threads

# A body up to this size is parsed in one step.
_SMALL_BODY_BYTES = 8192
# A body counts for more than its size, because its files need room beside it as they are decoded.
_ROOM_TO_DECODE = 1.25
_MEDIA_KEYS = {"url", "image_url", "video_url", "image", "video", "file_data", "file_url"}
_PART_LISTS = ("content", "output")


class ChatRoute(APIRoute):
    """FastAPI only describes the endpoint's `body`. It would read a body whole, with no limits."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        model: type[AnswerSettings] = get_type_hints(self.endpoint)["body"]

        async def handle(request: Request) -> Response:
            response: Response = await self.endpoint(await _read(request, model))
            return response

        return handle


async def _read(request: Request, model: type[AnswerSettings]) -> AnswerSettings:
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    is_json = kind == "application/json" or (
        kind.startswith("application/") and kind.endswith("+json")
    )
    length, charge = request.headers.get("content-length"), request.scope["charge"]
    assert isinstance(charge, Charge)
    if not is_json or length == "0":  # Any web page can make a browser post other types.
        raise InvalidRequest(NOT_AN_OBJECT)
    if length and int(length) <= _SMALL_BODY_BYTES:
        body = await request.body()
        charge.set_body_size(len(body))
        return _validated(json_reader.loads(body), model)
    # This refuses early a body that cannot fit. The declared size takes nothing from others.
    charge.check(int(_ROOM_TO_DECODE * int(length or 0)))
    with closing(json_reader.JsonReader()) as reader:
        async for data in request.stream():  # Its last chunk is empty.
            reader.feed(data, is_last=not data)
            charge.set_body_size(int(_ROOM_TO_DECODE * reader.memory_bytes))
        # Long strings are parsed already, but their text is still to be checked.
        estimate_s = reader.values * threads.VALUE_S + reader.memory_bytes * threads.BYTE_S / 10
        may_be_long = partial(_may_be_long, model)
        return await threads.run(
            request.auth.id, estimate_s, lambda: _validated(reader.parse(may_be_long), model)
        )


def _may_be_long(model: type[AnswerSettings], path: json_reader.Path) -> bool:
    is_media = len(path) > 2 and path[0] == model.conversation_field and path[1] in _PART_LISTS
    return (is_media and path[-1] in _MEDIA_KEYS) or (bool(path) and path[0] in model.ignored)


def _validated(given: Any, model: type[AnswerSettings]) -> AnswerSettings:
    if isinstance(given, dict):  # Before pydantic, which is slow on long lists.
        messages = given.get(model.conversation_field)
        messages = messages if isinstance(messages, list) else []
        objects = (each for each in messages if isinstance(each, dict))
        contents = (each.get("content") or each.get("output") for each in objects)
        parts = sum(len(each) if isinstance(each, list) else 1 for each in contents)
        bias = given.get("logit_bias")
        limits.check_lists(len(messages), parts, len(bias) if isinstance(bias, dict) else 0)
    try:
        return model.model_validate(given)
    except ValidationError as error:
        raise from_validation_errors(error.errors(include_url=False)) from None
