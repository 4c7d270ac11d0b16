"""Server-sent events."""

import json
from collections.abc import Awaitable, Callable
from json.encoder import encode_basestring_ascii
from typing import Self

from starlette.types import Scope, Send

from tandem_core.errors import TandemError
from tandem_core.model.checkpoint import Json
from tandem_core.rpc.status import as_tandem_error
from tandem_gateway.api.http.errors import error_body

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
DONE = b"data: [DONE]\n\n"


def events_of(*chunks: Json) -> bytes:
    # The JSON is escaped to ASCII, because some clients split lines at characters like U+2028.
    return "".join(f"data: {json.dumps(c, separators=(',', ':'))}\n\n" for c in chunks).encode()


class EventTemplate:
    """Makes events that differ only in the last `count` strings of `chunk`, which are empty."""

    def __init__(self, chunk: Json, count: int) -> None:
        self._pieces = events_of(chunk).decode().rsplit('""', count)

    def event(self, text: str) -> bytes:
        return encode_basestring_ascii(text).join(self._pieces).encode()


def _last_events(error: TandemError) -> bytes:
    return events_of(error_body(error)) + DONE


class EventStream:
    """Ends the response with `ending`, or after an error with that error's `last_events`."""

    def __init__(
        self, scope: Scope, send: Send, last_events: Callable[[TandemError], bytes] = _last_events
    ) -> None:
        self.ending = b""
        self._send = send
        # AdmissionMiddleware needs it to end a stream that it has cancelled.
        self._last_events = scope["state"]["last_events"] = last_events

    async def __aenter__(self) -> Self:
        await self._send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        return self

    def write(self, events: bytes) -> Awaitable[None]:
        return self._send({"type": "http.response.body", "body": events, "more_body": True})

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if isinstance(error, Exception):
            self.ending = self._last_events(as_tandem_error(error))
        elif error:
            return False
        await self._send({"type": "http.response.body", "body": self.ending})
        return True
