"""What the tests' servers on loopback have in common."""

import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.patience import eventually


class HttpServer(ThreadingHTTPServer):
    """Serves in a thread during a `with` block. A handler that stalls waits for `is_closed`."""

    request_queue_size = 256

    def __init__(self, handler, tls=None):
        super().__init__(("127.0.0.1", 0), handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"{'https' if tls else 'http'}://{self.address}"
        self.is_closed = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.is_closed.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # A client has hung up.


class QuietHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass


def wait_until_listening(port, process, why_it_ended):
    def listens():
        assert process.poll() is None, why_it_ended()
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    eventually(listens)
