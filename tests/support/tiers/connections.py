"""HTTP requests on a plain socket, so that a test decides when each byte is sent."""

import socket
from contextlib import contextmanager

from tests.support.patience import PATIENCE_S


def connect_to(server):
    return socket.create_connection(("127.0.0.1", server.http.base_url.port), PATIENCE_S)


@contextmanager
def unfinished_post(server, declared_size, key="unused"):
    """Sends only the headers."""
    head = f"POST /tokenize HTTP/1.1\r\nHost: tandem\r\nAuthorization: Bearer {key}\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {declared_size}\r\n\r\n"
    with connect_to(server) as connection:
        connection.sendall(head.encode())
        yield connection
