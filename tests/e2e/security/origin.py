"""A web server on loopback that behaves as a test tells it to."""

import itertools
from contextlib import suppress

from tests.support.servers.loopback import HttpServer, QuietHandler


class Origin(HttpServer):
    def __init__(self, tls=None):
        super().__init__(_Handler, tls)
        self.requests, self.hang_ups = [], 0
        self._routes, self._numbers = {}, itertools.count()

    def serving(self, body=b"", status=200, *, then_stall=False, **headers):
        """A new URL. `body` is bytes, or a function that yields them with no length declared."""
        if isinstance(body, bytes):
            headers = {"content_length": len(body)} | headers
        path = f"/{next(self._numbers)}"
        self._routes[path] = status, headers, body, then_stall
        return self.url + path

    def redirecting(self, location, status=302):
        return self.serving(status=status, location=location)

    def answer(self, handler):
        self.requests.append(handler)
        status, headers, body, then_stall = self._routes[handler.path.partition("?")[0]]
        handler.send_response(status)
        for name, value in headers.items():
            handler.send_header(name.replace("_", "-"), value)
        handler.end_headers()
        with suppress(ConnectionError):
            for piece in [body] if isinstance(body, bytes) else body():
                handler.wfile.write(piece)
            if not then_stall:
                return
            handler.rfile.read()
        self.hang_ups += 1


class _Handler(QuietHandler):
    def do_GET(self):
        self.server.answer(self)
