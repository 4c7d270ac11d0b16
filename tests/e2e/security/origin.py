"""A web server on loopback that behaves as a test tells it to."""

import itertools
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Origin:
    def __init__(self, tls=None):
        self.requests, self.hang_ups = [], 0
        self._routes, self._numbers = {}, itertools.count()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.origin = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.address = f"127.0.0.1:{self._server.server_port}"
        self.url = f"{'https' if tls else 'http'}://{self.address}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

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


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.origin.answer(self)

    def log_message(self, *_):
        pass
