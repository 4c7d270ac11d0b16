"""Server-sent events."""

import json
from json.encoder import encode_basestring_ascii

from tandem_core.errors import TandemError
from tandem_core.model.checkpoint import Json
from tandem_gateway.api.http.errors import error_body

HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_DONE = b"data: [DONE]\n\n"


def events_of(*chunks: Json) -> bytes:
    # The JSON is escaped to ASCII, because some clients split lines at characters like U+2028.
    return "".join(f"data: {json.dumps(c, separators=(',', ':'))}\n\n" for c in chunks).encode()


class EventTemplate:
    """Makes events that differ only in the last `count` strings of `chunk`, which are empty."""

    def __init__(self, chunk: Json, count: int) -> None:
        self._pieces = events_of(chunk).decode().rsplit('""', count)

    def event(self, text: str) -> bytes:
        return encode_basestring_ascii(text).join(self._pieces).encode()


def last_events(error: TandemError | None = None) -> bytes:
    return events_of(error_body(error)) + _DONE if error else _DONE
