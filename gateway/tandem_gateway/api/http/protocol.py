"""What uvicorn lacks with httptools: limits on a request's headers, and declining an upgrade."""

import asyncio
from http import HTTPStatus
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tandem_core.errors import InvalidRequest
from tandem_core.rpc import uploads
from tandem_gateway.api.http.errors import describe_error

MAX_HEADER_BYTES = 65_536


class _Parser(httptools.HttpRequestParser):
    """Keeps the bytes after the headers of a request that asks for an upgrade."""

    unread = b""

    def __init__(self, protocol: Any) -> None:
        super().__init__(protocol)
        self.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn does.

    def feed_data(self, data: Any) -> None:
        try:
            super().feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self.unread = data[upgrade.args[0] :]


class _DecliningUpgrades(HttpToolsProtocol):
    """Java's HttpClient offers `Upgrade: h2c` with each request, and httptools then skips the
    body. So such a request is parsed again, without that header.
    """

    parser: _Parser
    _plain_head = b""

    def connection_made(self, transport: Any) -> None:
        self.parser = _Parser(self)
        super().connection_made(transport)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        while self._plain_head:
            data, self._plain_head = self._plain_head + self.parser.unread, b""
            self.parser = _Parser(self)
            super().data_received(data)

    def on_headers_complete(self) -> None:
        if not (self.parser.should_upgrade() and b"upgrade" in dict(self.headers)):
            super().on_headers_complete()
            return
        version = self.parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
        lines += [b"%s:%s" % header for header in self.headers if header[0] != b"upgrade"]
        self._plain_head = b"\r\n".join([*lines, b"", b""])

    def on_message_complete(self) -> None:
        if not self._plain_head:
            super().on_message_complete()


class LimitedHeadersProtocol(_DecliningUpgrades):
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
