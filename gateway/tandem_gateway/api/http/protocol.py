"""Limits on the size and the time of a request's headers. Uvicorn has none with httptools."""

import asyncio
from http import HTTPStatus

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tandem_core.errors import InvalidRequest
from tandem_core.rpc import uploads
from tandem_gateway.api.http.errors import describe_error

MAX_HEADER_BYTES = 65_536


class LimitedHeadersProtocol(HttpToolsProtocol):
    _held_bytes = 0  # Of a request line, headers or trailers that have not ended.
    _is_in_body = False
    _timer: asyncio.TimerHandle | None = None

    def data_received(self, data: bytes) -> None:
        room = len(data) if self._is_in_body else MAX_HEADER_BYTES - self._held_bytes
        self._held_bytes += min(room, len(data))
        super().data_received(data[:room])
        if self.transport.is_closing():
            return
        if self._held_bytes >= MAX_HEADER_BYTES:
            self._refuse()
        elif len(data) > room:
            self.data_received(data[room:])
        elif self._held_bytes and not (self._is_in_body or self._timer):
            self._timer = self.loop.call_later(uploads.IDLE_TIMEOUT_S, self._time_out)

    def _time_out(self) -> None:
        """Bytes that follow a request, such as a line break, must not cut its answer short."""
        if self.cycle and not self.cycle.response_complete and not self.transport.is_closing():
            self._timer = self.loop.call_later(uploads.IDLE_TIMEOUT_S, self._time_out)
        else:
            self.transport.close()

    def on_headers_complete(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self._held_bytes, self._is_in_body = 0, True
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._held_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._held_bytes, self._is_in_body = 0, False
        super().on_message_complete()

    def _refuse(self) -> None:
        status = HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE
        problem = f"The URL and the headers are over the limit of {MAX_HEADER_BYTES:,} bytes."
        body = describe_error(InvalidRequest(problem)).model_dump_json()
        self.transport.write(
            f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: application/json\r\n"
            f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n{body}".encode()
        )
        self.transport.close()
